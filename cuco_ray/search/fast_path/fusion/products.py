"""What the rules on products share: the operands as gemm.cuh takes them, and the loops that its epilogue can run."""

from collections.abc import Iterable
from dataclasses import dataclass

from cuco_ray.codegen.cxx import c_type
from cuco_ray.codegen.domain import ONE, Shape, count
from cuco_ray.codegen.functor import Form
from cuco_ray.model import graph
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing
from cuco_ray.search.fast_path.fusion.scope import Called, Scope
from cuco_ray.search.fast_path.fusion.step import Misfit, Move, Step

TILE_ROWS = 128


@dataclass(frozen=True)
class Product:
    at: int
    a: graph.View
    b: graph.View
    out: graph.View
    batch: Size
    m: Size  # of one matrix
    n: Size
    k: Size
    layout: str
    dtype: str  # of the operands

    @property
    def shape(self) -> tuple[Size, Size]:
        return self.batch * self.m, self.n

    def multiples(self, shares: Size | int = 1) -> list[tuple[Size, Size]]:
        """Each size, with what must divide it."""
        rows, eight = Size.of(shares) * (8 if self.layout == "tn" else 1), Size.of(8)
        found = [(self.n, eight), (self.m, rows), *[(self.k, eight)] * (self.layout != "tn")]
        found += [(Size.parse(view.offset), eight) for view in (self.a, self.b) if view.offset != "0"]
        return [(size, divisor) for size, divisor in found if divisor != 1]


@dataclass(frozen=True)
class Epilogue:
    """A loop over a tile's indices, which is given the elements of `given`."""

    at: int | None  # None for a plain copy
    loop: graph.Loop
    given: str
    returned: str = ""  # it leaves this buffer's elements in the tile

    @property
    def nodes(self) -> set[int]:
        return set() if self.at is None else {self.at}

    def called(self, scope: Scope, dtype: str, striped: str = "") -> Called:
        """`dtype` is the tile's. The buffer `striped` lies on all ranks."""
        lanes, types = 16 // ITEM_SIZES[dtype], {striped: scope.striped(striped)} if striped else {}
        form = Form(lanes, split=True, quick=True, given=self.given, returned=self.returned, values=dtype, types=types)
        called = scope.functor(self.loop, form, {striped: "striped"})
        for size in sorted(called.functor.needs, key=str):
            scope.need(size, lanes)
        scope.include("gemm_loops.cuh")
        return called


@dataclass(frozen=True)
class Feed:
    """A product whose result is sent, perhaps by way of a loop."""

    product: Product
    between: Epilogue | None
    dtype: str  # of a tile

    @property
    def nodes(self) -> set[int]:
        return {self.product.at} | (self.between.nodes if self.between else set())

    @property
    def in_place(self) -> bool:
        """Whether each element is sent from where it lies in the product."""
        return not self.between or bool(self.between.returned)


def product_at(step: Step, at: int) -> Product:
    node, equal = step.nodes[at], step.domain.equal
    assert isinstance(node, graph.Product)
    (a, b), (out,) = node.inputs, node.outputs
    (batch, m, k), n = indexing.sizes(a.shape), Size.parse(b.shape[2])
    if step.dtype(a) not in ("bfloat16", "float16") or step.dtype(out) not in (step.dtype(a), "float32"):
        raise Misfit(f"the product is in {step.dtype(a)}, and the GEMM part takes bfloat16 or float16")
    if step.differs(*a.shape, *b.shape):
        raise Misfit("the product's size differs between ranks")

    def lies(view: graph.View, *wanted: Size) -> bool:
        found = zip(indexing.sizes(view.shape), indexing.sizes(view.strides), wanted, strict=True)
        return all(equal(extent, 1) or equal(stride, dense) for extent, stride, dense in found)

    forms = {
        "nt": lies(a, m * k, k, ONE) and lies(b, n * k, ONE, k),
        "nn": lies(a, m * k, k, ONE) and lies(b, n * k, n, ONE),
        "tn": lies(a, m * k, ONE, m) and lies(b, n * k, n, ONE) and equal(batch, 1),
    }
    layout = next((name for name, holds in forms.items() if holds), None)
    if not layout or not lies(out, m * n, n, ONE):
        raise Misfit("a matrix of the product has gaps between its rows, or both are transposed")
    return Product(at, a, b, out, ONE if equal(batch, 1) else batch, m, n, k, layout, step.dtype(a))


def require_multiples(step: Step, multiples: Iterable[tuple[Size, Size]]) -> None:
    """At the size that is timed. Any other that falls short is left to the plain lowering when the step runs."""
    for size, divisor in multiples:
        value, by = step.domain.typical(size), step.domain.typical(divisor)
        if value % by:
            raise Misfit(f"the GEMM part needs {size} to be a multiple of {by}, and it is {value}")


def fed_by(step: Step, at: int) -> int | None:
    """The product that the exchange sends, at once or through one element-wise loop."""
    for buffer in sorted(step.reads[at]):
        if (writer := step.writer(at, buffer)) is None:
            continue
        if isinstance(node := step.nodes[writer], graph.Product):
            return writer
        if isinstance(node, graph.Loop) and not node.row_wise:
            earlier = [found for name in step.reads[writer] if (found := step.writer(writer, name)) is not None]
            if products := [found for found in earlier if isinstance(step.nodes[found], graph.Product)]:
                return max(products)
    return None


def feed(step: Step, product: Product, at: int, move: Move) -> Feed:
    domain, writer, result = step.domain, step.writer(at, move.send.buffer), product.out.buffer
    assert writer is not None
    if not domain.equal(count(product.shape), move.sent):
        raise Misfit("what is sent is not the whole product")
    if step.readers(writer, move.send.buffer) != [at] or (
        writer != product.at and step.readers(product.at, result) != [writer]
    ):
        raise Misfit("the product is also used elsewhere")
    if writer == product.at:
        if not domain.equal(Size.parse(product.out.offset), Size.parse(move.send.offset)):
            raise Misfit("what is sent is not the whole product")
        return Feed(product, None, step.dtype(product.out))

    between = _epilogue(step, writer, product.out, product.shape)
    if not between or not step.is_whole(move.send, move.sent) or not step.fills(writer, move.send.buffer):
        raise Misfit("the work between the product and the collective is not element by element")
    sent, dtype = step.alias(move.send.buffer), step.dtype(move.send)
    loop = indexing.renamed(between.loop, stored={move.send.buffer: sent})
    straight = domain.equal(indexing.grains(loop, domain, indexing.stores(loop, sent)[0], move.sent), move.sent)
    if straight and dtype in (step.dtype(product.out), "float32"):
        return Feed(product, Epilogue(writer, loop, between.given, sent), dtype)
    return Feed(product, between, step.dtype(product.out))


def _epilogue(step: Step, at: int, view: graph.View, shape: Shape) -> Epilogue | None:
    node = step.nodes[at]
    if not isinstance(node, graph.Loop) or not step.is_whole(view, count(shape)):
        return None
    if any(store.adds and store.buffer == view.buffer for store in node.stores):
        return None
    loop, given = indexing.over(node, step.domain, view.buffer, shape), step.alias(view.buffer)
    return Epilogue(at, indexing.renamed(loop, loaded={view.buffer: given}), given) if loop else None


def only_reader(step: Step, at: int, view: graph.View, nodes: set[int]) -> int | None:
    """The one loop that uses what the node at `at` leaves there, if it can join `nodes`."""
    readers = step.readers(at, view.buffer) or []
    fits = len(readers) == 1 and isinstance(step.nodes[readers[0]], graph.Loop) and step.fills(at, view.buffer)
    return readers[0] if fits and step.can_join({*nodes, *readers}) else None


def consumer(step: Step, at: int, view: graph.View, shape: Shape, nodes: set[int]) -> Epilogue | None:
    """The loop that takes the result of the node at `at`, if the epilogue of `nodes` can run it."""
    reader = only_reader(step, at, view, nodes)
    found = None if reader is None else _epilogue(step, reader, view, shape)
    if found is None:
        return None
    # Tiles finish in any order, so it must keep away from what the rest of the kernel uses.
    reads = set().union(*(step.reads[node] for node in nodes)) - {view.buffer}
    writes = set().union(*(step.writes[node] for node in nodes)) - {view.buffer}
    return None if found.loop.writes & (reads | writes) or found.loop.reads & writes else found


def stored(step: Step, view: graph.View, shape: Shape) -> Epilogue:
    given = step.alias(view.buffer)
    return Epilogue(
        None, indexing.copying(step.domain, given, view.buffer, step.dtype(view), shape, view.offset), given
    )


def require_together(step: Step, fed: Feed, at: int, move: Move) -> None:
    if not step.can_join({*fed.nodes, at}):
        raise Misfit("other work has to run between the product and the collective")
    operands, loop = {fed.product.a.buffer, fed.product.b.buffer}, fed.between and fed.between.loop
    early = (loop.reads | loop.writes) - {move.send.buffer} if loop else set()
    overwrites = move.recv.buffer in operands | early or (loop and move.recv.buffer in loop.reads)
    if overwrites or (loop and loop.writes & operands):
        raise Misfit("the result overwrites what the product still reads")


def gemm(
    scope: Scope, product: Product, dtype: str, *, pace: int | None = None, pairs: bool = True, band: int = 8
) -> dict[str, str]:
    """What gemm.cuh.j2 needs. `dtype` is the tile's."""
    scope.include("gemm.cuh")
    scope.agree(*product.shape, product.k, product.layout, product.dtype, dtype)
    over_lsa = scope.step.backend == "lsa"
    few_rows = scope.step.domain.typical(product.m) <= TILE_ROWS // 2
    widths = (0, 128, 160, 176, 208, 256) if product.layout == "nt" else (0, 128, 192, 256)
    tuning = {
        "tile_n": scope.knob("tile_n", 0, widths, "0: whichever fills the last wave best"),
        "band": scope.knob("band", band if over_lsa else 4, (1, 2, 4, 8, 16)),
    }
    if pace is not None:
        tuning["pace"] = scope.knob("pace", pace, (0, 40, 70), "percent of a tile's time that its stores may take")
    return {
        "operand": c_type(product.dtype),
        "layout": product.layout,
        "result": c_type(dtype),
        "tile_m": scope.knob("tile_m", TILE_ROWS // 2 if few_rows else TILE_ROWS, (TILE_ROWS // 2, TILE_ROWS)),
        "cluster": scope.knob("cluster", 0, (0, 1, 2), "0: whichever suits the size") if pairs else "1",
        "tuning": ", ".join(f".{field} = {knob}" for field, knob in tuning.items()),
    }
