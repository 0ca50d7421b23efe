"""The same loop over other axes, and what its indices say about the elements that it touches."""

from collections.abc import Mapping, Sequence, Set

from cuco_ray.codegen.domain import Domain, Shape, count
from cuco_ray.model.graph import Loop, Store, Term
from cuco_ray.model.size import Atom, Size


def sizes(texts: Sequence[str]) -> tuple[Size, ...]:
    return tuple(map(Size.parse, texts))


def axes(shape: Shape) -> tuple[Size, ...]:
    return tuple(Size.index(f"_{axis}", extent) for axis, extent in enumerate(shape))


def outer(loop: Loop) -> tuple[Size, ...]:
    """Its extents, less that of a row."""
    return sizes(loop.extents[: len(loop.extents) - loop.row_wise])


def parsed(loop: Loop, text: str) -> Size:
    data = {f"_t{at}": Size.index(f"_t{at}", Size.of(1 << 31)) for at in range(len(loop.terms)) if "_t" in text}
    return Size.parse(text, {f"_{at}": axis for at, axis in enumerate(axes(sizes(loop.extents)))} | data)


def loads(loop: Loop, buffer: str) -> list[Size]:
    return [parsed(loop, term.text) for term in loop.terms if term.buffer == buffer]


def stores(loop: Loop, buffer: str) -> list[Size]:
    return [parsed(loop, store.index) for store in loop.stores if store.buffer == buffer]


def reindexed(loop: Loop, domain: Domain, extents: Shape, index: Shape) -> Loop:
    """`index` gives the old axes in terms of the new."""

    def replace(atom: Atom) -> Size:
        return Size.of(atom) if atom.name.startswith("_t") else index[int(atom.name[1:])]

    def new(text: str) -> str:
        return str(domain.substitute(parsed(loop, text), replace))

    terms = tuple(
        term.model_copy(update={"text": new(term.text), "masks": tuple(map(new, term.masks))})
        if term.op in ("load", "size")
        else term
        for term in loop.terms
    )
    written = tuple(store.model_copy(update={"index": new(store.index)}) for store in loop.stores)
    return loop.model_copy(update={"extents": tuple(map(str, extents)), "terms": terms, "stores": written})


def stride_order(loop: Loop, domain: Domain, index: Size) -> list[int]:
    """The outer axes, in the order in which `index` would run through memory."""
    strides = index.linear()
    steps = [domain.typical(strides[axis]) if axis in strides else 0 for axis in axes(outer(loop))]
    return sorted(range(len(steps)), key=lambda axis: -steps[axis])


def permuted(loop: Loop, domain: Domain, order: Sequence[int]) -> Loop:
    if list(order) == sorted(order):
        return loop
    order = [*order, *range(len(order), len(loop.extents))]
    extents = [Size.parse(loop.extents[axis]) for axis in order]
    return reindexed(loop, domain, extents, [axes(extents)[order.index(axis)] for axis in range(len(order))])


def grains(loop: Loop, domain: Domain, index: Size, elements: Size) -> Size:
    """Into how many equal parts loop and buffer can be cut, so that each part of the one keeps to that of the other."""
    extents = outer(loop)
    for length in range(len(extents), 0, -1):
        parts = count(extents[:length])
        if (width := domain.quotient(elements, parts)) is not None:
            rest = index - domain.flat(axes(extents)[:length], extents[:length]) * width
            if domain.at_most(0, rest) and domain.at_most(rest + 1, width):
                return parts
    return Size.of(1)


def covers(loop: Loop, domain: Domain, index: Size, elements: Size, *, per_row: bool = False) -> bool:
    """Whether `index` meets every element of a buffer just once."""
    extents = outer(loop) if per_row else sizes(loop.extents)
    strides = index.linear()
    moving = [(axis, extent) for axis, extent in zip(axes(extents), extents, strict=True) if axis in strides]
    # The typical size may leave two strides equal, and then the shorter axis is the inner one.
    moving.sort(key=lambda each: (-domain.typical(strides[each[0]]), -domain.typical(each[1])))
    rest = index - domain.flat([axis for axis, _ in moving], [extent for _, extent in moving])
    whole = domain.equal(count(extents), elements) and domain.equal(count([n for _, n in moving]), elements)
    return whole and domain.vanishes(rest)


def over(loop: Loop, domain: Domain, buffer: str, shape: Shape) -> Loop | None:
    """With the axes of `shape` as its own, if it is element-wise and loads each element of that buffer once."""
    found = {(term.text, term.masks) for term in loop.terms if term.buffer == buffer}
    if loop.row_wise or len(found) != 1 or next(iter(found))[1]:
        return None
    if not covers(loop, domain, index := loads(loop, buffer)[0], count(shape)):
        return None
    loop = permuted(loop, domain, stride_order(loop, domain, index))
    return reindexed(loop, domain, shape, domain.reshaped(axes(shape), shape, sizes(loop.extents)))


def renamed(
    loop: Loop,
    *,
    loaded: Mapping[str, str] | None = None,
    stored: Mapping[str, str] | None = None,
    only: Set[str] = frozenset(),
) -> Loop:
    """`only` limits it to the loads with these indices."""
    names = [(loaded or {}).get(t.buffer, t.buffer) if not only or t.text in only else t.buffer for t in loop.terms]
    terms = tuple(term.model_copy(update={"buffer": name}) for term, name in zip(loop.terms, names, strict=True))
    written = tuple(s.model_copy(update={"buffer": (stored or {}).get(s.buffer, s.buffer)}) for s in loop.stores)
    return loop.model_copy(update={"terms": terms, "stores": written})


def copying(domain: Domain, source: str, target: str, dtype: str, shape: Shape, offset: str = "0") -> Loop:
    """`offset` is the target's."""
    position = domain.flat(axes(shape), shape)
    return Loop(
        extents=tuple(map(str, shape)),
        terms=(Term(op="load", dtype=dtype, text=str(position), buffer=source),),
        stores=(Store(buffer=target, index=str(position + Size.parse(offset)), value=0),),
    )
