"""A group across two Ray nodes that share this host's first GPU. NCCL sees two hosts, joined by loopback sockets."""

import pytest
import ray
from ray.cluster_utils import Cluster

import cuco_ray
from cuco_ray import workloads
from cuco_ray.actors.connection import loopback
from cuco_ray.store import folder
from tests.actors import standin

pytestmark = [pytest.mark.gpu, pytest.mark.ray]

NODE = {"num_cpus": 4, "num_gpus": 1, "object_store_memory": 200 << 20}
CONFIG = {
    "search": {"fast_path": False, "islands": 1},
    "cluster": {"nodes_per_group": 2},
    "judge": {"simulate": False, "long_run_steps": 32, "max_samples": 16, "final_samples": 16},
}


def workload():
    """The seeds call NCCL from the host. One of them leaves out each rank's last element."""
    loaded = workloads.load(standin.WORKLOAD)
    gather = "ncclAllGather(mine, y, n, ncclFloat, ctx.comm, ctx.stream);"
    assert gather in loaded.baseline
    broadcasts = (
        "for (int r = 0; r < ctx.ranks; ++r) ncclBroadcast(mine, y + r * n, {}, ncclFloat, r, ctx.comm, ctx.stream);"
    )
    counts = {"right.cu": "n", "wrong.cu": "n - 1"}
    seeds = {name: loaded.baseline.replace(gather, broadcasts.format(count)) for name, count in counts.items()}
    return loaded.model_copy(update={"seeds": seeds, "ranks": (2,)})


@pytest.fixture(scope="module", autouse=True)
def _two_nodes():
    with loopback():
        cluster = Cluster(True, head_node_args=NODE | {"include_dashboard": False})
        try:
            cluster.add_node(**NODE)
            ray.init(cluster.address)
            yield
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_a_group_across_two_nodes_tells_a_right_host_kernel_from_a_wrong_one(tmp_path):
    result = cuco_ray.optimize(workload(), out=tmp_path / "run", config=CONFIG, candidates=3)
    with folder.read(result.out) as run:
        hardware, verdicts = run.hardware(), {trial.candidate.operator: trial.verdict for trial in run.trials()}
        print(*run.events(), hardware, *verdicts.items(), sep="\n")
    assert hardware.nodes == 2
    assert hardware.lsa_team_size < 2
    assert verdicts["right.cu"].ok
    assert result.timing is None  # nodes that take turns on one GPU can check a kernel, but not time it
    assert (verdicts["wrong.cu"].status, verdicts["wrong.cu"].stage) == ("rejected", "check")


def test_eval_across_two_nodes_passes_the_full_check(tmp_path):
    (tmp_path / "right.cu").write_text(workload().seeds["right.cu"])
    verdict = cuco_ray.evaluate(workload(), tmp_path / "right.cu", config=CONFIG)
    print(verdict)
    assert (verdict.status, verdict.depth) == ("ok", "final")


def test_the_full_doctor_passes_across_two_nodes(tmp_path):
    """Its links take NCCL's sends, and its CUDA graphs a gate with a communicator of its own."""
    diagnosis = cuco_ray.diagnose(full=True, out=tmp_path)
    assert diagnosis.ready, diagnosis
    across = {check.name: check.status for check in diagnosis.checks if check.where.startswith("2 nodes")}
    assert across.items() >= {"host NCCL": "ok", "links": "ok", "CUDA graph": "ok", "LSA": "absent"}.items()
