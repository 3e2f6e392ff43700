"""What goes into an iteration and what comes out, in the forms that MONAI's and Ignite's handlers expect."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_gen.errors import UserError, brief
from monai_gen.utils.host_copies import uploaded

Batch = dict[str, Any]


def entry(batch: Batch, key: str) -> Tensor:
    if key not in batch:
        raise UserError(
            f"The batch has no '{key}', only {brief(batch)}. Correct input_key or target_key, or add it with a "
            "transform."
        )
    return batch[key]


def batch_to_device(batchdata: Any, device: torch.device, non_blocking: bool = False, **kwargs: Any) -> Batch:
    """The default ``prepare_batch``: a dictionary of plain tensors on the device, with other values as they are."""
    if not isinstance(batchdata, Mapping):
        batchdata = dict(
            zip(("image", "label"), [batchdata] if isinstance(batchdata, Tensor) else batchdata, strict=False)
        )
    plain = {key: value.as_tensor() if isinstance(value, MetaTensor) else value for key, value in batchdata.items()}

    def moved(value: Tensor) -> Tensor:
        if value.dtype == torch.float64 and str(device).startswith("mps"):  # It has no float64.
            value = value.float()
        return value.to(device=device, non_blocking=non_blocking, **kwargs)

    return {key: uploaded(value, moved) if isinstance(value, Tensor) else value for key, value in plain.items()}


def prepared_batch(engine: Any, batchdata: Any) -> Batch:
    """Call the engine's ``prepare_batch``. MONAI's ``(image, label, args, kwargs)`` updates the batch."""
    device = engine.state.device
    prepared = engine.prepare_batch(batchdata, device, engine.non_blocking, **engine.to_kwargs)
    if not isinstance(prepared, Mapping):
        image, label, _, extra = (*((prepared,) if isinstance(prepared, Tensor) else prepared), None, None, None)[:4]
        given = {
            key: value for key, value in {"image": image, "label": label, **(extra or {})}.items() if value is not None
        }
        prepared = {**(batchdata if isinstance(batchdata, Mapping) else {}), **given}
    return batch_to_device(prepared, device)


class Decollated(list):
    """A dictionary for each sample, as MONAI's handlers read it. A string index gives the whole batch's value, before
    any postprocessing, as Ignite's handlers read ``output["loss"]``."""

    def __init__(self, samples: Iterable[Any] = (), batched: Mapping[str, Any] | None = None) -> None:
        super().__init__(samples)
        self.batched = dict(batched or {})

    @classmethod
    def of(cls, batched: Mapping[str, Any], size: int) -> "Decollated":
        batched = {key: value.detach() if isinstance(value, Tensor) else value for key, value in batched.items()}

        def pick(value: Any, index: int) -> Any:
            per_sample = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
            return value[index] if per_sample and len(value) == size else value

        return cls(({key: pick(value, index) for key, value in batched.items()} for index in range(size)), batched)

    def __getitem__(self, key: Any) -> Any:
        return self.batched[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self.batched if isinstance(key, str) else super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.batched.get(key, default)

    def keys(self) -> Any:
        return self.batched.keys()

    def items(self) -> Any:
        return self.batched.items()


class SkipOnce:
    """A loader whose first pass leaves out the batches that a resumed epoch has already had."""

    def __init__(self, loader: Iterable, count: int) -> None:
        self.loader, self.count = loader, count

    def __iter__(self) -> Iterator:
        count, self.count = self.count, 0
        return itertools.islice(self.loader, count, None)
