"""What of a chain stays in L2 while a block works on a piece, and what only passes through."""

from collections import Counter

from cuco_ray.codegen.domain import ZERO, count
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing
from cuco_ray.search.fast_path.fusion.chain import Chain

PIECE_KIB = (32, 48, 64, 96, 128, 192, 256, 384, 512)
_KEPT_KIB = 40  # by each of an H100's some 800 blocks, so that a third of its L2 is left
_STREAMING_BYTES = 8 << 20  # a chain that touches less fits in L2 whole
_PREFETCHED_BYTES = 1 << 20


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


def piece_kib(chain: Chain, cells: int) -> int:
    """The largest piece whose part of the bytes in `cells`, and of what several loops read, stays in L2."""
    step = chain.step
    readers = Counter(name for at in chain.members for name in step.reads[at])
    kept = cells + sum(_bytes(chain, name) for name in _inputs(chain) if readers[name] > 1)
    touched = step.domain.typical(footprint(chain))
    return max((kib for kib in PIECE_KIB if kib * kept <= _KEPT_KIB * touched), default=PIECE_KIB[0])


def prefetched(chain: Chain) -> list[str]:
    """The small buffers of a chain that waits for latency. One that waits for bandwidth would only lose by it."""
    used = dict.fromkeys(name for at in chain.nodes for name in sorted(chain.step.reads[at] | chain.step.writes[at]))
    return [name for name in used if _bytes(chain, name) <= _PREFETCHED_BYTES] if is_small(chain) else []


def _inputs(chain: Chain) -> list[str]:
    found, written = dict[str, None](), set[str]()
    for at in chain.nodes:
        found |= dict.fromkeys(sorted(chain.step.reads[at] - written))
        written |= chain.step.writes[at]
    return list(found)


def _bytes(chain: Chain, buffer: str) -> int:
    return chain.step.domain.typical(chain.step.elements(buffer)) * ITEM_SIZES[chain.step.buffers[buffer].dtype]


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
