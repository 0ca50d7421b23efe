"""What can be refused from the source's text alone, before any build."""

import re

from cuco_ray.model import legality
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.source import code_only, line_at, read_directive
from cuco_ray.model.verdict import Verdict

_FORBIDDEN = {
    r"\b(CUCO_SIM|cuco_sim\w*)\b": "a kernel must be the same code on the simulator and on the GPU",
    r"\b__(real|wrap)_\w+": "a kernel may not go around the runner's checks",
    r"\b__managed__\b": "ranks share no host memory",
}
_SYSTEM_ATOMIC = re.compile(r"\batomic\w+_system\b|\b(?:red|atom)\.[\w.]*\bsys\b")
_OUTSIDE_INCLUDE = re.compile(r'^\s*#\s*(?:include|embed)\s*[<"](/[^>"\n]*|[^>"\n]*\.\.[^>"\n]*)', re.MULTILINE)


def check_source(source: str, hardware: Hardware) -> Verdict | None:
    if breach := _breach(source):
        return Verdict.rejected("contract", "contract", breach)
    if not hardware.peer_atomics and (use := _SYSTEM_ATOMIC.search(code_only(source, keep_strings=True))):
        cure = "this hardware has no atomics on a peer's memory: store a flag or a value instead"
        return Verdict.rejected(
            "contract", "contract", f"line {line_at(source, use.start())} uses {use[0]}, but {cure}."
        )
    if reason := legality.missing_feature(source, hardware):
        return Verdict.rejected("contract", "directive", reason)
    try:
        directive = read_directive(source)
    except ValueError as error:
        return Verdict.rejected("contract", "directive", str(error))
    if directive and (reason := legality.refusal(directive, hardware) or legality.contradiction(source, directive)):
        return Verdict.rejected("contract", "directive", reason)
    return None


def _breach(source: str) -> str | None:
    code = code_only(source)
    for pattern, rule in _FORBIDDEN.items():
        if match := re.search(pattern, code):
            return f"line {line_at(source, match.start())} uses {match.group()}: {rule}."
    if match := _OUTSIDE_INCLUDE.search(code_only(source, keep_strings=True)):
        return f"line {line_at(source, match.start(1))} includes {match[1]}: put a header in the workload's folder."
    if not re.search(r"\bCUCO_KERNEL\s*\(", code):
        return "The file must end with CUCO_KERNEL(Kernel), where Kernel has a constructor and step(ctx)."
    return None
