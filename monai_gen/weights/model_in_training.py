"""The model folder of a training run: where each stage finds its starting point and leaves its result."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.networks.nets import AutoencoderKL
from torch import nn

from monai_gen.data.dataset import TrainingData
from monai_gen.data.modality import IntensityRule
from monai_gen.diffusion import Process, process_for
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, Codec, Conditioner, Denoiser, MaskConditioner, TokenModel, conditioners_for
from monai_gen.networks.adapters import add_lora, merged
from monai_gen.networks.architecture import controlnet_architecture
from monai_gen.networks.autoencoders import encoder_state
from monai_gen.networks.conditioned import Conditioned
from monai_gen.networks.initialization import copy_matching_weights, open_bottleneck
from monai_gen.weights import starting_points
from monai_gen.weights.adapter_file import save_adapter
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
        return self.base_manifest.label_bits or declared

    @property
    def _base_has_generator(self) -> bool:
        return bool({"unet", "transformer"} & set(self.base_manifest.networks))

    def conditions(self, declared: Sequence[str]) -> Sequence[str]:
        return [item.build().name for item in self.base_manifest.conditioners] if self._base_has_generator else declared

    def _from_base(self, part: str) -> Any:
        if self.base is None or part not in self.base_manifest.networks:
            return None
        logger.info("The %s starts from %s, with that model's architecture.", part, self.base.path)
        return self.base.network(part)

    def start_autoencoder(self, declared: partial) -> nn.Module:
        if (network := self._from_base("autoencoder")) is None:
            network = Architecture.of(declared).build(self.seed, "autoencoder")
            if isinstance(network, AutoencoderKL):
                open_bottleneck(network)
        return network

    def start_student(self, channels: Sequence[int], encoder_channels: Sequence[int] | None) -> nn.Module:
        return starting_points.new_student(self.teacher(), channels, encoder_channels, self.seed)

    def teacher(self) -> nn.Module:
        if self.base is None:
            raise UserError("Distillation needs a teacher. Set --base_model to its model folder.")
        return self.base.network("autoencoder")

    def _added(self, wanted: Sequence[Conditioner]) -> list[Conditioner]:
        """Those that the base model lacks."""
        known = dict(zip(self.conditions(()), self.base_manifest.conditioners, strict=False))
        for item in wanted:
            if item.channels and known.get(item.name, item.architecture) != item.architecture:
                raise UserError(
                    f"base_model reads its {item.name} as {known[item.name].arguments}, and this run would as "
                    f"{item.architecture.arguments}. Use its settings, or a base_model that has no such input."
                )
        return [item for item in wanted if item.name not in known]

    def start_unet(self, declared: partial, extra: Sequence[Conditioner] = (), *, lora_rank: int = 0) -> nn.Module:
        """With room for the ``extra`` conditioners. A base model's U-Net starts with its output unchanged."""
        if (unet := self._from_base("unet")) is None:
            if lora_rank:
                raise UserError("lora_rank adapts a trained U-Net. Set --base_model to a model that has one.")
            return starting_points.new_unet(declared, extra, self.seed)
        if lora_rank and (self.base_manifest.scan_task == "reconstruction" or any(item.state_dict() for item in extra)):
            raise UserError(
                "An adapter cannot hold a conditioner's own weights, such as a code's encoder. Unset lora_rank."
            )
        unet = starting_points.adapted_unet(unet, self._added(extra))
        return add_lora(unet, lora_rank, seed=self.seed) if lora_rank else unet

    def start_token_model(
        self,
        declared: partial,
        data: TrainingData,
        extra: Sequence[Conditioner] = (),
        *,
        weights: Path | None = None,
        **outside: Any,
    ) -> TokenModel:
        codebook = self.codec().codebook
        if self.base is not None and (transformer := self._from_base("transformer")) is not None:
            starting_points.refuse_new_context(self._added(extra))
            return TokenModel(
                transformer,
                codebook,
                self.base_manifest.token_grid or (),
                conditioners=self.base.conditioners(**outside),
            )
        grid = starting_points.token_grid(data, self.factor())
        transformer = starting_points.new_transformer(
            declared, len(codebook), grid, with_context=bool(extra), weights=weights, seed=self.seed
        )
        return TokenModel(transformer, codebook, grid, conditioners=self.connected(extra, **outside))

    def start_process(self, scheduler: Any) -> Process:
        return self.base_manifest.process or process_for(scheduler)

    def start_conditioners(
        self, unet: nn.Module, scale: float, extra: Sequence[Conditioner] = (), **outside: Any
    ) -> list[Conditioner]:
        """The base model's, or those that the U-Net was built with, and then the ``extra`` ones that are new."""
        if self.base is not None and self._base_has_generator:
            own = self.base.conditioners(**outside)
        else:
            has_tokens = any(conditioner.context_width for conditioner in extra)
            own = [item for item in conditioners_for(unet, scale=scale) if not (has_tokens and item.name == "context")]
        # One that has weights is built again from the run's seed.
        added = [c.architecture.build(self.seed, c.name) if c.state_dict() else c for c in self._added(extra)]
        return self.connected([*own, *added], **outside)

    def start_controlnet(self, declared: partial, unet: Any, conditioner: Conditioner) -> nn.Module:
        """The base model's, if it reads the same kind of input, or else a new one from the U-Net's weights."""
        if self._continues_controlnet(conditioner):
            return self._from_base("controlnet")
        network = controlnet_architecture(declared, unet.architecture, self.factor()).build(self.seed, "controlnet")
        copy_matching_weights(unet, network)
        return network

    def _continues_controlnet(self, conditioner: Conditioner) -> bool:
        base = self.base_manifest.mask_conditioner
        return base is not None and base.name == conditioner.architecture.name

    def start_mask_conditioner(self, roi_labels: Sequence[int]) -> MaskConditioner:
        """Its lesions are the base model's and the ROI labels."""
        base = self.base_manifest.conditioner("MaskConditioner")
        return MaskConditioner({**dict.fromkeys(roi_labels, ()), **(base.build().lesions if base else {})})

    def latent_scaling(self) -> Codec:
        """The latent statistics without the autoencoder, which is all that training on cached latents needs."""
        latent = self.latent_statistics()
        return Codec(shift=latent.shift, scale=latent.scale)

    def _store(self, data: TrainingData, networks: dict[str, nn.Module], **sections: Any) -> None:
        cases = (self.manifest.training_cases or CaseHashes()).including(data)
        self.save(networks, history=self.history, intensity=data.intensity, training_cases=cases, **sections)

    def save_autoencoder(self, autoencoder: nn.Module, data: TrainingData) -> None:
        """If its encoder is the stored one's, latents and all that was trained on them stay valid."""
        own, identity = encoder_state(autoencoder), None
        if self.has("autoencoder"):
            stored = self.tensors("autoencoder")
            if all(key in stored and torch.equal(value.cpu(), stored[key]) for key, value in own.items()):
                identity = self.stored("autoencoder").identity
        self._store(data, {"autoencoder": autoencoder}, stands_for=identity)

    def save_student(self, student: nn.Module, data: TrainingData) -> None:
        self._store(data, {"autoencoder": student}, stands_for=self.base_manifest.networks["autoencoder"].identity)

    def save_latent_statistics(self, shift: list[float], scale: list[float]) -> None:
        self.save(latent=self.base_manifest.latent or LatentStatistics(shift=shift, scale=scale))

    def _generator_sections(self, network: Conditioned, data: TrainingData) -> dict[str, Any]:
        conditioners = [conditioner.architecture for conditioner in network.conditioners.values()]
        return {"conditioners": conditioners, "scans": Scans.of(data, self.base_manifest.scans)}

    def save_unet(self, denoiser: Denoiser, data: TrainingData, guidance: Mapping[str, float] | None = None) -> None:
        """``guidance`` has default scales by conditioner. LoRA is merged in, and also saved by itself."""
        unet, conditioners, before = denoiser.unet, denoiser.conditioners, self.manifest
        sections = self._generator_sections(denoiser, data)
        if defaults := denoiser.by_name(guidance or {}):
            sections["sampling"] = before.sampling.model_copy(update={"guidance": before.sampling.guidance | defaults})
        if any(conditioner.channels for conditioner in conditioners.values()):
            sections["labels"] = Labels.of(data, self.base_manifest.labels)
        control = self.base_manifest.networks.get("controlnet")
        if control is not None and control.architecture.arguments["in_channels"] != unet.in_channels:
            logger.warning("The base model's ControlNet does not fit the widened U-Net, and is left out.")
            sections |= {"without": ["controlnet"], "mask_conditioner": None}
        adapted = hasattr(unet, "lora_rank")
        learned = {f"{name}_conditioner": item for name, item in conditioners.items() if item.state_dict()}
        self._store(data, {"unet": merged(unet) if adapted else unet, **learned}, process=denoiser.process, **sections)
        if adapted:
            save_adapter(self.path.parent / "adapter.safetensors", unet, base=self.base_manifest, result=self.manifest)

    def save_token_model(self, model: TokenModel, data: TrainingData) -> None:
        self._store(
            data, {"transformer": model.transformer}, token_grid=model.grid, **self._generator_sections(model, data)
        )

    def save_controlnet(self, denoiser: Denoiser, data: TrainingData, guidance: float = 1.0) -> None:
        """``guidance`` becomes the default guidance of a new ControlNet, whose conditioner comes last."""
        sampling, control = self.manifest.sampling, list(denoiser.conditioners.values())[-1]
        if not self._continues_controlnet(control):
            sampling = sampling.model_copy(update={"guidance": sampling.guidance | {control.name: guidance}})
        self._store(
            data,
            {"controlnet": denoiser.controlnet},
            mask_conditioner=control.architecture,
            sampling=sampling,
            labels=Labels.of(data, self.base_manifest.labels),
            scans=Scans.of(data, self.base_manifest.scans),
        )
