"""Pictures of how training is going, from the EMA weights and fixed noise."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.utils import convert_to_tensor
from PIL.Image import Image
from torch import Tensor

from monai_gen import distributed
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io import pictures
from monai_gen.data.slices import along_axes
from monai_gen.data.training.label_data import CodedMasks
from monai_gen.data.training.loaders import pad_collate
from monai_gen.engines import BaseTrainer
from monai_gen.engines.batches import batch_to_device
from monai_gen.handlers.cadence import every_steps
from monai_gen.inferers.sampler import sample_latent
from monai_gen.networks import Codec
from monai_gen.networks.autoencoders import reconstructed
from monai_gen.utils.output_folder import OutputFolder
from monai_gen.utils.seeding import torch_generator
from monai_gen.weights.manifest import Manifest

Panel = tuple[str, Image]

_MAX_IMAGE_VOXELS = 256**3
_MAX_LATENT_VOXELS = 64**3


class _Preview:
    """Writes ``folder/step_N.png`` on rank 0 for the first items of the first dataset that has any.

    Pictures have the mask's outline over them. They show real scans, so they are as private as the data.
    Attached on every rank, it divides the pictures among them. Called directly, it draws them all.
    """

    def __init__(
        self, folder: Path | str, datasets: Sequence[Any], *, interval: int | None = None, count: int = 2
    ) -> None:
        self.folder, self.interval = Path(folder), interval
        self.dataset = next(dataset for dataset in datasets if len(dataset))
        self.count = min(count, len(self.dataset))

    def attach(self, trainer: BaseTrainer) -> None:
        if self.count:
            trainer.add_event_handler(every_steps(self.interval), self._when_due, distributed.enlist(str(self.folder)))

    def _when_due(self, trainer: BaseTrainer, on_every_rank: Callable[[], bool]) -> None:
        if type(self).__call__ is _Preview.__call__ and on_every_rank():
            shares = distributed.gather(self._panels(trainer, distributed.rank(), distributed.world_size()))
            if distributed.is_main():
                self._write(
                    trainer, {place: own for panels, _ in shares for place, own in panels.items()}, shares[0][1]
                )
        elif distributed.is_main():
            self(trainer)

    def __call__(self, trainer: BaseTrainer) -> None:
        self._write(trainer, *self._panels(trainer, 0, 1))

    @torch.no_grad()
    def _panels(self, trainer: BaseTrainer, rank: int, ranks: int) -> tuple[dict[tuple[int, int], Panel], set[int]]:
        """A rank's panels by row and column, and from rank 0 the labels that the masks show."""
        panels, shown, turn = {}, set[int](), 0
        trainer.network.eval()
        with trainer.optimizer_step.averaged():
            for index in range(self.count):
                whole = pad_collate([self.dataset[index]])
                batch = _cropped(whole, *self._bounds(trainer))
                label = _volume(batch["label"])[0] if "label" in batch else None
                centre = None if label is None else pictures.slice_centre(label.shape, label)
                for column, (caption, draw) in enumerate(self._images(trainer, batch).items()):
                    # A row's first picture is cheap, and does not use up a rank's turn.
                    owner, turn = turn % ranks, turn + bool(column)
                    if owner == rank:
                        caption += "" if batch is whole else ", cropped"
                        panels[index, column] = caption, self._strip(index, draw(), centre, label)
                if rank == 0:
                    inputs = self._inputs(index, batch, centre)
                    panels |= {(index, column): panel for column, panel in enumerate(inputs, start=-len(inputs))}
                    shown |= set(batch["label"].unique().tolist() if "label" in batch else ())
        return panels, shown

    def _write(self, trainer: BaseTrainer, panels: dict[tuple[int, int], Panel], shown: set[int]) -> None:
        legend = {int(label): name for label, name in self._names(shown).items() if label}
        columns = sum(row == 0 for row, _ in panels)
        sheet = pictures.contact_sheet([panels[place] for place in sorted(panels)], columns=columns, legend=legend)
        with OutputFolder(self.folder, keep_aside=True).writing(f"step_{trainer.state.step:07d}.png") as path:
            sheet.save(path)

    def _names(self, shown: set[int]) -> dict[int, str]:
        data = self.dataset.data
        labels = set(data.labels) if isinstance(self.dataset, CodedMasks) else shown
        body = getattr(getattr(self.dataset, "cache", None), "body_label", None)
        return {label: data.label_names.get(label, "body" if label == body else "") for label in labels}

    def _bounds(self, trainer: Any) -> tuple[int, int]:
        """The most voxels of ``batch["image"]`` to preview, and what each axis must be a multiple of."""
        return _MAX_IMAGE_VOXELS, getattr(self.dataset, "multiple", 16)

    def _images(self, trainer: Any, batch: dict[str, Any]) -> dict[str, Callable[[], Tensor]]:
        """For each caption, a function that computes a normalised (1, C, ...) image."""
        raise NotImplementedError

    def _inputs(self, index: int, batch: dict[str, Any], centre: Sequence[int] | None) -> list[Panel]:
        if "source" not in batch:
            return []
        *_, spacing = self._facts(index)
        seen = 1000 * _volume(batch["source"].masked_fill(batch["region"], 0))
        return [("given", pictures.scaled_strips(seen, centre or pictures.slice_centre(seen.shape[1:], None), spacing))]

    def _facts(self, index: int) -> tuple[IntensityRule, str, Sequence[float]]:
        """An item's intensity rule, modality and spacing."""
        data, case = self.dataset.data, self.dataset.cases[index]
        return data.intensity, case.modality or "unknown", data.facts[case.name].spacing

    def _strip(self, index: int, image: Tensor, centre: Sequence[int] | None, label: np.ndarray | None) -> Image:
        rule, modality, spacing = self._facts(index)
        array = np.nan_to_num(_volume(convert_to_tensor(image).float()))
        if isinstance(self.dataset, CodedMasks):
            label = self.dataset.label_map(index, array)
            return pictures.label_strip(label, pictures.slice_centre(label.shape, label), spacing)
        centre = centre or pictures.slice_centre(array.shape[1:], None)
        channels = rule.channels_of(modality, len(array))
        return pictures.channel_strips(rule.restore(array, modality), channels, centre, spacing, label)


def _volume(batch: Tensor) -> np.ndarray:
    """The first sample as (C, X, Y, Z), with a Z of 1 for a slice."""
    return batch[0].cpu().numpy().reshape(*batch.shape[1:4], -1)


def _cropped(batch: dict[str, Any], max_voxels: int, multiple: int) -> dict[str, Any]:
    """The batch itself if ``image`` is small. Otherwise a box of every volume, around the rarest label."""
    shape = np.array(batch["image"].shape[2:])
    size = shape.copy()
    while math.prod(size) > max_voxels and size.max() > multiple:
        size[size.argmax()] = (size.max() - 1) // multiple * multiple
    if (size == shape).all():
        return batch
    volumes = {key: x for key, x in batch.items() if isinstance(x, Tensor) and x.ndim == batch["image"].ndim}
    factors = {key: x.shape[2:] // shape for key, x in volumes.items() if not (x.shape[2:] % shape).any()}
    centre = shape // 2
    if "label" in factors:
        label = batch["label"][0, 0].numpy()
        centre = np.array(pictures.slice_centre(label.shape, label)) // factors["label"]
    start = np.clip(centre - size // 2, 0, shape - size)
    boxes = {key: map(slice, start * factor, (start + size) * factor) for key, factor in factors.items()}
    return batch | {key: batch[key][:, :, *box].contiguous() for key, box in boxes.items()}


class ReconstructionPreview(_Preview):
    """Real patches beside the autoencoder's reconstructions. One of over 256³ voxels is cropped to that many."""

    def _images(self, trainer: Any, batch: dict[str, Any]) -> dict[str, Callable[[], Tensor]]:
        image = batch[getattr(trainer, "input_key", "image")]

        def reconstruction() -> Tensor:
            with trainer.autocast():
                return reconstructed(trainer.autoencoder, image.to(trainer.state.device))

        return {"input": lambda: image, "reconstruction": reconstruction}


class SamplePreview(_Preview):
    """The decoded real latent, and a sample at each guidance scale of the last conditioner.

    A latent is cropped to 64³ voxels, and its image to 256³.
    """

    def __init__(
        self,
        folder: Path | str,
        datasets: Sequence[Any],
        *,
        inferer: Callable[..., Tensor],
        codec: Codec,
        scales: Sequence[float] = (1.0, 2.0, 4.0),
        **options: Any,
    ) -> None:
        super().__init__(folder, datasets, **options)
        self.inferer, self.codec, self.scales = inferer, codec, scales

    def _bounds(self, trainer: Any) -> tuple[int, int]:
        return min(
            _MAX_LATENT_VOXELS, _MAX_IMAGE_VOXELS // math.prod(along_axes(self.codec.factor, 3))
        ), trainer.network.stride

    def _images(self, trainer: Any, batch: dict[str, Any]) -> dict[str, Callable[[], Tensor]]:
        real = self.codec.normalize(batch["image"])
        noise = torch.randn(real.shape, generator=torch_generator(trainer.seed, "preview", batch["case"]))
        names = list(trainer.network.conditioners)
        guided = names[-1] if names else "no"

        def sample(scale: float) -> Tensor:
            latent = sample_latent(
                self.inferer, trainer.network, batch, noise, guidance={guided: scale}, precision=trainer.precision
            )
            return self.codec.decode(latent)

        scales = {f"{guided} guidance {own:g}": own for own in self.scales}
        if not trainer.dropout.get(guided):
            scales = {"sample": 1.0}
        samples = {title: partial(sample, scale) for title, scale in scales.items()}
        return {"real, decoded": partial(self.codec.decode, real), **samples}


class _TeacherSamplePreview(_Preview):
    """A preview of the cached samples of a few-step student's teacher. ``manifest`` is the teacher's."""

    def __init__(self, folder: Path | str, datasets: Sequence[Any], *, manifest: Manifest, **options: Any) -> None:
        super().__init__(folder, datasets, **options)
        self.manifest = manifest

    def _names(self, shown: set[int]) -> dict[int, str]:
        return {label: self.manifest.labels.names.get(label, "") for label in shown}

    def _facts(self, index: int) -> tuple[IntensityRule, str, Sequence[float]]:
        facts = self.dataset.cache.facts(self.dataset.requests[index])
        return self.manifest.intensity or IntensityRule(), facts["modality"], facts["spacing"]

    def _strip(self, index: int, image: Tensor, centre: Sequence[int] | None, label: np.ndarray | None) -> Image:
        return super()._strip(index, image, centre, label if self.manifest.follows_masks else None)


class StudentPreview(_TeacherSamplePreview):
    """The teacher's sample, and the student's from the same noise. Both are decoded by ``codec``."""

    def __init__(self, folder: Path | str, datasets: Sequence[Any], *, codec: Codec, **options: Any) -> None:
        super().__init__(folder, datasets, **options)
        self.codec = codec

    def _bounds(self, trainer: Any) -> tuple[int, int]:
        return _MAX_LATENT_VOXELS, trainer.denoiser.stride

    def _images(self, trainer: Any, batch: dict[str, Any]) -> dict[str, Callable[[], Tensor]]:
        return {
            "teacher": partial(self.codec.decode, batch["image"]),
            "student": lambda: self.codec.decode(trainer.sample(batch_to_device(batch, trainer.state.device))),
        }


class LightDecoderPreview(_TeacherSamplePreview):
    """A patch from the teacher's decoder, and the light decoder's of the same latent."""

    def _bounds(self, trainer: Any) -> tuple[int, int]:
        return sys.maxsize, 1  # The latent and the image are cropped together, by the dataset.

    def _images(self, trainer: Any, batch: dict[str, Any]) -> dict[str, Callable[[], Tensor]]:
        def decoded() -> Tensor:
            with trainer.autocast():
                return trainer.network(batch["latent"].to(trainer.state.device))

        return {"teacher's decoder": lambda: batch["image"], "light decoder": decoded}
