from cuco_ray.search.slow_path.operators.base import Operator

# Never drawn: it follows a rejection.
REPAIR = Operator(
    "repair",
    "Repair this file. Find the cause of the rejection and remove it, keeping the idea"
    "{{ ': ' ~ brief.parent.candidate.idea if brief.parent.candidate.idea else '.' }}",
    edits=True,
)
