"""Keep the course's random draws apart from the caller's."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from numbers import Integral

import numpy as np
import torch

from helpers.errors import SettingError


def seeded_generator(seed: object, device: str = "cpu") -> torch.Generator:
    if not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**64:
        raise SettingError(f"seed is {seed!r}. Give a whole number of at most 64 bits, such as 0.")
    return torch.Generator(device).manual_seed(int(seed))


def private_random_state(device: str | torch.device) -> AbstractContextManager[None]:
    """Draws made inside, on the CPU or on `device`, leave the caller's sequence as it was."""
    device = torch.device(device)
    if device.type in ("cuda", "mps"):
        return torch.random.fork_rng([device], device_type=device.type)
    return torch.random.fork_rng([])


@contextmanager
def all_random_state_private(device: torch.device, *generators: torch.Generator) -> Iterator[None]:
    """For running the caller's own code, which may also draw from Python, NumPy or `generators`."""
    with private_random_state(device), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
        yield
