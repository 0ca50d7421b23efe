"""Collectives, sends and receives. The tracer has written uneven exchanges as sends and receives."""

import functools
from collections.abc import Sequence
from typing import Any

from cuco_ray.codegen.domain import ONE, count
from cuco_ray.frontends.torch.lowering.builder import Builder, Out, Tensor, lowers
from cuco_ray.frontends.torch.lowering.layouts import concatenate
from cuco_ray.judge.pytorch.faults import Unsupported
from cuco_ray.model import graph
from cuco_ray.model.size import Size

_RANKS = Size.of("ranks")


def _sent(b: Builder, tensors: Sequence[Tensor]) -> graph.View | None:
    if not tensors:
        return None
    first = tensors[0]
    if len(tensors) > 1:
        shape = (ONE, *first.shape)
        whole = Out(first.dtype, (Size.of(len(tensors)), *first.shape))
        first = concatenate(b, whole, [b.reshape(x, shape) for x in tensors])
    return b.dense(first, [count(first.shape)])


def _receive(b: Builder, tensors: Sequence[Tensor], add: Any) -> None:
    """Calls add(view) with the memory that then holds `tensors`."""
    if not tensors:
        return add(None)
    first, cell = tensors[0], tensors[0].cell
    length = count(first.shape)
    layout = b.strides(b.domain.flat(first.index, cell.shape), first.shape)
    lies_dense = len(tensors) == 1 and first.dtype == cell.dtype and layout and b.is_dense(first.shape, layout[0])
    if layout and lies_dense and not b.is_whole(first):
        return add(b.whole(b.writable(cell), [length], layout[1]))
    shape = (Size.of(len(tensors)), *first.shape) if len(tensors) > 1 else first.shape
    buffer = b.buffer(Out(first.dtype, shape), cell.name)
    add(b.whole(buffer, [count(shape)]))
    for number, x in enumerate(tensors):
        b.write(x, b.terms.load(buffer, x.dtype, b.position(x.shape) + length * number))
    return None


def _collective(
    op: Any, b: Builder, out: Any, inputs: Any, outputs: Any, reduction: Any, peer: Any, background: bool
) -> None:
    some = (inputs or outputs)[0]
    if reduction and some.dtype in ("int16", "uint16"):
        raise Unsupported(f"reduces {some.dtype}, which NCCL cannot. Convert it to int32.")
    if reduction and some.dtype == "bool":
        reduction = "min" if reduction in ("prod", "min") else "max"
    one_share = outputs if op in ("reduce_scatter", "scatter") else inputs
    length = count(one_share[0].shape)
    length = length / _RANKS if op == "all_to_all" and len(inputs) == 1 else length

    def add(send: graph.View | None, recv: graph.View | None) -> None:
        root = str(peer) if op in ("broadcast", "reduce", "gather", "scatter") else ""
        transfer = graph.Transfer(op=op, send=send, recv=recv, count=str(length), reduction=reduction, peer=root)
        b.add(graph.Exchange(transfers=(transfer,), background=background, lines=b.lines))

    b.open_messages = None
    if op == "reduce":  # only the root's tensor changes
        buffer = b.copy(b.read(some), some.shape, some.cell.name)
        add(*[b.whole(buffer, [length])] * 2)
        b.write(some, b.loaded(buffer))
    else:
        _receive(b, outputs, functools.partial(add, _sent(b, inputs)))


for _op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter"):
    lowers(f"dist.{_op}")(functools.partial(_collective, _op))


def _message(b: Builder, transfer: graph.Transfer) -> None:
    """Messages join one group until what it receives is used. NCCL would hang on a ring of lone sends."""
    group = b.open_messages
    if group and transfer.send and transfer.send.buffer in group.writes:
        group = None
    if group:
        b.nodes = [node for node in b.nodes if node is not group]
    transfers, lines = (group.transfers, group.lines) if group else ((), ())
    b.open_messages = graph.Exchange(
        transfers=(*transfers, transfer), background=True, lines=tuple(sorted({*lines, *b.lines}))
    )
    b.nodes.append(b.open_messages)
    b.messages_awaited = False


@lowers("dist.send")
def _send(b: Builder, out: Any, x: Tensor, peer: Any) -> None:
    _message(b, graph.Transfer(op="send", send=_sent(b, [x]), recv=None, count=str(count(x.shape)), peer=str(peer)))


@lowers("dist.recv")
def _recv(b: Builder, out: Out, peer: Any) -> Tensor:
    """The tracer copies the result into the user's tensor where the receive is awaited."""
    buffer, length = b.buffer(out, "received"), count(out.shape)
    view = b.whole(buffer, [length])
    _message(b, graph.Transfer(op="recv", send=None, recv=view, count=str(length), peer=str(peer)))
    return b.over(buffer, out.shape)


@lowers("dist.wait")
def _wait(b: Builder, out: Any, received: bool) -> None:
    if received:
        b.open_messages = None
    b.messages_awaited = True
