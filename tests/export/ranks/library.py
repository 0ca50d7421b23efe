"""The C API of the export `layer`, verified for 1 token and for 4 to 12. Arguments: the library and a folder."""

import ctypes
import os
import sys
import time
from ctypes import byref, c_void_p
from pathlib import Path

rank, library, id_file = int(os.environ["RANK"]), ctypes.CDLL(sys.argv[1]), Path(sys.argv[2], "id")
library.layer_error.restype = ctypes.c_char_p


class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def dims(tokens):
    return (ctypes.c_int64 * 2)(tokens, 40)


def succeeds(status):
    assert status == 0, (status, library.layer_error())


def fails(status, *reasons):
    assert status == 1 and reasons[rank % len(reasons)] in library.layer_error().decode(), library.layer_error()


if rank == 0:
    succeeds(library.ncclGetUniqueId(byref(own := Id())))
    id_file.with_suffix(".draft").write_bytes(own)
    id_file.with_suffix(".draft").rename(id_file)
while not id_file.exists():
    time.sleep(0.01)
comm, instance, tensors = c_void_p(), c_void_p(), (ctypes.c_size_t * 3 * 4)()
succeeds(library.cudaGetDeviceCount(byref(devices := ctypes.c_int())))
succeeds(library.cudaSetDevice(rank % devices.value))
succeeds(library.ncclCommInitRank(byref(comm), 2, Id.from_buffer_copy(id_file.read_bytes()), rank))
succeeds(library.layer_measure(dims(12), 2, tensors))
for buffer in tensors:
    succeeds(library.layer_alloc(comm, buffer))

fails(library.layer_create(byref(instance), comm, None, dims(12 - rank), tensors, None), "different dims")
fails(
    library.layer_create(byref(instance), comm, None, dims(12 - 9 * rank), tensors, None), "on rank 1", "not verified"
)
succeeds(library.layer_create(byref(instance), comm, None, dims(12), tensors, None))
fails(library.layer_step(instance, None, None, None), "call prepare")
succeeds(library.layer_prepare(instance, None, None))
for tokens in range(1, 14):
    assert library.layer_is_verified(dims(tokens), 2) == (tokens not in (2, 3, 13))
    assert library.layer_step(instance, None, dims(tokens), None) == (tokens in (2, 3, 13)), library.layer_error()
succeeds(library.layer_destroy(instance))
