"""Manifests of every released format, read as the current one.

Formats 2 and 3 only added fields to format 1. All three hold the training scans' hashes, and a row of organ sizes for
each case that trained a mask model. Format 4 has a count and a fitted distribution in their place.
"""

from pathlib import Path
from typing import Any

from pydantic import FiniteFloat

from monai_gen.errors import UserError
from monai_gen.utils.files import check_format_version
from monai_gen.weights.manifest import MODEL_FORMAT_VERSION, CaseHashes, Manifest
from monai_gen.weights.organ_sizes import SizeDistribution
from monai_gen.weights.safe_load import validated


def current_manifest(content: Any, source: Path) -> Manifest:
    """Check a stored manifest of any format. ``source`` is the file that errors name."""
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format_version(source, version, MODEL_FORMAT_VERSION)
    if is_outdated(content):
        content = _from_format_3(content, source)
    return validated(Manifest, content, source=source)


def is_outdated(content: dict[str, Any]) -> bool:
    return content["format_version"] < MODEL_FORMAT_VERSION


def embedded_cases(content: dict[str, Any], source: Path) -> CaseHashes | None:
    """The training scans' hashes that a manifest of formats 1 to 3 holds."""
    return validated(CaseHashes | None, content.get("training_cases"), source=source)


def _from_format_3(content: dict[str, Any], source: Path) -> dict[str, Any]:
    cases = embedded_cases(content, source)
    content = {key: value for key, value in content.items() if key != "training_cases"}
    if isinstance(masks := content.get("mask_model"), dict):
        content["mask_model"] = masks = dict(masks)
        rows = validated(list[list[FiniteFloat]], masks.pop("size_examples", []), source=source)
        if len({len(row) for row in rows}) > 1:
            raise UserError(f"{source} is not valid: the rows of mask_model.size_examples differ in length.")
        masks["sizes"] = SizeDistribution.fit(rows) if rows else None
    return content | {"format_version": 4, "num_training_scans": cases.num_scans if cases else 0}
