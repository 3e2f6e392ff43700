"""The model folders of a run that trains a mask model."""

from pathlib import Path
from typing import Any

from monai_gen.data.training.label_data import LabelData
from monai_gen.errors import UserError
from monai_gen.networks import Denoiser
from monai_gen.weights.families.model_in_training import ModelInTraining
from monai_gen.weights.licences import with_terms_of
from monai_gen.weights.manifest import Labels, MaskModel
from monai_gen.weights.organ_sizes import SizeDistribution
from monai_gen.weights.run_model import RunModel


class MaskModelInTraining(ModelInTraining):
    """The stages train an ordinary model on label maps, in ``OUTPUT_DIR/mask_model``. Once it has its U-Net,
    ``OUTPUT_DIR/model`` is ``image_model`` with that as its mask model, so that new pairs need no real mask."""

    def __init__(self, output_dir: Path, *, image_model: Path | None = None, seed: int = 0) -> None:
        super().__init__(output_dir, seed=seed)
        self.path, self.result = Path(output_dir) / "mask_model", RunModel(output_dir, base_model=image_model)
        self.image_model = self.result.base
        self.label_names = self.image_model.manifest.labels.names if self.image_model else {}
        if self.result.exists and not self.exists:
            raise UserError(f"{self.result.path} is not from this run. Pass it as base_model, with a new output_dir.")
        wanted = self.image_model.manifest.networks if self.image_model else {}
        if self.result.exists and any(
            self.result.manifest.networks.get(p) != wanted[p] for p in wanted if "mask_" not in p
        ):
            raise UserError(f"{self.result.path} was made from another base_model. Choose a new output_dir.")

    def begin(self, data: Any = None) -> None:
        super().begin(data)
        if self.result.is_outdated:
            self.result.save()

    def save_unet(
        self,
        denoiser: Denoiser,
        data: Any,
        guidance: Any = None,
        early: Any = None,
        num_steps: int | None = None,
        **_: Any,
    ) -> None:
        super().save_unet(denoiser, data, num_steps=num_steps)
        scans = self.manifest.scans
        assert isinstance(data, LabelData) and scans is not None
        self.result.begin()
        description = MaskModel(
            process=self.process(),  # type: ignore[arg-type]
            latent=self.latent_statistics(),
            channel_labels=data.labels,
            shape=scans.shape,
            spacing=scans.spacing,
            num_steps=self.manifest.sampling.num_steps,
            size_labels=list(data.size_labels),
            sizes=SizeDistribution.fit([data.sizes[case.name] for case in data.train]),
            one_piece=list(data.one_piece),
        )
        # The result has learnt from the image model's cases and from these. Without the first, neither is recorded.
        cases = self.image_model.training_cases if self.image_model else self.training_cases
        self.result.save(
            {f"mask_{part}": self.network(part) for part in ("autoencoder", "unet")},
            history=self.history,
            training_cases=cases and cases.including(data.facts[case.name].scan_digest for case in data.train),
            mask_model=description,
            labels=self.result.manifest.labels if self.image_model else Labels(names=data.label_names),
            **with_terms_of(denoiser.unet, self.result.manifest),
        )
