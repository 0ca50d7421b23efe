from cuco_ray.search.slow_path.operators.base import Operator

DIFF = Operator(
    "diff",
    "Make this file faster with edits that keep its design. A change of knob values alone is the tuner's job, not yours.",
    edits=True,
)
