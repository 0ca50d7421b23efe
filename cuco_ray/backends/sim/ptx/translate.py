"""Turns an `asm` statement into one line of C++.

Every register becomes a 64-bit variable. Most instructions become a call that is given its opcode and an array of
its operands' values in the order written, and that leaves its results there.
"""

import functools
import json
import re
import struct

from cuco_ray.backends.sim.ptx.instructions import SPECIAL_REGISTER, Instruction, look_up
from cuco_ray.backends.sim.ptx.syntax import (
    Binding,
    Label,
    Scope,
    Statement,
    Untranslatable,
    parse_asm,
    parse_template,
    split,
)

_PTX = "::cuco_sim::ptx::"
_SINK = "cuco_sink"
_INTEGER = r"(?:0[xX][\da-fA-F]+|0[bB][01]+|\d+)U?"


@functools.lru_cache(maxsize=1024)  # the parts bring the same statements to every candidate
def translate(inside: str, number: int) -> str:
    """For `asm(inside)`. `number` keeps its labels apart from those of the function's other statements."""
    try:
        template, bindings = parse_asm(inside)
        return _Translation(bindings, number).of(list(parse_template(template)))
    except Untranslatable as error:
        return f"::cuco_sim::unsupported({json.dumps(str(error))})"


class _Translation:
    def __init__(self, bindings: list[Binding], number: int) -> None:
        self._bindings, self._number = bindings, number
        self._used: set[int] = set()
        self._locals = {_SINK}

    def of(self, pieces: list[Label | Statement]) -> str:
        body = [self._piece(piece) for piece in pieces]
        may_skip = any(isinstance(piece, Statement) and piece.guard for piece in pieces)
        before, after = [f"uint64_t {name} = 0;" for name in sorted(self._locals)], []
        for index in sorted(self._used):
            binding = self._bindings[index]
            value, constraint = binding.expression, f"'{binding.constraint}'"
            if binding.mode:
                before.append(f"auto& cuco_out{index} = {value};")
                after.append(f"{_PTX}assign<{constraint}>(cuco_out{index}, cuco_{index});")
                value = f"(cuco_out{index})"
            first = "0" if binding.mode == "=" and not may_skip else f"{_PTX}bits<{constraint}>({value})"
            before.append(f"uint64_t cuco_{index} = {first};")
        # An operand that no instruction needs, as a prefetch's, may still have an effect.
        unused = (binding for i, binding in enumerate(self._bindings) if i not in self._used and not binding.mode)
        before += [f"(void){binding.expression};" for binding in unused]
        body = body or ['asm volatile("" ::: "memory");']
        return f"do {{ {' '.join([*before, *body, *after])} }} while (0)"

    def _piece(self, piece: Label | Statement) -> str:
        if isinstance(piece, Label):
            return f"{self._label(piece.name, piece.scopes)}:;"
        instruction = look_up(piece.opcode)
        operands = piece.operands[: len(piece.operands) - ("L2::cache_hint" in piece.opcode)]
        if instruction.call == "hint":
            return ""
        if len(operands) not in instruction.operands:
            raise Untranslatable(f"{piece.opcode} with {len(piece.operands)} operands")
        special = {"branch": self._branch, "move": self._move, "calculate": self._calculate}
        code = (special | {"group_product": self._product}).get(instruction.call, self._call)(
            piece, instruction, operands
        )
        return f"if ({self._scalar(piece.guard, piece)}) {{ {code} }}" if piece.guard else f"{{ {code} }}"

    def _branch(self, statement: Statement, _: Instruction, operands: list[str]) -> str:
        return f"goto {self._label(operands[0], statement.scopes)};"

    def _move(self, statement: Statement, _: Instruction, operands: list[str]) -> str:
        targets, values = self._targets(operands[0], statement), self._values(operands[1], statement)
        total = re.search(r"\d+$", statement.opcode)
        if len(targets) != len(values):
            if not total or int(total[0]) > 64 or min(len(targets), len(values)) > 1:
                raise Untranslatable(f"this form of {statement.opcode}. Move words of 64 bits or less")
            bits = int(total[0]) // max(len(targets), len(values))
            if len(targets) == 1:
                values = [" | ".join(f"{value} % (1ull << {bits}) << {i * bits}" for i, value in enumerate(values))]
            else:
                values = [f"{values[0]} >> {i * bits}" for i in range(len(targets))]
        return " ".join(f"{target} = {value};" for target, value in zip(targets, values, strict=True))

    def _calculate(self, statement: Statement, _: Instruction, operands: list[str]) -> str:
        values = ", ".join(self._scalar(operand, statement) for operand in operands[1:])
        return f'{self._register(operands[0], statement)} = {_PTX}calculate("{statement.opcode}", {values});'

    def _call(self, statement: Statement, instruction: Instruction, operands: list[str], *first: str) -> str:
        targets = self._targets(operands[0], statement) if instruction.results else []
        targets += [_SINK] * (instruction.results - len(targets))
        values = [*first, *["0ull"] * len(targets)]
        values += [value for operand in operands[bool(targets) :] for value in self._values(operand, statement)]
        if instruction.call == "copy" and self._type(operands[-1].lstrip("! "), statement) == "pred":
            values[-1] = f"({values[-1]} ? 0 : {values[-2]})"  # the bytes to read, as in the other form
        if all(target == _SINK for target in targets[1:]):
            arguments = ", ".join([f'"{statement.opcode}"', str(len(values)), *values])
            return f"{[*targets, _SINK][0]} = {_PTX}run({_PTX}{instruction.call}, {arguments});"
        call = f'{_PTX}{instruction.call}({{"{statement.opcode}", cuco_values, {len(values)}}});'
        results = (f"{target} = cuco_values[{i}];" for i, target in enumerate(targets))
        return " ".join([f"uint64_t cuco_values[] = {{{', '.join(values)}}};", call, *results])

    def _product(self, statement: Statement, instruction: Instruction, operands: list[str]) -> str:
        """wgmma works on its up to 128 accumulators in place, if they are an array's consecutive elements."""
        names, rest = [name.strip() for name in operands[0].strip("{}").split(",")], operands[1:]
        instruction = Instruction(instruction.call, instruction.operands)
        if first := self._first_of_array(names):
            return self._call(statement, instruction, rest, f"uint64_t(&{first})", f"{len(names)}ull")
        sums = self._targets(operands[0], statement)
        return " ".join(
            [
                f"uint32_t cuco_sums[] = {{{', '.join(f'uint32_t({name})' for name in sums)}}};",
                self._call(statement, instruction, rest, "uint64_t(cuco_sums)", f"{len(sums)}ull"),
                *(f"{name} = cuco_sums[{i}];" for i, name in enumerate(sums)),
            ]
        )

    def _first_of_array(self, names: list[str]) -> str | None:
        indices = [self._index(name) for name in names]
        expressions = [self._bindings[i].expression for i in indices if i is not None and i not in self._used]
        found = [re.fullmatch(r"\((\w+)\[([\d+]*\d)\]\)", re.sub(r"\s", "", text)) for text in expressions]
        places = [(match[1], sum(int(term or 0) for term in match[2].split("+"))) for match in found if match]
        consecutive = places and places == [(places[0][0], places[0][1] + i) for i in range(len(names))]
        return expressions[0] if consecutive else None

    def _targets(self, operand: str, statement: Statement) -> list[str]:
        names = [name.strip() for name in re.split(r"[,|]", operand.strip("{}"))]
        return [half for name in names for half in self._halves(name, statement) or [self._register(name, statement)]]

    def _values(self, operand: str, statement: Statement) -> list[str]:
        if operand[:1] + operand[-1:] in ("{}", "[]"):
            return [value for part in split(operand[1:-1], ",") for value in self._values(part.strip(), statement)]
        return self._halves(operand, statement) or [self._scalar(operand, statement)]

    def _halves(self, name: str, statement: Statement) -> list[str]:
        """Of a 128-bit register."""
        if self._type(name, statement) != "b128":
            return []
        halves = [f"{self._register(name, statement)}_{half}" for half in ("low", "high")]
        self._locals.update(halves)
        return halves

    def _scalar(self, operand: str, statement: Statement) -> str:
        if re.fullmatch(r"0[fFdD][\da-fA-F]{8,16}", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?\d+\.\d*(?:[eE][-+]?\d{1,2})?", operand):
            wide = statement.opcode.endswith("f64")
            if wide or abs(float(operand)) < 3e38:
                return f"0x{struct.pack('>d' if wide else '>f', float(operand)).hex()}ull"

        def term(match: re.Match[str]) -> str:
            word = {"WARP_SZ": "32"}.get(match[0], match[0])
            if re.fullmatch(_INTEGER, word):
                return f"{word.removesuffix('U')}ull"
            if SPECIAL_REGISTER.fullmatch(word) and not self._type(word, statement):
                return f'{_PTX}special_register("{word[1:]}")'
            return self._register(word, statement)

        if not re.fullmatch(r"[\w$%.\s()+*/<>|&^~!-]+", operand):
            raise Untranslatable(f"the PTX operand `{operand}` of {statement.opcode}")
        return "uint64_t(" + re.sub(r"[\w$%.]+", term, " ".join(operand.split())) + ")"

    def _register(self, name: str, statement: Statement) -> str:
        if name == "_":
            return _SINK
        if (index := self._index(name)) is not None:
            self._used.add(index)
            return f"cuco_{index}"
        for scope in statement.scopes:
            if name in scope.registers:
                local = f"cuco_{scope.number}_{list(scope.registers).index(name)}"
                self._locals.add(local)
                return local
        raise Untranslatable(
            f"`{name}` in {statement.opcode}. Pass it as an operand, or declare it in the same asm statement"
        )

    def _index(self, name: str) -> int | None:
        return int(name[1:]) if re.fullmatch(r"%\d{1,4}", name) and int(name[1:]) < len(self._bindings) else None

    def _type(self, name: str, statement: Statement) -> str | None:
        return next((scope.registers[name] for scope in statement.scopes if name in scope.registers), None)

    def _label(self, name: str, scopes: tuple[Scope, ...]) -> str:
        for scope in scopes:
            if name in scope.labels:
                return f"cuco_label_{self._number}_{scope.number}_{sorted(scope.labels).index(name)}"
        raise Untranslatable(f"a branch to {name}, outside its asm statement. Write the loop in C++")
