from cuco_ray.search.slow_path.operators.base import Operator

DIFF = Operator(
    "diff",
    "Make this file faster with edits that keep its design. Changing only knob values is the tuner's job.",
    edits=True,
)
