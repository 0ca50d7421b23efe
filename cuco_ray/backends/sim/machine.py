"""The machine that is simulated: a few SMs of an H100 for each rank, with their share of its links."""

import contextlib
from dataclasses import dataclass

from cuco_ray.errors import InputError
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.settings.sim import SimSettings
from cuco_ray.model.workload import Workload
from cuco_ray.wording import count

MAX_RANKS = 8
ARCH = "sm_90a"

# docs/simulator.md says which of these have a source and which are guesses. Rates are per microsecond.
GPU_SMS = 132
_CLOCK = 1830
_ONE_SM = {
    "clock": _CLOCK,
    "lanes": 128,
    "tensor_flops": 989.4e6 / GPU_SMS,
    "memory_bandwidth": 3.35e6 / GPU_SMS,
    "cache_bandwidth": 64 * _CLOCK,
    "memory_latency": 0.3,
}
_OVERHEADS = {"host_launch": 3.0, "host_call": 0.5, "launch_gap": 1.5, "collective_latency": 6.6}


def simulated_ranks(workload: Workload, ranks: int) -> int:
    """More than the simulator has are checked at the most that the `sim` shape allows."""
    if ranks <= MAX_RANKS:
        return ranks
    for fewer in range(MAX_RANKS, 1, -1):
        with contextlib.suppress(ValueError):
            workload.bytes_per_rank("sim" if "sim" in workload.shapes else "default", fewer)
            return fewer
    raise InputError(f"The simulator runs at most {MAX_RANKS} ranks, and the shapes of {workload.name} need more.")


@dataclass(frozen=True)
class Machine:
    ranks: int
    team_size: int
    sms: int
    gin: bool = True
    multimem: bool = True
    peer_atomics: bool = True

    @classmethod
    def of(cls, job: Job) -> "Machine":
        """For a run on the simulator alone."""
        ranks = simulated_ranks(job.workload, job.ranks)
        for field, value in {"sim.nodes": job.sim.nodes, "judge.lsa_team_size": job.judge.lsa_team_size}.items():
            if value and ranks % value:
                raise InputError(
                    f"{field} is {value}, but must divide the number of simulated ranks, which is {ranks}."
                )
        return cls(ranks, min(job.judge.lsa_team_size or ranks, ranks // job.sim.nodes), job.sms or job.sim.sms)

    @classmethod
    def like(cls, job: Job, hardware: Hardware) -> "Machine":
        """With fewer ranks than the GPUs have, there are still several LSA teams if they have several."""
        ranks, team = simulated_ranks(job.workload, hardware.ranks), hardware.lsa_team_size or 1
        most = min(team, ranks if team >= hardware.ranks else max(ranks // 2, 1))
        team = next(size for size in range(most, 0, -1) if ranks % size == 0)
        return cls(ranks, team, hardware.sms, hardware.gin != "none", hardware.multimem, hardware.peer_atomics)

    def rates(self, settings: SimSettings) -> dict[str, float]:
        # Links shrink with the SMs, so that computing and sending keep the proportion of a whole GPU.
        share = 1000 * max(self.sms, settings.sms) / GPU_SMS
        links = {
            "lsa_latency": settings.lsa_latency_us,
            "lsa_bandwidth": settings.lsa_gb_per_s * share,
            "gin_latency": settings.gin_latency_us,
            "gin_bandwidth": settings.gin_gb_per_s * share,
        }
        return _ONE_SM | links | _OVERHEADS

    def hardware(self, settings: SimSettings) -> Hardware:
        nodes = self.ranks // self.team_size
        where = "one node" if nodes == 1 else f"{nodes} nodes"
        each = " each" if self.ranks > 1 else ""
        return Hardware(
            topology=f"{count(self.ranks, 'simulated rank')} on {where}, {count(self.sms, 'SM')}{each}",
            timing="modelled",
            gpu="simulated H100",
            arch=ARCH,
            ranks=self.ranks,
            nodes=nodes,
            sms=self.sms,
            lsa_team_size=self.team_size,
            gin="native",
            multimem=self.multimem,
            nccl="2.32 (simulated)",
            shared_memory_bytes=227 << 10,
            links=(
                f"LSA over modelled NVLink: {settings.lsa_latency_us:g} µs, {settings.lsa_gb_per_s:g} GB/s a GPU",
                f"GIN over modelled RoCE: {settings.gin_latency_us:g} µs, {settings.gin_gb_per_s:g} GB/s a GPU",
            ),
            baseline_form="host NCCL, modelled",
        )
