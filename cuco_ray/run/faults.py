"""The machine's trouble, which is worth another try and is never a kernel's verdict."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import tenacity

from cuco_ray.errors import SetupError
from cuco_ray.model.verdict import Verdict

ATTEMPTS = 4

T = TypeVar("T")


class Fault(Exception):
    """A process or a node was lost, or failed in a way that no candidate is to blame for."""

    def __init__(self, message: str, verdict: Verdict | None = None) -> None:
        super().__init__(message)
        self.verdict = verdict or Verdict.error("check", "machine", message, retry=True)  # should it last


def retrying() -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Fault),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(0.1, exp_base=4),
        reraise=True,
    )


async def insist(what: str, attempt: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """For work that a run cannot do without: faults that last stop it."""
    try:
        return await retrying()(attempt, *arguments)
    except Fault as fault:
        raise SetupError(f"{what} failed {ATTEMPTS} times in a row: {fault}") from None


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def together(*jobs: Awaitable[T]) -> list[T]:
    """Like asyncio.gather, but the first error ends the other jobs."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)
