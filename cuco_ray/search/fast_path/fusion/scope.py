"""What a fusion's CUDA may name, and what it has asked for: pointers, functors, knobs and conditions on the sizes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from cuco_ray import templating
from cuco_ray.codegen.cxx import Names, c_type, on_host
from cuco_ray.codegen.functor import Form, Functor, functor
from cuco_ray.model import graph
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion.step import Fusion, Step

TEMPLATES = templating.environment(Path(__file__).parent / "templates")

# What the templates call their own things.
_OWN = """Sizes Part Gemm Summing Gather Swap Channel Buffer Striped Divisor Pass Cells Whole Mail Relay Piece Wide
Loaded OnTile RelayShape run fits refresh gemm sum gather swap channel round relay shape loaded values staged striped
mine counters divides piece share loop fused relay_pieces multiply_and_sum multiply_and_swap multiply_and_deal
multiply_and_gather gather_and_multiply multiply_and_send Stream stream sends fetch Streaming StreamingIf
Held open_mail multiply_and_finish"""


@dataclass(frozen=True)
class Knob:
    name: str
    value: int
    choices: tuple[int, ...]
    note: str = ""


@dataclass(frozen=True)
class Called:
    """A functor's struct, and the host expression that makes one."""

    struct: str
    made: str
    functor: Functor
    fields: Mapping[str, str]  # by buffer


@dataclass(frozen=True)
class Parameter:
    buffer: str
    name: str
    type: str
    is_window: bool


@dataclass(frozen=True)
class Region:
    """A fusion, written: the body of a namespace with a struct `Part`, whose run() takes `parameters`."""

    fusion: Fusion
    name: str
    body: str
    parameters: tuple[Parameter, ...]
    knobs: tuple[Knob, ...]
    includes: tuple[str, ...]
    falls_back: bool  # at some listed size, fits() is false
    protocol: tuple[object, ...]  # all that its like on a peer must share


def dimension_names(dims: Iterable[str]) -> dict[str, str]:
    names = Names(_OWN.split())
    return {name: names.new(name) for name in dims}


class Scope:
    def __init__(self, step: Step, dims: Mapping[str, str], name: str) -> None:
        self.step, self.dims, self.name = step, dims, name
        self.names = Names([*_OWN.split(), *dims.values()])
        self._identifiers: dict[str, str] = {}
        self._pointers: dict[str, bool] = {}  # by buffer: whether it is written
        self._windows: dict[str, str] = {}
        self._structs: dict[str, tuple[str, str]] = {}  # by pattern: name and members
        self._knobs: dict[str, Knob] = {}
        self._needs: dict[tuple[Size, Size], None] = {}
        self._agreed: list[object] = []
        self._includes = {"relay_spans.cuh": None}

    def host(self, size: Size | str) -> str:
        return on_host(size, self.dims)

    def type(self, view: graph.View) -> str:
        return c_type(self.step.dtype(view))

    def striped(self, buffer: str) -> str:
        return f"Striped<{c_type(self.step.buffers[buffer].dtype)}>"

    def identifier(self, buffer: str) -> str:
        if buffer not in self._identifiers:
            self._identifiers[buffer] = self.names.new(buffer.lstrip("&"))
        return self._identifiers[buffer]

    def pointer(self, place: graph.View | str, *, written: bool = False) -> str:
        buffer = place if isinstance(place, str) else place.buffer
        self._pointers[buffer] = written or self._pointers.get(buffer, False)
        return self._moved(self.identifier(buffer), place)

    def window(self, view: graph.View) -> str:
        """As a Buffer."""
        is_tensor = view.buffer in self.step.tensors
        self.agree(view.buffer if is_tensor else self.step.buffers[view.buffer], view.offset)
        if view.buffer not in self._windows:
            self._windows[view.buffer] = self.names.new(f"{view.buffer}_window")
        return self._moved(self._windows[view.buffer], view)

    def _moved(self, name: str, place: graph.View | str) -> str:
        return name if isinstance(place, str) or place.offset == "0" else f"({name} + ({self.host(place.offset)}))"

    def functor(self, loop: graph.Loop, form: Form, given: Mapping[str, str] | None = None) -> Called:
        """`given` has the host expressions of those fields that are no pointer to their buffer."""
        fields = {name: self.identifier(name) for name in sorted(loop.reads | loop.writes)}
        made = functor(loop, self.step.buffers, self.step.domain, self.dims, fields, form)
        # Fields are assigned by name, so two functors share a struct only if they are the same to the letter.
        struct, _ = self._structs.setdefault(made.members, (f"Loop{len(self._structs) + 1}", made.members))
        pointers = [(given or {}).get(name) or self.pointer(name, written=name in loop.writes) for name in made.buffers]
        return Called(struct, f"{struct}({', '.join([*pointers, *made.sizes])})", made, fields)

    def knob(self, name: str, value: int, choices: Iterable[int], note: str = "") -> str:
        self._knobs[name] = Knob(f"{self.name}_{name}", value, tuple(choices), note)
        return self._knobs[name].name

    def need(self, size: Size, divisor: Size | int) -> str:
        """The part runs only where this divides. Templates call it too, so it gives nothing to print."""
        if size.number is None or Size.of(divisor).number is None:
            self._needs[size, Size.of(divisor)] = None
        return ""

    def agree(self, *facts: object) -> None:
        """On these rests what the ranks expect of each other."""
        self._agreed += facts

    def include(self, header: str) -> str:
        self._includes[header] = None
        return ""

    def render(self, template: str, **values: object) -> str:
        """A template has the blocks `device`, `members` and `run`. The frame around them lists what they have used."""
        rendering = TEMPLATES.get_template(template)
        context = rendering.new_context({"s": self, **values})
        blocks = {name: "".join(block(context)) for name, block in rendering.blocks.items()}
        needs = [(self.host(size), self.host(divisor)) for size, divisor in self._needs]
        frame = TEMPLATES.get_template("part.cuh.j2")
        return frame.render(blocks, structs=self._structs.values(), parameters=self._parameters(), needs=needs)

    def _parameters(self) -> tuple[Parameter, ...]:
        kinds = {name: c_type(buffer.dtype) for name, buffer in self.step.buffers.items()}
        pointers = (
            Parameter(name, self.identifier(name), f"{'const ' * (not written)}{kinds[name]}*", False)
            for name, written in self._pointers.items()
        )
        return (*pointers, *(Parameter(b, name, f"Buffer<{kinds[b]}>", True) for b, name in self._windows.items()))

    def region(self, fusion: Fusion) -> Region:
        body, values = fusion.write(self), self.step.domain.values
        falls_back = any((values(size) % values(divisor)).any() for size, divisor in self._needs)
        knobs, protocol = tuple(self._knobs.values()), (self.name, frozenset(self._needs), *self._agreed)
        return Region(fusion, self.name, body, self._parameters(), knobs, tuple(self._includes), falls_back, protocol)
