"""Which of a loop's loads and stores can move several neighbours at once, and for which sizes."""

from dataclasses import dataclass
from enum import Enum

from cuco_ray.codegen.domain import Domain
from cuco_ray.model.size import Atom, Size


class Spread(Enum):
    """How a value changes from one lane to the next."""

    SAME = 0
    NEXT = 1  # by one, from a multiple of the number of lanes
    ANY = 2


@dataclass
class Lanes:
    """A thread takes `count` neighbours along `axis`, provided that `count` divides all of `multiples`."""

    domain: Domain
    axis: str
    count: int
    multiples: set[Size]
    varying: set[str]  # the indices that are data, and that differ between lanes

    def spread(self, size: Size) -> Spread:
        """What the answer rests on is added to `multiples`."""
        spread, needs = self._spread(size)
        if spread is Spread.ANY or any(self.domain.typical(need) % self.count for need in needs):
            return Spread.ANY
        self.multiples |= {need for need in needs if need.number is None}
        return spread

    def _spread(self, size: Size) -> tuple[Spread, set[Size]]:
        needs: set[Size] = set()
        steps, others = [], set()
        for moving, fixed in size.linear().items():
            found = [self._of_atom(atom) for atom, _ in next(iter(moving.terms))]
            needs = needs.union(*(more for _, more in found))
            if all(spread is Spread.SAME for spread, _ in found):
                others.add(fixed)
            else:
                steps.append(bool(moving.atom) and fixed == 1 and found[0][0] is Spread.NEXT)
        if not steps:
            return Spread.SAME, needs
        return (Spread.NEXT if steps == [True] else Spread.ANY), needs | others

    def _of_atom(self, atom: Atom) -> tuple[Spread, set[Size]]:
        if atom.op == "index":
            return (
                Spread.NEXT if atom.name == self.axis else Spread.ANY if atom.name in self.varying else Spread.SAME,
                set(),
            )
        (first, needs), (second, more) = map(self._spread, atom.args)
        if first is second is Spread.SAME:
            return Spread.SAME, needs | more
        if atom.op in ("//", "%") and first is Spread.NEXT:
            return Spread.SAME if atom.op == "//" else Spread.NEXT, needs | {atom.args[1]}
        for gap in (atom.args[0] - atom.args[1], atom.args[1] - atom.args[0] - 1) if atom.op == "<" else ():
            spread, needs = self._spread(gap)
            if spread is Spread.NEXT:
                return Spread.SAME, needs
        return Spread.ANY, set()
