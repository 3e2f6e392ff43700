"""A trained model, which generates as its ``generate.yaml`` does."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch
from monai.data import MetaTensor

from monai_gen import distributed
from monai_gen.api.dataset import SyntheticDataset
from monai_gen.api.generation import Generation, cache_key
from monai_gen.api.inputs import Image, as_files, whole_number
from monai_gen.api.sample import Sample
from monai_gen.api.temporary import TemporaryFolder
from monai_gen.engines.batches import batch_to_device
from monai_gen.engines.first_pass import loader_facts
from monai_gen.errors import UserError, brief
from monai_gen.generation.fields import Values
from monai_gen.networks import Codec, Denoiser
from monai_gen.runner.resolution import resolve
from monai_gen.sharing.inference import generation_config
from monai_gen.weights import ModelFolder
from monai_gen.weights.from_networks import store_networks
from monai_gen.weights.saving import save_model

# These go straight to ``plan_samples``, so changing them builds nothing again.
_OF_ONE_CALL = ("masks", "scans", "label", "lesion_mask", "seed", "text", "covariate_values", "scan_values")
_KEPT_GENERATIONS = 8
# One rejected item would end a long training, so a data set draws more often than a single call.
_DATASET_ATTEMPTS = 10
_NOT_HERE = {
    "output_dir": "call save(folder) on the sample",
    "output_format": "call save(folder, output_format='dicom') on the sample",
    "num_samples": "give each sample its own index or seed, or use dataset()",
    "generate_handlers": "handlers attach to generate.yaml's engine",
}


class Model:
    """What ``load``, ``train`` and ``from_networks`` return.

    Networks are read when they are first needed, and then stay in memory.

    Args:
        configs: a ``generate.yaml`` and its overlays.
        settings: of that config, for every sample.

    Attributes:
        folder: its ``ModelFolder``, which has the ``manifest`` and gives each ``network``.

    Example::

        model = monai_gen.load("run/model")
        model.generate("mask.nii.gz", seed=3).save("out")
    """

    def __init__(self, configs: Sequence[Path | Mapping[str, Any]], settings: Mapping[str, Any]) -> None:
        self._configs, self._settings = list(configs), dict(settings)
        self._generations: dict[str, tuple[Mapping[str, Any], Generation]] = {}
        self._shared: dict[str, Any] = {}
        self.temporary_folder: TemporaryFolder | None = None
        self.folder = ModelFolder(self.generation({}).folder.path)

    @classmethod
    def from_networks(
        cls,
        denoiser: Denoiser,
        *,
        codec: Codec | None = None,
        modality: str | Sequence[str] | None = None,
        spacing: float | Sequence[float] | None = None,
        intensity_range: Sequence[float] | None = None,
        scaled_range: Sequence[float] | None = None,
        label_names: Mapping[int, str] | None = None,
        data: Iterable | None = None,
        **settings: Any,
    ) -> "Model":
        """A model with a copy of these networks' present weights. Whatever it lacks is refused now, by name.

        Args:
            denoiser: a trained one, whose networks ``monai_gen.network`` made.
            codec: the one that its trainer was given, if any.
            modality: that of the images, such as ``ct`` or ``mri``, or a list.
            spacing: that of the images in mm; by default their affines'. Masks with another are resampled.
            intensity_range: the two values in the scans' own units that were scaled to 0 and 1. Samples get these
                units back. CT needs it, and without it other samples run from 0 to about 1000.
            scaled_range: what ``intensity_range`` was scaled to, if not to 0-1.
            label_names: the name of each label, by id.
            data: the loader of images and labels, if the networks were trained outside this process's trainers.
            settings: as for ``load``.
        """
        if not isinstance(denoiser, Denoiser) or not isinstance(codec, Codec | None):
            raise UserError("from_networks takes Denoiser(unet, scheduler), and as its codec Codec(autoencoder).")
        prepare = partial(batch_to_device, device=torch.device("cpu"))
        with distributed.alone():
            facts = None if data is None else loader_facts(data, prepare, masks=denoiser.follows_masks)
        scratch = TemporaryFolder()
        path = Path(scratch.name, "networks")
        store_networks(
            path,
            denoiser,
            codec,
            facts,
            modality=modality,
            spacing=spacing,
            intensity_range=intensity_range,
            scaled_range=scaled_range,
            label_names=label_names,
        )
        model = cls([generation_config(ModelFolder(path).manifest)], {**settings, "model_dir": path})
        model.temporary_folder = scratch
        _rehearse(model)
        return model

    def save(self, folder: str | os.PathLike) -> Path:
        """Write the model to a folder that ``load``, ``model_dir`` and ``base_model`` take, and return its path.

        Other files in the folder stay. A model that was saved there before moves to ``FOLDER_superseded``.
        """
        save_model(self.folder, Path(folder))
        return Path(folder).expanduser()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generations": {}, "_shared": {}}

    def __repr__(self) -> str:
        manifest = self.folder.manifest
        modalities = brief(manifest.scans.modalities if manifest.scans else ())
        return f"Model({str(self.folder.path)!r}, takes={self.takes!r}, modalities={modalities!r})"

    @property
    def takes(self) -> str | None:
        """``masks``, ``scans``, or None for a model that starts from neither."""
        return self.generation({}).takes

    @property
    def categories(self) -> dict[str, list[str]]:
        """Each categorical covariate's classes, in the order of the numbers that ``dataset`` gives for them."""
        covariates = self.generation({}).columns.covariates
        return {column: list(own.categories) for column, own in covariates.items() if own.categories}

    @property
    def label_names(self) -> dict[int, str]:
        return self.folder.manifest.labels.names

    def generate(
        self,
        source: Image | Mapping[str, Image | None] | None = None,
        *,
        index: SupportsIndex = 0,
        seed: SupportsIndex | None = None,
        num_steps: int | None = None,
        modality: str | None = None,
        mask_guidance: float | None = None,
        text: str | None = None,
        covariate_values: Values | None = None,
        label: Image | None = None,
        lesion_mask: Image | None = None,
        **settings: Any,
    ) -> Sample:
        """The sample that ``generate.yaml`` writes as ``NAME_INDEX``. An argument that is None stays as it was loaded.

        Args:
            source: a mask, or the scan for a model that edits or translates one; also as ``mask=`` or ``scan=``. It
                may be a patient's folder. A tensor is channel first, and a plain one has the model's own spacing. The
                noise depends on the name of the file that it was read from. A model of named contrasts also takes them
                as ``{"t1": ..., "t1c": ...}``.
            index: which of the source's samples to make.
            seed: the seed of the noise.
            num_steps: the number of sampling steps.
            modality: one that the model knows, such as ``ct`` or ``mri_t1``.
            mask_guidance: how strongly the image is pushed towards the mask. 1 is off.
            text: the sentence, for a model that was trained on text.
            covariate_values: such as ``{"age": 60}``, for a model that was trained on them. With lists, rows or a
                table's file, ``index`` runs through the rows.
            label: the label map of the scan.
            lesion_mask: where in the scan to insert a lesion.
            settings: any other of ``generate.yaml``'s, such as ``solver`` or ``edit``.
        """
        usual = {
            "seed": seed,
            "num_steps": num_steps,
            "modality": modality,
            "mask_guidance": mask_guidance,
            "text": text,
            "covariate_values": covariate_values,
            "label": label,
            "lesion_mask": lesion_mask,
        }
        given = {name: value for name, value in usual.items() if value is not None}
        arguments, settings = self._divided(source, given | settings)
        generation = self.generation(settings)
        with as_files(arguments, generation.folder.manifest) as files:
            return generation.sample(whole_number("index", index), files)

    def dataset(
        self,
        sources: Image | Sequence[Image] | None = None,
        *,
        transform: Callable | None = None,
        length: int | None = None,
        **settings: Any,
    ) -> SyntheticDataset:
        """A MONAI ``Dataset`` of ``{"image", "label"}``, with a new image each time that an item is read.

        An item also has each covariate under its column's name: a number, or a class's place in ``categories``. One
        that is not set is NaN or -1. With several rows of ``covariate_values``, each source has an item for each row.

        Args:
            sources: masks, or scans for a model that takes those: a folder, a data list, or a list of images.
            transform: a MONAI dictionary transform.
            length: the number of items, where there are no sources. They take the rows in turn; by default once.
            settings: as for ``generate``. ``max_attempts`` is 10 here.
        """
        attempts = {"max_attempts": self._settings.get("max_attempts", _DATASET_ATTEMPTS)}
        arguments, settings = self._divided(sources, attempts | settings)
        return SyntheticDataset(self, arguments, settings, transform=transform, length=length)

    def generation(self, settings: Mapping[str, Any]) -> Generation:
        """The config with these settings over the model's own. It is built the first time that they are used."""
        if (key := cache_key(settings)) not in self._generations:
            config = resolve(self._configs, {**self._settings, **settings})
            self._generations[key] = settings, Generation(config, self._shared)
            if len(self._generations) > _KEPT_GENERATIONS:
                del self._generations[next(iter(self._generations))]
        return self._generations[key][1]

    def _divided(self, source: Any, settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments of one call, and the settings that components are built from."""
        for name in settings.keys() & _NOT_HERE.keys():
            raise UserError(f"{name} is not a setting in Python: {_NOT_HERE[name]}.")
        named = {
            f"{key}s" if key in ("mask", "scan") else key: value.item() if isinstance(value, np.generic) else value
            for key, value in settings.items()
        }
        arguments = {name: value for name in _OF_ONE_CALL if (value := named.pop(name, None)) is not None}
        key = self.generation(named).takes or "masks"
        if source is not None and arguments.setdefault(key, source) is not source:
            raise UserError(f"The {key} are given twice. Leave one out.")
        if "seed" in arguments:
            arguments["seed"] = whole_number("seed", arguments["seed"])
        if not isinstance(arguments.get("text", ""), str):
            raise UserError(f"text is {arguments['text']!r}. Give a sentence.")
        return arguments, named


def _rehearse(model: Model) -> None:
    """Read every network back, and take one sampling step unless that needs values that only the user has."""
    manifest, columns = model.folder.manifest, model.generation({}).columns
    try:
        for part in manifest.networks:
            model.generation({}).folder.network(part)
        if model.takes != "scans" and len(columns.readers) == len(columns.covariates):
            assert manifest.scans is not None
            mask = torch.full((1, *manifest.scans.shape), max(manifest.labels.seen, default=0))
            placed = MetaTensor(mask, affine=torch.from_numpy(np.diag([*manifest.scans.spacing, 1.0])))
            values = {column: names[0] for column, names in model.categories.items()}
            model.generate(placed if model.takes else None, num_steps=1, covariate_values=values, withhold_copies=False)
    except UserError as error:
        raise UserError(f"A model of these networks could not generate. {error}") from error
