"""The model folder of a training run."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from monai_gen.data.modality import IntensityRule
from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError
from monai_gen.weights.manifest import CaseHashes, Manifest
from monai_gen.weights.model_folder import ModelFolder

logger = logging.getLogger(__name__)


class RunModel(ModelFolder):
    """``OUTPUT_DIR/model``. It starts as a copy of ``base_model``, whose networks, process, intensity rule and latent
    scale then take the place of the declared ones."""

    def __init__(self, output_dir: Path, *, base_model: Path | None = None, seed: int = 0) -> None:
        super().__init__(Path(output_dir) / "model")
        self.seed = seed
        self.history = Path(output_dir) / "superseded"
        self.base = None if base_model is None else ModelFolder.open(base_model)
        self.base_manifest = Manifest() if self.base is None else self.base.manifest
        if self.base is not None and self.base.path.resolve() == self.path.resolve():
            raise UserError(f"base_model is this run's own model, {self.path}. Choose a new output_dir.")

    def begin(self) -> None:
        """Copy the base model in, unless that is done."""
        if self.base is not None and not self.exists:
            self.base.copy_to(self.path)

    def intensity_rule(self, ct_window: Sequence[float], mr_percentiles: Sequence[float]) -> IntensityRule:
        declared = IntensityRule.model_validate({"ct_window": ct_window, "mr_percentiles": mr_percentiles})
        return self.base_manifest.intensity or declared

    def target_spacing(self, declared: Sequence[float] | str | None) -> Sequence[float] | str | None:
        """A base model's unless one is declared. The median is taken once, for the run's first network."""
        if declared == "median":
            return self.manifest.target_spacing or self.base_manifest.target_spacing or declared
        return declared or self.base_manifest.target_spacing

    def spatial_dims(self, declared: int) -> int:
        return self.base_manifest.spatial_dims if "autoencoder" in self.base_manifest.networks else declared

    def label_bits(self, declared: int) -> int:
        return self.base_manifest.label_bits or declared

    @property
    def base_has_generator(self) -> bool:
        return bool({"unet", "transformer"} & set(self.base_manifest.networks))

    def conditions(self, declared: Sequence[str]) -> Sequence[str]:
        return [item.build().name for item in self.base_manifest.conditioners] if self.base_has_generator else declared

    def from_base(self, part: str) -> Any:
        """The base model's network, or None if there is none."""
        if self.base is None or part not in self.base_manifest.networks:
            return None
        logger.info("The %s starts from %s, with that model's architecture.", part, self.base.path)
        return self.base.network(part)

    def store(self, networks: Mapping[str, nn.Module], data: TrainingData, **sections: Any) -> None:
        """``save`` networks that were trained on ``data``. Weights that they replace move to ``superseded/``."""
        cases = (self.manifest.training_cases or CaseHashes()).including(data)
        sections |= {"intensity": data.intensity, "target_spacing": data.grid.spacing, "training_cases": cases}
        self.save(networks, history=self.history, **sections)
