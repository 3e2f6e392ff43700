"""The memory of each stage on a GPU that is not here. Nothing is computed, so any size takes seconds."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_gen.data.slices import along_axes
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.patches import fitted_patch_size
from monai_gen.data.volume import round_up
from monai_gen.errors import UserError
from monai_gen.exchange.probes import unet_inputs
from monai_gen.inferers.streaming import streaming_cost
from monai_gen.inferers.streaming.budget import weight_bytes
from monai_gen.inferers.streaming.layers import NotStreamableError
from monai_gen.networks import Architecture
from monai_gen.networks.architecture import controlnet_architecture, with_compression
from monai_gen.networks.autoencoders import latent_channels
from monai_gen.networks.backbones import backbone_architecture, with_room_for
from monai_gen.networks.conditioners.masks import LabelConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.denoiser import controlled_prediction
from monai_gen.networks.protocols import takes
from monai_gen.networks.tuning.convolutions import FLOAT32_LAYERS
from monai_gen.networks.tuning.fast import accelerate
from monai_gen.runner.planning.costs import StageCost
from monai_gen.runner.planning.meta_memory import peak_bytes
from monai_gen.runner.references import map_leaves
from monai_gen.runner.run import Run
from monai_gen.runner.stages import Stage
from monai_gen.weights.families.diffusion import located
from monai_gen.weights.pretrained_dit import pretrained_transformer

# Of what is free, as `device_memory_gb` takes by default.
_STREAMING_SHARE = 0.8
_LATENT_CHANNELS = "$@model.latent_channels()"


class GpuCount:
    """Counts PyTorch's tensors, without the CUDA context, cuDNN's workspace and the allocator's slack."""

    def __init__(self, run: Run, *, gpu_memory_gb: float, dtype: torch.dtype) -> None:
        self.run, self.setting, self.gpu_memory_gb, self.dtype = run, run.value, gpu_memory_gb, dtype
        self.data: TrainingData = self.setting("dataset")
        if self.data.spatial_dims == 2:
            raise UserError("gpu_memory_gb counts 3D networks only, and spatial_dims is 2. Unset it to time 2D here.")
        self.stored = self.setting("model").base_manifest.networks
        frozen = self.setting("model").frozen_autoencoder(self.data)
        self.autoencoder = frozen or self._architecture("autoencoder")
        if not frozen and "autoencoder" not in self.stored and (factors := self.setting("compression")):
            self.autoencoder = with_compression(self.autoencoder, factors)
        self.factors = np.array(along_axes(self.autoencoder.factor, 3))
        self._latent_channels = latent_channels(self.autoencoder.skeleton())
        self.largest = max(self.data.shapes.tolist(), key=math.prod)
        self._voxels = sum(math.prod(facts.shape) for facts in self.data.facts.values())

    def _architecture(self, part: str) -> Architecture:
        if part in self.stored:
            return self.stored[part].architecture
        return Architecture.of(self.run.value(f"{part}_network"))

    @cached_property
    def _unet(self) -> Architecture:
        if "unet" in self.stored:
            return self.stored["unet"].architecture
        channels = self._latent_channels
        # The model has no autoencoder yet that could tell its channels.
        declared = map_leaves(self.run.config["unet_network"], lambda x: channels if x == _LATENT_CHANNELS else x)
        own = backbone_architecture(
            self.run.changed(unet_network=declared).value("unet_network"), channels, self.factors.tolist()
        )
        source = self.setting("pretrained_backbone")
        if any(self.data.labels) and self.setting("recipe").mask_input == "concat":
            marked = located(self.data.labels, (), self.setting("recipe").conditions)
            own = with_room_for(own, [LabelConditioner(self.data.labels, self.factors.tolist(), located=marked)])
        return pretrained_transformer(own, source).architecture if source else own

    def _trains_controlnet(self) -> bool:
        is_wanted = self.data.labelled and self.setting("recipe").mask_input not in ("concat", "unused")
        return is_wanted and takes(self._unet.skeleton(), "residuals")

    @cached_property
    def _controlnet(self) -> Architecture:
        own = self._architecture("controlnet")
        return own if "controlnet" in self.stored else controlnet_architecture(own, self._unet, self.autoencoder.factor)

    def costs(self, stages: Sequence[Stage]) -> list[StageCost]:
        names = [stage.name for stage in stages if stage.name != "controlnet" or self._trains_controlnet()]
        counts = {
            "autoencoder": self._autoencoder_training,
            "encode": self._encoding,
            "diffusion": lambda cost: self._denoiser_training(cost, control=False),
            "controlnet": lambda cost: self._denoiser_training(cost, control=True),
            "generate": lambda cost: self._generation(cost, control="controlnet" in (*names, *self.stored)),
        }
        costs = [StageCost(name, "not counted") for name in names]
        # A VQ codebook's update and a token model depend on values, which a count does not have.
        for cost in (cost for cost in costs if cost.name in counts and self.autoencoder.name != "VQVAE"):
            counts[cost.name](cost)
        return costs

    def _network(self, architecture: Architecture) -> Any:
        network = accelerate(architecture.skeleton(), checkpointing=self.setting("activation_checkpointing"))
        for layer in network.modules():
            if isinstance(layer, tuple(FLOAT32_LAYERS.values())):
                layer.__class__ = type(layer).__base__  # type: ignore[assignment]  # Meta has no autocast to leave.
        return network

    def _state_bytes(self, network: nn.Module) -> int:
        """The weights, the optimiser's moments and the EMA. Muon has one moment, and AdamW two."""
        copies = 1 + (1 if self.setting("optimizer") == "muon" else 2) + bool(self.setting("ema_decay"))
        return (copies + (self.setting("accumulation_steps") > 1)) * weight_bytes(network)

    @property
    def _kept(self) -> int:
        return self.setting("keep_checkpoints")

    def _stored_bytes(self, network: nn.Module) -> int:
        return self._kept * self._state_bytes(network) + weight_bytes(network)

    def _encoding(self, cost: StageCost) -> None:
        self._streaming(cost, self.largest, encode=True)
        # A latent's mean and deviation in float32, and a byte for each voxel's label.
        latents = 8 * self._latent_channels * self._voxels // int(self.factors.prod())
        cost.disk_bytes = (cost.disk_bytes or 0) + latents + self.data.labelled * self._voxels

    def _batch(self, stage: str, size: Sequence[int] | None, factors: np.ndarray) -> tuple[int, tuple[int, ...]]:
        multiple = factors.tolist()
        shape = fitted_patch_size(self.data, size, multiple) if size else round_up(self.largest, multiple)
        return self.setting("batch_size") or self.setting(f"{stage}_batch_size"), shape

    def _autoencoder_training(self, cost: StageCost) -> None:
        network, size = self._network(self.autoencoder), self.setting("autoencoder_patch_size")
        critic = self._network(self._architecture("discriminator"))
        count, shape = self._batch("autoencoder", size, self.factors)

        def forward(count: int, shape: Sequence[int]) -> Tensor:
            image = network.decode(sum(network.encode(torch.empty(count, self.data.num_channels, *shape))))
            return critic(image)[-1] if self.setting("adversarial_weight") else image

        larger = self._batch("autoencoder", size and [2 * length for length in size], self.factors)[1]
        training = peak_bytes(lambda: forward(count, shape), self.dtype, backward=True)
        validation = peak_bytes(lambda: forward(1, larger), self.dtype, backward=False) + weight_bytes(network)
        cost.work = f"{count} x {_written(shape)}"
        cost.device_bytes = self._state_bytes(network) + 3 * weight_bytes(critic) + max(training, validation)
        cost.disk_bytes = self._stored_bytes(network) + 4 * self.data.num_channels * self._voxels

    def _prediction(self, unet: Any, controlnet: Any, count: int, shape: Sequence[int]) -> Tensor:
        conditioners, channels = conditioners_for(unet, wanted=self.setting("recipe").conditions), self._latent_channels
        inputs = unet_inputs(unet, (shape // self.factors).tolist(), conditioners, channels)
        if controlnet is not None:
            inputs["control"] = torch.empty(1, 1, *shape, dtype=torch.uint8)
            if self.data.label_bits != 8:
                inputs["control"] = torch.empty(1, self.data.label_bits, *shape, dtype=self.dtype)
        inputs = {key: value.expand(count, *value.shape[1:]) for key, value in inputs.items()}
        return controlled_prediction(unet, controlnet, inputs.pop("x"), inputs.pop("timesteps"), inputs)

    def _denoiser_training(self, cost: StageCost, *, control: bool) -> None:
        unet = self._network(self._unet).requires_grad_(not control)
        controlnet = self._network(self._controlnet) if control else None
        size = (latent := self.setting("latent_patch_size")) and (latent * self.factors).tolist()
        count, shape = self._batch(cost.name, size, self.factors * self._unet.stride)
        held = self._state_bytes(controlnet or unet) + control * weight_bytes(unet)
        held += weight_bytes(self.autoencoder.skeleton())  # For previews.
        cost.work = f"{count} x {_written(shape)}"
        cost.disk_bytes = self._stored_bytes(controlnet or unet) + control * self._kept * weight_bytes(unet)
        cost.device_bytes = held + peak_bytes(
            lambda: self._prediction(unet, controlnet, count, shape), self.dtype, backward=True
        )

    def _generation(self, cost: StageCost, *, control: bool) -> None:
        unet, controlnet = self._network(self._unet), self._network(self._controlnet) if control else None
        shape = round_up(self.setting("output_size") or self.largest, (self.factors * self._unet.stride).tolist())
        held = sum(map(weight_bytes, filter(None, (unet, controlnet)))) * self.dtype.itemsize // 4
        sampling = peak_bytes(lambda: self._prediction(unet, controlnet, 1, shape), self.dtype, backward=False)
        self._streaming(cost, shape, encode=False)
        cost.device_bytes = held + max(sampling + weight_bytes(self.autoencoder.skeleton()), cost.device_bytes or 0)

    def _streaming(self, cost: StageCost, shape: Sequence[int], *, encode: bool) -> None:
        shape = round_up(shape, self.factors.tolist())
        try:
            streamed = streaming_cost(
                self.autoencoder.skeleton(),
                shape if encode else (shape // self.factors).tolist(),
                dtype=self.dtype,
                device_memory_gb=self.setting("device_memory_gb") or _STREAMING_SHARE * self.gpu_memory_gb,
                memory_limit_gb=self.setting("memory_limit_gb"),
                encode=encode,
            )
        except NotStreamableError:
            return
        cost.work, cost.device_bytes, cost.disk_bytes = _written(shape), streamed.device_bytes, streamed.scratch_bytes
        cost.host_bytes = streamed.host_bytes + streamed.input_bytes + streamed.output_bytes


def _written(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
