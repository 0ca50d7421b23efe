"""Fresh inputs from the user's `example_inputs`."""

import contextlib
import inspect
import itertools
import random
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from cuco_ray.judge.pytorch.devices import Placed
from cuco_ray.judge.pytorch.group import RankMode
from cuco_ray.judge.pytorch.nested import mapped
from cuco_ray.judge.pytorch.script import Script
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
        # Only the CPU's generator gives seeds, and PyTorch spends milliseconds on seeding those of absent devices.
        with mock.patch.object(torch, "manual_seed", lambda seed: torch.default_generator.manual_seed(int(seed))):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def draw(
    script: Script, rank: int, dims: Mapping[str, int], seed: int, device: torch.device, as_made: Collection[int] = ()
) -> inspect.BoundArguments:
    """One rank's arguments, on `device`. `as_made` numbers the tensors to leave alone. Raises InputError."""
    world, mode = World(dims["ranks"]), _Reseeded(seed, device)

    def body(member: Rank) -> inspect.BoundArguments:
        with seeded(seed, rank), Placed(device), mode:
            return script.arguments(rank, dims, world.group)

    bound, numbers = script.run([Rank(world, rank)], body, device)[0], itertools.count()

    def fresh(given: Tensor) -> Tensor:
        x, number = given.detach().to(device), next(numbers)
        if x.is_floating_point() and x.layout == torch.strided and x.numel() and number not in as_made:
            x = _varied(x, seed + number, mode.drew)
        return x.requires_grad_(given.requires_grad)

    bound.arguments.update(mapped(fresh, bound.arguments))
    return bound


def _varied(x: Tensor, seed: int, drew: bool) -> Tensor:
    """A kernel that ignored a weight of ones or a bias of zeros would pass, and so would one that kept its last result
    where nothing is drawn. All ranks get the same factors, so replicas stay equal."""
    values = x.float() if x.itemsize == 1 else x
    low, high = (float(end) for end in values.aminmax())
    if drew and low != high:
        return x
    generator = torch.Generator(x.device).manual_seed(seed)
    halves = torch.rand(x.shape, generator=generator, device=x.device) / 2
    return (halves if low == high == 0 else values * (1 - halves)).to(x.dtype)
