"""What prompts teach is true: each example builds, and the judge accepts it for the step that it claims to do."""

import re

import pytest

from cuco_ray import parts, workloads
from cuco_ray.backends import cascade
from cuco_ray.model import legality
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.slow_path import reference
from cuco_ray.search.slow_path.prompts import Prompter
from cuco_ray.search.slow_path.rendering import FOLDER
from tests.search.slow_path.world import HARDWARE, JOB, SERVED
from tests.sweeps import sweep

EXAMPLES = {path.stem: path.read_text() for path in sorted((FOLDER / "examples").glob("*.cu"))}
for part in reference.PARTS:
    if example := reference.example(parts.installed()[f"cuco_ray/{part.name}.cuh"]):
        EXAMPLES[part.name] = example
TOY = """\
// Counts things.
// Use it with care.
//
// Example: nothing at all.
//   #include <cuco_ray/toy.cuh>
#pragma once
namespace cuco_ray {
namespace detail {
int hidden();
}  // namespace detail

// By value.
template <class T> class Counter {
  int before_;  // private

 public:
  Counter(int start) : count_(start) { reset({}); }
  // Adds one.
  __device__ __forceinline__ void add() { if (true) { ++count_; } }
  int limit = 3;  // at most

 private:
  // The count.
  int count_;
};

}  // namespace cuco_ray
"""
TOY_PAGE = """\
# `<cuco_ray/toy.cuh>`: Counts things.

Use it with care.

```cuda
// By value.
template <class T> class Counter {
 public:
  Counter(int start);
  // Adds one.
  __device__ void add();
  int limit = 3;  // at most
};
```

```cuda
// nothing at all.
#include <cuco_ray/toy.cuh>
```
"""


def changed(name, reference, **fields):
    workload = workloads.load(name) if isinstance(name, str) else name
    shapes = {"default": workload.shapes["sim"], "sim": workload.shapes["sim"]}
    reference = f"def reference(xp, inputs, dims):\n    return [{reference} for r in range(len(inputs))]\n"
    return workload.model_copy(update={"reference": reference, "shapes": shapes, "ranks": (3,), **fields})


def step_of(name):
    """The example is its own baseline, which must pass the reference."""
    if name == "gemm":
        c = workloads.load("gemm_allgather").outputs["c"].model_copy(update={"shape": ("m", "n")})
        return changed("gemm_allgather", "{'c': inputs[r - 1]['a'] @ inputs[r - 1]['b'].T}", outputs={"c": c})
    y = JOB.workload.outputs["y"].model_copy(update={"shape": ("n",)})
    value = "inputs[r]['x'] + 2 * inputs[r - 1]['x']" if name == "channel" else "inputs[r - 1]['x']"
    return changed(JOB.workload, f"{{'y': {value}}}", outputs={"y": y})


@pytest.mark.nvcc
@pytest.mark.parametrize("name", sweep(EXAMPLES, always=["gin", "attention"]))
def test_an_example_compiles_with_nvcc(name):
    job = JOB.model_copy(update={"backend": "cuda", "judge": JOB.judge.model_copy(update={"simulate": False})})
    built = cascade.build(job, HARDWARE.model_copy(update={"gin": "loopback"}), EXAMPLES[name])
    assert not isinstance(built, Verdict), built.message


@pytest.mark.parametrize("name", ["channel", "channel_mailbox", "gemm", "lsa", "gin"])
def test_an_example_does_what_it_says(name):
    workload = step_of(name).model_copy(update={"baseline": EXAMPLES[name]})
    with cascade.Cascade(Job(workload=workload, backend="sim", shapes=("sim",), ranks=3)) as judge:
        verdict = judge.judge(EXAMPLES[name], "quick")
    assert verdict.ok, verdict.message


def test_a_part_is_one_header_and_one_row(monkeypatch):
    monkeypatch.setattr(reference, "PARTS", (*reference.PARTS, reference.Part("toy")))
    job = JOB.model_copy(update={"parts": parts.installed() | {"cuco_ray/toy.cuh": TOY}})
    assert TOY_PAGE in Prompter(job, HARDWARE, SERVED).system


@pytest.mark.parametrize("part", reference.PARTS, ids=lambda part: part.name)
def test_a_page_has_declarations_and_no_bodies(part):
    code = re.sub("//.*", "", reference.page(part, parts.installed()).split("```")[1])
    assert code.count("{") == code.count("}")
    assert re.findall(r"\breturn\b|\bthrow\b|\basm\b|private:|#", code) == []


def test_the_pages_answer_what_models_had_to_guess():
    text = "".join(reference.page(part, parts.installed()) for part in reference.PARTS)
    facts = ["inputs too", "int group, matrix, row, col", "void sync() const;", "void spin_until(Watchdog dog,"]
    assert [fact for fact in [*facts, "below `capacity`", "granularity shape only put()"] if fact not in text] == []


@pytest.mark.parametrize("name", workloads.builtin_names())
def test_a_built_in_workload_gets_the_parts_that_it_needs_and_no_seed(name):
    workload = workloads.load(name)
    job = Job(workload=workload, backend="cuda", shapes=("default",), ranks=workload.ranks[0])
    system = Prompter(job, HARDWARE, SERVED).system
    assert all(f"`{tensor}`" in system for tensor in workload.tensors)
    assert ("gemm.cuh>`" in system) == ("gemm" in name or name in ("kv_transfer", "moe"))
    assert ("gemm_sum.cuh>`" in system) == (name in ("gemm_allreduce", "gemm_reduce_scatter"))
    assert ("attention.cuh>`" in system) == ("attention" in name)
    assert not any(seed.strip() in system for seed in workload.seeds.values())


@pytest.mark.parametrize(("arch", "portable"), [("sm_90a", False), ("sm_100a", True), ("sm_80", True)])
def test_the_model_and_the_user_hear_which_tile_loop_they_have(arch, portable):
    job = JOB.model_copy(update={"workload": workloads.load("gemm_allgather"), "shapes": ("default",)})
    hardware = HARDWARE.model_copy(update={"arch": arch})
    assert ("Keeping cuBLAS" in Prompter(job, hardware, SERVED).system) == portable
    assert any("Ampere's" in line for line in legality.caveats(hardware)) == portable
    order = list(reference.pages(job, hardware))
    assert (order.index("blas") < order.index("gemm")) == portable
