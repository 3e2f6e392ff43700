"""The networks that training stages start from: declared ones completed from the data, or given ones adapted."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from monai.networks.nets import AutoencoderKL

from monai_gen.data.dataset import TrainingData
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, Conditioner
from monai_gen.networks.adapters import widened
from monai_gen.networks.autoencoders import LightAutoencoder, encoder_state
from monai_gen.networks.initialization import open_bottleneck
from monai_gen.networks.token_model import SPECIAL_TOKENS, start_with_grid_positions
from monai_gen.weights.safe_load import load_torch_file

# MONAI's transformer stores a dense causal mask in every layer.
_MAX_POSITIONS = 8192


def new_unet(declared: partial, added: Sequence[Conditioner], seed: int) -> Any:
    """With input channels and cross-attention for the ``added`` conditioners."""
    own = Architecture.of(declared)
    arguments = dict(own.arguments)
    arguments["in_channels"] += sum(conditioner.channels for conditioner in added)
    if width := sum(conditioner.context_width for conditioner in added):
        arguments |= {"with_conditioning": True, "cross_attention_dim": width}
    return Architecture(name=own.name, arguments=arguments).build(seed, "unet")


def adapted_unet(unet: Any, added: Sequence[Conditioner]) -> Any:
    """A trained U-Net, widened for the ``added`` conditioners."""
    refuse_new_context(added)
    channels = sum(conditioner.channels for conditioner in added)
    return widened(unet, channels) if channels else unet


def refuse_new_context(added: Sequence[Conditioner]) -> None:
    if names := [conditioner.name for conditioner in added if conditioner.context_width]:
        raise UserError(
            f"base_model has no cross-attention for {', '.join(names)}, and none can be added to a trained network. "
            "Unset text_column and covariates, or start from a model that has only its autoencoder."
        )


def new_student(teacher: Any, channels: Sequence[int], encoder_channels: Sequence[int] | None, seed: int) -> Any:
    """A ``LightAutoencoder`` for this teacher. Without ``encoder_channels`` it has the teacher's encoder, frozen."""
    encoder: Architecture = teacher.architecture.encoder
    if not isinstance(teacher, AutoencoderKL):
        raise UserError("Distillation needs a KL autoencoder as its teacher, and base_model has a VQ one.")
    # A large epsilon keeps a norm from depending on the patch that it sees.
    arguments = {"decoder_channels": list(channels), "norm_eps": max(encoder.arguments.get("norm_eps", 0), 1.0)}
    if encoder_channels is not None:
        if len(encoder_channels) != (levels := len(encoder.channels)):
            raise UserError(f"student_encoder_channels needs {levels} values, one for each of the teacher's levels.")
        shared = {
            key: encoder.arguments[key] for key in ("spatial_dims", "in_channels", "out_channels", "latent_channels")
        }
        narrow = {
            "channels": list(encoder_channels), "num_res_blocks": 1, "norm_num_groups": 1,
            "norm_eps": arguments["norm_eps"], "attention_levels": [False] * levels,
            "with_encoder_nonlocal_attn": False,
        }  # fmt: skip
        encoder = Architecture(name="AutoencoderKL", arguments=shared | narrow)
    student = Architecture(
        name=LightAutoencoder.__name__, arguments={"encoder": encoder.model_dump(), **arguments}
    ).build(seed, "student")
    open_bottleneck(student)
    if encoder_channels is None:
        state = encoder_state(teacher)
        student.load_state_dict({**student.state_dict(), **state})
        for name in state:
            student.get_parameter(name).requires_grad_(False)
    return student


def token_grid(data: TrainingData, factor: int) -> list[int]:
    """The smallest grid of tokens that holds every case."""
    grid = (-(-np.max([data.facts[case.name].shape for case in data.cases], axis=0) // factor)).tolist()
    if math.prod(grid) > _MAX_POSITIONS:
        raise UserError(
            f"The largest scan is {grid} tokens, over the limit of {_MAX_POSITIONS} in all. Give autoencoder_channels "
            "another level, or crop the scans."
        )
    return grid


def new_transformer(
    declared: partial, codes: int, grid: Sequence[int], *, with_context: bool, weights: Path | None, seed: int
) -> Any:
    """``weights`` is a PyTorch file with the state dictionary of such a transformer."""
    own = Architecture.of(declared)
    sizes = {"num_tokens": codes + SPECIAL_TOKENS, "max_seq_len": math.prod(grid), "with_cross_attention": with_context}
    architecture = Architecture(name=own.name, arguments=own.arguments | sizes)
    if weights is not None:
        return architecture.load(load_torch_file(weights), source=weights)
    transformer = architecture.build(seed, "transformer")
    start_with_grid_positions(transformer, grid)
    return transformer
