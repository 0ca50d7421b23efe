"""Planted faults on scripted GPUs, under the real evaluator. Only Ray and the compilers are stood in for."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cuco_ray.backends import cascade
from cuco_ray.backends.cuda.evaluator import CudaEvaluator
from cuco_ray.backends.cuda.node import Node
from cuco_ray.doctor import paths, trial
from cuco_ray.errors import CucoError, SetupError
from cuco_ray.judge import contract
from cuco_ray.model import legality
from cuco_ray.model.verdict import Verdict
from cuco_ray.run.faults import Fault
from cuco_ray.search import design_space
from tests.backends.cuda.scripted import install, job_on, kernel, plant

PROBES = (paths.HOST_NCCL, paths.GIN, paths.MULTIMEM, paths.LSA)
SEEDS = {"channel.cu": "CUCO_DIRECTIVE(lsa,", "multimem.cu": "Multimem"}
HANGS = {"when": {"step": 3}, "reports": "hang"}


class LocalPool:
    """One group in this process. `faults` says how the kernels behave whose source has a word."""

    waiting = False

    def __init__(self, nodes, faults):
        self._nodes, self._faults, self._evaluator = nodes, faults, None

    async def open(self, job, say):
        self._job, self._thread = job, ThreadPoolExecutor(1)

    async def hardware(self):
        self._evaluator = CudaEvaluator(self._job, [Node(self._job) for _ in range(self._nodes)])
        return [self._evaluator.start(kernel(100))]

    @contextlib.asynccontextmanager
    async def builder(self):
        async def call(step, hardware, source, *_):
            behaviour = next((how for word, how in self._faults.items() if word in source), {})
            return kernel(50, **behaviour) if step is cascade.build else Verdict(status="ok", stage="simulate")

        yield call

    @contextlib.asynccontextmanager
    async def group(self, like):
        async def call(step, *arguments):
            try:
                return await asyncio.wrap_future(self._thread.submit(step, self._evaluator, *arguments))
            except CucoError as error:
                raise Fault(str(error)) from None
            except asyncio.CancelledError:  # Ray would kill the actor, and its runners with it
                for child in psutil.Process().children(recursive=True):
                    if any(word.endswith("scripted_runner.py") for word in child.cmdline()) and not child.children():
                        child.kill()
                raise

        yield call

    async def close(self):
        self._thread.shutdown()
        self._evaluator.close()


@pytest.fixture
def examine(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path)

    def examine(probes=PROBES, gpus=1, nodes=1, ranks=2, faults=None, **planted):

        plant(tmp_path, **{"gin": 1, "multimem": 1} | planted)
        job, checks = job_on(monkeypatch, gpus, ranks, seeds=SEEDS), []
        job = job.model_copy(update={"judge": job.judge.model_copy(update={"max_samples": 16})})
        tried = trial.Trial(job, probes, checks.append, nodes=nodes, thorough=True, remembers=True)
        asyncio.run(tried.run(LocalPool(nodes, faults or {})))
        assert not tried.untried
        return {check.name: check for check in checks}, tried

    return examine


def left_out(job, **nccl_env):
    """As a later run finds it."""
    with contextlib.closing(CudaEvaluator(job.model_copy(update={"nccl_env": nccl_env}))) as evaluator:
        return evaluator.start(kernel(100))


def failed(checks):
    return [name for name, check in checks.items() if check.status == "failed"]


def test_runs_leave_out_what_fails_until_it_is_cured(examine):
    checks, tried = examine(faults={"(gin": HANGS, "Multimem": {"when": {"step": 2}}})
    assert failed(checks) == ["GIN", "multimem"]
    assert "NCCL_IB_HCA" in checks["GIN"].cure and "Runs leave it out" in checks["GIN"].cure
    assert "fabricmanager" in checks["multimem"].cure

    hardware = left_out(tried.job)
    assert design_space.backends(hardware) == ("lsa",)
    assert "does not work" in contract.check_source("Multimem m; CUCO_KERNEL(K)", hardware).message
    assert [line.split(".")[0].split()[-1] for line in legality.caveats(hardware)] == ["gin", "multimem"]
    assert not left_out(tried.job, NCCL_GIN_TYPE="2").left_out

    checks, _ = examine(PROBES[:2])
    assert not failed(checks)
    assert list(left_out(tried.job).left_out) == ["multimem"]


def test_what_nccl_does_not_offer_is_absent(examine):
    checks, _ = examine(gpus=2, gin=0, multimem=0)
    assert [checks[probe.name].status for probe in PROBES] == ["ok", "absent", "absent", "ok"]


def test_a_path_that_never_answers_is_cut_off_and_the_next_is_tried(examine, monkeypatch):
    monkeypatch.setattr(trial, "PATH_SECONDS", 5)
    checks, _ = examine(PROBES[:3], faults={"(gin": {"when": {"step": 1}, "sleeps": 600}})
    assert failed(checks) == ["GIN"]
    assert "no answer within 5 s" in checks["GIN"].detail


def test_a_wait_that_does_not_come_again_is_not_held_against_a_path(examine, monkeypatch):
    evaluate, waits = cascade.evaluate, [SetupError("It hangs: no answer.")]

    def after_a_wait(*arguments):
        if waits:
            raise waits.pop()
        return evaluate(*arguments)

    monkeypatch.setattr(cascade, "evaluate", after_a_wait)
    checks, tried = examine(PROBES[:2])
    assert failed(checks) == ["GIN"]
    assert not left_out(tried.job).left_out


def test_a_fault_of_the_whole_machine_is_not_held_against_a_path(examine):
    checks, tried = examine(PROBES[:2], faults={"(gin": HANGS, "ncclAllGather": HANGS})
    assert failed(checks) == ["GIN"]
    assert not left_out(tried.job).left_out


@pytest.mark.parametrize(
    ("said", "cure"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-a1b2c3 (size 9637888)", "--shm-size"),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "ulimit -l"),
        ("socketPollConnect: connect returned No route to host", "NCCL_SOCKET_IFNAME"),
    ],
)
def test_ranks_that_do_not_start_get_the_cure_for_nccls_words(examine, said, cure):
    checks, tried = examine(refuses=said)
    assert (list(checks), tried.hardware) == (["host NCCL"], None)
    assert said in checks["host NCCL"].detail and cure in checks["host NCCL"].cure


def test_every_pair_is_measured_and_a_slow_one_is_named(examine):
    checks, tried = examine(PROBES[:1], gpus=2, nodes=2, ranks=4, slow=[1, 3])
    assert len({(link.source, link.target) for link in tried.hardware.pairs}) == 12
    assert tried.hardware.link_gb_per_s == 20
    assert failed(checks) == ["links"]
    assert "between nodes, by stores: 20.0 to 100.0 GB/s" in checks["links"].detail
    assert "Slower than the others: rank 1 to 3 (20.0 GB/s)." in checks["links"].detail


def test_a_dead_link_is_named_by_its_pairs(examine):
    checks, _ = examine((paths.HOST_NCCL, paths.LSA), ranks=4, dead=3)
    assert failed(checks) == ["links"]
    assert "0 with 3, 1 with 2" in checks["links"].detail
