"""A diffusers ``DiTTransformer2DModel`` as the start of a backbone."""

from pathlib import Path
from typing import Any

import torch.nn.functional as F

from monai_gen.errors import UserError
from monai_gen.networks import Architecture
from monai_gen.networks.diffusion_transformer import DiffusionTransformer, dit_class
from monai_gen.weights.diffusers_source import DiffusersSource

_SET_BY_THE_RUN = ("in_channels", "out_channels", "num_embeds_ada_norm")
_SOURCE = DiffusersSource(
    setting="pretrained_backbone",
    part="backbone",
    subfolder="transformer",
    class_names=["DiTTransformer2DModel", "Transformer2DModel"],
    fix="Give the Hugging Face name of a diffusers DiT or of its pipeline, or a folder that save_pretrained wrote.",
)


def pretrained_transformer(architecture: Architecture, source: str | Path, seed: int = 0) -> Any:
    """A ``DiffusionTransformer`` with the sizes and weights of a diffusers DiT.

    Its weights for further input channels and for conditions are zero, so it starts with that DiT's prediction for the
    null class, on each slice. Its ``architecture`` does not name ``source``, which a stored model never needs again.
    It has that DiT's licence as ``inherited_terms``.
    """
    if architecture.network_class is not DiffusionTransformer:
        raise UserError(f"pretrained_backbone is for the backbone dit, not {architecture.name}. Set --backbone dit.")
    found = _SOURCE.read(dit_class(), source)
    dit, channels = found.network, architecture.arguments["out_channels"]
    if dit.config.in_channels != channels or dit.out_channels < channels:
        raise UserError(
            f"pretrained_backbone takes latents of {dit.config.in_channels} channels, and this run's have {channels}. "
            "Set latent_space to the autoencoder that it was trained with."
        )
    config = {key: value for key, value in found.config.items() if key not in _SET_BY_THE_RUN}
    network = Architecture(name=architecture.name, arguments=architecture.arguments | {"config": config}).build(seed)
    state = {key.replace("pos_embed.proj.", "patches."): value for key, value in dit.state_dict().items()}
    for index in range(len(dit.transformer_blocks)):
        name = f"transformer_blocks.{index}.norm1.emb"
        state[f"{name}.timestep_embedder.linear_2.bias"] += state[f"{name}.class_embedder.embedding_table.weight"][-1]
    state["patches.weight"] = F.pad(state["patches.weight"], [0] * 5 + [network.patches.in_channels - channels])
    for kind in ("weight", "bias"):
        # Any further outputs are DiT's learned variance.
        by_channel = state[f"proj_out_2.{kind}"].unflatten(0, (-1, dit.out_channels))[:, :channels].transpose(0, 1)
        state[f"out.{kind}"] = by_channel.reshape(network.out.get_parameter(kind).shape)
    network.load_state_dict({key: state.get(key, value) for key, value in network.state_dict().items()})
    network.inherited_terms = found.terms
    return network
