"""The PTX that the simulator runs, in words for prompts. backends/sim/ptx/instructions.py has the table."""

SUMMARY = (
    "ld, ldu, st, atom, red, fence and membar with any order, scope, vector and cache hint; prefetch, createpolicy, "
    "applypriority, discard; cp.async, cp.async.bulk and cp.reduce.async.bulk (plain, or tensor in tile mode) with "
    "their groups; mbarrier, st.async, fence.proxy; bar, barrier, barrier.cluster, mapa, getctarank, cvta; "
    "shfl, vote, match.any, elect, redux, activemask; multimem; ldmatrix, stmatrix, movmatrix, dense mma (m16n8) "
    "and wgmma; cvt, mov, setp, selp, and integer, bit, float, packed and approximate arithmetic without carries; "
    "special registers, local .reg, predicates, bra; nanosleep, griddepcontrol, setmaxnreg, trap"
)
