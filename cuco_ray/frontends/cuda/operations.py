"""NCCL's host calls that move data, and the method of `Collectives` that stands in for each."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Operation:
    parameters: tuple[str, ...]  # `data` is both sent and received; a root counts as the `peer`
    method: str | None
    alike: tuple[str, ...] = ()  # the buffers that peers reach directly only if all ranks pass the same offset
    per_rank: tuple[str, ...] = ()  # the buffers that hold `count` elements for every rank
    at_root: str = ""  # the buffer that only the root uses
    is_shared: bool = False  # every rank receives the same bits


def _operation(
    parameters: str,
    method: str | None,
    alike: str = "",
    per_rank: str = "",
    at_root: str = "",
    *,
    is_shared: bool = False,
) -> Operation:
    names = (*parameters.split(), "comm", "stream")
    return Operation(names, method, tuple(alike.split()), tuple(per_rank.split()), at_root, is_shared)


_COLLECTIVES = {
    "ncclAllGather": _operation("send recv count dtype", "all_gather", "recv", "recv", is_shared=True),
    "ncclAllReduce": _operation("send recv count dtype reduction", "all_reduce", "send recv", is_shared=True),
    "ncclReduceScatter": _operation("send recv count dtype reduction", "reduce_scatter", "send", "send"),
    "ncclAlltoAll": _operation("send recv count dtype", "all_to_all", "recv", "send recv"),
    "ncclBroadcast": _operation("send recv count dtype peer", "broadcast", "recv", at_root="send", is_shared=True),
    "ncclReduce": _operation("send recv count dtype reduction peer", "reduce", "send", at_root="recv"),
    "ncclGather": _operation("send recv count dtype peer", "gather", per_rank="recv", at_root="recv"),
    "ncclScatter": _operation("send recv count dtype peer", "scatter", per_rank="send", at_root="send"),
}

OPERATIONS = {
    **_COLLECTIVES,
    **{f"{name}Config": replace(op, parameters=(*op.parameters, "config")) for name, op in _COLLECTIVES.items()},
    "ncclBcast": _operation("data count dtype peer", "broadcast", "recv", at_root="send", is_shared=True),
    "ncclSend": _operation("send count dtype peer", "send"),
    "ncclRecv": _operation("recv count dtype peer", "recv"),
    "ncclPutSignal": _operation("send count dtype peer recv offset signal context flags", None),
}

GROUP_METHODS = {"ncclGroupStart": "group_start", "ncclGroupEnd": "group_end"}
