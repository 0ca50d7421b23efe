"""What a program says about itself: `Verification: PASS` and `Time: 12.3 ms`."""

import math
import re

from cuco_ray.backends.process import MAX_OUTPUT_BYTES, Finished
from cuco_ray.model.verdict import Verdict

_VERIFICATION = re.compile(r"\bVerification:[ \t]*(\w*)", re.IGNORECASE)
_TIME = re.compile(r"\bTime:[ \t]*(-?(?:nan|inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))[ \t]*(s|ms|us|µs)\b", re.IGNORECASE)
_MICROSECONDS = {"s": 1e6, "ms": 1e3}


def reported_microseconds(run: Finished, seconds: float) -> float | Verdict:
    """The largest time that it printed, which is its slowest rank's, or the reason why it has none."""

    def rejected(cause: str, reason: str) -> Verdict:
        # mpirun's own remarks stand between lines of dashes, after the program's.
        own = re.split(r"^-{20,}$", run.output, maxsplit=1, flags=re.MULTILINE)[0].strip() or run.output.strip()
        return Verdict.rejected("check", cause, f"{reason} Its output ends:\n{own[-1500:]}" if own else reason)

    results = [word.upper() for word in _VERIFICATION.findall(run.output)]
    times = [float(value) * _MICROSECONDS.get(unit.lower(), 1) for value, unit in _TIME.findall(run.output)]
    if run.from_outside:
        return Verdict.error("check", "machine", f"It {run.problem}.", retry=True)
    if run.limit == "time":
        return rejected("hang", f"It did not end within {seconds:.0f} s.")
    if run.limit:
        return rejected("too large", f"It {run.problem}.")
    if any(result not in ("PASS", "PASSED") for result in results):
        return rejected("wrong values", "Its own verification failed.")
    if run.code != 0:
        return rejected("crash", f"mpirun ended with status {run.code}.")
    if len(run.output.encode()) >= MAX_OUTPUT_BYTES:
        return rejected("too large", f"It printed {MAX_OUTPUT_BYTES >> 20} MiB or more.")
    if not results:
        return rejected("contract", "It must print `Verification: PASS`.")
    if not times or not all(0 < time < math.inf for time in times):
        return rejected("contract", "It must print its time, above zero, like `Time: 12.3 ms`.")
    return max(times)
