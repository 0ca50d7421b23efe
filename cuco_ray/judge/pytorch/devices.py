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

_NEEDS_A_GPU = ("synchronize", "set_device", "current_stream", "default_stream", "stream", "Stream", "Event", "device")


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
        if func is Tensor.to and args[1:] and isinstance(args[1], str | int | torch.device):
            args = (args[0], self._device, *args[2:])
        if kwargs.get("device") is not None or func in _device_constructors():
            kwargs["device"] = self._device
        return func(*args, **kwargs)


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


@contextlib.contextmanager
def cuda_imitated(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        yield
        return
    start_autocast = torch.autocast.__init__

    def autocast_here(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        start_autocast(self, "cpu", dtype or torch.get_autocast_dtype(device_type), *args, **kwargs)

    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, **dict.fromkeys(_NEEDS_A_GPU, _Idle)),
        mock.patch.object(torch.autocast, "__init__", autocast_here),
    ):
        yield
