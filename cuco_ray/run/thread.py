"""The driver's event loop. It has a thread of its own, so the caller may already be running one, as Jupyter does."""

import asyncio
import concurrent.futures
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_TICK_SECONDS = 0.5
_ECHO_SECONDS = 0.5


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="cuco-ray", daemon=True)
        self._thread.start()

    def run(self, job: Coroutine[Any, Any, T], tick: Callable[[], object] | None = None) -> T:
        """`tick` is called in this thread meanwhile. If it raises, or on Ctrl-C, the job is cancelled and awaited."""
        task: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
        ended = threading.Event()

        def begin() -> None:
            task.set_result(self._loop.create_task(job))
            task.result().add_done_callback(lambda _: ended.set())

        self._loop.call_soon_threadsafe(begin)
        try:
            while not ended.wait(_TICK_SECONDS):
                if tick:
                    tick()
        finally:
            if not ended.is_set():
                self._loop.call_soon_threadsafe(task.result().cancel)
                ended.wait()
        return task.result().result()

    def call(self, function: Callable[[], T]) -> T:
        async def job() -> T:
            return function()

        return self.run(job())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        # Left open: Ray may still complete a cancelled call on it.


@contextlib.contextmanager
def signals_interrupt() -> Iterator[None]:
    """Treat SIGTERM, which schedulers send before they kill, and the SIGHUP of a dropped connection like Ctrl-C.

    A signal often comes twice, from a wrapper and through the process group. The second must not stop the writing, so
    only a later Ctrl-C interrupts again.
    """
    is_main = threading.current_thread() is threading.main_thread()
    own_ctrl_c = signal.getsignal(signal.SIGINT) is not signal.default_int_handler  # a caller's handler stays
    signs = [signal.SIGTERM, signal.SIGHUP, *([] if own_ctrl_c else [signal.SIGINT])]
    before = {sign: signal.getsignal(sign) for sign in signs if is_main}
    taken = [sign for sign, handler in before.items() if handler not in (None, signal.SIG_IGN)]  # nohup ignores one
    last: float | None = None

    def interrupt(sign: int, _: object) -> None:
        nonlocal last
        if last is None or (sign == signal.SIGINT and time.monotonic() - last > _ECHO_SECONDS):
            last = time.monotonic()
            raise KeyboardInterrupt

    for sign in taken:
        signal.signal(sign, interrupt)
    try:
        yield
    finally:
        for sign in taken:
            signal.signal(sign, before[sign])
