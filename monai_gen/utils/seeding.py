"""Random numbers as pure functions of a key, so that resuming needs no saved generator."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from monai_gen.utils.files import content_checksum


def derive_seed(*key: object) -> int:
    """A 60-bit seed from numbers and strings."""
    return int(content_checksum(*key)[:15], 16)


def torch_generator(*key: object) -> torch.Generator:
    """A CPU generator, so that draws are the same for every device."""
    return torch.Generator().manual_seed(derive_seed(*key))


def numpy_generator(*key: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))


@contextmanager
def seeded(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed PyTorch's global generator for code that takes none (weight initialisation, dropout), then restore it."""
    seed, kind = derive_seed(*key), None if device is None else device.type
    with ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device is not None and kind == "cuda":
            restore.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif kind == "mps":
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield
