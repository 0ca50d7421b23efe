"""What the GPUs of an evaluator group allow, how ranks are seated on them, and how to say it."""

from dataclasses import dataclass, replace
from typing import Any

from cuco_ray.backends.cuda import devices
from cuco_ray.errors import SetupError
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job

MAX_SHARING_RANKS = 8
_NO_ATOMICS = "no atomics on a peer's memory: only loads and stores may touch it, and Channel keeps to those"


@dataclass(frozen=True)
class Inventory:
    """Of one node."""

    gpus: list[devices.Gpu]
    links: list[str]
    nccl: str


@dataclass(frozen=True)
class Seating:
    """How ranks are laid out over nodes, GPUs and runner processes."""

    ranks: int
    nodes: int = 1
    shared_gpu: bool = False  # all ranks on one GPU, each with SMs of its own
    threads: bool = False  # all ranks in one process, since processes that share a GPU take turns of milliseconds
    loopback: bool = False  # GIN through the loopback transport
    bank_bytes: int = 1 << 30  # for all ranks' cases and snapshots

    def local_ranks(self, node: int) -> range:
        count = self.ranks // self.nodes
        return range(node * count, (node + 1) * count)

    def processes(self, node: int) -> list[range]:
        local = self.local_ranks(node)
        return [local] if self.threads else [range(rank, rank + 1) for rank in local]

    def environment(self, job: Job) -> dict[str, str]:
        variables = {
            "CUDA_MODULE_LOADING": "EAGER",  # loading a kernel lazily waits for peers' spinning kernels
            "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # streams that share a hardware queue block each other
            "NCCL_RAS_ENABLE": "0",  # it would listen on a fixed port
            "NCCL_GRAPH_MIXING_SUPPORT": "0",  # the runner never mixes, so spare the baseline its cost
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        }
        if self.nodes == 1:
            variables["NCCL_SOCKET_IFNAME"] = "lo"
        if self.shared_gpu:
            variables["NCCL_NVLS_ENABLE"] = "0"
        if job.judge.lsa_team_size:
            variables["NCCL_LSA_TEAM_SIZE"] = str(job.judge.lsa_team_size)
        return variables | job.nccl_env


class Machine:
    def __init__(self, job: Job, nodes: list[Inventory]) -> None:
        self._job, self._nodes, self.gpu = job, nodes, nodes[0].gpus[0]
        gpus = [gpu for node in nodes for gpu in node.gpus]
        self._time_sliced = len({gpu.uuid for gpu in gpus}) < len(gpus)
        if len(archs := sorted({gpu.arch for gpu in gpus})) > 1:
            raise SetupError(
                f"One evaluator group has GPUs of {' and '.join(archs)}. Choose with CUDA_VISIBLE_DEVICES."
            )
        if len(versions := sorted({node.nccl for node in nodes})) > 1:
            raise SetupError(f"One evaluator group has NCCL {' and '.join(versions)}. Install the same on all nodes.")
        seating = self.seat(job.ranks)
        if seating is None:
            counts = " + ".join(str(len(node.gpus)) for node in nodes)
            raise SetupError(f"{job.ranks} ranks cannot be spread evenly over {counts} GPUs. Choose another --ranks.")
        self.main = replace(seating, bank_bytes=min(4 << 30, self.gpu.memory_bytes // 20))
        self.own_gpus = sorted(gpu.uuid for gpu in nodes[0].gpus)

    def seat(self, ranks: int) -> Seating | None:
        """A GPU and a process for each rank, as users run; else one GPU for all; None if neither can be."""
        nodes = len(self._nodes)
        if ranks % nodes == 0 and all(len(node.gpus) >= ranks // nodes for node in self._nodes):
            return Seating(ranks, nodes)
        if nodes == 1 and ranks <= MAX_SHARING_RANKS:
            return Seating(ranks, shared_gpu=True, threads=True, loopback=bool(self._job.judge.lsa_team_size))
        return None

    def why_untimed(self, seating: Seating) -> str | None:
        if seating.loopback:
            return "GIN ran over the loopback transport, which can check a kernel but not rank it"
        return "its nodes take turns on one GPU" if self._time_sliced else None

    def scope(self) -> dict[str, str]:
        """What a finding about a path depends on."""
        layout = {"across nodes": str(self.main.nodes > 1), "shared": str(self.main.shared_gpu)}
        return {"gpu": self.gpu.name, "nccl": self._nodes[0].nccl, **layout, **self.main.environment(self._job)}

    def hardware(self, seating: Seating, nodes: list[dict[str, Any]]) -> Hardware:
        """`nodes` has what each node's first rank reported on joining."""
        name, ranks = self.gpu.name, seating.ranks
        facts = nodes[0] | {fact: all(node[fact] for node in nodes) for fact in ("multimem", "peer_atomics")}
        if seating.shared_gpu:
            topology = f"{ranks} ranks sharing one {name}, {facts['sms']} SMs each"
        elif self._time_sliced:
            topology = f"{ranks} ranks on {seating.nodes} nodes that take turns on one {name}"
        else:
            topology = f"{ranks} ranks on {ranks} × {name}"
            topology += f" in {seating.nodes} nodes" if seating.nodes > 1 else " with NVLink" * bool(self.gpu.nvlinks)
            topology += f", {facts['sms']} SMs each" if self._job.sms else ""
        native = facts["gin"] and not seating.loopback
        links = ["peers' memory is the same GPU's"] if seating.shared_gpu else self._nodes[0].links
        return Hardware(
            **facts | {"gin": "native" if native else "loopback" if seating.shared_gpu else "none"},
            topology=topology,
            timing="measured",
            gpu=name,
            arch=self.gpu.arch,
            ranks=ranks,
            nodes=seating.nodes,
            shared_gpu=seating.shared_gpu,
            nccl=self._nodes[0].nccl,
            memory_bytes=self.gpu.memory_bytes,
            links=(*([] if facts["peer_atomics"] else [_NO_ATOMICS]), *links),
        )
