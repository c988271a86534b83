"""Keep the course's random draws apart from the caller's."""

from contextlib import AbstractContextManager
from numbers import Integral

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
