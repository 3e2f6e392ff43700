"""A LoRA adapter as one small file, which gives the whole model when it is merged into its base."""

import json
import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.networks.adapters import adapter_state, add_lora, load_adapter_state, merged, widened
from monai_gen.utils.files import atomic_folder, check_format_version
from monai_gen.utils.output_folder import OutputFolder
from monai_gen.weights.manifest import Manifest
from monai_gen.weights.migrations import current_manifest
from monai_gen.weights.model_folder import ModelFolder
from monai_gen.weights.safe_load import parse_document, validated

logger = logging.getLogger(__name__)

ADAPTER_FORMAT_VERSION = 1


class _Description(BaseModel):
    """``base`` is the checksum of the U-Net that it adapts, and ``manifest`` describes the merged model."""

    base: str
    rank: PositiveInt
    manifest: dict[str, Any]


def save_adapter(path: Path, unet: Any, *, base: Manifest, result: Manifest) -> None:
    """``result`` describes the model with the adapter merged in."""
    description = {
        "format_version": ADAPTER_FORMAT_VERSION,
        "base": base.networks["unet"].sha256,
        "rank": unet.lora_rank,
        "manifest": result.model_dump(mode="json"),
    }
    tensors = {key: value.to("cpu", copy=True).contiguous() for key, value in adapter_state(unet).items()}
    content = save(tensors, metadata={"adapter": json.dumps(description)})
    OutputFolder(path.parent, keep_aside=True).write_bytes(path.name, content)


def _read_description(path: Path) -> _Description:
    try:
        with safe_open(path, "pt") as file:
            content = parse_document((file.metadata() or {})["adapter"], path)
    except (OSError, SafetensorError, KeyError) as error:
        raise UserError(
            f"{path} is not an adapter. Training with lora_rank writes OUTPUT_DIR/adapter.safetensors."
        ) from error
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format_version(path, version, ADAPTER_FORMAT_VERSION)
    return validated(_Description, content, source=path)


def load_adapter(base: ModelFolder, path: Path) -> tuple[Any, Manifest]:
    """The base's U-Net with the adapter on it, not merged, and the manifest of the adapted model.

    Args:
        base: the model that the adapter was trained on. Any other is refused.
        path: the file that training with ``lora_rank`` wrote.

    Example::

        unet, manifest = load_adapter(ModelFolder.open("base"), Path("tuned/adapter.safetensors"))
    """
    description = _read_description(path)
    manifest = current_manifest(description.manifest, path)
    if not {"autoencoder", "unet"} <= set(manifest.networks):
        raise UserError(f"{path} does not describe the model that it adapts. Copy the adapter again.")
    trained_on = description.base, manifest.networks["autoencoder"].identity
    if trained_on != (base.stored("unet").sha256, base.stored("autoencoder").identity):
        raise UserError(f"{path} was trained on another model than {base.path}. Set base_model to its own.")
    unet = base.network("unet")
    before, after = (item.architecture.arguments.get("in_channels", 0) for item in (unet, manifest.networks["unet"]))
    unet = add_lora(widened(unet, after - before) if after != before else unet, description.rank)
    load_adapter_state(unet, load_file(path), source=path)
    return unet, manifest


def merge_adapter(base_model: Path | None, adapter: Path | None, model_dir: Path) -> None:
    """Write a new model folder: the base with the adapter folded into its U-Net."""
    if base_model is None or adapter is None:
        raise UserError("Set --base_model to a model folder and --adapter to an adapter that was trained on it.")
    if not distributed.is_main():
        return
    base = ModelFolder.open(base_model)
    unet, manifest = load_adapter(base, adapter)
    sections = {key: value for key, value in manifest if key not in ("networks", "mask_model")}
    without = {"controlnet", "early_unet"} - set(manifest.networks)
    with atomic_folder(model_dir, "model_dir") as partial:
        base.copy_into(partial)
        ModelFolder(partial).save({"unet": merged(unet)}, without=without, **sections)
    logger.info("The model is in %s", model_dir)
