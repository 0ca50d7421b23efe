from cuco_ray.search.slow_path.operators.base import Operator

DIFF = Operator(
    "diff",
    "Make this file faster with a few small edits. A change of knob values alone is the tuner's job, not yours.",
    edits=True,
)
