"""The model folder of a training run: where each stage finds its starting point and leaves its result."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from monai_gen.data.dataset import TrainingData
from monai_gen.data.modality import IntensityRule
from monai_gen.diffusion import Process, process_for
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, Codec, Conditioner, Denoiser, MaskConditioner, conditioners_for
from monai_gen.networks.architecture import controlnet_architecture
from monai_gen.networks.initialization import copy_matching_weights, open_bottleneck
from monai_gen.weights.manifest import CaseHashes, Labels, LatentStatistics, Manifest, Scans
from monai_gen.weights.model_folder import ModelFolder

logger = logging.getLogger(__name__)


class ModelInTraining(ModelFolder):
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

    def label_bits(self, declared: int) -> int:
        controlnet = self.base_manifest.networks.get("controlnet")
        return controlnet.architecture.arguments["conditioning_embedding_in_channels"] if controlnet else declared

    def conditions(self, declared: Sequence[str]) -> Sequence[str]:
        if self.base is not None and "unet" in self.base_manifest.networks:
            return [conditioner.name for conditioner in self.base.conditioners()]
        return declared

    def _from_base(self, part: str) -> Any:
        if self.base is None or part not in self.base_manifest.networks:
            return None
        logger.info("The %s starts from %s, with that model's architecture.", part, self.base.path)
        return self.base.network(part)

    def start_autoencoder(self, declared: partial) -> nn.Module:
        if (network := self._from_base("autoencoder")) is None:
            network = Architecture.of(declared).build(self.seed, "autoencoder")
            open_bottleneck(network)
        return network

    def start_unet(self, declared: partial) -> nn.Module:
        return self._from_base("unet") or Architecture.of(declared).build(self.seed, "unet")

    def start_process(self, scheduler: Any) -> Process:
        return self.base_manifest.process or process_for(scheduler)

    def start_conditioners(self, unet: nn.Module, scale: float) -> list[Conditioner]:
        if self.base is not None and "unet" in self.base_manifest.networks:
            return self.base.conditioners()
        return conditioners_for(unet, scale=scale)

    def start_controlnet(self, declared: partial, unet: Any) -> nn.Module:
        if (network := self._from_base("controlnet")) is None:
            network = controlnet_architecture(declared, unet.architecture, self.factor()).build(self.seed, "controlnet")
            copy_matching_weights(unet, network)
        return network

    def start_mask_conditioner(self, roi_labels: Sequence[int]) -> MaskConditioner:
        """Its lesions are the base model's and the ROI labels."""
        base = self.base_manifest.mask_conditioner
        return MaskConditioner({**dict.fromkeys(roi_labels, ()), **(base.build().lesions if base else {})})

    def latent_scaling(self) -> Codec:
        """The latent statistics without the autoencoder, which is all that training on cached latents needs."""
        latent = self.latent_statistics()
        return Codec(shift=latent.shift, scale=latent.scale)

    def _store(self, data: TrainingData, networks: dict[str, nn.Module], **sections: Any) -> None:
        cases = (self.manifest.training_cases or CaseHashes()).including(data)
        self.save(networks, history=self.history, intensity=data.intensity, training_cases=cases, **sections)

    def save_autoencoder(self, autoencoder: nn.Module, data: TrainingData) -> None:
        self._store(data, {"autoencoder": autoencoder})

    def save_latent_statistics(self, shift: list[float], scale: list[float]) -> None:
        self.save(latent=self.base_manifest.latent or LatentStatistics(shift=shift, scale=scale))

    def save_unet(self, denoiser: Denoiser, data: TrainingData) -> None:
        self._store(
            data,
            {"unet": denoiser.unet},
            process=denoiser.process,
            conditioners=[conditioner.architecture for conditioner in denoiser.conditioners.values()],
            scans=Scans.of(data, self.base_manifest.scans),
        )

    def save_controlnet(self, denoiser: Denoiser, data: TrainingData, guidance: float = 1.0) -> None:
        """``guidance`` becomes the default mask guidance of a new ControlNet."""
        sampling = self.base_manifest.sampling
        if "controlnet" not in self.base_manifest.networks:
            sampling = sampling.model_copy(update={"guidance": sampling.guidance | {"mask": guidance}})
        self._store(
            data,
            {"controlnet": denoiser.controlnet},
            mask_conditioner=denoiser.conditioners["mask"].architecture,
            sampling=sampling,
            labels=Labels.of(data, self.base_manifest.labels),
            scans=Scans.of(data, self.base_manifest.scans),
        )
