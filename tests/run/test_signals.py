import signal
import time

import pytest

from cuco_ray.run.thread import signals_interrupt


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_comes_twice_interrupts_once_and_a_later_ctrl_c_again(first):
    def interrupts(sign):
        try:
            signal.raise_signal(sign)
        except KeyboardInterrupt:
            return True
        return False

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    try:
        with signals_interrupt():
            assert [interrupts(first), interrupts(first)] == [True, False]
            time.sleep(0.6)
            assert [interrupts(signal.SIGTERM), interrupts(signal.SIGINT)] == [False, True]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
