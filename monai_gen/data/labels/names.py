"""Label tables, and labels named by id or by name."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nibabel as nib

from monai_gen.data.io.tables import clean_keys, read_table
from monai_gen.errors import UserError, brief, suggestion

_SPELLINGS = {"tumour": "tumor", "oesophagus": "esophagus", "vena": "vein", "urinary": "", "and": "", "of": ""}


def name_key(name: str) -> tuple[str, ...]:
    """What two names share if they differ only in letter case, separators, word order or a common spelling."""
    words = (_SPELLINGS.get(word, word) for word in re.findall(r"[^\W_]+", name.casefold()))
    return tuple(sorted(word for word in words if word))


def parse_label_names(table: Any, source: Path | str) -> dict[int, str]:
    """Read ``{id: name}`` as Decathlon writes it, ``{name: id}`` as nnU-Net and MAISI do, or a list of names."""
    if isinstance(table, list):
        table = dict(enumerate(table))
    if not isinstance(table, Mapping):
        raise UserError(f'The labels of {source} must be a table such as {{"1": "liver"}}.')
    names: dict[int, str] = {}
    for key, value in table.items():
        if isinstance(value, list):
            continue  # An nnU-Net region is a union of labels, with no id of its own.
        ids = [re.fullmatch(r"(\d+)(\.0*)?", str(item).strip()) for item in (key, value)]
        number = ids[0] or ids[1]
        if number is None:
            raise UserError(f"The labels of {source} have '{key}: {value}', where neither side is a label's id.")
        label, name = int(number[1]), str(value if ids[0] else key).strip()
        if names.setdefault(label, name) != name:
            raise UserError(f"The labels of {source} name {label} both '{names[label]}' and '{name}'. Keep one.")
    return dict(sorted(names.items()))


def read_label_names(setting: Mapping[Any, Any] | Path | None) -> dict[int, str]:
    """The ``label_names`` setting: a table, or a JSON or YAML file with one at its top or under ``labels``."""
    if not isinstance(setting, Path):
        return parse_label_names(setting or {}, "label_names")
    table = read_table(setting)
    return parse_label_names(clean_keys(table).get("labels", table) if isinstance(table, Mapping) else table, setting)


def embedded_label_names(path: Path) -> dict[int, str]:
    """The label table that TotalSegmentator writes into a NIfTI extension, or an empty one."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        return {}
    header: Any = nib.load(path).header
    for extension in header.extensions:
        try:
            table = ElementTree.fromstring(extension.content.rstrip(b"\0"))
            return {int(item.attrib["Key"]): (item.text or "").strip() for item in table.iter("Label")}
        except (ElementTree.ParseError, KeyError, ValueError):
            continue
    return {}


def label_ids(labels: Iterable[int | str], names: Mapping[int, str], *, setting: str) -> list[int]:
    """The ids of labels given by id or by name. ``setting`` is named in the error for an unknown one."""
    by_name = {name_key(name): label for label, name in names.items()}
    ids = []
    for label in labels:
        if isinstance(label, int) or label.strip().isdigit():
            ids.append(int(label))
        elif name_key(label) in by_name:
            ids.append(by_name[name_key(label)])
        else:
            raise UserError(
                f"{setting} has '{label}', which is no label's name.{suggestion(label, names.values())} "
                f"Known names: {brief(names.values()) or 'none; give ids, or set label_names'}."
            )
    return ids


def describe_labels(labels: Iterable[int], names: Mapping[int, str]) -> str:
    return brief(f"{label} ({names[label]})" if label in names else label for label in sorted(labels))
