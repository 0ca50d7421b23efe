import re
from dataclasses import dataclass
from pathlib import Path

import cuco_ray
from cuco_ray import workloads
from cuco_ray.model.workload import Workload

SOURCES = Path(__file__).with_name("sources")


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
