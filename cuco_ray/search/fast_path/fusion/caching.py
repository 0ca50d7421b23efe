"""What of a chain stays in shared memory or L2 while a block works on a piece, and what only passes through."""

from collections.abc import Callable

from cuco_ray.codegen.domain import ZERO, count
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing
from cuco_ray.search.fast_path.fusion.chain import Chain

PIECE_KIB = (32, 48, 64, 96, 128, 192, 256, 384, 512)
_KEPT_KIB = 40  # by each of an H100's some 800 blocks of 128 threads, so that a third of its L2 is left
_STREAMING_BYTES = 8 << 20  # a chain that touches less fits in L2 whole
_HELD_BYTES, _MAIL_BYTES = 96 << 10, 32 << 10  # of a unit, in shared memory


def footprint(chain: Chain) -> Size:
    """The bytes that all pieces together touch."""
    step, touched = chain.step, dict[str, Size]()
    for move in chain.moves.values():
        touched |= {move.send.buffer: move.sent, move.recv.buffer: move.received}
    for at, member in chain.members.items():
        visited = count(indexing.sizes(member.loop.extents))
        for name in sorted((step.reads[at] | step.writes[at]) - touched.keys()):
            touched[name] = min(step.elements(name), visited, key=step.domain.typical)
    return sum((size * ITEM_SIZES[step.buffers[name].dtype] for name, size in touched.items()), ZERO)


def is_small(chain: Chain) -> bool:
    return chain.step.domain.typical(footprint(chain)) < _STREAMING_BYTES


def piece_kib(chain: Chain, cells: int, threads: int) -> int:
    """The largest piece whose part of the bytes in `cells` stays in L2."""
    touched, room = chain.step.domain.typical(footprint(chain)), _KEPT_KIB * threads // 128
    return max((kib for kib in PIECE_KIB if kib * cells <= room * touched), default=PIECE_KIB[0])


def held_inputs(chain: Chain) -> dict[str, dict[int, set[str]]]:
    """The buffers whose rows several loops read, each with those loops' indices that keep to their unit."""
    step, domain, found = chain.step, chain.step.domain, dict[str, dict[int, set[str]]]()
    for at, member in chain.members.items() if not chain.is_flat else ():
        for term in (term for term in member.loop.terms if term.buffer and not member.by_share):
            elements, index = step.elements(term.buffer), indexing.parsed(member.loop, term.text)
            untouched = not any(term.buffer in step.writes[other] for other in chain.nodes if other < at)
            if untouched and domain.quotient(indexing.grains(member.loop, domain, index, elements), chain.units):
                found.setdefault(term.buffer, {}).setdefault(at, set()).add(term.text)
    found = {name: loops for name, loops in sorted(found.items()) if len(loops) > 1 and unit_bytes(chain, name) >= 128}
    return found if sum(unit_bytes(chain, name) for name in found) <= _HELD_BYTES else {}


def held_mail(chain: Chain, stores_singly: Callable[[int], bool]) -> list[str]:
    """The temporaries that only pass between the chain's loops and its mailboxes."""
    step = chain.step

    def may_hold(name: str, at: int) -> bool:
        if at in chain.members:
            member = chain.members[at]
            singly = all(store.per_row and not store.adds for store in member.loop.stores if store.buffer == name)
            return not member.by_share and singly and (name not in step.writes[at] or stores_singly(at))
        if at not in chain.moves or not chain.by_mail(at):
            return False
        move = chain.moves[at]
        sides = (move.send, move.sends_shares), (move.recv, move.receives_shares)
        return all(step.is_whole(view, move.count) and not shared for view, shared in sides if view.buffer == name)

    found = []
    for name in sorted({name for at in chain.moves for name in step.reads[at] | step.writes[at]} - {*step.tensors}):
        first, *others = (at for at in range(len(step.nodes)) if name in step.reads[at] | step.writes[at])
        filled = name not in step.reads[first] and others and step.fills(first, name)
        if filled and all(may_hold(name, at) for at in (first, *others)) and unit_bytes(chain, name) <= _MAIL_BYTES:
            found.append(name)
    return found


def unit_bytes(chain: Chain, buffer: str) -> int:
    typical, itemsize = chain.step.domain.typical, ITEM_SIZES[chain.step.buffers[buffer].dtype]
    return typical(chain.step.elements(buffer)) * itemsize // max(typical(chain.units), 1)


def streams(chain: Chain, at: int, buffer: str) -> bool:
    """Whether that node uses each element of the buffer once, and is the last of a large chain to use it."""
    step, typical = chain.step, chain.step.domain.typical
    used_again = any(buffer in step.reads[later] | step.writes[later] for later in chain.nodes if later > at)
    if used_again or is_small(chain):
        return False
    if at not in chain.members:
        return True
    loop = chain.members[at].loop
    loads, stores = indexing.loads(loop, buffer), indexing.stores(loop, buffer)
    by_data = any(index.name.startswith("_t") for place in loads + stores for index in place.indices)
    whole = typical(step.elements(buffer)) >= typical(count(indexing.sizes(loop.extents)))
    adds = any(store.adds for store in loop.stores if store.buffer == buffer)
    return whole and not by_data and not adds and not (loads and loop.row_wise)
