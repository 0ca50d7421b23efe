"""Kernels that the judge must accept, grouped by the evaluator that they share."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from cuco_ray import workloads
from cuco_ray.backends import cascade
from cuco_ray.model.directive import Directive
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.settings.sim import SimSettings
from cuco_ray.model.source import with_directive, with_knobs
from cuco_ray.model.workload import Range
from cuco_ray.search.fast_path.rules import lower_by_rules

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"
PATTERNS = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast", "send_recv")


def job_for(workload, backend="sim", ranks=2, teams=1):
    return Job(
        workload=workloads.load(workload),
        backend=backend,
        shapes=("sim" if backend == "sim" else "default",),
        ranks=ranks,
        sim=SimSettings(nodes=teams),
        judge=JudgeSettings(simulate=False, lsa_team_size=ranks // teams if teams > 1 and backend == "cuda" else None),
    )


@dataclass(frozen=True)
class Group:
    job: Job
    sources: dict[str, str]

    def failures(self):
        with cascade.Cascade(self.job) as judge:
            verdicts = {name: judge.judge(source, "quick") for name, source in self.sources.items()}
        return {name: f"{v.stage}, {v.cause}: {v.message}" for name, v in verdicts.items() if not v.ok}


def example(pattern, backend, ranks):
    job = job_for(EXAMPLES / "collectives" / pattern, backend, ranks)
    return Group(job, {comm: lower_by_rules(job.workload, comm) for comm in ("lsa", "gin")})


def directives(comm, backend):
    """Every issuer and sync scope. Hybrid gets two teams: of four simulated ranks, or of two on a GPU."""
    ranks, teams = (8 if backend == "sim" else 4, 2) if comm == "hybrid" else (4, 1)
    kernel = (HERE / "channel" / "kernel.cu").read_text()
    granularity = 528 if backend == "sim" else 16400  # several chunks, each at another alignment
    points = (
        Directive(backend=comm, issuer=issuer, placement="fused", sync_scope=scope, granularity=granularity)
        for issuer, scope in itertools.product(("thread", "warp", "cta"), ("world", "team", "peer"))
    )
    job = job_for(HERE / "channel", backend, ranks, teams)
    return Group(job, {str(point): with_directive(kernel, point) for point in points})


def every_call(comm, backend):
    """With staging so small that large messages go in pieces, and on LSA both with and without the mailbox."""
    ranks, teams = {"lsa": (3, 1), "gin": (2, 1), "hybrid": (4, 2)}[comm]
    job = job_for(HERE / "every_call", backend, ranks, teams)

    def lowered(comm, mailbox_kib=32):
        staging = f"    .staging_kib = {4 if backend == 'sim' else 512},\n"
        source = lower_by_rules(job.workload, comm).replace(
            "= comm_early_launch,\n", f"= comm_early_launch,\n{staging}"
        )
        assert staging in source
        return with_knobs(source, {"comm_threads": 128, "comm_bytes_per_thread": 16, "comm_mailbox_kib": mailbox_kib})

    sources = {comm: lowered(comm)} | ({"no mailbox": lowered(comm, 0)} if comm == "lsa" else {})
    if backend == "cuda":
        # An odd n mixes registered and unregistered buffers, and host NCCL hangs at a large one. So the baseline is a
        # lowered one where LSA reaches every rank, and elsewhere n is even. reference.py is the truth either way.
        even = job.workload.shapes | {"default": {"n": Range(min=2, max=70002, step=2)}}
        change = {"baseline": lowered("lsa")} if teams == 1 else {"shapes": even}
        job = job.model_copy(update={"workload": job.workload.model_copy(update=change)})
    return Group(job, sources)


def gpu_groups():
    groups = [example(pattern, "cuda", 2) for pattern in PATTERNS]
    return groups + [make(comm, "cuda") for make in (directives, every_call) for comm in ("lsa", "gin", "hybrid")]
