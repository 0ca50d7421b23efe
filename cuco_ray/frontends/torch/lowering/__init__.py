"""From one rank's operations, with symbolic sizes, to its variant of the step graph."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cuco_ray.codegen.domain import Domain
from cuco_ray.frontends.torch.lowering import collectives, elementwise, indexing, layouts, products, reductions
from cuco_ray.frontends.torch.lowering.builder import LOWERINGS, Builder, Loop, Out, Store, Tensor
from cuco_ray.frontends.torch.lowering.schedule import Scheduler
from cuco_ray.frontends.torch.operations import Operation, Ref, Unlowered
from cuco_ray.judge.pytorch.faults import Unsupported
from cuco_ray.judge.pytorch.nested import mapped
from cuco_ray.model import graph
from cuco_ray.model.size import Atom, Size

__all__ = ["LOWERINGS", "collectives", "elementwise", "indexing", "layouts", "lower", "products", "reductions"]


def lower(
    operations: Sequence[Operation], domain: Domain, when: str, tensors: Collection[str], variables: Mapping[int, str]
) -> graph.Variant:
    """`tensors` are the workload's, and `variables` gives the name that each line assigns. Raises Unlowered."""
    b = Builder(domain, tuple(tensors))
    results: list[Sequence[Tensor]] = []
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    for operation in operations:
        b.terms.line, b.naming = operation.line, variables.get(operation.line, "temp")
        outs = [Out(dtype, tuple(map(Size.of, shape))) for dtype, shape in operation.outs]
        args, options = mapped(lambda ref: results[ref.operation][ref.out], (operation.args, operation.options), Ref)
        made: Any = None
        if operation.name == "input":
            b.buffers[args[0]], b.naming = outs[0], args[0]
            made = inputs[args[0]] = b.over(args[0], outs[0].shape)
        elif operation.name == "output":
            outputs[args[0]] = args[1]
        else:
            try:
                made = LOWERINGS[operation.name](b, outs[0] if len(outs) == 1 else outs, *args, **options)
            except Unsupported as error:
                raise Unlowered(operation.line, str(error)) from None
            except (TypeError, IndexError) as error:  # such as an axis that follows a dimension
                problem = f"uses {operation.name} in a form that is not lowered. Write it with other operations."
                raise Unlowered(operation.line, problem) from error
        results.append([made] if isinstance(made, Tensor) else made or [])

    # Every output is computed before any input is overwritten.
    b.terms.line = 0
    copies = {name: b.copy(b.read(x), x.shape, name) for name, x in outputs.items()}
    for name, x in outputs.items():
        b.buffers[name] = Out(x.dtype, x.shape)
        b.loop(x.shape, Store(name, b.position(x.shape), b.loaded(copies[name])))
    nodes = tuple(_finished(node) if isinstance(node, Loop) else node for node in Scheduler(b, inputs, outputs).run())
    used = {name for node in nodes for name in node.reads | node.writes}
    buffers = {
        name: graph.Buffer(dtype=out.dtype, shape=tuple(map(str, out.shape)))
        for name, out in b.buffers.items()
        if name in used
    }
    return graph.Variant(when=when, buffers=buffers, nodes=nodes)


def _finished(loop: Loop) -> graph.Loop:
    numbers = {term: number for number, term in enumerate(loop.terms)}
    table = loop.stores[0].value.terms

    def spell(atom: Atom) -> str | None:
        return f"_t{numbers[term]}" if atom.op == "index" and (term := table.behind(atom)) else None

    terms = tuple(
        graph.Term(
            op=term.op,
            dtype=term.dtype,
            args=tuple(numbers[arg] for arg in term.args),
            text=term.size.text(spell) if term.size else term.text,
            buffer=term.text if term.op == "load" else "",
            masks=tuple(mask.text(spell) for mask in term.masks),
        )
        for term in numbers
    )
    stores = tuple(
        graph.Store(buffer=s.buffer, index=s.index.text(spell), value=numbers[s.value], adds=s.adds, per_row=s.per_row)
        for s in loop.stores
    )
    lines = {term.line for term in numbers if term.size is None and term.args} or loop.lines
    return graph.Loop(
        extents=tuple(map(str, loop.extents)), terms=terms, stores=stores, lines=tuple(sorted(lines - {0}))
    )
