from cuco_ray.search.slow_path.operators.base import Operator

CROSSOVER = Operator(
    "crossover",
    "Write one kernel that {% if others %}joins the best of this file and of the other parent, and {% endif %}"
    "is faster than {{ 'both' if others else 'this one' }}.",
    mates=True,
)
