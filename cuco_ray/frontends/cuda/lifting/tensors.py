"""Which of a step's buffers are inputs, outputs and scratch, and what is asked of each output."""

import re
from dataclasses import dataclass, field

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.interpreter import Interpreter
from cuco_ray.frontends.cuda.interpreter.state import Effect
from cuco_ray.frontends.cuda.interpreter.terms import RANKS, Number
from cuco_ray.frontends.cuda.interpreter.values import Buffer, Cell, Pointer, Struct, Value, alternatives
from cuco_ray.frontends.cuda.lifting import algebra
from cuco_ray.frontends.cuda.lifting.footprints import Usage
from cuco_ray.frontends.cuda.lifting.sizes import Sizes, dtype_of
from cuco_ray.frontends.cuda.lifting.trimming import Trimmed
from cuco_ray.model import dtypes

_SCRATCH_NAME = re.compile(r"(?i)te?mp|scratch|work(space)?|stag(e|ing)|partial|pack|(send|recv)_?buf")


@dataclass
class Tensor:
    name: str
    buffer: Buffer
    count: Number
    is_input: bool = False
    is_output: bool = False
    may_be_read: bool = False  # scratch that a caller who is not seen might read
    holds_indices: bool = False
    keys: dict[str, str] = field(default_factory=dict)  # for workload.yaml, under both headings
    promises: dict[str, str] = field(default_factory=dict)  # and under `outputs`
    remark: str = ""

    @property
    def is_scratch(self) -> bool:
        return not (self.is_input or self.is_output)


class Tensors:
    def __init__(self, machine: Interpreter, step: Trimmed, sizes: Sizes) -> None:
        self._step, self._sizes, self._sees_caller = step, sizes, machine.knows_callers or not step.selection.call
        self._filled: set[Buffer] = set()  # before the step
        self._wanted: set[Buffer] = set()  # after it
        begin, end = step.selection.parts[0].effects.start, step.selection.parts[-1].effects.stop
        loop = step.selection.parts[0].parent
        while loop and not loop.is_loop:
            loop = loop.parent
        own = {effect.site for effect in step.effects if effect.kind != "to_host"}
        for index, effect in enumerate(machine.effects):
            is_own = begin <= index < end and effect.site in own
            is_repetition = effect.site in own and any(
                index in part.effects for parts in step.repetitions for part in parts
            )
            if not (is_own or is_repetition):
                read, written = _uses(effect)
                self._filled |= written if index < end and effect.arguments.get("byte") != 0 else set()
                self._wanted |= read if index >= (loop.effects.start if loop else begin) else set()
        if machine.given.devices:  # the host may look at just one GPU's copy
            names = {buffer.name.rstrip("0123456789").rstrip("_") for buffer in self._wanted if buffer.size is None}
            self._wanted |= {each for each in sizes.counts if each.name.rstrip("0123456789").rstrip("_") in names}
        self._indices = {
            symbol for effect in step.effects for access in effect.accesses for symbol in terms.origins(access.offset)
        }

    def describe(self, name: str, buffer: Buffer, usage: Usage, *, is_checked: bool) -> Tensor:
        """With `is_checked` it cannot be scratch."""
        tensor = Tensor(name, buffer, self._sizes.counts[buffer], is_input=not usage.is_written)
        sees_caller = self._sees_caller and (
            buffer.size is not None or self._step.selection.parts[0].parent is not None
        )
        has_state = usage.carries or (usage.reads_old and (buffer in self._filled or buffer.size is None))
        if usage.is_written:
            is_wanted = buffer in self._wanted or buffer.swapped or buffer.on_host is not None
            is_named = bool(_SCRATCH_NAME.search(name))
            # A program that looks at none of its results tells nothing by not looking at this one.
            is_told = sees_caller and any(each in self._wanted for each in self._sizes.counts)
            # What a rank computes and does not pass on is its result, as in the last stage of a pipeline.
            may_be_spare = is_told or (sees_caller and usage.is_received)
            is_spent = usage.is_consumed or (usage.is_consumed_somewhere and may_be_spare)
            is_result = usage.is_received and not (is_told or is_named or (sees_caller and "recv" in name.lower()))
            tensor.is_output = is_checked or has_state or is_wanted or not is_spent or is_result
            tensor.is_input = tensor.is_output and (usage.reads_old or not usage.is_whole)
            tensor.may_be_read = tensor.is_scratch and not (sees_caller or is_named or usage.is_summand)

        dtype = dtype_of(buffer)
        tensor.keys = {"dtype": dtype, "shape": f"[{self._shape(tensor.count)}]"}
        tensor.keys |= {} if buffer.registered else {"ordinary": "true"}
        tensor.promises = self._promises(dtype, usage)
        guesses = ["dtype"] * (buffer.element.name in ("", "void")) + ["shape"] * (buffer in self._sizes.guessed)
        remarks = [f"check the {' and the '.join(guesses)}"] if guesses else []
        loads = (a for effect in self._step.effects for a in effect.accesses if a.buffer is buffer and not a.writes)
        if tensor.is_input and not dtypes.is_float(dtype) and any(access.value in self._indices for access in loads):
            tensor.holds_indices = True
            remarks.append("it holds indices, so add `range: [lowest, highest]`")
        tensor.remark = "; ".join(remarks)
        return tensor

    def _shape(self, count: Number) -> str:
        each = algebra.simplified(terms.apply("/", count, RANKS))
        if RANKS in terms.symbols_of(count) - terms.symbols_of(each):
            return f"ranks, {self._sizes.text(each)}"
        return self._sizes.text(count) or "1024"

    def _promises(self, dtype: str, usage: Usage) -> dict[str, str]:
        promises = {}
        if dtypes.is_float(dtype) and usage.quality.roundings:
            narrowest = min(dtypes.ITEM_SIZES[kind] for kind, _ in usage.quality.roundings)
            counted = [(kind, count) for kind, count in usage.quality.roundings if dtypes.ITEM_SIZES[kind] == narrowest]
            texts = [
                (kind, self._sizes.text(count) or str(self._sizes.at(count, self._sizes.default, 8) or 1024))
                for kind, count in counted
            ]
            promises["roundings"] = (
                "{" + ", ".join(f'{kind}: "{text}"' if "," in text else f"{kind}: {text}" for kind, text in texts) + "}"
            )
        promises |= {"same_on_all_ranks": "true"} if usage.is_same else {}
        return promises | ({"deterministic": "true"} if usage.quality.repeats else {})


def _uses(effect: Effect) -> tuple[set[Buffer], set[Buffer]]:
    """The buffers that it may read and write. A kernel outside the step is not followed."""
    if not effect.kernel:
        read, written = (
            {access.buffer for access in effect.accesses if access.writes == writes} for writes in (False, True)
        )
        return read, written
    values: list[Value] = [cell.value for cell in effect.kernel[1].names.values() if isinstance(cell, Cell)]
    values += [cell.value for value in values if isinstance(value, Struct) for cell in value.fields.values()]
    pointers = [each for value in values for each, _ in alternatives(value) if isinstance(each, Pointer)]
    buffers = [(each.target, each.element.const) for each in pointers if isinstance(each.target, Buffer)]
    return {buffer for buffer, _ in buffers}, {buffer for buffer, is_const in buffers if not is_const}
