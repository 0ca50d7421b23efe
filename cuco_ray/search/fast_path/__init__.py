"""The fast path: from host NCCL calls to verified device code, by rules, or by an LLM where they do not reach."""

from cuco_ray.search.fast_path.lowering import Lowering, fast_path, lower

__all__ = ["Lowering", "fast_path", "lower"]
