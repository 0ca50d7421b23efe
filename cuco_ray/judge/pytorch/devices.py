"""Runs code that names its devices, such as "cuda", on the one device that is at hand."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from cuco_ray.judge.pytorch.group import META, here

CPU = torch.device("cpu")

_NEEDS_A_GPU = ("current_stream", "default_stream", "Event", "device", "empty_cache")


class Placed(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (Tensor.cuda, Tensor.cpu):
            return args[0].to(self._device)
        if func == Tensor.is_cuda.__get__ and _is_users_line():
            return True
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
    """`assert x.is_cuda` must pass, but PyTorch itself must not be told so."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return not frame.f_globals["__name__"].startswith("torch.")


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

    def synchronize(_: object = None, **__: object) -> None:
        if hasattr(here, "member"):
            here.member.finish()
        if on_gpu:
            wait_for_gpu(device)

    def autocast_here(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        start_autocast(self, device.type, dtype or torch.get_autocast_dtype(device_type), *args, **kwargs)

    # Ranks share one device, and work in order on one stream.
    stand_ins: dict[str, Any] = {"synchronize": synchronize, "set_device": _Idle, "set_stream": _Idle, "stream": _Aside}
    if not on_gpu:
        stand_ins |= dict.fromkeys(_NEEDS_A_GPU, _Idle) | {"Stream": _Aside}
        stand_ins |= {"current_device": lambda: 0, "device_count": lambda: 1}
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.multiple(torch.cuda.nvtx, range_push=_Idle, range_pop=_Idle, mark=_Idle),
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.object(Tensor, "record_stream", lambda *_: None),
        mock.patch.object(torch.autocast, "__init__", autocast_here),
    ):
        yield
