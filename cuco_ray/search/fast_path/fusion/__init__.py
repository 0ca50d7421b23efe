"""The fast path's second stage: rules that fuse a step's collectives with the work beside them, with no model."""

from cuco_ray.search.fast_path.fusion.planning import Design, Finding, Plan, findings_of, plan

__all__ = ["Design", "Finding", "Plan", "findings_of", "plan"]
