"""Knobs that only host code reads. One build serves all their values, which are written into the binary afterwards."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from elftools.elf.elffile import ELFFile

from cuco_ray.model.source import KNOB, code_only, host_knobs, read_knobs

_MACRO = Path(__file__).with_suffix(".cuh")


@dataclass(frozen=True)
class HostKnobs:
    source: str  # with variables in their place. It does not compile if any has to be a constant after all
    values: tuple[int, ...]

    @classmethod
    def of(cls, source: str) -> Self:
        names, values = host_knobs(source), list[int]()
        for found, knob in reversed([*zip(KNOB.finditer(code_only(source)), read_knobs(source), strict=True)]):
            if knob.name in names and knob.value in knob.choices and abs(knob.value) < 2**31:
                lines = "\n" * found[0].count("\n")
                variable = f"CUCO_HOST_KNOB({knob.name}, {len(values)}){lines}"
                source = source[: found.start()] + variable + source[found.end() :]
                values.append(knob.value)
        return cls(_MACRO.read_text(encoding="utf-8") + source, tuple(values))

    def set_in(self, binary: bytes) -> bytes:
        elf, changed = ELFFile(io.BytesIO(binary)), bytearray(binary)
        for number, value in enumerate(self.values):
            if section := elf.get_section_by_name(f".cuco_knob_{number}"):  # the linker drops one that nothing reads
                changed[section["sh_offset"] : section["sh_offset"] + 4] = value.to_bytes(4, "little", signed=True)
        return bytes(changed)
