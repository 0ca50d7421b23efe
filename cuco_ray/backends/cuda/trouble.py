"""Why a runner could not go on."""

from cuco_ray.judge.finding import Finding
from cuco_ray.model.verdict import Verdict

MACHINE = "machine"


class Trouble(Exception):
    """The kernel's fault, unless its cause is MACHINE. Anything but wrong values is `fatal` to the runners."""

    def __init__(self, finding: Finding, step: int = -1, fatal: bool = True) -> None:
        super().__init__(finding, step, fatal)  # these make it picklable
        self.finding, self.step, self.fatal = finding, step, fatal

    def __str__(self) -> str:
        return self.finding.message

    @property
    def of_machine(self) -> bool:
        return self.finding.cause == MACHINE

    def verdict(self) -> Verdict:
        if self.of_machine:
            return Verdict.error("check", MACHINE, str(self), retry=True)
        return self.finding.verdict("check")

    @classmethod
    def machine(cls, message: str) -> "Trouble":
        return cls(Finding(MACHINE, message))


def root_cause(troubles: list[Trouble]) -> Trouble:
    """When one process of a group fails, the others hang or lose their connections."""

    def is_consequence(trouble: Trouble) -> int:
        if trouble.of_machine:
            return 3 if "remote process" in str(trouble) else 0
        return 2 if trouble.finding.cause == "hang" else 1

    return min(troubles, key=lambda trouble: (not trouble.fatal, is_consequence(trouble)))
