import re
from dataclasses import dataclass
from pathlib import Path

import cuco_ray
from cuco_ray import workloads
from cuco_ray.model.workload import Workload

SOURCES = Path(__file__).with_name("sources")
KERNELS = """
__global__ void scale(float* x, float* y, int n, float k) {
  if (int i = blockIdx.x * 64 + threadIdx.x; i < n) y[i] = k * x[i];
}
#define SCALE(x, y, k) scale<<<(n + 63) / 64, 64, 0, s>>>(x, y, n, k)
#define SUM(x, y) ncclAllReduce(x, y, n, ncclFloat, ncclSum, c, s)
"""
STEP = (
    KERNELS
    + "void my_step(float* x, float* y, int n, float k, ncclComm_t c, cudaStream_t s) { SCALE(x, y, k); SUM(y, y); }\n"
)


def program(body, before=STEP):
    return f"""{before}
int main(int argc, char** argv) {{
  int n = 4096, rank, size; float *x, *y, *z, host[4]; ncclComm_t c; cudaStream_t s; ncclUniqueId id;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank); MPI_Comm_size(MPI_COMM_WORLD, &size); ncclCommInitRank(&c, size, id, rank);
  cudaStreamCreate(&s); cudaMalloc(&x, n * 4); cudaMalloc(&y, n * 4); cudaMalloc(&z, n * 4);
  {body}
}}"""


@dataclass
class Port:
    folder: Path
    workload: Workload
    notes: str

    @property
    def baseline(self):
        return self.workload.baseline

    @property
    def manifest(self):
        return (self.folder / "workload.yaml").read_text()

    @property
    def unfilled(self):
        return re.findall(r"/\* TODO: (\w+)", self.baseline)

    @property
    def step(self):
        """The body of Kernel::step, on one line and without comments."""
        return " ".join(re.sub(r"/\*.*?\*/", "", self.baseline.rpartition("void step(cuco_ray")[2]).split())


def ported(tmp_path, source, function="", **flags):
    """`source` is a file, or the text of one."""
    if isinstance(source, str):
        (tmp_path / "code.cu").write_text(source)
        source = tmp_path / "code.cu"
    folder = tmp_path / f"new {len(list(tmp_path.iterdir()))}"
    written = cuco_ray.init_workload(folder, source=f"{source}:{function}" if function else source, **flags)
    return Port(folder, workloads.load(folder), "\n".join(written.notes))


def shapes(tensors):
    return {name: ", ".join(spec.shape) for name, spec in tensors.items()}
