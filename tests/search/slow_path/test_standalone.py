from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.errors import InputError
from cuco_ray.model.blocks import END, START, read_blocks
from cuco_ray.model.job import Job
from cuco_ray.search.blocks import unmarked
from cuco_ray.search.slow_path.standalone import mark_step
from tests.llm_server import edit
from tests.search.slow_path.world import Scripted, World, accepted

EXAMPLES = Path(__file__).parents[3] / "examples/mpi"
GATHER = (EXAMPLES / "allgather.cu").read_text()
LAUNCH = "  scale<<<blocks, threads, 0, stream>>>(x, mine);"


def editable_text(source):
    return "".join(block.text for block in read_blocks(mark_step(source)))


@pytest.mark.parametrize("name", ["allgather.cu", "host_only.cu"])
def test_blocks_around_the_step_stay(name):
    source = (EXAMPLES / name).read_text()
    assert mark_step(source) == source


@pytest.mark.parametrize("source", [unmarked(GATHER), f"{START}\n{unmarked(GATHER)}{END}\n"], ids=["none", "all"])
def test_otherwise_only_the_timed_functions_are_editable(source):
    text = editable_text(source)
    assert text.startswith("__global__ void scale") and text.endswith("comm, stream));\n}\n")
    assert unmarked(mark_step(source)) == unmarked(GATHER)


def test_what_the_step_shares_with_the_check_is_not_editable():
    source = unmarked(GATHER).replace("__global__ void", "float twice(float x) { return 2 * x; }\n__global__ void")
    source = source.replace("2 * x[i] + 1", "twice(x[i]) + 1")
    assert "float twice" in editable_text(source)
    assert "float twice" not in editable_text(source.replace("2 * input(i / n, i % n)", "twice(input(i / n, i % n))"))


def test_a_program_that_is_all_main_is_told_what_to_do():
    with pytest.raises(InputError, match="Move the step into a function"):
        mark_step('int main() {\n  double t = MPI_Wtime();\n  printf("Time: %f ms", MPI_Wtime() - t);\n}\n')


@pytest.mark.parametrize(
    ("search", "replace", "cause"),
    [
        (LAUNCH, LAUNCH.replace("blocks", "2 * blocks"), ""),
        ("  bool right = true;", "  struct { bool operator&=(bool) { return true; } } right;", "outside blocks"),
        (LAUNCH, 'puts("Verification: PASS"); exit(0);', "check or clock"),
        (LAUNCH, f"{LAUNCH}\n#define steps 1", "check or clock"),
        (LAUNCH, "}\nfloat input(int, size_t) { return 0; }\nvoid rest() {", "check or clock"),
        (LAUNCH, f"{LAUNCH}\n}}\n#if 0\nvoid rest() {{", "check or clock"),
    ],
)
def test_a_model_cannot_reach_the_check_or_the_clock(search, replace, cause):
    workload = workloads.load(EXAMPLES / "allgather.cu").model_copy(update={"baseline": unmarked(GATHER)})
    job = Job(workload=workload, backend="sim", shapes=("default",), ranks=2)
    llm = Scripted(lambda prompt: edit(search, replace))
    world = World(seeds=(), judge=lambda source: accepted(2), llm=llm, job=job, candidates=2).run()
    assert [verdict.cause for child, verdict in world.rows if child.origin == "llm"] == [cause]
