"""What each symbol of a step becomes: the rank, the rank count, a dimension, a constant, or a question for the user."""

import itertools
import keyword
import re
from collections.abc import Iterator
from typing import Any

from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number
from cuco_ray.frontends.cuda.interpreter.interpreter import Interpreter
from cuco_ray.frontends.cuda.interpreter.state import WORLD_RANK, WORLD_RANKS, Access, Effect, Visit
from cuco_ray.frontends.cuda.interpreter.terms import RANK, RANKS, Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import Buffer, Choice, Pointer, Value, alternatives, choose
from cuco_ray.frontends.cuda.lifting.entry import Entry
from cuco_ray.frontends.cuda.lifting.trimming import SAME_FOR_ALL, Trimmed, Unliftable, handles

_GROUPS = "world|global|comm|mpi|nccl|process|proc|tp|dp|ep|mp|cp|sp|(tensor|data|model|expert)parallel"
RANK_NAME = re.compile(rf"(my)?({_GROUPS})?(rank|pe)(id|idx)?|me|myid")
RANKS_NAME = re.compile(
    rf"(n|num|total)(rank|pe|gpu|dev|device|proc|processe|peer|worker)s|ranks|nproc|world|tp|({_GROUPS})(world)?(size|degree)"
)


class RunAgain(Exception):
    """Something has come out that the interpreter must be told beforehand: `changes` to what it was Given."""

    def __init__(self, **changes: Any) -> None:
        self.changes = changes


class Symbols:
    def __init__(self, machine: Interpreter, step: Trimmed, entry: Entry) -> None:
        self._machine, self._step, self._entry = machine, step, entry
        self._calls = [effect for effect in step.effects if effect.kind == "nccl"]
        self._known: dict[Term, Number] = {}
        self._done: dict[Term, Number] = {}
        self._leaned: dict[Term, int] = {}  # open tests, decided as the program's defaults decide them
        self._sizing: set[Term] = set()  # those of them that chose the buffers, and so the shape
        self.notes: list[str] = []
        self.dims: dict[Symbol, str] = {}
        self.doubtful: set[Symbol] = set()  # each may be the rank or the count of this communicator, or of another
        self.turns = {visit.counter for visit in _around(step.parts[0].parent)}  # of the loops around the step
        self.accesses = [access for effect in step.effects for access in effect.accesses]

        self._find_ranks()
        self._meanings = dict(self._known)
        self.conditions = step.guards  # under which the program comes to the step
        left_out = set(step.selection.parts) - set(step.parts)
        for part in step.parts:
            self._learn({guard: 1 for guard in part.guards if guard in step.guards or left_out})
        self._find_switches()
        self._find_dims()
        pointers = [slot.value for slot in entry.slots if not isinstance(slot.value, Number)]
        for value in pointers + [access.buffer.size for access in self.accesses]:
            self.settle(value)
        self._sizing = set(self._leaned)
        self._learn(dict(self._leaned))
        self.accesses = [access for access in self.accesses if 0 not in map(self.resolve, access.guards)]
        self._find_dims()
        settled = (each for pointer in pointers for each, _ in alternatives(self.settle(pointer)[0]))
        offsets = [each.offset for each in settled if isinstance(each, Pointer)]
        # Where a pointer differs from call to call, the tensor is one call's part of the buffer.
        self._learn(
            {offset: 0 for offset in offsets if isinstance(offset, Term) and self.is_open(self.resolve(offset))}
        )
        everything = self._given().union(*(terms.symbols_of(term) for term in self.numbers()))
        self._learn({each: each.value or 0 for each in everything if each.kind == "size" and each not in self.dims})

    def resolve(self, value: Number) -> Number:
        return terms.substitute(value, self._known, self._done)

    def resolve_sizes(self, value: Number) -> Number:
        """For a term from outside the step, whose conditions are not to be taken as given."""
        sizes: dict[Term, Number] = {
            s: s.value or 0 for s in terms.symbols_of(value) if s.kind == "size" and s not in self.dims
        }
        return terms.substitute(value, self._meanings | sizes)

    def is_open(self, value: Value) -> bool:
        """Whether only the running program knows it."""
        return any(
            each.kind in ("unknown", "counter", "data") and each not in self.dims for each in terms.symbols_of(value)
        )

    def settle(self, value: Value) -> tuple[Value, bool]:
        """With the likelier side of each open choice, and whether that chose anything but sizes or buffers."""
        if isinstance(value, Choice):
            condition, sides = value.condition, (value.a, value.b)
        elif isinstance(value, Term) and value.op == "select":
            condition, sides = value.args[0], value.args[1:]  # type: ignore[assignment]
        elif isinstance(value, Term) and self.is_open(value) and value.args and value not in self._known:
            operands, doubts = zip(*map(self.settle, value.args), strict=True)
            return self.resolve(terms.apply(value.op, *map(as_number, operands))), any(doubts)
        else:
            return self.resolve(value) if isinstance(value, Term) else value, False
        test, leaned = self._test(condition)
        if isinstance(test, Term):
            (a, one), (b, other) = map(self.settle, sides)
            return choose(test, a, b), one or other or not leaned <= self._sizing
        chosen, is_doubtful = self.settle(sides[0 if test else 1])
        if isinstance(value, Choice):
            options = (test for test in leaned if not terms.origins(test) & self.turns)
            is_option = any(each.kind == "unknown" for test in options for each in test.symbols)
            targets = {each.target for each, _ in alternatives(value) if isinstance(each, Pointer)}
            is_other = is_option and len({each.name for each in targets if isinstance(each, Buffer)}) > 1
            return chosen, is_doubtful or is_other or (bool(leaned) and _may_be_null(value, frozenset()))
        is_size = leaned <= self._sizing and terms.symbols_of(chosen) & self.dims.keys()
        return chosen, is_doubtful or bool(leaned and not is_size)

    def _test(self, condition: Number) -> tuple[Number, set[Term]]:
        """What is left of it, and the open tests that were decided on the way."""
        result: Number = 1
        leaned = set()
        for test in terms.conjuncts(condition):
            is_negated = isinstance(test, Term) and test.op == "!"
            test = test.args[0] if isinstance(test, Term) and is_negated else test
            value = self.resolve(test)
            if isinstance(test, Term) and test not in self._leaned and isinstance(value, Term):
                value = self._lean(test, value)
            if isinstance(test, Term) and test in self._leaned:
                value = self._leaned[test]
                leaned.add(test)
            result = terms.apply("&&", result, terms.apply("!", value) if is_negated else value)
            if result == 0:
                break
        return result, leaned

    def _lean(self, test: Term, value: Term) -> Number:
        """Decides an open test as the program's defaults do, unless it comes down to one of sizes."""
        subject, other = value.args if value.op == "==" else (None, None)
        if isinstance(subject, Symbol) and subject.kind == "unknown" and isinstance(other, int) and other > 1:
            subject.value = other if subject.value is None else subject.value  # it picks from a table of sizes
        elif not self.is_open(value):
            return value
        elif terms.symbols_of(value) & self.dims.keys():
            settled = self.settle(value)[0]
            if isinstance(settled, Term) and not self.is_open(settled):
                return settled
        first_turn: dict[Term, Number] = {each: 0 for each in value.symbols if each.kind == "counter"}
        self._leaned[test] = int(terms.estimate(terms.substitute(self.resolve(test), first_turn)) != 0)
        return value

    def numbers(self) -> Iterator[Number]:
        """All that the step's sizes and indices are made of."""
        for slot in self._entry.slots:
            yield from (
                each.offset if isinstance(each, Pointer) else as_number(each) for each, _ in alternatives(slot.value)
            )
        for access in self.accesses:
            yield from (access.offset, access.size, *access.guards, access.buffer.size or 0)
            yield from (each.count or 0 for part in (access.offset, *access.guards) for each in terms.symbols_of(part))
        for effect in self._step.effects:
            yield from (
                *effect.sums.values(),
                *(each for each in effect.arguments.values() if isinstance(each, Number)),
            )

    def assume(self, term: Term, value: Number) -> None:
        self._learn({term: value})

    def _learn(self, facts: dict[Term, Number]) -> None:
        for term, value in facts.items():
            if term.op == "!":
                term, value = term.args[0], int(not value)  # type: ignore[assignment]
            self._known[term] = value
        self._done = {}

    def _given(self) -> set[Symbol]:
        """The symbols in what the step is given."""
        values = (each for slot in self._entry.slots for each, _ in alternatives(slot.value))
        numbers = (self.resolve(each.offset if isinstance(each, Pointer) else as_number(each)) for each in values)
        return {part for number in numbers for part in terms.parts(number) if isinstance(part, Symbol)}

    def _find_ranks(self) -> None:
        """From what made the communicator, else from what peers are computed with, and only then from names."""
        comms = list(dict.fromkeys(comm for call in self._calls for comm in handles(call, "comm")))
        if len(comms) > 1:
            names = ", ".join(comm.name for comm in comms[:4])
            raise Unliftable(
                f"The step uses several communicators ({names}). A workload has one, and one GPU for each rank.",
                SAME_FOR_ALL if self._machine.given.devices else "",
            )
        made = next((comm for comm in comms if comm.rank is not None), None)
        is_group = made and made.rank is not WORLD_RANK and WORLD_RANK in terms.origins(made.rank)
        if is_group and not self._machine.given.is_group:
            raise RunAgain(is_group=True)
        self._is_rank(as_number(made.rank) if made else WORLD_RANK, RANK)
        self._is_rank(as_number(made.ranks) if made else WORLD_RANKS, self._machine.ranks)
        if made and isinstance(made.rank, Term) and terms.estimate(made.ranks) is not None:
            return
        by_use = dict(pair for call in self._calls for pair in self._ranks_in_peer(call))
        for term, meaning in by_use.items():
            self._is_rank(term, meaning, "since peers are computed with it")
        counted = set().union(*(self._growing(as_number(call.arguments["count"])) for call in self._calls))
        for pattern, meaning in ((RANK_NAME, RANK), (RANKS_NAME, self._machine.ranks)):
            slots = [slot for slot in self._entry.slots if pattern.fullmatch(slot.cell.name.lower().replace("_", ""))]
            values = dict.fromkeys(slot.value for slot in slots if isinstance(slot.value, Symbol | int))
            named = [value for value in values if meaning is not RANK or value not in counted]  # not a matrix's rank
            if len(named) == 1 and meaning not in by_use.values() and named[0] not in (RANK, RANKS):
                self._is_rank(named[0], meaning, "by its name")
            else:
                self.doubtful.update(each for each in named if isinstance(each, Symbol))

    def _ranks_in_peer(self, call: Effect) -> Iterator[tuple[Symbol, Number]]:
        """As in `(rank + 1) % size`, or a loop `for (peer = 0; peer < size; ...)`."""
        peer = as_number(call.arguments.get("peer", 0))
        for part in terms.parts(peer):
            if part.op == "%" and isinstance(size := part.args[1], Symbol):
                yield size, self._machine.ranks
                others = [each for each in terms.symbols_of(part.args[0]) - {size} if each.kind == "unknown"]
                yield from [(others[0], RANK)] if len(others) == 1 else []
        for test in call.guards if isinstance(peer, Symbol) and peer.kind == "counter" else ():
            if test.op == "<" and test.args[0] == peer and isinstance(size := test.args[1], Symbol):
                yield size, self._machine.ranks

    def _is_rank(self, term: Number, meaning: Number, reason: str = "") -> None:
        is_constant = all(symbol.kind == "size" for symbol in terms.symbols_of(term))
        if is_constant and meaning is not RANK and (count := terms.estimate(term)) and count != meaning:
            if meaning is RANKS:
                raise RunAgain(ranks=int(count))
            raise InputError(f"{self._machine.source.files[0]}: it is written for {count} ranks. Leave out --ranks.")
        if (
            isinstance(term, Term)
            and term not in self._known
            and term is not meaning
            and not (is_constant and meaning is RANK)
        ):
            self._learn({term: meaning})
            if reason:
                self.notes.append(f"{term} is taken for the rank{'' if meaning is RANK else ' count'}, {reason}.")

    def _find_switches(self) -> None:
        """An option that leaves the step without communication at all values but one has that value."""
        guards = [[self.resolve(guard) for guard in call.guards] for call in self._calls]
        tests = [part for each in guards[0] for part in terms.parts(each)]
        compared = (arg for test in tests if test.op in terms.COMPARISONS for arg in test.args)
        values = sorted({0, 1, *(arg for arg in compared if isinstance(arg, int))})

        def communicates(case: dict[Term, Number]) -> bool:
            return any(all(terms.substitute(guard, case) != 0 for guard in each) for each in guards)

        symbols = (part for part in dict.fromkeys(tests) if isinstance(part, Symbol))
        for symbol in (each for each in symbols if each.kind == "unknown" and each.name):
            fitting = [value for value in (*values, values[-1] + 1) if communicates({symbol: value})]
            if len(fitting) == 1 and fitting[0] in values and not symbol.real:
                self._learn({symbol: fitting[0]})
                self.notes.append(f"{symbol.name} is {fitting[0]}, since the step communicates only then.")

    def _find_dims(self) -> None:
        """A dimension is a number that the step is given, and that a buffer or the reach of an index grows with."""
        sized = {access.buffer for access in self.accesses if access.buffer.size is not None}
        allocated = set().union(*(self._growing(buffer.size or 0) for buffer in sized))
        counts = set().union(*(self._growing(as_number(call.arguments["count"])) for call in self._calls))
        reaching: set[Symbol] = set()
        for access in self.accesses:
            found = self._growing(access.offset) | self._growing(access.size) | self._limits(access)
            reaching |= {each for each in found if each.kind == "size" or access.buffer not in sized}
        fixed = self._entry.pinned | self.doubtful
        for name, value in (pair for effect in self._step.effects for pair in effect.arguments.items()):
            if name.startswith("blockDim") or name == "value" or (name == "peer" and isinstance(value, Symbol)):
                fixed |= terms.symbols_of(value)
        fixed -= {each for each in counts | allocated if each.kind == "unknown"} - self.doubtful
        fixed = (fixed | {each for each in self._entry.tables if each.kind == "unknown"}) - self._entry.declared_dims
        self.dims, given = {}, self._given()
        ordered = (part for slot in self._entry.slots for part in terms.parts(self.resolve(as_number(slot.value))))
        for symbol in dict.fromkeys([*ordered, *sorted(given, key=repr), *sorted(allocated, key=repr)]):
            if (
                not isinstance(symbol, Symbol)
                or symbol.kind not in ("size", "unknown")
                or symbol.real
                or symbol in fixed
            ):
                continue
            is_needed = symbol in given or symbol.kind == "unknown"
            is_size = symbol in allocated | counts | reaching or symbol in self._entry.declared_dims
            if is_needed and symbol.name and is_size and not symbol.sources & self.turns:
                self.dims[symbol] = _dimension_name(symbol.name, set(self.dims.values()))

    def _growing(self, value: Number) -> set[Symbol]:
        """Its symbols, less those that only divide or choose."""
        found, seen, pending = set(), set(), [self.resolve(value)]
        while pending:
            if isinstance(term := pending.pop(), Term) and term not in seen:
                seen.add(term)
                if isinstance(term, Symbol):
                    found.add(term)
                    pending += [self.resolve(term.count)] if term.count is not None and not term.name else []
                pending += (
                    term.args[:1] if term.op == "/" else term.args[1:] if term.op in ("select", "%") else term.args
                )
        return found

    def _limits(self, access: Access) -> set[Symbol]:
        """What the threads' indices are compared with, or else what their number comes from."""
        tests = (part for guard in access.guards for part in terms.parts(guard) if part.op in ("<", "<=", ">", ">="))
        limiting = [
            test
            for test in tests
            if any(each.kind == "counter" for each in test.symbols & terms.symbols_of(access.offset))
        ]
        counts = [each.count for each in terms.symbols_of(access.offset) if each.name == "blockIdx" and each.count]
        return set().union(*map(self._growing, limiting + counts))

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for access in self.accesses))


def _may_be_null(value: Value, failed: frozenset[frozenset[Number]]) -> bool:
    """`failed` has the conditions of the choices passed over. Branches that cover every case leave no other."""
    if isinstance(value, Choice):
        tests = frozenset(terms.conjuncts(value.condition))
        return _may_be_null(value.a, frozenset()) or _may_be_null(value.b, failed | {tests})
    atoms = list(
        {test.args[0] if test.op == "!" else test for tests in failed for test in tests if isinstance(test, Term)}
    )[:10]
    worlds = (
        {atom if bit else terms.apply("!", atom) for atom, bit in zip(atoms, bits, strict=True)}
        for bits in itertools.product((0, 1), repeat=len(atoms))
    )
    return value == 0 and any(not any(tests <= world for tests in failed) for world in worlds)


def _around(visit: Visit | None) -> Iterator[Visit]:
    while visit:
        yield visit
        visit = visit.parent


def _dimension_name(name: str, taken: set[str]) -> str:
    name = name.strip("_")[:60] or "size"
    while name in taken or name in ("rank", "ranks", "min", "max", "cdiv") or keyword.iskeyword(name):
        name += "_"
    return name
