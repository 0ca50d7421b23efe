"""The PTX instructions that the simulator runs, and what to write in place of the others."""

import functools
import re
from dataclasses import dataclass

from cuco_ray.backends.sim.ptx.syntax import Untranslatable

_TYPES = r"pred|[bus](?:8|16|32|64)|[us]16x2|b?f16(?:x2)?|t?f32|f64|e(?:4m3|5m2)(?:x2)?"
_ROUNDING = "r[nzmp] ftz sat"
_ORDER = "weak relaxed acquire release acq_rel cta cluster gpu sys"
_SHARED = "shared(?:::cta|::cluster)?"
_MEMORY = f"{_ORDER} global {_SHARED} L2::cache_hint v[248]"
_CACHE = r"L[12]::(?:evict_\w+|no_allocate|\d+B)"
_UPDATE = "add inc dec min max and or xor noftz"
_BULK = f"global {_SHARED} mbarrier::complete_tx::bytes bulk_group multicast::cluster L2::cache_hint"
_MBARRIER = f"{_ORDER} {_SHARED}"


@dataclass(frozen=True)
class Instruction:
    call: str  # in cuco_sim/ptx.h
    operands: tuple[int, ...]  # how many it may have, without a cache policy
    modifiers: str = ""  # patterns of the words that may follow its name, beside types
    results: int = 0  # 1: it writes its first operand; 2: that operand may be a pair, `value|predicate`


def _calculations(names: str, operands: int, modifiers: str = "") -> dict[str, Instruction]:
    return dict.fromkeys(names.split(), Instruction("calculate", (operands + 1,), modifiers, 1))


def _hints(names: str, *operands: int) -> dict[str, Instruction]:
    return dict.fromkeys(names.split(), Instruction("hint", operands, r"[\w:]+"))


INSTRUCTIONS = {
    **_calculations("not cnot popc clz brev", 1),
    **_calculations("bfind", 1, "shiftamt"),
    **_calculations("abs neg rcp sqrt rsqrt ex2 lg2 sin cos tanh", 1, f"{_ROUNDING} approx"),
    **_calculations("and or xor shl shr rem copysign", 2),
    **_calculations("add sub mul div", 2, f"{_ROUNDING} lo hi wide approx full"),
    **_calculations("min max", 2, "ftz NaN xorsign abs relu"),
    **_calculations("mad fma", 3, f"{_ROUNDING} lo hi wide relu"),
    **_calculations("selp prmt bfe dp4a", 3),
    **_calculations("shf", 3, "l r wrap clamp"),
    **_calculations("lop3 bfi", 4),
    "setp": Instruction("calculate", (3, 4), "(?:eq|ne|lt|le|gt|ge)u? lo ls hi hs num nan and or xor ftz", 1),
    "cvt": Instruction("calculate", (2, 3, 4), f"{_ROUNDING} pack r[nzmp]i rna satfinite relu", 1),
    "mov": Instruction("move", (2,), "b128", 1),
    "bra": Instruction("branch", (1,), "uni"),
    "ld": Instruction("load", (2,), f"{_MEMORY} {_CACHE} volatile mmio const local nc c[agsv] lu b128", 1),
    "ldu": Instruction("load", (2,), _MEMORY, 1),
    "st": Instruction("store", (2,), f"{_MEMORY} {_CACHE} volatile mmio local w[bt] c[gs] b128"),
    "atom": Instruction("atomic", (3, 4), f"{_MEMORY} {_UPDATE} exch cas", 1),
    "red": Instruction("atomic", (2,), f"{_MEMORY} {_UPDATE}"),
    "multimem.ld_reduce": Instruction("multimem_reduce", (2,), f"{_MEMORY} {_UPDATE} acc::f32", 1),
    "multimem.st": Instruction("multimem_put", (2,), _MEMORY),
    "multimem.red": Instruction("multimem_put", (2,), f"{_MEMORY} {_UPDATE}"),
    "fence": Instruction("thread_fence", (0,), f"{_ORDER} sc mbarrier_init sync_restrict::{_SHARED}"),
    "membar": Instruction("thread_fence", (0,), "cta gl sys"),
    "fence.proxy.async": Instruction("proxy_fence", (0,), f"global {_SHARED}"),
    "cvta": Instruction("convert_address", (2,), f"to global const local param {_SHARED}", 1),
    "mapa": Instruction("map_address", (3,), _SHARED, 1),
    "getctarank": Instruction("rank_of_address", (2,), _SHARED, 1),
    "cp.async": Instruction("copy", (3, 4), f"c[ag] global {_SHARED} {_CACHE} L2::cache_hint"),
    "cp.async.commit_group": Instruction("commit", (0,)),
    "cp.async.wait_group": Instruction("wait", (1,)),
    "cp.async.wait_all": Instruction("wait", (0,)),
    "cp.async.mbarrier.arrive": Instruction("arrive_after_copies", (1,), f"noinc {_SHARED}"),
    "cp.async.bulk": Instruction("bulk_copy", (3, 4, 5), _BULK),
    "cp.reduce.async.bulk": Instruction("bulk_copy", (3, 4), f"{_BULK} {_UPDATE}"),
    "cp.async.bulk.tensor": Instruction("tensor_copy", (2, 3, 4), f"{_BULK} [1-5]d tile"),
    "cp.reduce.async.bulk.tensor": Instruction("tensor_copy", (2,), f"{_BULK} [1-5]d tile {_UPDATE}"),
    "cp.async.bulk.commit_group": Instruction("commit", (0,)),
    "cp.async.bulk.wait_group": Instruction("wait", (1,), "read"),
    "st.async": Instruction("store_later", (3,), f"weak cluster v[24] {_BULK}"),
    "red.async": Instruction("store_later", (3,), f"relaxed cluster {_BULK} {_UPDATE}"),
    "mbarrier.init": Instruction("mbarrier_init", (2,), _SHARED),
    "mbarrier.inval": Instruction("mbarrier_invalidate", (1,), _SHARED),
    "mbarrier.expect_tx": Instruction("mbarrier_expect", (2,), _MBARRIER),
    "mbarrier.complete_tx": Instruction("mbarrier_expect", (2,), _MBARRIER),
    "mbarrier.arrive": Instruction("mbarrier_arrive", (2, 3), f"{_MBARRIER} expect_tx noComplete", 1),
    "mbarrier.arrive_drop": Instruction("mbarrier_arrive", (2, 3), f"{_MBARRIER} expect_tx noComplete", 1),
    "mbarrier.test_wait": Instruction("mbarrier_wait", (3,), f"{_MBARRIER} parity", 1),
    "mbarrier.try_wait": Instruction("mbarrier_wait", (3, 4), f"{_MBARRIER} parity", 1),
    **{
        f"{name}{cta}.{action}": instruction
        for name in ("bar", "barrier")
        for cta in ("", ".cta")
        for action, instruction in {
            "sync": Instruction("named_barrier", (1, 2), "aligned"),
            "arrive": Instruction("named_barrier", (2,), "aligned"),
            "red": Instruction("named_barrier", (3, 4), "aligned popc and or", 1),
        }.items()
    },
    "bar.warp.sync": Instruction("warp_barrier", (1,)),
    "barrier.cluster.arrive": Instruction("cluster_barrier", (0,), "release relaxed aligned"),
    "barrier.cluster.wait": Instruction("cluster_barrier", (0,), "acquire aligned"),
    "shfl.sync": Instruction("warp_shuffle", (5,), "up down bfly idx", 2),
    "elect.sync": Instruction("warp_elect", (2,), "", 2),
    "vote.sync": Instruction("warp_vote", (3,), "all any uni ballot", 1),
    "match.any.sync": Instruction("warp_match", (3,), "", 1),
    "redux.sync": Instruction("warp_reduce", (3,), _UPDATE, 1),
    "activemask": Instruction("warp_active", (1,), "", 1),
    "ldmatrix": Instruction("load_matrices", (2,), f"sync aligned m8n8 x[124] trans {_SHARED}", 1),
    "stmatrix": Instruction("store_matrices", (2,), f"sync aligned m8n8 x[124] trans {_SHARED}"),
    "movmatrix": Instruction("transpose_matrix", (2,), "sync aligned m8n8 trans", 1),
    "mma.sync": Instruction("warp_product", (4,), "aligned m16n8k(?:4|8|16|32) row col satfinite", 1),
    "wgmma.mma_async": Instruction("group_product", (4, 6, 7, 8), r"sync aligned m64n\d+k(?:8|16|32) satfinite", 1),
    "wgmma.commit_group": Instruction("commit_products", (0,), "sync aligned"),
    "wgmma.wait_group": Instruction("wait_for_products", (1,), "sync aligned"),
    "griddepcontrol.wait": Instruction("wait_for_grid", (0,)),
    "nanosleep": Instruction("sleep_for", (1,)),
    "trap": Instruction("trap", (0,)),
    "createpolicy": Instruction("hint", (1, 2, 3, 4), r"[\w:]+"),
    **_hints("prefetch prefetchu cp.async.bulk.prefetch applypriority discard setmaxnreg pmevent", 1, 2),
    **_hints("wgmma.fence griddepcontrol.launch_dependents fence.proxy.alias membar.proxy.alias", 0),
    **_hints("fence.proxy.tensormap::generic", 0, 2),
}

SPECIAL_REGISTER = re.compile(
    r"%(?:n?(?:tid|ctaid|clusterid)\.[xyz]|cluster_n?ctaid\.[xyz]|cluster_n?ctarank|laneid|n?warpid|n?smid"
    r"|lanemask_(?:eq|l[te]|g[te])|clock(?:64)?|globaltimer(?:_lo|_hi)?|dynamic_smem_size)"
)

_INSTEAD = {
    r"exit|ret": "return",
    r"(?:add|sub|mad)c\b|.*\.cc\b": "64-bit or __int128 arithmetic",
    r"wmma": "nvcuda::wmma or mma.sync",
    r"(?:wg)?mma|tcgen05": "cuco_ray::Gemm, or a dense mma.sync or wgmma on 8-bit to 32-bit elements",
    r"tensormap|.*im2col": "a tiled tensor map that the host encodes",
    r"(?:atom|red)\b": "atom or red on words of up to 64 bits",
    r"shfl|vote": "its .sync form",
    r"tex|tld4|su(?:ld|st|red)": "ld or st",
}


@functools.cache
def look_up(opcode: str) -> Instruction:
    """The words after the first may come in any order."""
    first, *words = opcode.split(".")
    for name, instruction in INSTRUCTIONS.items():
        head, *needed = name.split(".")
        if head == first and set(needed) <= set(words):
            allowed = "|".join([_TYPES, *needed, *instruction.modifiers.split()])
            if all(re.fullmatch(allowed, word) for word in words):
                return instruction
    instead = next((text for start, text in _INSTEAD.items() if re.match(start, opcode)), "plain CUDA C++")
    raise Untranslatable(f"the PTX instruction {opcode}. Replace it with {instead}")
