"""Fresh inputs from the user's `example_inputs`."""

import contextlib
import inspect
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from cuco_ray.judge.pytorch.devices import Placed, cuda_imitated
from cuco_ray.judge.pytorch.group import RankMode
from cuco_ray.judge.pytorch.script import Script, mapped
from cuco_ray.judge.pytorch.world import Rank, World


class _Reseeded(RankMode):
    """Mixes the case's seed into every draw, whichever generator it names.

    Code that seeds by itself thus gets fresh values, and ranks that seed alike still get equal ones.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        self._seed, self.drew = seed, False
        self._generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        self.drew = True
        theirs = int(torch.randint(1 << 62, (), generator=kwargs.get("generator"), device="cpu"))
        generator = self._generator or torch.default_generator
        state = generator.get_state()
        generator.manual_seed(theirs ^ self._seed)
        try:
            return func(*args, **{key: None if key == "generator" else value for key, value in kwargs.items()})
        finally:
            generator.set_state(state)


@contextlib.contextmanager
def seeded(seed: int, rank: int) -> Iterator[None]:
    """Ranks draw different values, unless the code seeds them alike."""
    states = random.getstate(), np.random.get_state()
    own = (seed * 1009 + rank) % (1 << 32)
    random.seed(own)
    np.random.seed(own)
    torch.default_generator.manual_seed(1_000_003 + rank)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def draw(script: Script, rank: int, dims: Mapping[str, int], seed: int, device: torch.device) -> inspect.BoundArguments:
    """One rank's arguments, with their tensors on `device`. Raises InputError."""
    world = World(dims["ranks"])

    def body(member: Rank) -> inspect.BoundArguments:
        with seeded(seed, rank), Placed(device), _Reseeded(seed, device) as mode:
            bound = script.arguments(rank, dims, world.group)
        if not mode.drew:  # a kernel could pass with the last step's result
            factor = random.Random(seed).uniform(0.5, 1)
            scaled = mapped(lambda x: _scaled(x, factor), bound.arguments)
            bound.arguments.update(scaled)
        return bound

    with script.running(), cuda_imitated(device):
        return world.run([Rank(world, rank)], body)[0]


def _scaled(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    return (tensor.detach().double() * factor).to(tensor.dtype).requires_grad_(tensor.requires_grad)
