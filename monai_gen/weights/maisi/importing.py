"""From MAISI's published files to a model folder."""

import logging
import os
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.utils import optional_import

from monai_gen import distributed
from monai_gen.errors import UserError, raise_problems
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.utils.files import atomic_folder, file_checksum, remove_partial_files
from monai_gen.utils.output_folder import OutputFolder
from monai_gen.weights.hub_errors import why_not_downloaded
from monai_gen.weights.licences import is_text_of, read_licence
from monai_gen.weights.maisi import variants as published
from monai_gen.weights.maisi.state import read_published
from monai_gen.weights.manifest import LatentStatistics, Origin
from monai_gen.weights.model_folder import ModelFolder

logger = logging.getLogger(__name__)

_LICENCE_FILES = ("LICENSE.weights", "LICENSE", "LICENSE.txt", "LICENSE.md")


@dataclass(frozen=True)
class ImportedModel:
    model: ModelFolder
    library: Path | None


@dataclass(frozen=True)
class _Source:
    """``weights_dir``, or else the hub. ``revisions`` replaces the pinned one, by repository."""

    weights_dir: Path | None
    revisions: Mapping[str, str]

    def locate(self, repository: str, name: str, pinned: str) -> Path:
        if self.weights_dir is not None:
            places = self.weights_dir / name, self.weights_dir / Path(name).name
            return next((path for path in places if path.exists()), places[0])
        hub, installed = optional_import("huggingface_hub")
        if not installed:
            raise UserError("Downloading needs the 'hub' extra: pip install huggingface_hub. Or set weights_dir.")
        revision = self.revisions.get(repository, pinned)
        try:
            return Path(hub.hf_hub_download(repo_id=repository, filename=name, revision=revision))
        except Exception as error:
            raise UserError(
                f"{name} could not be downloaded from huggingface.co/{repository} at the revision {revision}. "
                f"{why_not_downloaded(repository, error)} You can also download it yourself, and set weights_dir."
            ) from error

    def file_of(self, network: published.PublishedNetwork) -> Path:
        return self.locate(network.repository, f"models/{network.file}", network.revision)

    def licence_text(self, variant: published.Variant) -> str | None:
        """The wording of the weights' licence, if a file of it comes with them."""
        unet = variant.networks["unet"]
        for name in _LICENCE_FILES:
            with suppress(UserError):
                text = read_licence(self.locate(unet.repository, name, unet.revision))
                if is_text_of(variant.sections["licence"], text):
                    return text
        return None


def _mask_version(variant: published.Variant, asked: int | None, model: ModelFolder, source: _Source) -> int:
    """The one asked for, else the folder's own, else NVIDIA's choice unless ``weights_dir`` has only the other."""
    if (own := published.mask_model_version(model.manifest)) and asked not in (None, own):
        raise UserError(f"{model.path} already holds version {own} of the mask model. Choose a new model_dir.")
    if chosen := asked or own:
        return chosen
    versions = sorted((1, 2), key=lambda version: version != variant.mask_version)
    if source.weights_dir is None:
        return versions[0]
    return next((v for v in versions if source.file_of(variant.mask_networks_of(v)["mask_unet"]).exists()), versions[0])


def _latent(scale: float | None, path: Path) -> LatentStatistics:
    if scale is None or not 0 < scale < float("inf"):
        raise UserError(f"{path} has no usable scale_factor, which every MAISI U-Net file needs.")
    return LatentStatistics(scale=[scale])


def _origin(name: str, paths: Mapping[str, Path], model: ModelFolder) -> Origin:
    checksums, before = {part: file_checksum(path) for part, path in paths.items()}, model.manifest
    known = before.origin.files if before.origin and before.origin.variant == name and not before.trained_here else None
    if model.exists and (
        known is None or any(known.get(part, checksum) != checksum for part, checksum in checksums.items())
    ):
        raise UserError(f"{model.path} already holds another model. Choose a new model_dir.")
    return Origin(variant=name, files={**(known or {}), **checksums})


def _convert(
    name: str,
    paths: Mapping[str, Path],
    model: ModelFolder,
    mask_version: int | None,
    ignore_keys: Sequence[str],
    source: _Source,
) -> None:
    variant, networks = published.VARIANTS[name], dict[str, Any]()
    wanted = variant.networks | variant.mask_networks_of(mask_version)
    sections = {**variant.sections, "origin": _origin(name, paths, model)}
    for part in (part for part in paths if not model.has(part)):
        networks[part], scale = read_published(paths[part], wanted[part], ignore_keys)
        if part == "unet":
            conditioners = conditioners_for(networks[part], scale=published.CONDITION_SCALE)
            sections |= {
                "latent": _latent(scale, paths[part]),
                "conditioners": [item.architecture for item in conditioners],
            }
        elif part == "mask_unet":
            sections["mask_model"] = published.mask_model(mask_version or 1, _latent(scale, paths[part]))
    before = model.manifest
    sections["licence_text"] = before.licence_text or (source.licence_text(variant) if paths else None)
    # An earlier import did not record the licence's text, or which contrasts and fields of view an MR model knows.
    lacking = {key: sections[key] for key in ("scans", "licence_text") if getattr(before, key) != sections[key]}
    if networks or (lacking and os.access(model.path, os.W_OK)):
        with OutputFolder(model.path).turn():
            _origin(name, paths, model)  # Another import may have finished meanwhile.
            remove_partial_files(model.path, "*.safetensors", "manifest.json")
            model.save(networks, **(sections if networks else lacking))


def _unpack_library(index_name: str, source: _Source, folder: Path) -> None:
    if (folder / index_name).exists():
        return
    names = (published.LIBRARY_ARCHIVE, published.SIZE_TABLE, index_name)
    archive, *tables = (
        source.locate(published.CT_REPOSITORY, f"datasets/{name}", published.CT_REVISION) for name in names
    )
    raise_problems(
        "The mask library needs these files:", [str(path) for path in (archive, *tables) if not path.is_file()]
    )
    with atomic_folder(folder, "converted::library_dir") as partial:
        try:
            with zipfile.ZipFile(archive) as content:
                content.extractall(partial)  # It keeps every member inside the folder.
        except zipfile.BadZipFile as error:
            raise UserError(f"{archive} is damaged ({error}). Download it again.") from error
        for table in tables:
            shutil.copyfile(table, partial / table.name)


def _source_files(
    name: str, source: _Source, model: ModelFolder, mask_version: int | None, autoencoder_file: Path | None
) -> dict[str, Path]:
    """Each part's file. What the folder has is not downloaded again, unless a revision is named to compare with."""
    variant = published.VARIANTS[name]
    wanted = variant.networks | variant.mask_networks_of(mask_version)
    paths = {"autoencoder": autoencoder_file} if autoencoder_file else {}
    for part, network in wanted.items():
        if part not in paths and (source.weights_dir or source.revisions or not model.has(part)):
            paths[part] = source.file_of(network)
    missing = [f"{path} (from {wanted[part].repository})" for part, path in paths.items() if not path.is_file()]
    raise_problems(f"{name} needs these files:", missing)
    return paths


def import_maisi(
    variant: str,
    model_dir: Path,
    *,
    weights_dir: Path | None = None,
    autoencoder_file: Path | None = None,
    mask_model: bool = False,
    library: bool = False,
    library_dir: Path | None = None,
    ignore_keys: Sequence[str] = (),
    mask_model_version: int | None = None,
    revision: str | None = None,
) -> ImportedModel:
    """Convert a published variant, or add what ``model_dir`` lacks of it. ``import.yaml`` explains the arguments."""
    description, model = published.find_variant(variant), ModelFolder(model_dir)
    mask_model = mask_model or mask_model_version is not None
    if (mask_model or library) and not description.mask_networks:
        raise UserError(f"{variant} has no mask model and no mask library. Only the CT variants do.")
    if mask_model_version not in (None, 1, 2):
        raise UserError(f"converted::mask_model_version is {mask_model_version}. Use 1 or 2.")
    if revision and weights_dir:
        raise UserError("revision chooses what is downloaded, and with weights_dir nothing is. Unset one.")
    if library_dir and not library:
        logger.warning("converted::library_dir is not used, since library is false.")
    library_dir = library_dir or model.path.with_name(f"{model.path.name}_masks")
    repository = description.networks["unet"].repository
    source = _Source(weights_dir, {repository: revision} if revision else {})

    def convert() -> None:
        licence = description.sections["licence"]
        logger.info("The %s weights are under the %s: see huggingface.co/%s", variant, licence, repository)
        version = _mask_version(description, mask_model_version, model, source) if mask_model else None
        paths = _source_files(variant, source, model, version, autoencoder_file)
        _convert(variant, paths, model, version, ignore_keys, source)
        logger.info("The model is in %s%s", model.path, f", with version {version} of the mask model" * bool(version))
        if library and description.library_index:
            _unpack_library(description.library_index, source, library_dir)
            logger.info("The mask library is in %s", library_dir)

    distributed.on_main(convert)
    return ImportedModel(model, library_dir if library else None)
