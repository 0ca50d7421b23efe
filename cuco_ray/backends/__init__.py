"""The ways to build and judge a kernel."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cuco_ray.backends.interface import Backend
    from cuco_ray.model.job import Job

# By the name that --backend gives, or by a kind of workload that has a back end of its own.
BACKENDS = {
    "cuda": "cuco_ray.backends.cuda.backend:Cuda",
    "sim": "cuco_ray.backends.sim.backend:Simulator",
    "mpi": "cuco_ray.backends.mpi:Mpi",
}


def of(job: "Job") -> "Backend":
    return pkgutil.resolve_name(BACKENDS.get(job.workload.kind) or BACKENDS[job.backend])(job)
