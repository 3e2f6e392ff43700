"""Reads a diffusers ``AutoencoderKL`` and its licence, from a folder or from Hugging Face."""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from monai_gen.errors import UserError, brief, suggestion
from monai_gen.networks import Architecture
from monai_gen.networks.diffusers_vae import DiffusersAutoencoder, vae_class
from monai_gen.networks.latent_spaces import SlicewiseAutoencoder
from monai_gen.weights.hub_errors import why_not_downloaded
from monai_gen.weights.licences import read_licence
from monai_gen.weights.manifest import LEARNED, VOXELS
from monai_gen.weights.safe_load import read_document

# An autoencoder's own folder, and its place in a pipeline's.
_PLACES = ("", "vae/")
_CONFIG, _WEIGHTS, _CARD, _LICENCE = "config.json", "diffusion_pytorch_model.safetensors", "README.md", "LICEN[CS]E*"
_FIX = (
    f"Give {LEARNED}, {VOXELS}, a name such as stabilityai/sd-vae-ft-mse, or a folder that the save_pretrained of a "
    "diffusers AutoencoderKL or pipeline wrote."
)


def pretrained_autoencoder(source: str | Path, *, in_channels: int = 1, slice_axis: int | None = None) -> Any:
    """A diffusers ``AutoencoderKL`` as a frozen ``Autoencoder`` of scans. A model that stores it keeps its licence.

    Only its ``config.json`` and safetensors weights are loaded, and no code that comes with them is run.

    Args:
        source: its name on Hugging Face or its folder, or those of a pipeline that has it as ``vae``.
        in_channels: the number of contrasts. Each is encoded alone, and has its own latent channels.
        slice_axis: for a 3D model, the RAS axis that the slices are stacked along. None is for a 2D model.

    Example::

        from diffusers import AutoencoderKL

        AutoencoderKL(block_out_channels=[32]).save_pretrained("vae")  # Or use "stabilityai/sd-vae-ft-mse".
        codec = Codec(pretrained_autoencoder("vae", slice_axis=2))
    """
    is_local = (root := Path(source).expanduser()).is_dir()
    if not (is_local or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source))):
        hint = suggestion(str(source), [LEARNED, VOXELS])
        raise UserError(f"latent_space is '{source}', which is no folder and no Hugging Face name.{hint} {_FIX}")
    kind = vae_class()
    if not is_local:
        root = _downloaded(source, [_CARD, _LICENCE, *(place + _CONFIG for place in _PLACES)])
    place = _place_of_vae(root, source)
    if not is_local:
        root = _downloaded(source, [place + _WEIGHTS])
    vae = _loaded(kind, root / place, source)
    config = {key: value for key, value in vae.config.items() if key in inspect.signature(kind).parameters}
    arguments = {"config": config, "in_channels": in_channels}
    described = Architecture(name=DiffusersAutoencoder.__name__, arguments=arguments)
    network = Architecture.model_validate_json(described.model_dump_json()).skeleton()
    network.vae = vae
    network = network if slice_axis is None else SlicewiseAutoencoder.of(network, slice_axis)
    # A folder's name is left out, since a model is for sharing.
    name = kind.__name__ if is_local else str(source)
    is_in_a_pipeline = (root.resolve().parent / "model_index.json").is_file()
    terms = _terms(root.resolve().parent if is_in_a_pipeline else root, name)
    network.manifest_sections = {"pretrained_autoencoder": name, **terms}
    return network.eval().requires_grad_(False)


def _downloaded(name: str | Path, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # It comes with diffusers.

    try:
        return Path(snapshot_download(str(name), allow_patterns=patterns))
    except Exception as error:
        cause = why_not_downloaded(str(name), error)
        raise UserError(
            f"latent_space is '{name}', which is no folder here, and cannot be had from Hugging Face. {cause} {_FIX}"
        ) from error


def _place_of_vae(root: Path, source: str | Path) -> str:
    configs = {place: read_document(root / place / _CONFIG) for place in _PLACES if (root / place / _CONFIG).is_file()}
    kinds = {place: config.get("_class_name") for place, config in configs.items() if isinstance(config, dict)}
    for place, kind in kinds.items():
        if kind == "AutoencoderKL":
            return place
    if any(root.glob("manifest.json")) or any(root.glob("model*/manifest.json")):
        raise UserError(f"latent_space is '{source}', which is a model of this package. Give it as base_model instead.")
    found = f", but a {brief(filter(None, kinds.values()))}" if any(kinds.values()) else ""
    raise UserError(f"latent_space is '{source}', which holds no diffusers AutoencoderKL{found}. {_FIX}")


def _loaded(kind: Any, folder: Path, source: str | Path) -> Any:
    if not any(folder.glob(f"{_WEIGHTS}*")):
        raise UserError(
            f"latent_space is '{source}', which has no {_WEIGHTS}. Other files are not read, since a pickled one can "
            "run code. If you trust it, load it with diffusers, and write it again with save_pretrained."
        )
    options = {"use_safetensors": True, "local_files_only": True, "low_cpu_mem_usage": False}
    try:
        vae, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(f"latent_space is '{source}', which cannot be loaded ({cause}). Copy it again.") from error
    # diffusers only warns of these, and leaves random weights in their place.
    if keys := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise UserError(f"latent_space is '{source}', whose weights do not fit its {_CONFIG}: {brief(keys, 3)}. {_FIX}")
    return vae.float()


def _terms(root: Path, name: str) -> dict[str, str | None]:
    """The manifest's sections for the licence that the model card names, and for the text that lies beside it."""
    card: Any = None
    with suppress(OSError, UnicodeDecodeError, yaml.YAMLError):
        header = re.match(r"\s*---\n(.*?)\n---", (root / _CARD).read_text("utf-8-sig"), re.DOTALL)
        card = header and yaml.safe_load(header[1])
    licence = isinstance(card, dict) and (card.get("license_name") or card.get("license"))
    licence = brief(licence) if isinstance(licence, list) else licence
    texts = [read_licence(path) for path in sorted(root.glob(_LICENCE)) if path.is_file()]
    named = f"the licence {licence}" if licence and licence != "other" else "the original licence"
    return {"licence": f"{named} of its autoencoder {name}", "licence_text": "\n\n".join(texts) or None}
