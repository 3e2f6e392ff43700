"""Synthetic pairs that are made as they are read."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from monai.data import Dataset

from monai_gen import distributed
from monai_gen.api.inputs import as_files
from monai_gen.data import Case
from monai_gen.data.cases import case_names
from monai_gen.errors import UserError
from monai_gen.generation import scan_cases
from monai_gen.generation.requests import mask_cases
from monai_gen.seeding import derive_seed

if TYPE_CHECKING:
    from monai_gen.api.model import Model


class SyntheticDataset(Dataset):
    """Made by ``Model.dataset``. An item's first reading is ``generate``'s sample, and each later one has new noise.

    The readings are counted in shared memory, so the pairs are the same for any number of loader workers. Workers
    cannot be forked once a GPU is in use: generate there with ``num_workers=0``.
    """

    def __init__(
        self, model: Model, settings: Mapping[str, Any], *, transform: Callable | None = None, length: int | None = None
    ) -> None:
        self.model, self.settings, self.key = model, dict(settings), model.takes or "masks"
        sources = self.settings.pop(self.key, None)
        if (sources is None) == (length is None) or (length is not None and length < 1):
            raise UserError(f"Give dataset() its {self.key}, or else a length from 1, and not both.")
        super().__init__(list(range(length)) if length else self._listed(sources), transform)
        self._readings = torch.zeros(len(self.data), dtype=torch.int64).share_memory_()
        self._rank = distributed.rank()
        with as_files(self._settings_of(0)) as files:
            self._seed = self.model.plan(files, cases=self._cases_of(0))[0].seed  # Mistakes show now.

    def _listed(self, sources: Any) -> list[Any]:
        """Cases, or images in memory."""
        if self.model.takes is None:
            raise UserError(f"The model in {self.model.folder.path} takes no masks. Give dataset() a length.")
        if isinstance(sources, str | os.PathLike):
            if self.key == "masks":
                return mask_cases(Path(sources))
            return scan_cases(self.model.folder, Path(sources), label=self.settings.pop("label", None))
        items = list(sources) if isinstance(sources, Sequence) or hasattr(sources, "__next__") else [sources]
        if not items:
            raise UserError(f"dataset() was given no {self.key}.")
        if not all(isinstance(item, str | os.PathLike) for item in items):
            return items
        paths = [Path(os.path.abspath(item)) for item in items]
        files = [{"label": path} if self.key == "masks" else {"images": (path,)} for path in paths]
        return [Case(name, **own) for name, own in zip(case_names(paths), files, strict=True)]

    def _settings_of(self, index: int) -> dict[str, Any]:
        return self.settings | ({} if isinstance(self.data[index], Case | int) else {self.key: self.data[index]})

    def _cases_of(self, index: int) -> list[Case]:
        return [self.data[index]] if isinstance(self.data[index], Case) else []

    def set_epoch(self, epoch: int) -> None:
        """Go on as if every item had been read this many times, as when training resumes."""
        self._readings.fill_(epoch)

    def _transform(self, index: int) -> Any:
        source, reading = self.data[index], int(self._readings[index])
        self._readings[index] += 1
        seed = derive_seed(self._seed, "reading", reading, self._rank) if reading or self._rank else self._seed
        # Without sources, the item's number is its sample's index.
        position = source if isinstance(source, int) else 0
        with as_files(self._settings_of(index) | {"seed": seed}, unnamed=str(index or "")) as files:
            maker, requests = self.model.plan(files, count=position + 1, cases=self._cases_of(index))
            sample = self.model.sample(maker, requests[position])
        item = {"image": sample.image} | ({} if sample.label is None else {"label": sample.label})
        return self.transform(item)
