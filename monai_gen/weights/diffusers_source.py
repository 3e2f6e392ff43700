"""Reads a diffusers network and its licence, from a folder or from Hugging Face. No code that comes with it is run."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from monai_gen.errors import UserError, brief, suggestion
from monai_gen.weights.hub_errors import why_not_downloaded
from monai_gen.weights.licences import read_licence
from monai_gen.weights.safe_load import read_document

_CONFIG, _WEIGHTS, _CARD, _LICENCE = "config.json", "diffusion_pytorch_model.safetensors", "README.md", "LICEN[CS]E*"


@dataclass(frozen=True)
class Pretrained:
    """A network with its class's arguments, a ``name`` that is fit to share, and its licence as manifest sections."""

    network: Any
    config: dict[str, Any]
    name: str
    terms: dict[str, str | None]


@dataclass(frozen=True, kw_only=True)
class DiffusersSource:
    """How a setting names a diffusers network.

    Args:
        part: what the network is to a model, such as ``autoencoder``.
        subfolder: its place in a pipeline's folder.
        class_names: those that its config may give.
        fix: the sentence that ends a refusal.
        keywords: the setting's other values.
    """

    setting: str
    part: str
    subfolder: str
    class_names: Sequence[str]
    fix: str
    keywords: Sequence[str] = ()

    def read(self, kind: Any, source: str | Path) -> Pretrained:
        """Only ``config.json`` and safetensors weights are loaded, into the diffusers class ``kind``."""
        is_local, places = (root := Path(source).expanduser()).is_dir(), ("", f"{self.subfolder}/")
        if not (is_local or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source))):
            hint = suggestion(str(source), self.keywords)
            raise self._refusal(source, f"is no folder and no Hugging Face name.{hint} {self.fix}")
        if not is_local:
            root = self._downloaded(source, [_CARD, _LICENCE, *(place + _CONFIG for place in places)])
        place = self._place(root, places, source)
        if not is_local:
            root = self._downloaded(source, [place + _WEIGHTS])
        network = self._loaded(kind, root / place, source)
        config = {key: value for key, value in network.config.items() if key in inspect.signature(kind).parameters}
        # A folder's name is left out, since a model is for sharing.
        name = kind.__name__ if is_local else str(source)
        is_in_a_pipeline = (root.resolve().parent / "model_index.json").is_file()
        terms = _terms(root.resolve().parent if is_in_a_pipeline else root, f"{self.part} {name}")
        return Pretrained(network, config, name, terms)

    def _refusal(self, source: str | Path, why: str) -> UserError:
        return UserError(f"{self.setting} is '{source}', which {why}")

    def _downloaded(self, name: str | Path, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download  # It comes with diffusers.

        try:
            return Path(snapshot_download(str(name), allow_patterns=patterns))
        except Exception as error:
            cause = why_not_downloaded(str(name), error)
            why = f"is no folder here, and cannot be had from Hugging Face. {cause} {self.fix}"
            raise self._refusal(name, why) from error

    def _place(self, root: Path, places: Sequence[str], source: str | Path) -> str:
        configs = {own: read_document(root / own / _CONFIG) for own in places if (root / own / _CONFIG).is_file()}
        kinds = {place: config.get("_class_name") for place, config in configs.items() if isinstance(config, dict)}
        for place, kind in kinds.items():
            if kind in self.class_names:
                return place
        if any(root.glob("manifest.json")) or any(root.glob("model*/manifest.json")):
            raise self._refusal(source, "is a model of this package. Give it as base_model instead.")
        found = f", but a {brief(filter(None, kinds.values()))}" if any(kinds.values()) else ""
        raise self._refusal(source, f"holds no diffusers {self.class_names[0]}{found}. {self.fix}")

    def _loaded(self, kind: Any, folder: Path, source: str | Path) -> Any:
        if not any(folder.glob(f"{_WEIGHTS}*")):
            raise self._refusal(
                source,
                f"has no {_WEIGHTS}. Other files are not read, since a pickled one can run code. If you trust it, load "
                "it with diffusers, and write it again with save_pretrained.",
            )
        options = {"use_safetensors": True, "local_files_only": True, "low_cpu_mem_usage": False}
        try:
            network, report = kind.from_pretrained(folder, output_loading_info=True, **options)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise self._refusal(source, f"cannot be loaded ({cause}). Copy it again.") from error
        # diffusers only warns of these, and leaves random weights in their place.
        if keys := [*report["missing_keys"], *report["unexpected_keys"]]:
            raise self._refusal(source, f"has weights that do not fit its {_CONFIG}: {brief(keys, 3)}. {self.fix}")
        return network.float()


def _terms(root: Path, of: str) -> dict[str, str | None]:
    """The manifest's sections for the licence that the model card names, and for the text that lies beside it."""
    card: Any = None
    with suppress(OSError, UnicodeDecodeError, yaml.YAMLError):
        header = re.match(r"\s*---\n(.*?)\n---", (root / _CARD).read_text("utf-8-sig"), re.DOTALL)
        card = header and yaml.safe_load(header[1])
    licence = isinstance(card, dict) and (card.get("license_name") or card.get("license"))
    licence = brief(licence) if isinstance(licence, list) else licence
    texts = [read_licence(path) for path in sorted(root.glob(_LICENCE)) if path.is_file()]
    named = f"the licence {licence}" if licence and licence != "other" else "the original licence"
    return {"licence": f"{named} of its {of}", "licence_text": "\n\n".join(texts) or None}
