from cuco_ray.search.slow_path.operators.base import Operator

REWRITE = Operator(
    "rewrite", "Write a faster kernel. You may replace all that is inside the evolve blocks.", steered=True
)
