"""Runs code that names its devices, such as "cuda", on the one device that is at hand."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from cuco_ray.judge.pytorch.autocast import as_on_cuda
from cuco_ray.judge.pytorch.files import FOLDERS
from cuco_ray.judge.pytorch.group import META, here

CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)

_NEEDS_A_GPU = ("current_stream", "default_stream", "Event", "device", "empty_cache")
_ON_A_GPU = {"is_available": True, "is_bf16_supported": True, "get_device_capability": (9, 0)}


class Placed(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (Tensor.cuda, Tensor.cpu):
            return args[0].to(self._device)
        if func is Tensor.pin_memory:
            return args[0]
        if func == Tensor.is_cuda.__get__ and _is_users_line():
            return True
        if func == Tensor.device.__get__ and _is_users_line() and func(*args) == CPU:
            return _GPU
        if func is Tensor.to and args[1:] and _names_a_device(args[1]):
            args = (args[0], self._device, *args[2:])
        if func is Tensor.numpy and args[0].is_cuda:
            args = (args[0].cpu(),)
        named = kwargs.get("device")
        if _names_a_device(named) or (named is None and func in _device_constructors()):
            kwargs["device"] = self._device
        return func(*args, **kwargs)


def _names_a_device(value: object) -> bool:
    return isinstance(value, str | int | torch.device) and value not in (META, "meta")


def _is_users_line() -> bool:
    """The user's code must take the way that it takes on a GPU, but no library may be told that there is one."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(FOLDERS)


def _for_users(real: Any, answer: object) -> Any:
    return lambda *args, **kwargs: answer if _is_users_line() else real(*args, **kwargs)


class _Idle(contextlib.nullcontext[Any]):
    """A stream or an event on which nothing happens, since all work is in order."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> type["_Idle"]:
        return _Idle


class _Aside(_Idle):
    """Work on another stream overlaps the rest, and the baseline must not give that up."""

    def __enter__(self) -> "_Aside":
        here.has_streams = True
        return self


class _Generator(torch.Generator):
    """Always the CPU's. It only gives seeds: see drawing.py."""

    def __new__(cls, device: object = None) -> "_Generator":
        return super().__new__(cls)


@contextlib.contextmanager
def cuda_imitated(device: torch.device) -> Iterator[None]:
    on_gpu, wait_for_gpu, start_autocast = device.type == "cuda", torch.cuda.synchronize, torch.autocast.__init__
    enter_autocast = torch.autocast.__enter__

    def synchronize(_: object = None, **__: object) -> None:
        if hasattr(here, "member"):
            here.member.finish()
        if on_gpu:
            wait_for_gpu(device)

    @functools.cache
    def complete_autocast() -> None:
        as_on_cuda(libraries.enter_context(torch.library._scoped_library("aten", "IMPL")))

    def autocast_here(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        start_autocast(self, device.type, dtype or torch.get_autocast_dtype("cuda"), *args, **kwargs)

    def enter_autocast_here(self: torch.autocast) -> Any:
        if self._enabled and not on_gpu:
            complete_autocast()
        return enter_autocast(self)

    # Ranks share one device, and work in order on one stream.
    stand_ins: dict[str, Any] = {"synchronize": synchronize, "set_device": _Idle, "set_stream": _Idle, "stream": _Aside}
    if not on_gpu:
        stand_ins |= dict.fromkeys(_NEEDS_A_GPU, _Idle) | {"Stream": _Aside}
        stand_ins |= {"current_device": lambda: 0, "device_count": lambda: 1, "is_current_stream_capturing": bool}
    if not torch.cuda.is_available():
        stand_ins |= {name: _for_users(getattr(torch.cuda, name), answer) for name, answer in _ON_A_GPU.items()}
    with (
        contextlib.ExitStack() as libraries,
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.multiple(torch.cuda.nvtx, range_push=_Idle, range_pop=_Idle, mark=_Idle),
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.object(Tensor, "record_stream", lambda *_: None),
        mock.patch.multiple(torch.autocast, __init__=autocast_here, __enter__=enter_autocast_here),
    ):
        yield
