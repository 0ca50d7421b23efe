"""The judge accepts what the fusion rules write. CUCO_RAY_RANDOM_GRAPHS=100 tries more graphs."""

import os
import random

import pytest

from cuco_ray import api, config
from cuco_ray.backends.cascade import Cascade
from cuco_ray.model.job import Job
from cuco_ray.model.source import with_knobs
from cuco_ray.search.fast_path import fusing
from cuco_ray.search.fast_path.fusion import caching
from tests.search.fast_path.random_graphs import Strand, in_small_pieces, random_workload, workload_of
from tests.search.fast_path.trials import EXAMPLES, HERE, job_for

MORE = os.environ.get("CUCO_RAY_RANDOM_GRAPHS")
SEEDS = range(int(MORE)) if MORE else (3, 4)


def failures(job, sources):
    assert sources
    with Cascade(job) as cascade:
        verdicts = [cascade.judge(source, "quick") for source in sources]
    return [f"{verdict.stage}, {verdict.cause}: {verdict.message}" for verdict in verdicts if not verdict.ok]


def sources_of(job):
    return [design.source for design in fusing.planned(job, "lsa").designs]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_kernel_of_a_random_graph(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(caching, "_STREAMING_BYTES", 0)
    workload = random_workload(seed)
    job = Job(workload=workload, backend="sim", shapes=("sim",), ranks=workload.ranks[0])
    if not (sources := sources_of(job)) and MORE:
        pytest.skip("no rule fits this graph")
    assert failures(job, list(map(in_small_pieces, sources))) == []


def overwriting_its_rows(shared_kib):
    """Two loops read the input's rows, of 64 KiB where it is timed, and a third stores to them in another order."""
    chance, parts = random.Random(0), ({}, [], [], [])
    strand = Strand(chance, parts, "float32")
    strand.outputs.append(rows := strand.name)
    top = strand.top_of_all()
    strand.keep()
    strand.loop((strand.rows, "hidden"), [(top, "_0")], stores=(rows, "_0 * hidden + hidden - 1 - _1", False))
    workload = workload_of(parts, 0, chance, 2, 64)
    shapes = workload.shapes | {"default": {"tokens": 2048, "hidden": 16384}}
    job = Job(workload=workload.model_copy(update={"shapes": shapes}), backend="sim", shapes=("sim",), ranks=2)
    (source,) = sources_of(job)
    assert source.count("piece.each") == 3 and "piece.hold(" in source and "relaying_shared_kib" in source
    return job, with_knobs(source, {"relaying_shared_kib": shared_kib})


def test_rows_that_are_read_in_place_are_not_overwritten_too_soon():
    job, source = overwriting_its_rows(shared_kib=0)
    assert failures(job, [source]) == []


def test_the_final_check_finds_a_race_on_rows_that_fit_in_shared_memory_only_at_small_sizes():
    job, source = overwriting_its_rows(shared_kib=100)
    racy = "".join(source.rsplit("__syncthreads();", 1))
    with Cascade(job) as cascade:
        assert cascade.judge(racy, "quick").ok
        verdict = cascade.judge(racy, "final")
    assert (verdict.cause, "hidden=16384" in verdict.message) == ("race", True)


@pytest.mark.parametrize(("name", "ranks"), [("mlp", 2), ("stage", 3)])
def test_calls_of_cublas_in_a_users_source(name, ranks):
    job = job_for(HERE / name, ranks=ranks)
    assert failures(job, sources_of(job)[:1]) == []


@pytest.mark.sweep
def test_a_batch_that_is_gathered_and_scattered_along_its_sequence():
    pytest.importorskip("torch")
    job = api.make_job(HERE / "batch_first.py", config.load(None), backend="sim", ranks=4)
    assert failures(job, sources_of(job)[:1]) == []


@pytest.mark.sweep
def test_a_product_with_no_collective_takes_the_work_that_follows_it():
    pytest.importorskip("torch")
    job = api.make_job(HERE / "two_layers.py", config.load(None), backend="sim", ranks=2)
    source = sources_of(job)[0]
    assert source.count("gemm.launch(multiply_and_finish") == 2
    assert "Activation::swiglu" in source and "quick_tanh" in source
    assert failures(job, [source]) == []


def test_transform_writes_a_verified_fused_kernel_of_a_pytorch_step(tmp_path):
    pytest.importorskip("torch")
    settings = {"sim": {"probe_seconds": 1}, "judge": {"long_run_steps": 16}}
    step, out = EXAMPLES / "torch" / "fsdp_step.py", tmp_path / "fused.cu"
    made = api.transform(step, comm="lsa", backend="sim", ranks=2, config=settings, out=out)
    assert (made.rules, made.not_fused, made.verdict.verified) == (("scatter_work_gather",), (), True)
    assert out.read_text().count("__global__") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fsdp_step", "row_parallel_rmsnorm"])
def test_on_a_gpu(name):
    pytest.importorskip("torch")
    settings = config.load({"judge": {"simulate": False}})
    job = api.make_job(EXAMPLES / "torch" / f"{name}.py", settings, backend="cuda", ranks=2)
    assert failures(job, sources_of(job)) == []


def test_swiglu_is_found_however_it_is_written(tmp_path):
    pytest.importorskip("torch")
    text = (EXAMPLES / "torch" / "sequence_parallel_mlp.py").read_text()
    assert "F.silu(gate) * up" in text
    for name, gating in {"same": "up * gate * torch.sigmoid(gate)", "swapped": "F.silu(up) * gate"}.items():
        (tmp_path / f"{name}.py").write_text(text.replace("F.silu(gate) * up", gating))
        job = api.make_job(tmp_path / f"{name}.py", config.load(None), backend="sim", ranks=2)
        source = sources_of(job)[0]
        assert ("Activation::swiglu" in source) == (name == "same")
        assert name != "same" or failures(job, [source]) == []


@pytest.mark.parametrize(("hidden", "in_epilogue"), [(2048, False), (8192, True)])
def test_an_activation_joins_a_gather_only_where_the_product_is_long_enough_to_hide_it(tmp_path, hidden, in_epilogue):
    pytest.importorskip("torch")
    text = (EXAMPLES.parent / "benchmarks" / "steps" / "gather_gelu.py").read_text()
    (tmp_path / "step.py").write_text(text.replace("hidden=2048", f"hidden={hidden}"))
    source = sources_of(api.make_job(tmp_path / "step.py", config.load(None), backend="sim", ranks=2))[0]
    assert "gather_and_multiply" in source
    assert ("apply(tile, sink)" in source) == in_epilogue
