"""Pictures of how training is going, from the EMA weights and fixed noise."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.utils import convert_to_tensor
from PIL.Image import Image
from torch import Tensor

from monai_gen import distributed
from monai_gen.data.io import pictures
from monai_gen.data.training.label_data import LabelData
from monai_gen.data.training.loaders import pad_collate
from monai_gen.engines import BaseTrainer
from monai_gen.handlers.cadence import every_steps
from monai_gen.inferers.sampler import sample_latent
from monai_gen.networks import Codec
from monai_gen.networks.autoencoders import reconstructed
from monai_gen.seeding import torch_generator


class _Preview:
    """Writes ``folder/step_N.png`` on rank 0 for the first items of the first dataset that has any."""

    def __init__(
        self, folder: Path | str, datasets: Sequence[Any], *, interval: int | None = None, count: int = 2
    ) -> None:
        self.folder, self.interval = Path(folder), interval
        self.dataset = next(dataset for dataset in datasets if len(dataset))
        self.count = min(count, len(self.dataset))

    def attach(self, trainer: BaseTrainer) -> None:
        if distributed.is_main() and self.count:
            trainer.add_event_handler(every_steps(self.interval), self)

    @torch.no_grad()
    def __call__(self, trainer: BaseTrainer) -> None:
        rows, shown = [], set[int]()
        trainer.network.eval()
        with trainer.optimizer_step.averaged():
            for index in range(self.count):
                batch = pad_collate([self.dataset[index]])
                rows.append(self._row(index, batch, self._images(trainer, batch)))
                shown |= set(batch["label"].unique().tolist() if "label" in batch else ())
        data = self.dataset.data
        labels = set(data.labels) if isinstance(data, LabelData) else shown
        legend = {int(label): data.label_names.get(label, "") for label in labels if label}
        sheet = pictures.contact_sheet([panel for row in rows for panel in row], columns=len(rows[0]), legend=legend)
        pictures.write_picture(self.folder / f"step_{trainer.state.step:07d}.png", sheet)

    def _images(self, trainer: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Normalised (1, C, X, Y, Z) images by caption."""
        raise NotImplementedError

    def _row(self, index: int, batch: dict[str, Any], images: dict[str, Tensor]) -> list[tuple[str, Image]]:
        data, case = self.dataset.data, self.dataset.cases[index]
        spacing, modality = data.facts[case.name].spacing, case.modality or "unknown"
        label = batch["label"][0, 0].numpy() if "label" in batch else None
        centre = pictures.slice_centre(next(iter(images.values())).shape[2:], label)
        row = [] if label is None else [("mask", pictures.label_strip(label, centre, spacing))]
        if "source" in batch:
            seen = 1000 * batch["source"].masked_fill(batch["region"], 0)[0, 0].numpy()
            row.append(("given", pictures.image_strip(seen, "unknown", centre, spacing)))
        for caption, image in images.items():
            array = np.nan_to_num(convert_to_tensor(image)[0].float().cpu().numpy())
            if isinstance(data, LabelData):
                row.append((caption, pictures.label_strip(data.label_map(array), centre, spacing)))
            else:
                row.append(
                    (
                        caption,
                        pictures.image_strip(data.intensity.restore(array[0], modality), modality, centre, spacing),
                    )
                )
        return row


class ReconstructionPreview(_Preview):
    """Real patches beside the autoencoder's reconstructions."""

    def _images(self, trainer: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        image = batch[getattr(trainer, "input_key", "image")]
        with trainer.autocast():
            return {
                "input": image,
                "reconstruction": reconstructed(trainer.autoencoder, image.to(trainer.state.device)),
            }


class SamplePreview(_Preview):
    """The mask, the decoded real latent, and a sample at each guidance scale of a conditioner: the one named
    ``guided``, or else the last."""

    def __init__(
        self,
        folder: Path | str,
        datasets: Sequence[Any],
        *,
        inferer: Callable[..., Tensor],
        codec: Codec,
        guided: str | None = None,
        scales: Sequence[float] = (1.0, 2.0, 4.0),
        **options: Any,
    ) -> None:
        super().__init__(folder, datasets, **options)
        self.inferer, self.codec, self.guided, self.scales = inferer, codec, guided, scales

    def _images(self, trainer: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        real = self.codec.normalize(batch["image"])
        noise = torch.randn(real.shape, generator=torch_generator(trainer.seed, "preview", batch["case"]))
        latents = {"real, decoded": real}
        names = list(trainer.network.conditioners)
        guided = self.guided or (names[-1] if names else "no")
        for scale in self.scales if trainer.dropout.get(guided) else (1.0,):
            latents[f"{guided} guidance {scale:g}"] = sample_latent(
                self.inferer, trainer.network, batch, noise, guidance={guided: scale}, precision=trainer.precision
            )
        return {caption: self.codec.decode(latent) for caption, latent in latents.items()}
