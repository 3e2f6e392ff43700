"""A model folder as a bundle in the layout of MONAI's model zoo."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch

from monai_gen import bundles_dir, distributed
from monai_gen.errors import UserError
from monai_gen.exchange import Networks
from monai_gen.files import atomic_path, file_checksum, write_bytes, write_json
from monai_gen.runner import flat_config, resolve
from monai_gen.runner.expressions import quoted
from monai_gen.sharing.description import Description, read_report
from monai_gen.weights import Manifest, ModelFolder

logger = logging.getLogger(__name__)

_WEIGHTS = "model.pt"


def generation_config(manifest: Manifest) -> Path:
    """The shipped ``generate.yaml`` for this kind of model."""
    by_task = {"inpainting": "inpainting", "translation": "translation", "restoration": "translation"}
    bundle = "autoregressive" if "transformer" in manifest.networks else by_task.get(manifest.scan_task or "")
    return bundles_dir() / (bundle or "latent_diffusion") / "configs" / "generate.yaml"


def package_model(
    model_dir: Path,
    bundle_dir: Path,
    *,
    report_file: Path | None = None,
    licence: str | None = None,
    licence_file: Path | None = None,
    authors: str | None = None,
    data_source: str | None = None,
) -> None:
    """Write a new bundle. It has no file name, picture or hash of a scan. ``package.yaml`` explains the arguments."""
    if not distributed.is_main():
        return
    model = ModelFolder.open(model_dir)
    model.stored("transformer" if model.has("transformer") else "unet")
    if bundle_dir.exists() and (not bundle_dir.is_dir() or any(bundle_dir.iterdir())):
        raise UserError(f"{bundle_dir} is not empty, and nothing is overwritten. Choose a new bundle_dir.")
    description = Description(
        model, bundle_dir.resolve().name, read_report(model, report_file), licence, authors, data_source
    )
    if not (licence or licence_file or model.manifest.licence):
        logger.warning("No licence is set, so the bundle grants no rights. Set --licence and --licence_file.")
    with atomic_path(bundle_dir) as folder:
        _write_weights(model, folder / "models")
        write_json(folder / "configs/inference.json", _inference_config(model.manifest))
        write_json(folder / "configs/metadata.json", description.metadata())
        shutil.copyfile(bundles_dir() / "latent_diffusion/configs/logging.conf", folder / "configs/logging.conf")
        write_bytes(folder / "LICENSE", licence_file.read_bytes() if licence_file else description.terms().encode())
        write_bytes(folder / "docs/README.md", description.card().encode())
        write_bytes(folder / "README.md", (description.hub_header() + description.card()).encode())
    logger.info("The bundle is in %s. Read its README.md before you share it.", bundle_dir)


def _write_weights(model: ModelFolder, folder: Path) -> None:
    """One file for all networks, and a manifest that makes ``folder`` a model folder."""
    folder.mkdir(parents=True)
    manifest = model.manifest
    tensors = {f"{part}.{key}": value for part in manifest.networks for key, value in model.tensors(part).items()}
    torch.save(tensors, folder / _WEIGHTS)
    shared = {"file": _WEIGHTS, "shared_sha256": file_checksum(folder / _WEIGHTS)}
    networks = {part: stored.model_copy(update=shared) for part, stored in manifest.networks.items()}
    # With the hashes, whoever has a scan could tell that it was trained on.
    public = manifest.model_copy(update={"networks": networks, "training_cases": None})
    write_json(folder / "manifest.json", public.model_dump(mode="json"))


def _inference_config(manifest: Manifest) -> dict[str, Any]:
    network_def: dict[str, Any] = {"_target_": f"monai_gen.exchange.{Networks.__name__}"}
    for part, stored in manifest.networks.items():
        kind, arguments = stored.architecture.network_class, stored.architecture.arguments
        network_def[part] = {"_target_": f"{kind.__module__}.{kind.__name__}"}
        network_def[part] |= {name: quoted(value) for name, value in arguments.items()}
    config = flat_config(resolve(generation_config(manifest), {"network_def": network_def}))
    return {"bundle_root": ".", **config, "model_dir": "$pathlib.Path(@bundle_root) / 'models'"}
