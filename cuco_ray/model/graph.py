"""The step graph: what a step does, as plain data for rules to match and emitters to turn into CUDA.

Sizes and indices are expressions in the language of `expression`, over the dimensions, `rank` and `ranks`. `Size`
computes with them. Every buffer is dense and row-major, so a layout is an index map: the strides of a View, or the
index of a load or a store.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from cuco_ray.model import expression
from cuco_ray.model.base import Record


class Buffer(Record):
    dtype: str
    shape: tuple[str, ...]


class View(Record):
    """The element at (a, b, ...) is buffer[offset + a * strides[0] + b * strides[1] + ...]."""

    buffer: str
    shape: tuple[str, ...]
    strides: tuple[str, ...]
    offset: str = "0"


class Term(Record):
    """One value of a loop's body. `args` are the positions of the earlier terms that it uses.

    const   `text` is a number, or arithmetic on the dimensions as C writes it
    size    `text` is an expression
    load    buffer[text]. It gives 0, and reads nothing, unless all of `masks` hold
    reduce  args[0] over the loop's last axis, by `text`: sum, prod, max or min
    cast    args[0], rounded to `dtype`

    Any other op is element-wise, and floats narrower than 32 bits are only moved and cast. An expression may use the
    loop's axes, and `_t5` for the value of term 5: that is indexing by data.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    text: str = ""
    buffer: str = ""
    masks: tuple[str, ...] = ()


class Store(Record):
    """buffer[index] = the term `value`."""

    buffer: str
    index: str
    value: int
    adds: bool = False  # to what is there, atomically
    per_row: bool = False  # once for each row, not for each element


class _Node(Record):
    lines: tuple[int, ...] = ()  # of the user's file


class Loop(_Node):
    """Element-wise work, a change of layout or indexing, over axes named _0, _1 and so on.

    With a `reduce` term it is row-wise: the last axis runs along a row, and the others count the rows.
    """

    kind: Literal["loop"] = "loop"
    extents: tuple[str, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]

    @property
    def row_wise(self) -> bool:
        return any(term.op == "reduce" for term in self.terms)

    @property
    def reads(self) -> set[str]:
        return {term.buffer for term in self.terms if term.buffer} | {s.buffer for s in self.stores if s.adds}

    @property
    def writes(self) -> set[str]:
        return {store.buffer for store in self.stores}


class _OnViews(_Node):
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def reads(self) -> set[str]:
        return {view.buffer for view in self.inputs}

    @property
    def writes(self) -> set[str]:
        return {view.buffer for view in self.outputs}


class Product(_OnViews):
    """outputs[0][batch, m, n] = inputs[0][batch, m, k] times inputs[1][batch, k, n]."""

    kind: Literal["product"] = "product"


class Attention(_OnViews):
    """softmax(q k^T * scale) v. The inputs are q, k and v, and all views are [batch, heads, length, dim]."""

    kind: Literal["attention"] = "attention"
    causal: bool = False
    scale: str = ""  # as a const term's text; 1 / sqrt(dim) if empty


class Scan(_OnViews):
    """Running sums or products along the last axis of dense [rows, length] views."""

    kind: Literal["scan"] = "scan"
    by: Literal["sum", "prod"] = "sum"


class Sort(_OnViews):
    """The first values of each row in stable order, and their positions: [rows, length] gives two of [rows, kept]."""

    kind: Literal["sort"] = "sort"
    descending: bool = False


class Opaque(_OnViews):
    """A kernel of which only the buffers are known."""

    kind: Literal["opaque"] = "opaque"
    name: str


Collective = Literal[
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
]


class Transfer(Record):
    """One call of NCCL, on views that are dense and have one axis. `count` means what it does there."""

    op: Collective
    send: View | None
    recv: View | None
    count: str
    reduction: Literal["", "sum", "prod", "max", "min", "avg"] = ""
    peer: str = ""  # or the root


class Exchange(_Node):
    """One collective, or sends and receives that make progress together."""

    kind: Literal["exchange"] = "exchange"
    transfers: tuple[Transfer, ...]
    background: bool = False  # the user's code lets it run beside the work that follows

    @property
    def reads(self) -> set[str]:
        return {transfer.send.buffer for transfer in self.transfers if transfer.send}

    @property
    def writes(self) -> set[str]:
        return {transfer.recv.buffer for transfer in self.transfers if transfer.recv}


Node = Annotated[Loop | Product | Attention | Scan | Sort | Exchange | Opaque, Field(discriminator="kind")]


class Variant(Record):
    """What some ranks do, in order. A buffer is the workload's tensor of that name, or else a temporary."""

    when: str = "1"  # a condition over the dimensions, `rank` and `ranks`
    buffers: dict[str, Buffer]
    nodes: tuple[Node, ...]


class StepGraph(Record):
    variants: tuple[Variant, ...]  # several, if the code branches on the rank or loops over the ranks

    def variant(self, names: Mapping[str, int]) -> Variant:
        """The first whose condition holds. `names` has the dimensions, `rank` and `ranks`."""
        return next(variant for variant in self.variants if expression.evaluate(variant.when, names))
