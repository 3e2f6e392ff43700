"""A model folder as a bundle in the layout of MONAI's model zoo."""

import logging
from pathlib import Path
from typing import Any

import torch

from monai_gen import __version__, bundles_dir, distributed
from monai_gen.errors import UserError
from monai_gen.sharing.description import Description, inert, read_report
from monai_gen.sharing.inference import INFERENCE_CONFIG
from monai_gen.utils.files import (
    atomic_folder,
    file_checksum,
    json_bytes,
    move_aside,
    path_inside,
    write_bytes,
    write_json,
)
from monai_gen.weights import ModelFolder
from monai_gen.weights.licences import Terms
from monai_gen.weights.safe_load import read_document

logger = logging.getLogger(__name__)

_WEIGHTS = "model.pt"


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
    terms = Terms.of(model.manifest, licence, licence_file)
    with atomic_folder(bundle_dir, "bundle_dir") as folder:
        report = read_report(model, report_file)
        description = Description(model, bundle_dir.resolve().name, report, terms, authors, data_source)
        card = description.card()
        texts = terms.files() | {"docs/README.md": card, "README.md": description.hub_header() + card}
        files = _configs(description.metadata()) | {name: text.encode() for name, text in texts.items()}
        for name, content in files.items():
            write_bytes(folder / name, content)
        _write_weights(model, folder / "models", terms)
    if terms.name is None:
        logger.warning("No licence is set, so the bundle grants no rights. Set --licence and --licence_file.")
    logger.info("The bundle is in %s. Read its README.md before you share it.", bundle_dir)


def upgrade_bundle(path: Path | str) -> None:
    """Make a packaged bundle's configs anew, and write its manifest, or a model folder's, in the current format.

    The weights stay as they are. What is replaced is kept beside the folder, in ``NAME_superseded``, so that it is not
    shared with it. None of the old configs is run.

    ``monai-gen upgrade PATH`` calls it.
    """
    model = ModelFolder.open(Path(path).resolve())
    is_packaged = model.path.name == "models" and any(item.shared_sha256 for item in model.manifest.networks.values())
    root, files = model.path.parent if is_packaged else model.path, {}
    if is_packaged:
        files = _configs(_upgraded_metadata(model, root))
    places = {name: path_inside(root, name) for name in files}
    stale = [name for name, place in places.items() if not place.is_file() or place.read_bytes() != files[name]]
    if not stale and not model.is_outdated:
        logger.info("%s is up to date.", root)
        return
    history = root.with_name(f"{root.name}_superseded")

    def keep(place: Path) -> None:
        if place.is_file():
            kept = history / place.relative_to(root)
            move_aside(kept, kept)
            write_bytes(kept, place.read_bytes())

    for name in stale:
        keep(places[name])
        write_bytes(places[name], files[name])
    if model.is_outdated:
        keep(model.path / "manifest.json")
        model.save()
    logger.info("%s is upgraded. The files that it had are in %s", root, history)


def _upgraded_metadata(model: ModelFolder, root: Path) -> dict[str, Any]:
    """The authors' own, which now asks for this release."""
    if not (path := path_inside(root, "configs/metadata.json")).exists():
        return Description(model, root.name).metadata()
    metadata = read_document(path)
    if not isinstance(metadata, dict) or not isinstance(
        required := metadata.get("required_packages_version", {}), dict
    ):
        raise UserError(f"{path} is not a bundle's metadata. Move it away, and it is made anew.")
    return metadata | {"required_packages_version": required | {"monai_gen": __version__}}


def _configs(metadata: dict[str, Any]) -> dict[str, bytes]:
    return {
        "configs/inference.json": json_bytes(INFERENCE_CONFIG),
        "configs/metadata.json": json_bytes(inert(metadata)),
        "configs/logging.conf": (bundles_dir() / "latent_diffusion/configs/logging.conf").read_bytes(),
    }


def _write_weights(model: ModelFolder, folder: Path, terms: Terms) -> None:
    """One file for all networks, and a manifest that makes ``folder`` a model folder and passes the terms on."""
    folder.mkdir(parents=True)
    manifest = model.manifest
    tensors = {f"{part}.{key}": value for part in manifest.networks for key, value in model.tensors(part).items()}
    # Given a name in place of a stream, PyTorch would not say that the disk is full.
    with (folder / _WEIGHTS).open("wb") as stream:
        torch.save(tensors, stream)
    shared = {"file": _WEIGHTS, "shared_sha256": file_checksum(folder / _WEIGHTS)}
    networks = {part: stored.model_copy(update=shared) for part, stored in manifest.networks.items()}
    packaged = manifest.model_copy(update={"networks": networks, "licence": terms.name, "licence_text": terms.text})
    write_json(folder / "manifest.json", packaged.model_dump(mode="json"))
