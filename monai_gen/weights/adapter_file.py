"""A LoRA adapter as one small file, which gives the whole model when it is merged into its base."""

import json
import logging
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.files import atomic_path, check_format_version, write_bytes
from monai_gen.networks.adapters import adapter_state, add_lora, load_adapter_state, merged, widened
from monai_gen.weights.manifest import Manifest
from monai_gen.weights.model_folder import ModelFolder

logger = logging.getLogger(__name__)

ADAPTER_FORMAT_VERSION = 1


def save_adapter(path: Path, unet: Any, *, base: Manifest, result: Manifest) -> None:
    """``result`` describes the model with the adapter merged in."""
    description = {
        "format_version": ADAPTER_FORMAT_VERSION,
        "base": base.networks["unet"].sha256,
        "rank": unet.lora_rank,
        "manifest": result.model_dump(mode="json"),
    }
    tensors = {key: value.detach().cpu().contiguous() for key, value in adapter_state(unet).items()}
    write_bytes(path, save(tensors, metadata={"adapter": json.dumps(description)}))


def load_adapter(base: ModelFolder, path: Path) -> tuple[Any, Manifest]:
    """The base's U-Net with the adapter on it, not merged, and the manifest of the adapted model."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["adapter"])
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is not an adapter. Training with lora_rank writes OUTPUT_DIR/adapter.safetensors."
        ) from error
    check_format_version(path, description.get("format_version"), ADAPTER_FORMAT_VERSION)
    manifest = Manifest.model_validate(description["manifest"])
    trained_on = description["base"], manifest.networks["autoencoder"].identity
    if trained_on != (base.stored("unet").sha256, base.stored("autoencoder").identity):
        raise UserError(f"{path} was trained on another model than {base.path}. Set base_model to its own.")
    unet = base.network("unet")
    extra = manifest.networks["unet"].architecture.arguments["in_channels"] - unet.in_channels
    unet = add_lora(widened(unet, extra), description["rank"])
    load_adapter_state(unet, load_file(path), source=path)
    return unet, manifest


def merge_adapter(base_model: Path | None, adapter: Path | None, model_dir: Path) -> None:
    """Write a new model folder: the base with the adapter folded into its U-Net."""
    if base_model is None or adapter is None:
        raise UserError("Set --base_model to a model folder and --adapter to an adapter that was trained on it.")
    if not distributed.is_main():
        return
    if model_dir.exists():
        raise UserError(f"{model_dir} already exists. Choose a new model_dir.")
    base = ModelFolder.open(base_model)
    unet, manifest = load_adapter(base, adapter)
    sections = {key: value for key, value in manifest if key not in ("networks", "mask_model")}
    with atomic_path(model_dir) as partial:
        base.copy_to(partial)
        without = {"controlnet", "early_unet"} - set(manifest.networks)
        ModelFolder(partial).save({"unet": merged(unet)}, without=without, **sections)
    logger.info("The model is in %s", model_dir)
