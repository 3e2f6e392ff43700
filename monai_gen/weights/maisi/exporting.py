"""From a model folder to files in MAISI's layout, which stock MONAI networks load strictly."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.networks.nets import AutoencoderKL
from torch import Tensor

from monai_gen import distributed
from monai_gen.errors import UserError, raise_problems
from monai_gen.networks.protocols import MonaiUNet
from monai_gen.utils.files import remove_partial_files
from monai_gen.utils.output_folder import OutputFolder
from monai_gen.weights.maisi import variants as published
from monai_gen.weights.maisi.definitions import component, network_config
from monai_gen.weights.manifest import LatentStatistics, Manifest
from monai_gen.weights.model_folder import ModelFolder
from monai_gen.weights.safe_load import load_torch_file

logger = logging.getLogger(__name__)

_DEFINITIONS, _LABELS, _LICENCE = "networks.json", "label_dict.json", "LICENSE.weights"
_FOREIGN = ("VQVAE", "DecoderOnlyTransformer", "LightAutoencoder", "LightFoldedAutoencoder")
_INPUT_LAYERS = {
    "spacing": ("spacing_layer",),
    "region": ("top_region_index_layer", "bottom_region_index_layer"),
}


def _fold_statistics(state: dict[str, Tensor], latent: LatentStatistics) -> None:
    """Move a shift and scale by channel, which MAISI lacks, into the 1x1 convolutions around the latent."""
    channels = len(state["quant_conv_mu.conv.bias"])
    shift, scale = (torch.tensor(values).expand(channels) for values in (latent.shift, latent.scale))
    state["quant_conv_mu.conv.weight"] = state["quant_conv_mu.conv.weight"] * scale.view(-1, 1, 1, 1, 1)
    state["quant_conv_mu.conv.bias"] = (state["quant_conv_mu.conv.bias"] - shift) * scale
    state["quant_conv_log_sigma.conv.bias"] = state["quant_conv_log_sigma.conv.bias"] + 2 * scale.log()
    weight = state["post_quant_conv.conv.weight"]
    state["post_quant_conv.conv.bias"] = state["post_quant_conv.conv.bias"] + weight.flatten(1) @ shift
    state["post_quant_conv.conv.weight"] = weight / scale.view(1, -1, 1, 1, 1)


def _content(model: ModelFolder, part: str) -> dict[str, Any]:
    manifest, state = model.manifest, model.tensors(part)
    latent = (
        manifest.mask_model.latent if manifest.mask_model and part.startswith("mask_") else model.latent_statistics()
    )
    folded = len(latent.scale) > 1 or any(latent.shift)
    if part.endswith("autoencoder"):
        if folded:
            _fold_statistics(state, latent)
        return state
    if part == "controlnet":
        return {"controlnet_state_dict": state}
    for conditioner in (item.build() for item in manifest.conditioners if part == "unet"):
        for layer in _INPUT_LAYERS.get(conditioner.name, ()):
            factor = conditioner.scale / published.CONDITION_SCALE
            state[f"{layer}.0.weight"] = state[f"{layer}.0.weight"] * factor
    return {
        "unet_state_dict": state,
        "scale_factor": torch.tensor(1.0 if folded else latent.scale[0], dtype=torch.float32),
    }


def _holds(path: Path, content: Mapping[str, Any]) -> bool:
    try:
        torch.testing.assert_close(load_torch_file(path), content, rtol=0, atol=0)
    except (UserError, AssertionError, TypeError):
        return False
    return True


def _file_names(manifest: Manifest) -> dict[str, str]:
    variant = published.VARIANTS.get(manifest.origin.variant) if manifest.origin else None
    known = variant.networks | variant.mask_networks_of(published.mask_model_version(manifest) or 1) if variant else {}
    return {part: f"models/{known[part].file if part in known else f'{part}.pt'}" for part in manifest.networks}


def _check_networks(manifest: Manifest) -> None:
    if manifest.spatial_dims == 2:
        raise UserError(
            "MAISI's layout is for 3D models, and this one is 2D (spatial_dims 2). Use the latent_diffusion bundle's "
            "exchange.yaml."
        )
    if manifest.is_student:
        raise UserError(
            "MAISI's sampling has no place for a few-step student's fixed timesteps. Export its teacher, or use the "
            "latent_diffusion bundle's exchange.yaml."
        )
    names_by_part = {part: item.architecture.name for part, item in manifest.networks.items()}
    foreign = [name for part, name in names_by_part.items() if name in _FOREIGN or part.endswith("_conditioner")]
    autoencoders = [item.architecture for part, item in manifest.networks.items() if part == "autoencoder"]
    foreign += [item.name for item in autoencoders if not issubclass(item.network_class, AutoencoderKL)]
    if foreign := foreign + [item.name for item in manifest.control_conditioners]:
        raise UserError(
            f"MAISI's layout has no place for a {foreign[0]}. Use the latent_diffusion bundle's exchange.yaml."
        )
    for own in (item.architecture for part, item in manifest.networks.items() if part.endswith("unet")):
        if not issubclass(own.network_class, MonaiUNet):
            raise UserError(
                f"MAISI's layout has no place for a {own.name}, since it needs MONAI's U-Net. Train with --backbone "
                "unet, or export this model with the latent_diffusion bundle's exchange.yaml."
            )
    if manifest.conditioner("LabelConditioner"):
        logger.warning(
            "NVIDIA's scripts cannot sample this model, which reads masks as input channels; %s still builds its "
            "networks. For those scripts, train with --mask_input controlnet.", _DEFINITIONS,
        )  # fmt: skip
    if names_by_part.get("autoencoder") == "FoldedAutoencoder" or manifest.conditioner("PositionConditioner"):
        logger.warning(
            "NVIDIA's scripts cannot sample this model, which compresses by axis or reads positions; %s still builds "
            "its networks. For those scripts, train with --planned_recipe false.", _DEFINITIONS,
        )  # fmt: skip
    elif names_by_part.get("autoencoder") == "AutoencoderKL":
        logger.warning(
            "The autoencoder is MONAI's AutoencoderKL, which NVIDIA's own network configs do not build. "
            "Give NVIDIA's scripts the exported %s with -t.", _DEFINITIONS,
        )  # fmt: skip


def export_maisi(model_dir: Path, weights_dir: Path | None) -> None:
    """Write ``models/*.pt`` under ``weights_dir``, with ``networks.json`` to build them and ``label_dict.json``.

    An export that was cut short continues.
    """
    if weights_dir is None:
        raise UserError("Set --weights_dir to the folder to write to.")
    if not distributed.is_main():
        return
    model = ModelFolder.open(model_dir)
    manifest = model.manifest
    _check_networks(manifest)
    if model.has("early_unet"):
        logger.warning("MAISI's sampling has no place for the early U-Net, so that and its guidance are left out.")
        networks = {part: stored for part, stored in manifest.networks.items() if part != "early_unet"}
        manifest = manifest.model_copy(update={"networks": networks})
    files = _file_names(manifest)
    parts = {
        part: {"file": file, "network": component(manifest.networks[part].architecture)} for part, file in files.items()
    }
    folder = OutputFolder(weights_dir)
    with folder.turn():
        remove_partial_files(weights_dir, *files.values(), _DEFINITIONS, _LABELS, _LICENCE)
        there = {part: weights_dir / file for part, file in files.items() if (weights_dir / file).exists()}
        raise_problems(
            "Export never overwrites weights. Choose a new weights_dir:",
            [str(path) for part, path in there.items() if not _holds(path, _content(model, part))],
        )
        folder.write_json(_DEFINITIONS, parts | network_config(manifest))
        folder.write_json(_LABELS, {name: label for label, name in manifest.labels.names.items()})
        if manifest.licence_text:
            folder.write_bytes(_LICENCE, manifest.licence_text.encode())
        for part in (part for part in files if part not in there):
            with folder.writing(files[part]) as partial, partial.open("wb") as stream:
                torch.save(_content(model, part), stream)
    logger.info(
        "The weights are in %s%s", weights_dir / "models", f", under the {manifest.licence}" if manifest.licence else ""
    )
