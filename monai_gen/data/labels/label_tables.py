"""Tables of label ids and names, in the forms that tools write them."""

import csv
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nibabel as nib

from monai_gen.data.io.columns import column_key
from monai_gen.data.io.plain_nifti import lacks_extensions
from monai_gen.data.io.tables import DELIMITERS, NESTED_SUFFIXES, csv_rows, read_lines, read_table
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

# In order of preference. `label` can be either, so it counts as whichever the other columns leave.
_ID_KEYS = (
    "label_id",
    "label_value",
    "labelvalue",
    "label_index",
    "value",
    "label",
    "id",
    "idx",
    "index",
    "class_id",
    "class",
    "number",
)
_NAME_KEYS = ("name", "label_name", "class_name", "structure", "organ", "label", "class", "description")
_ITK_SNAP = re.compile(r'\s*(\d+)(?:\s+[\d.]+){6}\s+"(.*)"\s*')
# Slicer's and FreeSurfer's colour tables.
_COLOURS = re.compile(r"\s*(\d+)\s+(\S+)(?:\s+\d+){4}\s*")


def _id(value: object) -> int | None:
    found = re.fullmatch(r"([0-9]{1,9})([.,]0*)?", str(value).strip())
    return int(found[1]) if found else None


def _keys(headings: Sequence[str]) -> tuple[str, str] | None:
    """The headings of the id and of the name."""
    by_key = {column_key(heading): heading for heading in headings}
    name = next((key for key in _NAME_KEYS if key in by_key), None)
    number = next((key for key in _ID_KEYS if key in by_key and key != name), None)
    return (by_key[number], by_key[name]) if name and number else None


def _pairs(table: Any, source: Path | str) -> list[tuple[Any, Any]]:
    """(id, name) for each entry. An nnU-Net region has a list for its id."""
    if isinstance(table, list) and any(isinstance(item, Mapping) for item in table):
        return [_record(item, source) for item in table]
    if isinstance(table, list) and not any(isinstance(item, list) for item in table):
        if table and str(table[0]).strip().casefold() not in ("background", "bg", "clear label", "none", "air"):
            raise UserError(
                f"The labels of {source} are a list, which counts from 0, but '{table[0]}' is not the background. "
                f'Start it with "background", or give a table such as {{"1": "{table[0]}"}}.'
            )
        return list(enumerate(table))
    pairs = list(table.items()) if isinstance(table, Mapping) else table
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise UserError(f'The labels of {source} must be a table such as {{"1": "liver"}}.')
    if pairs and all(isinstance(value, Mapping) for _, value in pairs):
        return [_record({"name" if _id(key) is None else "id": key, **value}, source) for key, value in pairs]
    # A name may look like an id, so the whole table says which side is which.
    if all(_id(key) is not None and not isinstance(value, list) for key, value in pairs):
        return [(key, value) for key, value in pairs]
    if all(isinstance(value, list) or _id(value) is not None for _, value in pairs):
        return [(value, key) for key, value in pairs]
    return [(key, value) if _id(key) is not None else (value, key) for key, value in pairs]


def _record(item: object, source: Path | str) -> tuple[Any, Any]:
    if not isinstance(item, Mapping) or not (keys := _keys(list(item))):
        raise UserError(
            f'The labels of {source} have {item}. Give each an id and a name: {{"id": 1, "name": "liver"}}.'
        )
    return item[keys[0]], item[keys[1]]


def parse_label_names(table: Any, source: Path | str) -> dict[int, str]:
    """Read ``{id: name}`` as Decathlon writes it, ``{name: id}`` as nnU-Net and MAISI do, records, or a list of names.

    An nnU-Net region of one label names that label, unless it has a name of its own.
    """
    names: dict[int, str] = {}
    for number, text in _pairs(table, source):
        if isinstance(number, list):
            continue
        if (label := _id(number)) is None or text is None or isinstance(text, list | Mapping):
            raise UserError(f"The labels of {source} have '{number}: {text}', which is not a label's id with its name.")
        if names.setdefault(label, name := str(text).strip()) != name:
            raise UserError(f"The labels of {source} name {label} both '{names[label]}' and '{name}'. Keep one.")
    single = {ids[0]: name for name, ids in reversed(parse_regions(table, source).items()) if len(ids) == 1}
    return dict(sorted((single | names).items()))


def parse_regions(table: Any, source: Path | str) -> dict[str, tuple[int, ...]]:
    """nnU-Net's regions: names for unions of labels."""
    listed = {name: ids for name, ids in table.items() if isinstance(ids, list)} if isinstance(table, Mapping) else {}
    regions = {
        str(name).strip(): tuple(label for own in ids if (label := _id(own)) is not None)
        for name, ids in listed.items()
    }
    if faulty := [name for name, ids in listed.items() if not 0 < len(ids) == len(regions[str(name).strip()])]:
        raise UserError(f"The labels of {source} have the region(s) {brief(faulty)}, which must be lists of ids.")
    return regions


def read_label_names(setting: Mapping[Any, Any] | Path | None) -> dict[int, str]:
    """The ``label_names`` setting: a table, or a JSON, YAML, CSV, ITK-SNAP or colour table file."""
    if not isinstance(setting, Path):
        return parse_label_names(setting or {}, "label_names")
    if setting.suffix.lower() not in NESTED_SUFFIXES:
        return parse_label_names(_text_table(setting), setting)
    table = read_table(setting)
    inner = [own for key, own in table.items() if column_key(key) == "labels"] if isinstance(table, Mapping) else []
    return parse_label_names(inner[0] if inner and isinstance(inner[0], Mapping | list) else table, setting)


def _text_table(path: Path) -> list[Any]:
    lines = [line for line in read_lines(path) if line.strip(f" {DELIMITERS}") and not line.lstrip().startswith("#")]
    for form in (_ITK_SNAP, _COLOURS):
        if lines and all(found := [form.fullmatch(line) for line in lines]):
            return [{"id": match[1], "name": match[2]} for match in found if match]
    for mark in DELIMITERS:
        rows = [
            [cell for cell in row if cell.strip()] for row in csv.reader(lines, delimiter=mark, skipinitialspace=True)
        ]
        if len(rows) == len(lines) > 0 and all(len(row) == 2 and _id(row[0]) is not None for row in rows):
            return rows
    advice = "Add one with 'id' and 'name', or give an ITK-SNAP, JSON or YAML table."
    records = []
    for row in csv_rows(path, lambda cells: 3 * bool(_keys(cells)), advice):
        keys = _keys(list(row.cells))
        if row.commented and (row.fault or not keys or _id(row.cells[keys[0]]) is None):
            logger.warning("%s starts with # and has no id, so it is left out.", row.place)
        elif row.fault or not keys:
            raise UserError(f"{row.place} {row.fault or 'needs both an id and a name.'}")
        else:
            records.append(row.cells)
    return records


def embedded_label_names(path: Path) -> dict[int, str]:
    """The label table that TotalSegmentator writes into a NIfTI extension, or an empty one."""
    if not path.name.lower().endswith((".nii", ".nii.gz")) or lacks_extensions(path):
        return {}
    header: Any = nib.load(path).header
    for extension in header.extensions:
        try:
            table = ElementTree.fromstring(extension.content.rstrip(b"\0"))
            return {int(item.attrib["Key"]): (item.text or "").strip() for item in table.iter("Label")}
        except (ElementTree.ParseError, KeyError, ValueError):
            continue
    return {}
