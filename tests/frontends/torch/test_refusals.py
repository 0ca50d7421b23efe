"""What cannot be lowered is named with its line and a way forward, and a model can then write the baseline."""

import importlib.util

import pytest

from cuco_ray import api, workloads
from cuco_ray.errors import InputError, SetupError
from cuco_ray.export.call import Call
from tests.llm_server import LlmServer

STEP = """
def step(x):
    {}
    dist.all_reduce(x)
    return x

def example_inputs(rank, ranks, *, tokens=8):
    return torch.randn(tokens, 4)
"""
CUSTOM = """
@torch.library.custom_op("refusals::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x
"""
TRITON = """
import triton

@triton.jit
def kernel(x):
    pass
"""


@pytest.mark.parametrize(
    ("line", "more", "words"),
    [
        ("x = x[x > 0]", "", ["depends on data", "fixed capacity", "--llm"]),
        ("x = x * (x.norm() > 1).item()", "", ["on the host", "torch.where", "--llm"]),
        ("x = twice(x)", CUSTOM, ["custom operator refusals::twice", "--llm"]),
        ("kernel[(1,)](x)", TRITON, ["Triton", "--llm"]),
        ("x = torch.linalg.qr(x).R", "", ["linalg_qr", "not lowered"]),
        ("dist.all_reduce(x, group=dist.new_group([0, 1]))", "", ["second group", "--ranks"]),
        ("x = F.dropout(x)", "", ["random", "example_inputs"]),
        ("x = x @ W", "W = torch.randn(4, 4)", ["none of its arguments", "parameter"]),
        ("x = NORM(x)", "NORM = torch.nn.LayerNorm(4)", ["a module's parameter", "functional_call"]),
        ("SEEN.add_(x.sum())", "SEEN = torch.zeros(1)", ["updates a tensor that is none of its arguments"]),
        ("x = MEAN['x'] = MEAN['x'] / 2 + x", "MEAN = {'x': 0}", ["from one call for the next"]),
        ("x = x * next(COUNT)", "COUNT = iter(range(1, 999))", ["from one call for the next"]),
        ("x = torch.complex(x, x).exp().real", "", ["exp on complex numbers", "view_as_real"]),
        ("x[torch.arange(2)] = x[:3]", "", ["RuntimeError", "broadcast"]),
        ("x = dist.all_reduce(x) + 1", "", ["work in place"]),
        ("dist.recv(x, (dist.get_rank() + 1) % 2)", "", ["waits for ever"]),
        ("dist.broadcast(x[: 1 + dist.get_rank()], 0)", "", ["expects", "is sent"]),
        ("x = x.view(3, -1)", "", ["RuntimeError", "invalid for input"]),
        ("x = missing(x)", "", ["NameError", "missing"]),
    ],
)
def test_a_refusal_names_the_line(line, more, words, written):
    with pytest.raises(InputError, match=r"step\.py:4: ") as raised:
        workloads.load(written(STEP.format(line) + more))
    assert all(word in str(raised.value) for word in words), raised.value


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def step(x:", r"step\.py:3: "),
        ("def other(x): pass", r"no function `step`.*step\.py:NAME"),
        ("def step(x): pass", "no function `example_inputs`"),
        ("def step(x, w): pass\ndef example_inputs(rank, ranks): return torch.ones(1)", "does not fit.*'w'"),
        ("def step(x): pass\ndef example_inputs(rank, ranks): return torch.ones(1)", "no new tensor"),
        ("def step(x): pass\ndef example_inputs(rank, ranks, n): pass", "keywords that have defaults"),
        ("def step(m): pass\ndef example_inputs(rank, ranks): return torch.nn.Linear(2, 2)", "holds a Linear"),
        (
            "def step(x): return -x\ndef example_inputs(rank, ranks): return torch.ones(4096, 4096)",
            "a keyword for each",
        ),
        (STEP.format("pass") + 'SHAPES = {"sim": {"token": 2}}', "no such dimension.*tokens"),
        (STEP.format("x = x.view(-1, 8, 4)") + 'SHAPES = {"sim": {"tokens": 3}}', r"at the shape 'sim' \(tokens=3\)"),
        (STEP.format("dist.isend(x + 1, 0), dist.get_rank() or dist.irecv(x, 1)"), "never waits for a receive"),
        (STEP.format("return dist.all_reduce(x, async_op=True)"), r"holds a Work.*wait\(\)"),
        (STEP.format("pass") + "step = torch.nn.ReLU()", "is a module.*functional_call"),
        (STEP.format("pass") + "raise SystemExit(2)", "__main__"),
        (
            "def step(p): return p.grad + 1\ndef example_inputs(rank, ranks):\n"
            "    p = torch.ones(2, requires_grad=True)\n    p.grad = torch.ones(2)\n    return p",
            "comes with a `grad`",
        ),
        (
            "def step(a, b): a += b[0]\ndef example_inputs(rank, ranks): return (x := torch.ones(4)), x[2:]",
            "updates a, which shares memory with b",
        ),
        (STEP.format("return {0: -x}"), "the key 0"),
        (
            STEP.format("x = x[(x[:, 0] * 0).long() + 7]").replace("=8", "=64") + 'SHAPES = {"sim": {"tokens": 4}}',
            "at .*4",
        ),
        (STEP.format("pass") + 'AS_MADE = ["y"]', "AS_MADE names 'y'"),
        (STEP.format("pass") + 'WEIGHTS = ["y"]', "WEIGHTS names 'y'"),
        (STEP.format("pass") + 'WEIGHTS = ["x"]', "which the step updates"),
    ],
)
def test_a_wrong_file_is_explained(text, words, written):
    with pytest.raises(InputError, match=words):
        workloads.load(written(text))


def test_a_step_that_changes_its_callers_dict_is_not_exported(written, caplog):
    path = written("""
    def step(x, state):
        state["step"] += 1
        return x / state["step"]

    def example_inputs(rank, ranks):
        return torch.randn(4), {"step": 1}
    """)
    workload = workloads.load(path, 2)
    assert "no winner can be exported" in caplog.text
    with pytest.raises(InputError, match="changes the entries of `state`"):
        Call(workload, "default")


def test_without_pytorch_the_message_names_the_extra(written, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "torch" else find(name, *rest))
    with pytest.raises(SetupError, match=r"cuco-ray\[torch\]"):
        workloads.load(written(STEP.format("pass")))


BASELINE = """```cuda
#include <cuco_ray/kernel.cuh>

struct Kernel {
  explicit Kernel(cuco_ray::Context& ctx) {}

  void step(cuco_ray::Context& ctx) {
    float* x = ctx.tensor("x").as<float>();
    ncclAllReduce(x, x, 4 * ctx.dim("tokens"), ncclFloat, REDUCTION, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
```"""


def test_a_scripted_model_writes_the_baseline_and_the_function_judges_it(written):
    path = written(STEP.format("assert x.abs().sum().item() >= 0") + 'SHAPES = {"sim": {"tokens": 2}}')
    replies = iter([BASELINE.replace("REDUCTION", "ncclMax"), BASELINE.replace("REDUCTION", "ncclSum")])
    with LlmServer(lambda request: next(replies)) as server:
        trial = api.transform(path, comm="lsa", backend="sim", ranks=2, llm=server.url)
    first, second = (request["messages"][-1]["content"] for request in server.requests)
    assert "def step(x)" in first
    assert "tokens = 1 to 8" in first
    assert "values are wrong" in second
    assert trial.verdict.ok
    assert "collectives.all_reduce" in trial.candidate.source
