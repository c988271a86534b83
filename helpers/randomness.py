"""Keep the course's random draws apart from the caller's."""

from contextlib import AbstractContextManager

import torch


def private_random_state(device: str | torch.device) -> AbstractContextManager[None]:
    """Draws made inside, on the CPU or on `device`, leave the caller's sequence as it was."""
    device = torch.device(device)
    if device.type in ("cuda", "mps"):
        return torch.random.fork_rng([device], device_type=device.type)
    return torch.random.fork_rng([])
