"""Steps as users write them, from the .py file to a baseline that the simulator holds to the function."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray import api, config, workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.model.workload import Range

EXAMPLES = Path(__file__).parents[3] / "examples" / "torch"


def kinds(workload, rank=0, ranks=4):
    dims = workload.largest_dims("default", ranks)
    return [node.kind for node in workload.step_graph.variant({**dims, "rank": rank}).nodes]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sequence_parallel_mlp", "exchange product loop product exchange"),
        ("fsdp_step", "exchange loop exchange"),
        ("ulysses", "loop exchange loop exchange loop exchange loop loop loop attention loop exchange loop"),
        ("moe", "sort loop loop scan loop loop exchange loop product loop product loop exchange loop"),
    ],
)
def test_an_example_is_fused_as_far_as_a_compiler_would(name, expected, checked):
    assert kinds(checked(EXAMPLES / f"{name}.py", 4)) == expected.split()


def test_a_written_folder_runs_and_rejects_wrong_kernels(tmp_path):
    cuco_ray.init_workload(tmp_path / "new", source=EXAMPLES / "row_parallel_rmsnorm.py")
    workload = workloads.load(tmp_path / "new")
    assert workload.ranks == (2, 4)
    assert workload.shapes["default"] == {"tokens": Range(min=1, max=2048), "hidden": 4096}
    assert workload.inputs["w"].shape == ("hidden", "hidden / ranks")
    assert all(spec.ordinary for spec in workload.tensors.values())
    assert list(workload.outputs) == ["residual", "out"]
    assert workload.outputs["out"].same_on_all_ranks
    assert kinds(workload) == ["product", "exchange", "loop"]

    with Cascade(api.make_job(workload, config.load(None), backend="sim")) as cascade:
        for right, wrong in [("1e-06f", "0.2f"), ("ncclSum", "ncclMax")]:
            assert right in workload.baseline
            assert cascade.judge(workload.baseline.replace(right, wrong), "quick").status == "rejected"

    script = f"import sys, cuco_ray.workloads as w; w.load({str(tmp_path / 'new')!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_ranks_may_differ_in_their_code_arguments_and_results(written, checked):
    workload = checked(
        written("""
        def step(x, parts, scale):
            rank, ranks = dist.get_rank(), dist.get_world_size()
            mine = torch.empty_like(x)
            dist.scatter(mine, list(parts.unbind()) if rank == 0 else None)
            if rank % 2:
                dist.recv(x[1:], rank - 1)
            else:
                dist.send(mine[1:] * scale, rank + 1)
            counts = torch.tensor([[2, 2, 2, 2], [1, 3, 1, 3], [3, 1, 3, 1], [2, 2, 2, 2]][rank], device="cuda")
            theirs = torch.empty_like(counts)
            dist.all_to_all_single(theirs, counts)
            rows = x.new_empty(sum(theirs.tolist()), x.shape[1])
            dist.all_to_all_single(rows, mine[:1].repeat(int(counts.sum()), 1), theirs.tolist(), counts.tolist())
            everyone = [torch.empty_like(rows) for _ in range(ranks)] if rank == 0 else None
            dist.gather(rows, everyone)
            return torch.stack(everyone) if rank == 0 else None

        def example_inputs(rank, ranks, *, tokens=6, hidden=8):
            parts = torch.randn(ranks, tokens, hidden) if rank == 0 else None
            return torch.randn(tokens, hidden), parts, hidden**-0.5
        """),
        ranks=4,
        lowered=True,
    )
    assert workload.roles[workload.inputs["parts"].role] == workload.roles[workload.outputs["out"].role] == "rank == 0"
    assert workload.function.result({"rank": 1, "ranks": 4}).text == "None"
    assert workload.function.parameters["scale"].kind == "varying"


def test_a_training_step_with_lists_and_overlap(written, checked):
    written(
        "def loss_of(x, first, second):\n    return F.linear(F.linear(x, first).tanh(), second).square().mean()",
        "net.py",
    )
    workload = checked(
        written("""
        from net import loss_of

        def train(x, weights, frozen, lr=0.1):
            leaves = [w.detach().requires_grad_() for w in weights]
            loss = loss_of(x, *leaves)
            flat = torch.cat([g.flatten() for g in torch.autograd.grad(loss, leaves)])
            work = dist.all_reduce(flat, async_op=True)
            beside = x @ frozen
            work.wait()
            grads = [g.view_as(w) for g, w in zip(flat.split([w.numel() for w in weights]), weights)]
            torch._foreach_add_(weights, grads, alpha=-lr)
            return {"loss": loss.detach(), "beside": beside}

        def example_inputs(rank, ranks, *, batch=64, width=96, inner=160):
            shared = torch.Generator().manual_seed(7)
            weights = [torch.randn(shape, generator=shared) / 8 for shape in [(inner, width), (3, inner)]]
            return torch.randn(batch, width), weights, torch.randn(width, width)

        WEIGHTS, SYMMETRIC = ["frozen"], ["weights"]
        """).with_name("step.py:train"),
        ranks=2,
        lowered=True,
    )
    assert list(workload.outputs) == ["weights_0", "weights_1", "out_loss", "out_beside"]
    assert workload.inputs["frozen"].constant
    assert [name for name, spec in workload.inputs.items() if not spec.ordinary] == ["weights_0", "weights_1"]
    assert "ctx.comm, side)" in workload.baseline
    assert list(workload.function.modules) == ["net.py"]


def test_dtensors_and_a_module_with_passed_weights(written):
    path = written("""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard

    MESH = init_device_mesh("cuda", (dist.get_world_size(),))

    def step(x, weights):
        with torch.device("meta"):
            layer = torch.nn.Linear(16, 16, bias=False)
        y = torch.func.functional_call(layer, weights, (x,))
        return DTensor.from_local(y, MESH, [Partial()]).redistribute(MESH, [Shard(0)]).to_local()

    def example_inputs(rank, ranks, *, tokens=8):
        return torch.randn(tokens, 16), dict(torch.nn.Linear(16, 16, bias=False).named_parameters())
    """)
    workload = workloads.load(path, 2)
    assert kinds(workload, ranks=2) == ["product", "exchange"]
    assert workload.outputs["out"].dimensions({"tokens": 8, "ranks": 2}) == (4, 16)


def test_the_baseline_keeps_an_overlap_that_is_written_with_streams(written):
    path = written("""
    SIDE = torch.cuda.Stream()

    def step(grad, found_inf, x):
        with torch.cuda.stream(SIDE):
            dist.all_reduce(grad)
        y = x @ x.T
        torch.cuda.current_stream().wait_stream(SIDE)
        torch._amp_foreach_non_finite_check_and_unscale_([grad], found_inf, torch.tensor([0.5]))
        return dist.all_reduce(y, async_op=True).get_future().then(lambda done: done.value()[0] / 2).wait()

    def example_inputs(rank, ranks, *, tokens=4):
        return torch.randn(8), torch.zeros(1), torch.nn.init.trunc_normal_(torch.empty(tokens, 8))
    """)
    workload = workloads.load(path, 2)
    assert workload.baseline.count("ctx.comm, side)") == 1
    assert list(workload.outputs) == ["grad", "found_inf", "out"]


def test_the_step_takes_the_way_that_it_takes_on_a_gpu(written):
    path = written("""
    def step(x, w):
        assert x.device.type == "cuda"
        with torch.autocast(x.device.type):
            y = x @ w
            return y, F.layer_norm(y, [4]), y**2

    def example_inputs(rank, ranks):
        return torch.randn(4, 4), torch.randn(4, 4, dtype=torch.bfloat16 if torch.cuda.is_available() else None)
    """)
    dtypes = {name: spec.dtype for name, spec in workloads.load(path, 2).tensors.items()}
    assert dtypes == {"x": "float32", "w": "bfloat16", "out_0": "float16", "out_1": "float32", "out_2": "float32"}


def test_a_group_is_known_by_its_name(written):
    path = written("""
    def step(x, topk_group=None, tp_group=None):
        if tp_group is not None:
            dist.all_reduce(x, group=tp_group)

    def example_inputs(rank, ranks):
        return torch.randn(4)
    """)
    parameters = workloads.load(path, 2).function.parameters
    assert [value.kind for value in parameters.values()] == ["tensor", "constant", "group"]


def test_a_partial_function_keeps_its_keywords(written):
    path = written("""
    import functools
    step = functools.partial(lambda x, gain, shift=0: x * gain + shift, gain=2)

    def example_inputs(rank, ranks):
        return torch.randn(4)
    """)
    assert workloads.load(path, 2).function.signature == "x, *, gain, shift"


def test_caches_complex_numbers_bags_and_routing_agree_with_pytorch(written, checked):
    path = written("""
    import functools

    @functools.cache
    def turns(length):
        angles = torch.outer(torch.arange(length), 0.5 ** torch.arange(4))
        return torch.polar(torch.ones_like(angles), angles)

    def step(x, ids, offsets):
        turned = torch.view_as_complex(x.view(len(x), 4, 2)) * turns(len(x)).conj()
        dist.all_reduce(turned)
        bags = [F.embedding_bag(ids, x, offsets, mode="mean", padding_idx=1)]
        bags += [F.embedding_bag(ids, x, offsets, mode="sum", per_sample_weights=x[:, 0], include_last_offset=True)]
        pooled = F.avg_pool2d(x[None], (3, 2), 2, (1, 0)) + torch.eye(300)[:3, :4]
        torch.split_with_sizes_copy(x, [3, 5], 1, out=(parts := [x.new_empty(6, 3), x.new_empty(6, 5)]))
        places = torch.histc(ids, 4, 1, 5), torch.searchsorted(offsets, ids, right=True)
        return torch.view_as_real(turned), bags, pooled, torch._foreach_maximum(parts, 0.0), places

    def example_inputs(rank, ranks):
        return torch.randn(6, 8), torch.randint(6, (6,)), torch.tensor([0, 2, 2, 6])
    """)
    checked(path, 2)


def test_long_reductions_take_two_passes(written, checked):
    workload = checked(
        written("""
        def step(x):
            sums = torch.cat([x.sum(0), x.square().sum()[None], x.argmax()[None]])
            dist.all_reduce(sums)
            return sums

        def example_inputs(rank, ranks, *, tokens=4096):
            return torch.randn(tokens, 64)

        SHAPES = {"sim": {"tokens": 131}}
        """),
        ranks=2,
    )
    assert workload.baseline.count("cdiv(") >= 2


def test_floats_that_are_quotients_of_sizes_leave_the_dimensions_free(written, checked):
    workload = checked(
        written("""
        def step(x):
            dist.all_reduce(x)
            tokens, side, _ = x.shape
            rows, columns = torch.triu_indices(side, side, offset=1)
            return x[:, rows, columns] * ((tokens + 1) / tokens)

        def example_inputs(rank, ranks, *, tokens=64, side=9):
            return torch.randn(tokens, side, side)
        """),
        ranks=2,
    )
    assert workload.shapes["default"]["tokens"] == Range(min=1, max=64)
    assert "==" not in workload.baseline


ALL_REDUCE = """
def step(x):
    {}
    dist.all_reduce(x)
    return x

def example_inputs(rank, ranks, *, tokens=512, hidden=16):
    return torch.randn({}, hidden)
"""


@pytest.mark.parametrize(
    ("line", "rows", "expected"),
    [
        ("pass", "tokens // ranks", Range(min=4, max=512, step=4)),
        ("x = x.view(-1, 16, x.shape[1]).sum(1)", "tokens", Range(min=16, max=512, step=16)),
        ("x = x + 1 if len(x) > 300 else x.exp()", "tokens", Range(min=301, max=512)),
        ("x = x.topk(5, 0).values", "tokens", Range(min=5, max=512)),
        ("x = x[: math.isqrt(len(x))] + 1", "tokens", 512),
    ],
)
def test_the_first_dimension_varies_over_the_sizes_that_the_function_accepts(line, rows, expected, written):
    workload = workloads.load(written(ALL_REDUCE.format(line, rows)), 4)
    assert workload.shapes["default"]["tokens"] == expected


def test_shapes_takes_ranges_and_further_shapes(written):
    shapes = 'SHAPES = {"default": {"tokens": range(8, 65, 8)}, "wide": {"hidden": 40}, "sim": {"tokens": "1..3"}}'
    workload = workloads.load(written(ALL_REDUCE.format("pass", "tokens") + shapes))
    assert workload.shapes["wide"] == {"tokens": Range(min=8, max=64, step=8), "hidden": 40}
    assert workload.shapes["sim"]["tokens"] == Range(min=1, max=3)
    assert workload.function.result({"rank": 0, "ranks": 2}).text == "x"


@pytest.mark.nvcc
def test_every_formula_and_type_agrees_with_pytorch_and_builds_for_a_gpu(written, checked, tmp_path):
    path = written("""
    UNARY = "exp exp2 expm1 sin cos tan asin acos atan sinh cosh tanh erf erfc floor ceil trunc round sign".split()
    POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal".split()

    def step(x, n, half):
        a, b, wide, flag, small = x.clamp(-0.9, 0.9), x.abs() + 0.5, x.double(), x > 0, n.to(torch.int8)
        floats = [getattr(torch, name)(a) for name in UNARY] + [getattr(torch, name)(b) for name in POSITIVE]
        floats += [b**a, 2**a, a.atan2(b), a % 0.25, a.fmod(0.25), a.div(0.25, rounding_mode="floor"), 1 - a]
        floats += [F.gelu(a, approximate="tanh"), a.prod(1, keepdim=True) + a.cumprod(1), (wide.exp() @ wide.T @ wide)]
        ints = [n // 3, n % -3, n.div(3, rounding_mode="trunc"), n.fmod(3), n**2, ~n, n << 2, n >> 1, n.abs() ^ 5]
        ints += [small * small - small.amax(0), small.abs().clamp(max=4)]
        ints += [flag ^ ~flag.any(1, keepdim=True), flag.cumsum(1)]
        ints += [x.view(torch.int32) >> 23, n.int().sort(1).indices, torch.zeros_like(n).scatter_add(1, n % 8, n)]
        tiny = torch.where(flag, half, 2).to(torch.float8_e4m3fn)
        added = half.index_add(0, n[0] % len(n), half[:1].expand(8, -1))
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return torch.stack([y.float() for y in floats]), torch.stack([y.long() for y in ints]), tiny, added, flag

    def example_inputs(rank, ranks):
        return torch.randn(4, 8), torch.randint(-9, 9, (4, 8)), torch.randn(4, 8).half()
    """)
    workload = checked(path, 2)
    (tmp_path / "baseline.cu").write_text(workload.baseline)
    built = api.build(workload, tmp_path / "baseline.cu")
    assert built.status == "ok", built.message


def test_a_transposing_loop_goes_by_tiles_at_ragged_sizes(written, checked):
    path = written("""
    SHAPES = {"sim": {"rows": {"min": 1, "max": 40}, "columns": 72}}

    def step(x, gain):
        y = (x * gain).permute(2, 0, 1).contiguous()
        dist.all_reduce(y)
        return y

    def example_inputs(rank, ranks, *, rows=64, columns=96):
        return torch.randn(rows, columns, 37).bfloat16(), torch.randn(columns, 1).bfloat16()
    """)
    assert "for_each_across<0, 8, 1>" in checked(path, 2).baseline


def test_bags_of_one_size_need_no_atomics(written, checked):
    path = written("""
    @torch.no_grad()
    def step(ids, table, weights):
        sums = F.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)
        dist.all_reduce(sums)
        return sums, F.embedding_bag(ids, table), F.embedding_bag(ids, table, mode="sum", padding_idx=None)

    def example_inputs(rank, ranks, *, bags=12):
        return torch.randint(9, (bags, 5)), torch.randn(9, 16, requires_grad=True), torch.randn(bags, 5)
    """)
    assert "accumulate(" not in checked(path, 2).baseline


def test_a_convolutions_input_is_worked_out_once_for_all_taps(written, checked):
    path = written("""
    def step(x, w):
        dist.all_reduce(x)
        return F.conv2d(F.silu(x), w, padding=1)

    def example_inputs(rank, ranks):
        return torch.randn(1, 4, 6, 8), torch.randn(8, 4, 3, 3)
    """)
    workload = checked(path, 2)
    loops = [node for node in workload.step_graph.variants[0].nodes if node.kind == "loop"]
    (activation,) = (loop for loop in loops if any(term.op == "exp" for term in loop.terms))
    assert math.prod(map(int, activation.extents)) == 4 * 6 * 8
