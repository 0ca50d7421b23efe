"""A reason to reject a kernel."""

from dataclasses import dataclass

from cuco_ray.model.verdict import Stage, Verdict


@dataclass(frozen=True)
class Finding:
    cause: str
    message: str
    step: int = -1  # among those that were looked at together, if it is known and the message does not say

    def during(self, circumstance: str) -> "Finding":
        return Finding(self.cause, f"{circumstance}: {self.message}")

    def verdict(self, stage: Stage) -> Verdict:
        return Verdict.rejected(stage, self.cause, self.message)
