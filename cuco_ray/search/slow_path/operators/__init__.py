"""What a model is asked to do to a kernel. A new operator is a file with an `Operator`, and its place in OPERATORS."""

from cuco_ray.search.slow_path.operators import crossover, diff, repair, rewrite

OPERATORS = {one.name: one for one in (diff.DIFF, rewrite.REWRITE, crossover.CROSSOVER, repair.REPAIR)}
