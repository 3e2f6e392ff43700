"""Synthetic pairs that are made as they are read."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from monai.data import Dataset

from monai_gen import distributed
from monai_gen.api.inputs import as_files, file_of, whole_number
from monai_gen.data.cases import Case, case_names
from monai_gen.errors import UserError, brief
from monai_gen.generation.planning import layout_of
from monai_gen.generation.provenance import cases_of_split
from monai_gen.generation.requests import mask_cases
from monai_gen.generation.scan_planning import scan_cases
from monai_gen.utils.seeding import derive_seed

if TYPE_CHECKING:
    from monai_gen.api.model import Model


def _item_names(items: Sequence[Any], kind: str) -> list[str]:
    """The names that a data list gives these files. An image without a file, and a repeated one, get a number."""
    files = [file_of(item) for item in items]
    distinct = list(dict.fromkeys(filter(None, files)))
    of_file = dict(zip(distinct, case_names(distinct), strict=True))
    names = [of_file[file] if file else f"{kind}{place or ''}" for place, file in enumerate(files)]
    uses = Counter[str]()
    for place, name in enumerate(names):
        uses[name] += 1
        names[place] = name if uses[name] == 1 else f"{name}+{uses[name]}"
    return names


class SyntheticDataset(Dataset):
    """Made by ``Model.dataset``. An item's first reading is ``generate``'s sample, and each later one has new noise.

    The readings are counted in shared memory, so the pairs are the same for any number of loader workers. Workers
    cannot be forked once a GPU is in use: generate there with ``num_workers=0``.

    Args:
        model: the model that generates.
        arguments: the ``masks`` or ``scans``, and any ``seed``, ``text`` or ``covariate_values`` of every item.
        settings: others of ``generate.yaml``, over the model's own.
        transform: a MONAI dictionary transform.
        length: the number of items, where there are no masks or scans.

    Example::

        pairs = monai_gen.load("run/model").dataset("my_masks")
        for batch in monai.data.DataLoader(pairs, batch_size=1):
            print(batch["image"].shape, batch["label"].shape)
    """

    def __init__(
        self,
        model: Model,
        arguments: Mapping[str, Any],
        settings: Mapping[str, Any],
        *,
        transform: Callable | None = None,
        length: int | None = None,
    ) -> None:
        generation = model.generation(settings)
        self.model, self.arguments, self.settings = model, dict(arguments), settings
        self.key, rows = generation.takes or "masks", generation.rows(arguments)
        sources, self._num_rows = self.arguments.pop(self.key, None), len(rows)
        if any(rows):
            self.arguments["covariate_values"] = rows  # A table is read once.
        if sources is None and length is None and len(rows) > 1:
            length = len(rows)
        if (sources is None) == (length is None) or length == 0:
            raise UserError(f"Give dataset() its {self.key}, or else a length from 1, and not both.")
        listed = self._listed(sources) if length is None else range(whole_number("length", length))
        if "label" in self.arguments and (len(listed) > 1 or self.key != "scans"):
            raise UserError("label is the label map of a single scan. Pair scans with their labels in a data list.")
        super().__init__([item for item in listed for _ in rows] if length is None else listed, transform)
        self._readings = torch.zeros(len(self.data), dtype=torch.int64).share_memory_()
        self._rank, self._seed = distributed.rank(), self.arguments.get("seed", generation.seed)
        # Mistakes show now, and loader workers find the networks built.
        with self._call_of(0) as call:
            generation.maker(generation.request(*call))

    def _listed(self, sources: Any) -> list[Any]:
        """Cases, or images with their names."""
        if self.model.generation(self.settings).takes is None:
            raise UserError(f"The model in {self.model.folder.path} takes no masks. Give dataset() a length.")
        planning = self.model.generation(self.settings).plan.keywords
        split = planning["mask_split"]
        if isinstance(sources, str | os.PathLike):
            source = Path(sources).expanduser()
            layout = layout_of(source, planning["data"], planning["layout"])
            if split:
                return cases_of_split(self.model.folder, source, split, **layout)
            return self._cases_in(source, **layout)
        if split:
            raise UserError("mask_split divides a folder or a data list with scans. Give dataset() one, or unset it.")
        items = list(sources) if isinstance(sources, Sequence | Iterator) else [sources]
        if not items:
            raise UserError(f"dataset() was given no {self.key}.")
        return list(zip(_item_names(items, self.key.removesuffix("s")), items, strict=True))

    def _cases_in(self, source: Path, **layout: Any) -> list[Case]:
        return mask_cases(source, **layout) if self.key == "masks" else scan_cases(self.model.folder, source, **layout)

    @contextmanager
    def _call_of(self, place: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """The index and the arguments of an item's sample."""
        item, name = self.data[place], None
        if isinstance(item, tuple):
            name, item = item
            if isinstance(item, str | os.PathLike):
                if len(cases := self._cases_in(Path(item))) != 1:
                    raise UserError(f"{item} has the cases {brief(case.name for case in cases)}. List each by itself.")
                item = replace(cases[0], name=name)
        source = {} if isinstance(item, int | Case) else {self.key: item}
        manifest = self.model.generation(self.settings).folder.manifest
        with as_files(self.arguments | source, manifest, name=name) as files:
            if isinstance(item, Case):
                files[self.key] = [replace(item, label=files["label"], masks=None) if "label" in files else item]
            # Without sources, the item's number is its sample's index.
            yield item if isinstance(item, int) else place % self._num_rows, files

    def set_epoch(self, epoch: int) -> None:
        """Go on as if every item had been read this many times, as when training resumes."""
        self._readings.fill_(epoch)

    def _transform(self, index: int) -> Any:
        generation, reading = self.model.generation(self.settings), int(self._readings[index])
        self._readings[index] += 1
        seed = derive_seed(self._seed, "reading", reading, self._rank) if reading or self._rank else self._seed
        with self._call_of(index) as (sample_index, arguments):
            sample = generation.sample(sample_index, arguments | {"seed": seed})
        volumes = {"image": sample.image, "label": sample.label, "difference": sample.difference}
        item = {**sample.record.get("fields", {}), **{key: x for key, x in volumes.items() if x is not None}}
        item |= {name: torch.tensor(own.as_target(item[name])) for name, own in generation.columns.covariates.items()}
        return self.transform(item)
