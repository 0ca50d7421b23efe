"""NCCL's host calls that move data, and the method of `Collectives` that stands in for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Operation:
    parameters: tuple[str, ...]  # `data` is both sent and received; a root counts as the `peer`
    method: str | None
    alike: tuple[str, ...] = ()  # the buffers that peers reach directly only if all ranks pass the same offset


def _operation(parameters: str, method: str | None, alike: str = "") -> Operation:
    return Operation((*parameters.split(), "comm", "stream"), method, tuple(alike.split()))


_COLLECTIVES = {
    "ncclAllGather": _operation("send recv count dtype", "all_gather", "recv"),
    "ncclAllReduce": _operation("send recv count dtype reduction", "all_reduce", "send recv"),
    "ncclReduceScatter": _operation("send recv count dtype reduction", "reduce_scatter", "send"),
    "ncclAlltoAll": _operation("send recv count dtype", "all_to_all", "recv"),
    "ncclBroadcast": _operation("send recv count dtype peer", "broadcast", "recv"),
    "ncclReduce": _operation("send recv count dtype reduction peer", "reduce", "send"),
    "ncclGather": _operation("send recv count dtype peer", "gather"),
    "ncclScatter": _operation("send recv count dtype peer", "scatter"),
}

OPERATIONS = {
    **_COLLECTIVES,
    **{
        f"{name}Config": Operation((*op.parameters, "config"), op.method, op.alike) for name, op in _COLLECTIVES.items()
    },
    "ncclBcast": _operation("data count dtype peer", "broadcast", "recv"),
    "ncclSend": _operation("send count dtype peer", "send"),
    "ncclRecv": _operation("recv count dtype peer", "recv"),
    "ncclPutSignal": _operation("send count dtype peer recv offset signal context flags", None),
}

GROUP_METHODS = {"ncclGroupStart": "group_start", "ncclGroupEnd": "group_end"}
