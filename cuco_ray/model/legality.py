"""Directives that the hardware cannot carry out, and code that does not do what its directive says."""

import re
from collections.abc import Callable

from cuco_ray.model.directive import Directive
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.source import code_only, line_at, uses_gin

_GIN = r"\bncclGin(?:_BackendMask|_BackendOne|BarrierSession)?\b"
_LSA = r"\bncclGet(?:Lsa|Peer|Multimem|LsaMultimem)(?:Device)?Pointer\b|\bncclLsaBarrierSession\b|\.(?:lsa|peer)Ptr\b"
_BARRIER = r"\bnccl(?:Lsa|Gin)?BarrierSession\b"
_HOST_CALL = (
    r"\bnccl(?:AllGather|AllReduce|ReduceScatter|AlltoAll|Broadcast|Bcast|Reduce|Gather|Scatter|Send|Recv)\s*\("
)
_DEVICE_API = r"\bnccl(?:DevComm|Window|SymPtr|Get\w*Pointer)|\.window\b|\bBuffer\b"
_OTHER_WAIT = r"\b(?:wait[A-Z]\w*|read(?:Signal|Counter)|spin_until|while|goto|asm|ncclLL\w+)\b|\bfor\s*\([^;]*;\s*;"
_ISSUERS = {"thread": "ncclCoopThread", "warp": "ncclCoopWarp", "cta": "ncclCoopCta"}
_MULTIMEM = r"\bMultimem\b|\bncclGet(?:Lsa)?Multimem(?:Device)?Pointer\b"


def not_offered(hardware: Hardware) -> dict[str, str]:
    """The paths that NCCL lacks here, each with the reason."""
    if hardware.lsa_team_size == 0:
        return dict.fromkeys(("lsa", "gin", "hybrid", "multimem"), "NCCL offers no device API")
    lacking = {}
    if hardware.lsa_team_size < hardware.ranks:
        lacking["lsa"] = f"loads and stores reach only {hardware.lsa_team_size} of the {hardware.ranks} ranks"
    if hardware.gin == "none":
        lacking |= dict.fromkeys(("gin", "hybrid"), "NCCL has no GIN transport")
    if not hardware.multimem:
        lacking["multimem"] = "NCCL finds no NVLink switch that sums"
    return lacking


def caveats(hardware: Hardware) -> list[str]:
    """What a run on GPUs says of the paths that it does not take."""
    lines = [f"Left out, since it does not work here: {path}. {reason}" for path, reason in hardware.left_out.items()]
    lacking = not_offered(hardware)
    for reason in dict.fromkeys(lacking.values()):
        lines.append(f"Left out, since {reason}: {', '.join(path for path in lacking if lacking[path] == reason)}.")
    if hardware.portable_loops:
        lines.append(
            f"On {hardware.arch} the parts' tile loops are Ampere's (mma.sync), which cuBLAS may far outrun. "
            "Kernels that keep cuBLAS stay among the candidates."
        )
    return lines


def refusal(directive: Directive, hardware: Hardware) -> str | None:
    """Why no kernel can follow this directive here."""
    if hardware.lsa_team_size == 0:
        return "NCCL offers no device API on this hardware, so no directive can run; keep to host NCCL calls."
    reaches_all = hardware.lsa_team_size >= hardware.ranks
    if directive.backend == "lsa" and not reaches_all:
        cure = "declare hybrid or gin" if hardware.gin != "none" else "NCCL has no GIN transport either"
        return (
            f"The directive says lsa, but NCCL's LSA team holds only {hardware.lsa_team_size} "
            f"of the {hardware.ranks} ranks; {cure}."
        )
    if directive.backend != "lsa" and hardware.gin == "none":
        cure = "declare lsa" if reaches_all else "LSA does not reach every rank either"
        return f"The directive says {directive.backend}, but NCCL has no GIN transport on this hardware; {cure}."
    if hardware.left_out.keys() & ({"lsa", "gin", "hybrid"} if directive.backend == "hybrid" else {directive.backend}):
        return f"The directive says {directive.backend}, which does not work on this hardware."
    return None


def missing_feature(source: str, hardware: Hardware) -> str | None:
    """Why this source cannot run here, whatever its directive. One that asks ctx.multimem first is let through."""
    code = _Code(source)
    if "gin" in hardware.left_out and uses_gin(source):
        return "GIN does not work on this hardware."
    if (use := code.find(_MULTIMEM)) and "multimem" in hardware.left_out:
        return f"Multimem does not work on this hardware, but {use}; load from and store to each peer instead."
    if use and not hardware.multimem and not code.find(r"\.\s*multimem\b"):
        return f"NCCL offers no multimem on this hardware, but {use}; load from and store to each peer instead."
    return None


def contradiction(source: str, directive: Directive) -> str | None:
    """Where the code plainly does something else than it declares. What the text leaves open is let through."""
    code = _Code(source)
    checks: tuple[Callable[[_Code, Directive], str | None], ...] = (_backend, _issuer, _placement, _sync_scope)
    for check in checks:
        if found := check(code, directive):
            return f"The code contradicts CUCO_DIRECTIVE({directive}): {found}. Change the code or the directive."
    return None


class _Code:
    def __init__(self, source: str) -> None:
        self.text = code_only(source)
        own_header = re.search(r'#\s*include\s*"(?!cuco_ray/)', code_only(source, keep_strings=True))
        # Such code may communicate in ways that this file does not show.
        self.delegates = bool(own_header or self.find(r"(?<!CUCO_)\bDirective\b"))

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.text)
        return f"line {line_at(self.text, match.start())} uses {match.group().strip('.( ')}" if match else None


def _backend(code: _Code, directive: Directive) -> str | None:
    if not code.find(r"::\s*(?:backend|uses_gin)\b|\.\s*direct\s*\("):
        if directive.backend == "lsa" and (use := code.find(_GIN)):
            return f"{use}, which is GIN"
        if directive.backend == "gin" and (use := code.find(_LSA)):
            return f"{use}, which is LSA"
    if code.delegates:
        return None
    if not code.find(f"{_GIN}|{_LSA}|{_DEVICE_API}") and (use := code.find(_HOST_CALL)):
        return f"{use} from the host, and nothing communicates from the device"
    if directive.backend != "lsa" and not code.find(_GIN):
        return "nothing uses GIN, neither ncclGin nor a Channel<Directive>"
    return None


def _issuer(code: _Code, directive: Directive) -> str | None:
    if code.delegates or directive.backend != "gin":
        return None
    puts = [put.group() for put in re.finditer(r"\.\s*put\s*\([^;]*;", code.text)]
    named = [set(re.findall(r"\bncclCoop(?:Thread|Warp|Cta)\b", put)) for put in puts]
    if named and all(groups and _ISSUERS[directive.issuer] not in groups for groups in named):
        return f"every put is issued by {' or '.join(sorted(set.union(*named)))}"
    return None


def _placement(code: _Code, directive: Directive) -> str | None:
    own_transfers = code.find(rf"\bChannel\b|{_GIN}|{_LSA}|{_DEVICE_API}")
    if directive.placement == "fused" and not own_transfers and (use := code.find(r"\bCollectives\b")):
        return f"{use}, whose transfers start after the producing kernel, not inside it"
    return None


def _sync_scope(code: _Code, directive: Directive) -> str | None:
    if code.delegates or directive.sync_scope != "peer" or code.find(_OTHER_WAIT):
        return None
    use = code.find(_BARRIER)
    return f"{use}, a barrier of a whole team, and nothing waits for a single sender" if use else None
