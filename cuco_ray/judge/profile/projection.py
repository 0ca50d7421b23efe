"""What a kernel's traffic would allow on a link that it was not timed on."""

from cuco_ray.judge.profile import summary
from cuco_ray.judge.profile.bound import Rates, link_us
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.links import aimed_at
from cuco_ray.model.profile import Profile, Projection

COLLECTIVE_US = 6.6  # NCCL's own figure for its quickest protocol
_GPU_SMS = 132


def projected(profile: Profile, job: Job, hardware: Hardware) -> Profile:
    """With a GPU for each rank, the baseline takes at most its time here, shrunk by the SMs gained, plus NCCL's time on
    the link. The kernel takes at least its own time on the link."""
    link = aimed_at(job.judge, hardware)
    if not link or not profile.total_us or not profile.link_bytes or not profile.baseline.link_bytes:
        return profile
    rates = Rates(0, 1000 * link.gb_per_s, link.latency_us, 0, hardware.ranks)
    ours, theirs = link_us(profile.link_bytes, rates), link_us(profile.baseline.link_bytes, rates)
    share = (
        hardware.sms / _GPU_SMS if hardware.timing == "modelled" else 1 / hardware.ranks if hardware.shared_gpu else 1
    )
    here_us = profile.first_baseline_us or profile.baseline.total_us
    baseline_us = (1 if job.sms else share) * here_us + COLLECTIVE_US + link.latency_us + theirs
    speedup, allowed = profile.speedup or 1, baseline_us / (link.latency_us + ours)
    traffic = ours / theirs if theirs else None
    found = Projection(link=str(link), speedup=min(speedup, allowed), allowed=allowed, traffic=traffic)
    return summary.changed(profile, projection=found)
