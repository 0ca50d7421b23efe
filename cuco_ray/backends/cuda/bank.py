"""Where inputs wait for their step and outputs for their check: runner memory that the evaluator maps by CUDA IPC."""

from collections.abc import Mapping
from types import ModuleType

from cuco_ray.judge.arrays import Array
from cuco_ray.model.workload import TensorSpec, Workload

MAX_ROOM = 32
_ALIGNMENT = 256


class Shelves:
    """The offsets in one rank's bank for one shape: the weights, `room` + 1 cases and `room` snapshots."""

    def __init__(self, workload: Workload, shape: str, ranks: int, budget_bytes: int) -> None:
        dims = workload.largest_dims(shape, ranks)

        def pack(specs: Mapping[str, TensorSpec]) -> tuple[dict[str, int], int]:
            offsets, end = {}, 0
            for name, spec in specs.items():
                offsets[name] = end
                end += -(-spec.bytes(dims) // _ALIGNMENT) * _ALIGNMENT
            return offsets, end

        self._constants, self._cases_start = pack({n: spec for n, spec in workload.inputs.items() if spec.constant})
        self._inputs, self._case_bytes = pack({n: spec for n, spec in workload.inputs.items() if not spec.constant})
        self._outputs, self.snapshot_bytes = pack(workload.outputs)
        fit = budget_bytes // ranks // max(self._case_bytes + self.snapshot_bytes, 1)
        self.room = max(2, min(MAX_ROOM, fit) // 2 * 2)
        self._snapshots_start = self._cases_start + (self.room + 1) * self._case_bytes
        self.bytes = self._snapshots_start + self.room * self.snapshot_bytes + _ALIGNMENT

    def input(self, name: str, case: int) -> int:
        if name in self._constants:
            return self._constants[name]
        return self._cases_start + case * self._case_bytes + self._inputs[name]

    def snapshot(self, name: str, number: int) -> int:
        return self._snapshots_start + number * self.snapshot_bytes + self._outputs[name]


class Bank:
    """One rank's. The evaluator computes on its first GPU, whichever GPU the rank has."""

    def __init__(self, cupy: ModuleType, handle: str, device: int, size: int) -> None:
        self._cupy, self._device, self.size = cupy, device, size
        with cupy.cuda.Device(device):
            self._pointer = cupy.cuda.runtime.ipcOpenMemHandle(bytes.fromhex(handle))
        self._memory = cupy.cuda.UnownedMemory(self._pointer, size, None, device)

    def write(self, offset: int, raw: Array) -> None:
        self._copy(self._pointer + offset, raw.data.ptr, raw.size)

    def read(self, offset: int, size: int) -> Array:
        cupy = self._cupy
        if self._device == 0:
            return cupy.ndarray(size, cupy.uint8, cupy.cuda.MemoryPointer(self._memory, offset))
        raw = cupy.empty(size, cupy.uint8)
        self._copy(raw.data.ptr, self._pointer + offset, size)
        return raw

    def close(self) -> None:
        with self._cupy.cuda.Device(self._device):
            self._cupy.cuda.runtime.ipcCloseMemHandle(self._pointer)

    def _copy(self, to: int, source: int, size: int) -> None:
        self._cupy.cuda.runtime.memcpy(to, source, size, self._cupy.cuda.runtime.memcpyDefault)
