"""Why a runner could not go on."""

from cuco_ray.judge.finding import Finding
from cuco_ray.model.verdict import Verdict

MACHINE = "machine"
BASELINE = "baseline"  # it failed on special values, so they cannot be held against a kernel


class Trouble(Exception):
    """The kernel's fault, unless its cause is one of those above.

    Anything but wrong values is `fatal` to the runners. A runner that is `starved` was kept from the CPU meanwhile.
    """

    def __init__(self, finding: Finding, fatal: bool = True, starved: bool = False) -> None:
        super().__init__(finding, fatal, starved)  # these make it picklable
        self.finding, self.fatal, self.starved = finding, fatal, starved

    def __str__(self) -> str:
        return self.finding.message

    @property
    def of_machine(self) -> bool:
        return self.finding.cause == MACHINE

    def during(self, circumstance: str) -> "Trouble":
        return self if self.of_machine else Trouble(self.finding.during(circumstance), self.fatal, self.starved)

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

    first = min(troubles, key=lambda trouble: (not trouble.fatal, is_consequence(trouble)))
    return Trouble(first.finding, first.fatal, any(trouble.starved for trouble in troubles))
