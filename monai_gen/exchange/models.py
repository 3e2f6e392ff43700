"""A whole model folder to an exchange format, and back."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.exchange.arrays import load_arrays, save_arrays
from monai_gen.exchange.c_source import save_c_source
from monai_gen.exchange.onnx_graphs import save_model_as_onnx
from monai_gen.exchange.probes import PROBED, has_known_inputs, latent_shape, output_error, probe_output, stored_inputs
from monai_gen.exchange.tensors import named_arrays
from monai_gen.utils.files import atomic_folder, path_inside, write_bytes, write_json
from monai_gen.utils.seeding import seeded
from monai_gen.weights import ModelFolder
from monai_gen.weights.model_folder import read_manifest, serialized

logger = logging.getLogger(__name__)

_DESCRIPTION = "model.json"


def _is_known(model: ModelFolder, part: str) -> bool:
    return issubclass(model.stored(part).architecture.network_class, PROBED)


def _has_probe(model: ModelFolder, part: str) -> bool:
    """Whether the network's inputs are known. Of a user's own classes, only a backbone's are."""
    return _is_known(model, part) or (part in ("unet", "early_unet") and has_known_inputs(model))


@torch.no_grad()
def _int8_error(model: ModelFolder, part: str) -> float:
    network = model.network(part)
    state = {name: torch.from_numpy(array.restored()) for name, array in named_arrays(network, int8=True).items()}
    rounded = network.architecture.load(state, source=part)
    if _is_known(model, part):
        return output_error(probe_output(rounded), probe_output(network))
    with seeded("probe"):
        inputs = stored_inputs(model, network, latent_shape(model))
    x, timesteps = inputs.pop("x"), inputs.pop("timesteps")
    return output_error(*(own.eval()(x, timesteps, **inputs) for own in (rounded, network)))


def export_model(
    model_dir: Path,
    weights_dir: Path | None,
    *,
    weight_format: Literal["npy", "c", "onnx"] = "npy",
    int8: bool = False,
    output_size: Sequence[int] | None = None,
) -> None:
    """Write each network, the model's manifest as ``model.json``, and for int8 and ONNX ``output_errors.json``."""
    if weights_dir is None:
        raise UserError("Set --weights_dir to the folder to write to.")
    if int8 and weight_format == "onnx":
        raise UserError("int8 is for the npy and c formats. Unset it for onnx.")
    if output_size and weight_format != "onnx":
        logger.warning("output_size is not used: only ONNX graphs are for one size.")
    if not distributed.is_main():
        return
    model = ModelFolder.open(model_dir)
    with atomic_folder(weights_dir, "weights_dir") as folder:
        write_json(folder / _DESCRIPTION, model.manifest.model_dump(mode="json"))
        if text := model.manifest.licence_text:
            write_bytes(folder / "LICENSE", text.encode())
        if weight_format == "onnx":
            errors = save_model_as_onnx(model, folder, output_size)
        else:
            for part in model.manifest.networks:
                (save_arrays if weight_format == "npy" else save_c_source)(
                    model.network(part), folder / part, int8=int8
                )
            errors = {
                part: _int8_error(model, part) for part in model.manifest.networks if int8 and _has_probe(model, part)
            }
        if errors:
            write_json(folder / "output_errors.json", errors)
    for name, error in errors.items():
        logger.info("The %s's output differs by %.2g of its standard deviation.", name, error)
    logger.info("The weights are in %s", weights_dir)


def restore_model(weights_dir: Path | None, model_dir: Path) -> None:
    """Make a model folder again from what ``export_model`` wrote as ``npy``."""
    if weights_dir is None or not (weights_dir / _DESCRIPTION).is_file():
        raise UserError("Set --weights_dir to a folder that exchange.yaml wrote with weight_format npy.")
    if not distributed.is_main():
        return
    manifest = read_manifest(path_inside(weights_dir, _DESCRIPTION))
    sections = {key: value for key, value in manifest if key != "networks"}
    with atomic_folder(model_dir, "model_dir") as folder:
        networks = {part: load_arrays(path_inside(weights_dir, part)) for part in manifest.networks}
        stored = manifest.networks.get("autoencoder")
        # Rounded to int8, an autoencoder no longer gives the latents of the one that it stood for.
        if stored and stored.stands_for and serialized(networks["autoencoder"])[1] == stored.sha256:
            sections["stands_for"] = stored.stands_for
        ModelFolder(folder).save(networks, **sections)
    logger.info("The model is in %s", model_dir)
