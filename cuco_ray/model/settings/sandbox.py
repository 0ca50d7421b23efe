"""The `sandbox` section: how compilers and kernels are confined."""

from pydantic import Field

from cuco_ray.model.base import Record


class SandboxSettings(Record):
    enabled: bool = Field(True, description="confine compilers and kernels")
    required: bool = Field(True, description="refuse model-written code where your files cannot be protected")
    readable: tuple[str, ...] = Field((), description="further folders that they may read, such as a site's libraries")
    memory_gib: float = Field(16, gt=0, description="most host memory for a compiler, the simulator or a GPU's rank")
