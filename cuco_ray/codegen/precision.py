"""Which of a loop's terms may be a few bits off, so that a fused kernel can use the GPU's quick forms."""

from cuco_ray.model.graph import Loop

QUICK = {"div": "__fdividef", "exp": "quick_exp", "tanh": "quick_tanh"}
_SMOOTH = {"add", "sub", "mul", "div", "neg", "abs", "exp", "tanh", "erf", "sqrt", "rsqrt", "log"}
_SMOOTH |= {"maximum", "minimum", "where", "cast", "reduce"}
_HALVES = ("bfloat16", "float16")


def approximable(loop: Loop) -> set[int]:
    """Those whose error is lost in a rounding to 16 bits, or in a sum, and on which no test or integer depends."""
    deciding: set[int] = set()
    kept = {store.value for store in loop.stores}
    for at, term in reversed(list(enumerate(loop.terms))):
        if at in deciding or term.op not in _SMOOTH or term.dtype not in ("float32", *_HALVES):
            deciding.update(term.args)
        if at in kept and term.dtype not in _HALVES and (term.op, term.text) != ("reduce", "sum"):
            kept.update(term.args)
    return {at for at, term in enumerate(loop.terms) if term.op in QUICK and term.dtype == "float32"} - deciding - kept
