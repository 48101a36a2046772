"""Process-wide state that training needs for a while, and gives back: random generators and signal handlers."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from ..devices import GENERATOR_LOCK


@contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the generators of the CPU and of `device`. Threads take turns, since they share those generators."""
    devices = [device] if device and device.type != "cpu" and torch.get_device_module(device).is_available() else []
    with GENERATOR_LOCK:
        cpu_state = torch.get_rng_state()
        states = [torch.get_device_module(each).get_rng_state(each) for each in devices]
        try:
            torch.default_generator.manual_seed(seed)
            for each in devices:
                torch.get_device_module(each).set_rng_state(torch.Generator(each).manual_seed(seed).get_state(), each)
            yield
        finally:
            torch.set_rng_state(cpu_state)
            for each, state in zip(devices, states, strict=True):
                torch.get_device_module(each).set_rng_state(state, each)


@contextmanager
def defer_signals(active: bool, alone: bool) -> Iterator[list[int]]:
    """Lists Ctrl-C and SIGTERM as they come, so that a step can finish and be saved. Then their handlers get them."""
    received: list[int] = []

    def handle(signal_number: int, _: FrameType | None) -> None:
        if received and alone:  # a second one does not wait. But torchrun passes on a signal that its workers also get
            raise KeyboardInterrupt
        received.append(signal_number)

    active = active and threading.current_thread() is threading.main_thread()
    handled = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    previous = {signal_number: signal.signal(signal_number, handle) for signal_number in handled if active}
    try:
        yield received
    finally:
        for signal_number, handler in previous.items():
            signal.signal(signal_number, handler)
    if received:
        signal.raise_signal(received[0])
