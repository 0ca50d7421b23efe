"""Runs a user's PyTorch step on all ranks of one process. Only the modules of this package import PyTorch."""

import importlib.util

from cuco_ray.errors import SetupError


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise SetupError("A PyTorch step needs PyTorch. Install it with `pip install 'cuco-ray[torch]'`.")
