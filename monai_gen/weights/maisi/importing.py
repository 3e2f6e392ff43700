"""From MAISI's published files to a model folder."""

import fnmatch
import logging
import re
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.data import MetaTensor
from monai.utils import MetaKeys, SpaceKeys, TraceKeys, optional_import
from torch import Tensor, nn

from monai_gen import distributed
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.files import atomic_path, file_checksum
from monai_gen.networks import conditioners_for
from monai_gen.weights.maisi import variants as published
from monai_gen.weights.manifest import LatentStatistics, MaskModel, Origin
from monai_gen.weights.model_folder import ModelFolder
from monai_gen.weights.safe_load import load_torch_file

logger = logging.getLogger(__name__)

# A scale factor can be a MetaTensor.
_ALLOWED_CLASSES = (MetaTensor, MetaKeys, SpaceKeys, TraceKeys)
_STATE_KEYS = ("unet_state_dict", "controlnet_state_dict")
# Names from the monai-generative package, and what MONAI calls the same tensors.
_RENAMES = (
    (r"\.(to_[qkv])\.", r".attn.\1."),
    (r"\.proj_attn\.", ".attn.out_proj."),
    (r"\.to_out\.0\.", ".out_proj."),
    (r"\.upsampler\.conv\.", ".upsampler.postconv."),
)


@dataclass(frozen=True)
class ImportedModel:
    model: ModelFolder
    library: Path | None


def read_published(
    path: Path, network: published.PublishedNetwork, ignore_keys: Sequence[str] = ()
) -> tuple[nn.Module, float | None]:
    """The network in one of MAISI's files, loaded strictly, and the file's latent scale if it has one."""
    content = load_torch_file(path, allowed=_ALLOWED_CLASSES)
    state = (
        next((content[key] for key in _STATE_KEYS if key in content), content) if isinstance(content, Mapping) else None
    )
    if not isinstance(state, Mapping):
        raise UserError(f"{path} holds no state dictionary. Is it {network.file}?")
    wanted = network.architecture.skeleton().state_dict()
    tensors, ignored = {}, []
    for stored_key, value in state.items():
        key = re.sub(r"^(module\.)+", "", stored_key)
        spellings = [key, *(re.sub(old, new, key) for old, new in _RENAMES)]
        name = next((name for name in spellings if name in wanted and (name == key or name not in state)), key)
        if name in wanted and not isinstance(value, Tensor):
            raise UserError(f"{path} has no tensor under {stored_key}.")
        if name in wanted or not _matches(spellings, [*network.dead_keys, *ignore_keys]):
            tensors[name] = value.as_tensor() if isinstance(value, MetaTensor) else value
        elif not _matches(spellings, network.dead_keys):
            ignored.append(key)
    if ignored:
        logger.warning("Ignoring in %s: %s", path.name, brief(ignored))
    try:
        loaded = network.architecture.load(tensors, source=path)
    except UserError as error:
        hint = "\nUnexpected tensors that are known to be unused can be named in ignore_keys." * (
            "unexpected" in str(error)
        )
        raise UserError(f"{error}{hint}") from None
    return loaded, float(content["scale_factor"]) if "scale_factor" in content else None


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch.filter(names, pattern) for pattern in patterns)


def _locate(repository: str, name: str, weights_dir: Path | None) -> Path:
    if weights_dir is not None:
        return next(
            (path for path in (weights_dir / name, weights_dir / Path(name).name) if path.exists()), weights_dir / name
        )
    hub, installed = optional_import("huggingface_hub")
    if not installed:
        raise UserError("Downloading needs the 'hub' extra: pip install huggingface_hub. Or set weights_dir.")
    try:
        return Path(hub.hf_hub_download(repo_id=repository, filename=name))
    except Exception as error:
        raise UserError(
            f"{name} could not be downloaded from huggingface.co/{repository} ({type(error).__name__}). "
            "Check the connection and any terms to accept there, or download it yourself and set weights_dir."
        ) from error


def _latent(scale: float | None, path: Path) -> LatentStatistics:
    if scale is None or not 0 < scale < float("inf"):
        raise UserError(f"{path} has no usable scale_factor, which every MAISI U-Net file needs.")
    return LatentStatistics(scale=[scale])


def _convert(
    name: str,
    wanted: Mapping[str, published.PublishedNetwork],
    paths: Mapping[str, Path],
    model: ModelFolder,
    ignore_keys: Sequence[str],
) -> None:
    checksums, before = {part: file_checksum(path) for part, path in paths.items()}, model.manifest
    known = (
        before.origin.files if before.origin and before.origin.variant == name and not before.training_cases else None
    )
    if model.exists and (
        known is None or any(known.get(part, checksum) != checksum for part, checksum in checksums.items())
    ):
        raise UserError(f"{model.path} already holds another model. Choose a new model_dir.")
    networks: dict[str, Any] = {}
    sections = {
        **published.VARIANTS[name].sections,
        "origin": Origin(variant=name, files={**(known or {}), **checksums}),
    }
    for part in (part for part in wanted if not model.has(part)):
        networks[part], scale = read_published(paths[part], wanted[part], ignore_keys)
        if part == "unet":
            conditioners = conditioners_for(networks[part], scale=published.CONDITION_SCALE)
            sections |= {
                "latent": _latent(scale, paths[part]),
                "conditioners": [item.architecture for item in conditioners],
            }
        elif part == "mask_unet":
            sections["mask_model"] = MaskModel(
                process=published.ddpm_process(),
                latent=_latent(scale, paths[part]),
                channel_labels=published.MASK_CHANNEL_LABELS,
                shape=published.MASK_SHAPE,
                spacing=published.MASK_SPACING,
            )
    if networks:
        model.save(networks, **sections)


def _unpack_library(index_name: str, weights_dir: Path | None, folder: Path) -> None:
    if (folder / index_name).exists():
        return
    names = (published.LIBRARY_ARCHIVE, published.SIZE_TABLE, index_name)
    archive, *tables = (_locate(published.CT_REPOSITORY, f"datasets/{name}", weights_dir) for name in names)
    raise_problems(
        "The mask library needs these files:", [str(path) for path in (archive, *tables) if not path.is_file()]
    )
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Choose a new library_dir.")
    with atomic_path(folder) as partial:
        try:
            with zipfile.ZipFile(archive) as content:
                content.extractall(partial)  # It keeps every member inside the folder.
        except zipfile.BadZipFile as error:
            raise UserError(f"{archive} is damaged ({error}). Download it again.") from error
        for table in tables:
            shutil.copyfile(table, partial / table.name)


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
) -> ImportedModel:
    """Convert a published variant, or add what ``model_dir`` lacks of it. ``import.yaml`` explains the arguments."""
    description, model = published.find_variant(variant), ModelFolder(model_dir)
    if (mask_model or library) and not description.mask_networks:
        raise UserError(f"{variant} has no mask model and no mask library. Only the CT variants do.")
    library_dir = library_dir or model.path.with_name(f"{model.path.name}_masks")

    def convert() -> None:
        repository = description.networks["unet"].repository
        logger.info(
            "The %s weights are under the %s: see huggingface.co/%s",
            variant,
            description.sections["licence"],
            repository,
        )
        wanted = description.networks | (description.mask_networks if mask_model else {})
        paths = {
            part: autoencoder_file
            if autoencoder_file and part == "autoencoder"
            else _locate(item.repository, f"models/{item.file}", weights_dir)
            for part, item in wanted.items()
        }
        missing = [f"{path} (from {wanted[part].repository})" for part, path in paths.items() if not path.is_file()]
        raise_problems(f"{variant} needs these files:", missing)
        _convert(variant, wanted, paths, model, ignore_keys)
        logger.info("The model is in %s", model.path)
        if library and description.library_index:
            _unpack_library(description.library_index, weights_dir, library_dir)
            logger.info("The mask library is in %s", library_dir)

    distributed.on_main(convert)
    return ImportedModel(model, library_dir if library else None)
