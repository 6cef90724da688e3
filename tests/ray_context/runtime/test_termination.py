import signal

import pytest

from ray_context.runtime.termination import deferring_interrupts


def test_an_interrupt_is_raised_only_once_the_block_has_ended():
    steps = []
    with pytest.raises(KeyboardInterrupt), deferring_interrupts():
        signal.raise_signal(signal.SIGINT)
        steps.append("after the signal")
    assert steps == ["after the signal"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
