"""What a packaged model says of itself: its card, its metadata and its terms."""

import importlib.resources
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined

from monai_gen import __version__
from monai_gen.errors import UserError
from monai_gen.evaluation.page import written
from monai_gen.generation.contrasts import roles_of
from monai_gen.metrics.intervals import Estimate
from monai_gen.networks.latent_spaces import image_channels
from monai_gen.weights import ModelFolder
from monai_gen.weights.licences import Terms
from monai_gen.weights.safe_load import read_document

logger = logging.getLogger(__name__)

_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_BUNDLE_VERSION = "0.1.0"
_TASKS = {
    "inpainting": "Inserts or removes lesions in a scan, or extends it",
    "translation": "Translates a scan into another modality",
    "restoration": "Restores thin slices from a degraded scan",
    "reconstruction": "Reconstructs scans from short codes",
}


def read_report(model: ModelFolder, path: Path | None) -> dict[str, Any] | None:
    """The given report, or else the one beside the model. It must be about these very weights."""
    chosen = path or model.path.parent / "report.json"
    report = read_document(chosen) if chosen.exists() else None
    weights = {part: stored.sha256[:12] for part, stored in model.manifest.networks.items()}
    if isinstance(report, dict) and report.get("protocol", {}).get("model") == weights:
        return report
    fix = "Run evaluate.yaml with this model_dir, and pass its report.json as --report_file."
    if path is not None:
        raise UserError(f"{path} is not a report on the model in {model.path}. {fix}")
    logger.warning("There is no report on this model, so its card has no figures. %s", fix)
    return None


def _as_text(value: Any) -> str:
    """Names of labels and columns stay text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|])", r"\\\1", " ".join(str(value).split()))


def inert(value: Any) -> Any:
    """Metadata with a space wherever MONAI, which parses it with the config, would see an expression or a macro."""
    if isinstance(value, dict):
        return {key: inert(item) for key, item in value.items() if key != "_target_"}
    if isinstance(value, list):
        return [inert(item) for item in value]
    return re.sub(r"^(?=[$@%])|(?<=[@%])(?=#|::)", " ", value) if isinstance(value, str) else value


def _estimate(content: Mapping[str, Any] | None) -> str:
    return written(content and Estimate(**content) or None)


@dataclass(frozen=True)
class Description:
    model: ModelFolder
    name: str
    report: Mapping[str, Any] | None = None
    terms: Terms = Terms()
    authors: str | None = None
    data_source: str | None = None

    @property
    def task(self) -> str:
        manifest = self.model.manifest
        if roles := roles_of(manifest):
            targets, sources = (_as_text(", ".join(names)) for names in (roles.targets, roles.sources))
            return f"Draws {targets} from whichever of {sources} a case has"
        made = "images that follow a label map" if manifest.follows_masks else "images"
        return _TASKS.get(manifest.scan_task or "", f"Generates synthetic {manifest.spatial_dims}D {made}")

    def hub_header(self) -> str:
        header: dict[str, Any] = {"library_name": "monai", "tags": ["monai", "monai_gen", "medical", "synthetic-data"]}
        return f"---\n{yaml.safe_dump(header | self.terms.hub_fields())}---\n"

    def card(self) -> str:
        environment = Environment(
            undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
        )
        environment.filters |= {"text": _as_text, "estimate": _estimate}
        template = importlib.resources.files(__package__).joinpath("card.md").read_text("utf-8")
        manifest = self.model.manifest
        conditioners = [item.build() for item in manifest.all_conditioners]
        return environment.from_string(template).render(about=self, manifest=manifest, conditioners=conditioners)

    def metadata(self) -> dict[str, Any]:
        """``network_data_format`` is of a call of ``network_def``, which reconstructs a scan."""
        manifest = self.model.manifest
        autoencoder = manifest.networks["autoencoder"].architecture
        modalities = ", ".join(manifest.scans.modalities if manifest.scans else ())

        def volume(channels: int) -> dict[str, Any]:
            return {
                "type": "image",
                "format": "magnitude",
                "modality": modalities,
                "num_channels": channels,
                "spatial_shape": [f"{8 * autoencoder.stride}*n"] * manifest.spatial_dims,
                "dtype": "float32",
                "value_range": [0, 1],
                "is_patch_data": False,
                "channel_def": {str(index): "normalised intensity" for index in range(channels)},
            }

        channels = image_channels(autoencoder)
        measures = self.report["measures"] if self.report else {}
        return {
            "schema": _SCHEMA,
            "name": self.name,
            "version": _BUNDLE_VERSION,
            "changelog": {_BUNDLE_VERSION: "Initial version"},
            "monai_version": version("monai"),
            "pytorch_version": version("torch").partition("+")[0],
            "numpy_version": version("numpy"),
            "required_packages_version": {"monai_gen": __version__, "pytorch-ignite": version("pytorch-ignite")},
            "task": self.task,
            "description": f"{self.task}: {modalities}. Trained with monai_gen.",
            "authors": self.authors or "Not stated",
            "copyright": self.terms.summary,
            "data_source": self.data_source or "Not stated",
            "data_type": "nibabel",
            "label_classes": ", ".join(f"{label}: {name}" for label, name in manifest.labels.names.items()),
            "eval_metrics": {
                f"{name}/{key}": figure["value"]["value"]
                for name, measure in measures.items()
                for key, figure in measure["figures"].items()
                if figure["value"]
            },
            "intended_use": "Research. Not for diagnosis.",
            "network_data_format": {
                "inputs": {"image": volume(channels)},
                "outputs": {"pred": volume(autoencoder.encoder.arguments.get("out_channels", channels))},
            },
        }
