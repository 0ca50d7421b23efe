"""`doctor --full` on real Ray nodes without GPUs."""

import json

import pytest
import ray
from ray.cluster_utils import Cluster

from cuco_ray import doctor
from cuco_ray.actors.connection import loopback
from cuco_ray.doctor import paths, tour

pytestmark = pytest.mark.ray

NODE = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def cluster():
    with loopback():
        cluster = Cluster(True, head_node_args=NODE | {"include_dashboard": False})
        try:
            cluster.add_node(**NODE)
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_each_node_is_tried_alone_and_both_together(cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(tour, "_ON_ONE_NODE", (paths.LSA,))  # each further probe would take a compilation
    monkeypatch.setattr(tour, "_ACROSS_NODES", (paths.LSA, paths.HYBRID))
    heard = []
    diagnosis = doctor.diagnose(full=True, out=tmp_path / "doctor.json", on_check=heard.append)
    assert diagnosis.ready, diagnosis
    assert "--backend sim" in diagnosis.conclusion and tuple(heard) == diagnosis.checks

    def statuses(where):
        return {check.name: check.status for check in diagnosis.checks if check.where.startswith(where)}

    started = {"host NCCL": "ok", "CUDA graph": "ok"}
    for node in ray.nodes():
        assert statuses(f"node {node['NodeID'][:8]}") == started | {"installed": "ok", "LSA": "ok"}
    assert statuses("2 nodes") == started | {"LSA": "absent", "hybrid": "ok"}
    assert [one["nodes"] for one in json.loads((tmp_path / "doctor.json").read_text())["hardware"]] == [1, 1, 2]


def test_a_faulty_node_is_named_and_so_is_what_time_did_not_allow(cluster, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    with monkeypatch.context() as patch:
        patch.setenv("CUCO_RAY_CACHE", str(tmp_path / "file" / "cache"))
        faulty = cluster.add_node(**NODE).node_id[:8]
    monkeypatch.setattr(doctor, "SECONDS", 0)
    failed = [check for check in doctor.diagnose(full=True, out=tmp_path).checks if check.status == "failed"]
    assert [check.label for check in failed] == [f"cache (node {faulty})", "time limit"]
    assert "host NCCL" in failed[1].detail and faulty not in failed[1].detail
