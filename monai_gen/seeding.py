"""Random numbers as pure functions of a key, so that resuming needs no saved generator."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from monai_gen.files import content_checksum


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
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(derive_seed(*key))
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(derive_seed(*key))
        yield
