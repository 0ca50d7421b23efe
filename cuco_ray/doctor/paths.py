"""The paths that a run may take, each with a small kernel that takes it."""

from dataclasses import dataclass
from pathlib import Path

from cuco_ray import jobs, workloads
from cuco_ray.config import Config
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Depth

_WORKLOAD = Path(__file__).with_name("probe")
_REPORT = "Please report it, with the file that `cuco-ray doctor --full` writes."
_GIN = (
    "GIN needs RDMA NICs with GPUDirect (nvidia-peermem or dma-buf), and NCCL_CROSS_NIC other than 0. In "
    "cluster.nccl_env, name the NICs with NCCL_IB_HCA, or try NCCL's proxy with NCCL_GIN_TYPE: 2."
)


@dataclass(frozen=True)
class Probe:
    name: str
    cure: str
    seed: str = ""  # none: the baseline
    path: str = ""  # its key in Hardware.left_out, if a run can do without it
    depth: Depth = "quick"

    def source(self, job: Job) -> str:
        if not self.seed:
            return job.workload.baseline
        return job.workload.seeds[self.seed].replace("CUCO_DIRECTIVE(lsa", f"CUCO_DIRECTIVE({self.backend}")

    @property
    def backend(self) -> str:
        return self.path if self.path in ("gin", "hybrid") else "lsa"


HOST_NCCL = Probe("host NCCL", f"Try NCCL's own tests there, with NCCL_DEBUG=INFO. If they pass: {_REPORT}")
LSA = Probe(
    "LSA",
    "LSA needs GPUs of one node that reach each other by NVLink or PCIe (`nvidia-smi topo -p2p r`), with PCIe's ACS "
    "off, and neither NCCL_CUMEM_ENABLE nor NCCL_WIN_ENABLE at 0.",
    "channel.cu",
    "lsa",
)
GIN = Probe("GIN", _GIN, "channel.cu", "gin")
HYBRID = Probe("hybrid", f"It needs both LSA and GIN. {_GIN}", "channel.cu", "hybrid")
MULTIMEM = Probe(
    "multimem",
    "Multimem needs Hopper or later, an NVLink switch, and a running nvidia-fabricmanager.",
    "multimem.cu",
    "multimem",
)
CUBLAS = Probe("cuBLAS", "Install the `cuda` extra, whose cuBLAS matches its nvcc, or check CUDA_HOME.", "cublas.cu")
TILE_LOOP = Probe("tile loop", f"Kernels that use gemm.cuh will be rejected here. {_REPORT}", "tile_loop.cu")
FULL_CHECK = Probe("full check", f"No kernel can win here. {_REPORT}", depth="full")
TEAMS = Probe("LSA teams", f"Only judge.lsa_team_size needs them. {_REPORT}")
GRAPH = Probe("CUDA graph", f"Set `graph: false` in workload.yaml to go on. {_REPORT}")


def probe_job(config: Config, backend: str, ranks: int, *, nodes: int = 1, graph: bool = False, team: int = 0) -> Job:
    """`team` splits the ranks into LSA teams of that size."""
    workload = workloads.load(_WORKLOAD).model_copy(update={"ranks": (ranks,), "graph": graph})
    # It is the machine that is on trial, so the kernels get few steps, and the simulator a check of its own.
    judge = {"long_run_steps": 16, "max_samples": 16, "final_samples": 16, "simulate": False}
    changes = {
        "judge": config.judge.model_copy(update=judge | ({"lsa_team_size": team} if team else {})),
        "cluster": config.cluster.model_copy(update={"nodes_per_group": nodes}),
        "sim": config.sim.model_copy(update={"nodes": 1}),
    }
    return jobs.make_job(workload, config.model_copy(update=changes), backend=backend).without_model()
