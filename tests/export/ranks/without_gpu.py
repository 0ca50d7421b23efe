"""Installed exports on a machine without a GPU."""

import collections
import functools
import importlib.util
import inspect
import re
import sys
import types
import weakref
from pathlib import Path

sys.modules["helpers"] = types.ModuleType("helpers")  # the application's own, of the same name as the step's

import cached  # noqa: E402
import layer  # noqa: E402
import linear  # noqa: E402
import rooted  # noqa: E402
import shaped  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import update  # noqa: E402
from cases import counting, main, raising, rank, ranks, saying, summed  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


def linear_inputs(tokens=16, grad=False):
    return torch.randn(tokens, 16, requires_grad=grad), torch.randn(32, 16, requires_grad=grad)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def case_cuco_ray_is_not_installed():
    assert importlib.util.find_spec("cuco_ray") is None


def case_it_falls_back_and_says_so_once():
    with counting(linear, fallback=3), saying("linear falls back on the original function"):
        for tokens in (16, 16, 999):
            x, w = linear_inputs(tokens)
            assert_close(linear.step(x, w), summed(x @ w.T))


def case_the_snippet_of_the_docs_runs():
    page = Path(__file__).parents[3] / "docs/export.md"
    sys.modules["fused_mlp"] = linear
    x, w = linear_inputs()
    exec(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[0], names := {"x": x, "w": w})
    assert_close(names["y"], summed(x @ w.T))


def case_it_has_the_signature_of_the_original():
    assert str(inspect.signature(shaped.step)) == "(x, state, gains, eps=0.001, mode='sum', *, group=None)"
    with raising(TypeError, "missing 1 required"):
        layer.step(torch.zeros(3, 40), torch.zeros(40))


def case_opcheck():
    torch.library.opcheck(torch.ops.linear.step, linear_inputs(grad=True))
    torch.library.opcheck(torch.ops.shaped.step, [torch.randn(size) for size in ((6, 8), (6, 8), 8, 8)])


def case_values_and_gradients_are_the_originals():
    for step in (linear.step, torch.ops.linear.step, compiled(linear.step, dynamic=True)):
        for tokens in (5, 40):
            (x, w), upstream = linear_inputs(tokens, grad=True), torch.randn(tokens, 32)
            y = step(x, w)
            y.backward(upstream)
            assert_close((y, x.grad, w.grad), (summed(x @ w.T), upstream @ w, upstream.T @ x))


def case_a_backward_repeats_only_what_it_needs():
    def operations(loss):
        with torch.profiler.profile() as profile:
            loss.backward()
        return collections.Counter(event.name for event in profile.events())

    for _ in range(2):
        (x, w), upstream = linear_inputs(9, grad=True), torch.randn(9, 32)
        gains = [torch.randn(8, requires_grad=True) for _ in range(2)]
        cheap = operations((torch.ops.linear.step(x, w) * upstream).sum())
        whole = operations(torch.ops.shaped.step(torch.randn(3, 8), torch.randn(3, 8), *gains).sum())
        assert_close((x.grad, w.grad), (upstream @ w, upstream.T @ x))
    assert (cheap["gloo:all_reduce"], whole["gloo:all_reduce"]) == (0, 1), (cheap, whole)


def case_other_shapes_and_dtypes_compile():
    x, w = torch.randn(2, 3, 16).double(), torch.randn(32, 16).double()
    assert_close(compiled(linear.step)(x, w).float(), summed(x @ w.T))


def case_updates_in_place_lists_constants_and_groups():
    x, state, *gains = (torch.randn(size, requires_grad=True) for size in ((6, 8), (6, 8), 8, 8))

    def model(step, **options):
        own = state * 1
        y, same, nothing = step(x, own, gains, **options)
        assert same is own and nothing is None
        return (y * own).sum()

    def trained(model, step, **options):
        loss = model(step, **options)
        return loss, torch.autograd.grad(loss, [x, state, *gains])

    options = {"eps": 0.5, "group": dist.new_group()}
    assert_close(trained(model, compiled(shaped.step)), trained(model, shaped._workload.original))
    for run, given in ((model, {"mode": "mean"}), (model, options), *[(compiled(model), options)] * 2):
        assert_close(trained(run, shaped.step, **given), trained(model, shaped._workload.original, **given))


def case_a_step_that_fills_a_cache_trains():
    x = torch.ones(4, requires_grad=True)
    y = torch.ops.cached.step(x) + torch.ops.cached.step(x)
    cached._workload.original.__globals__["ramp"].cache_clear()  # as after a kernel, which does not fill it
    y.sum().backward()
    assert_close(x.grad, 2 * torch.arange(4.0))


def case_an_optimizer_updates_parameters_and_keeps_its_named_tuples():
    for step in (update.step, compiled(update.step)):
        weight, grad = torch.nn.Parameter(torch.ones(4)), torch.full([4], 0.5)
        result = step(update._workload.example_inputs(rank, ranks)[0]._replace(weight=weight, grad=grad))
        assert_close((weight.detach(), result.norm), (torch.full([4], 0.9), torch.tensor(2.0)))
        assert weight.is_leaf and not result.mean.requires_grad
    torch.ops.update.step(weight, grad)
    assert_close(weight.detach(), torch.full([4], 0.8))


def case_arguments_and_results_may_differ_between_ranks():
    x, parts = torch.full([5], 2.0), [torch.full([5], 3.0), torch.full([5], 4.0)]
    for step in (rooted.step, compiled(rooted.step)):
        own, total = step(x, None if rank else parts)
        assert_close((own, total), (x + parts[rank], None if rank else torch.full([5], 14.0)))


def case_a_cuda_workload_falls_back_on_its_reference():
    x, gain = torch.randn(5, 40).to(torch.float8_e4m3fn), torch.randn(40).to(torch.float8_e5m2)
    total = summed(x.float() * gain.float())
    with saying("falls back on the reference"):
        for step in (layer.step, compiled(layer.step)):
            residual = torch.ones(5, 40)
            assert_close((*step(x, gain, residual), residual), (total, total + 1, total + 1))


def case_verify_sees_a_wrong_value():
    from layer._runtime import trials

    spec = layer._package.spec
    sample = spec.shapes[0].samples[0]
    inputs = trials.make_inputs(spec, sample.dims, sample, 1, torch.device("cpu"))[0]
    total, residual = layer.step(*inputs[:2], inputs[2].clone())
    assert trials.difference_from_reference(spec, sample.dims, inputs, {"total": total, "residual": residual}) == ""
    total[3, 1] += 0.1
    assert "value 121 of total" in trials.difference_from_reference(spec, sample.dims, inputs, {"total": total})


def case_a_cuda_workload_raises_for_a_gradient():
    x, gain = torch.randn(5, 40, requires_grad=True), torch.randn(40)
    for step in (layer.step, compiled(layer.step)):
        total = step(x, gain, torch.ones(5, 40))[0]
        with raising(RuntimeError, "layer.step has no gradient"):
            total.sum().backward()


def case_wrong_shapes_are_an_error():
    with raising(ValueError, "takes shapes such as x: [12, 40], gain: [40], residual: [12, 40]"):
        layer.step(torch.zeros(3, 40), torch.zeros(41), torch.zeros(3, 40))


def case_ranks_that_disagree_get_an_error_and_can_go_on():
    with raising(linear.DisagreementError, "rank 1 made a call with x: torch.float32 [999, 16]"):
        linear.step(*linear_inputs(999 if rank else 16))
    x, w = linear_inputs()
    assert_close(linear.step(x, w), summed(x @ w.T))


def case_all_ranks_take_the_choice_of_the_one_that_objects():
    from linear._runtime import choice

    team = linear._package.team(None)
    opinions = [choice.on_sizes(team.spec, (n, 32), (), rank, ranks, team.options) for n in (16, 17)]
    assert [opinion.way for opinion in opinions] == [choice.Way.KERNEL, choice.Way.BASELINE]
    settled = team._meet("a call", opinions[rank])
    assert settled.way == choice.Way.BASELINE and "not verified with tokens=17, hidden=32" in settled.reason


def case_the_native_shortcut_takes_only_calls_that_have_a_plan():
    import shortcut
    from linear._runtime.team import Plan

    shortcut.start(torch.Tensor.__dlpack_c_exchange_api__)
    package, team, (x, w), noted = linear._package, linear._package.team(None), linear_inputs(), []
    quick = lambda: noted.append(1), lambda tensors: ("direct",) if tensors[0] is x else None, lambda _: ("runner",)
    team.shortcuts[shortcut.describe((x, w)), (), None, False, False] = Plan("", "kernel", None, None, quick)
    package.eager_call = functools.partial(shortcut.shortcut, package._settings)
    try:
        with counting(linear, kernel=3), torch.no_grad():
            others = x.clone(), x.clone().requires_grad_()
            assert [linear.step(each, w) for each in (x, *others)] == ["direct", "runner", "runner"] and len(noted) == 3
        with counting(linear, fallback=6):
            for inputs in ((others[1], w), (x[1:], w), (x.double(), w.double()), (torch.nn.Parameter(x, False), w)):
                linear.step(*inputs)
            with FlopCounterMode(display=False):
                linear.step(x, w)
            compiled(linear.step)(x, w)
    finally:
        package.eager_call = package.call
        team.shortcuts.clear()


def case_a_group_can_end():
    group = dist.new_group()
    shaped.step(torch.ones(6, 8), torch.ones(6, 8), [torch.ones(8)] * 2, group=group)
    dist.barrier()
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    assert group() is None


main(globals())
