"""From a source to rows in one form: each with its scans under ``image`` and its labels under ``label``."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_gen.data.io.columns import cell_values, column_key, contrast_of, file_names, listed_path, organ_of
from monai_gen.data.io.folders import folder_rows, pattern_rows
from monai_gen.data.io.tables import (
    NESTED_SUFFIXES,
    TABLE_SUFFIXES,
    Row,
    clean_keys,
    csv_rows,
    read_table,
    without_blanks,
)
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

SECTIONS = ("training", "validation")


def read_rows(
    source: Path, root: Path, *, masks_only: bool, image_pattern: str | None, label_pattern: str | None
) -> tuple[dict[str, Any], list[Row]]:
    """The source's own description, and a row for each case."""
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist. Check the path.")
    if image_pattern or label_pattern:
        return _description(source), pattern_rows(source, image_pattern, label_pattern, masks_only)
    header, rows = _read_source(source, masks_only)
    rows = gathered(rows, root, "image", contrast_of)
    rows = gathered(rows, root, "label", organ_of)
    return header, [row for row in rows if not _is_comment(row, root)]


def cell(row: Row, key: str) -> Any:
    return next((value for heading, value in row.cells.items() if column_key(heading) == key), None)


def _header(source: Path) -> dict[str, Any]:
    content = read_table(source)
    try:
        return clean_keys(content) if isinstance(content, Mapping) else {"training": content}
    except UserError as error:
        raise UserError(f"{source} {error}") from error


def _description(folder: Path) -> dict[str, Any]:
    """What ``dataset.json`` says of a folder whose cases are found by patterns, such as the labels' names."""
    if not folder.is_dir():
        raise UserError(f"image_pattern and label_pattern are paths in a folder, but {folder} is a file. Unset them.")
    header = _header(folder / "dataset.json") if (folder / "dataset.json").is_file() else {}
    if header.get("validation"):
        raise UserError(f"{folder / 'dataset.json'} holds cases out, and patterns would lose that. Unset them.")
    if header.pop("training", None):
        logger.warning("The patterns replace the list of cases in %s.", folder / "dataset.json")
    return header


def _read_source(source: Path, masks_only: bool) -> tuple[dict[str, Any], list[Row]]:
    bare_key = "label" if masks_only else "image"
    if (source / "dataset.json").is_file():
        source = source / "dataset.json"
    if source.is_dir():
        return {}, folder_rows(source, masks_only=masks_only)
    if source.suffix.lower() not in TABLE_SUFFIXES:
        return {}, [Row(str(source), {bare_key: str(source)})]
    if source.suffix.lower() not in NESTED_SUFFIXES:
        return {}, csv_rows(source)
    header = _header(source)
    if "training" not in header and source.name == "dataset.json":
        return header, folder_rows(source.parent, masks_only=masks_only, numbered=True)
    rows: list[Row] = []
    for section in SECTIONS:
        if not isinstance(listed := header.get(section, [] if section == "validation" else None), list):
            raise UserError(f"{source} needs a list of cases, at its top level or under '{section}'.")
        for item in listed:
            cells = without_blanks(item) if isinstance(item, Mapping) else {bare_key: item}
            role = {"held_out": True} if section == "validation" else {}
            rows.append(Row(f"Entry {len(rows) + 1} of {source}", cells | role))
    return header, rows


def _exists(value: object, root: Path) -> bool:
    return isinstance(value, str) and "\0" not in value and os.path.exists(listed_path(value, root))


def _is_comment(row: Row, root: Path) -> bool:
    """A row that starts with ``#`` is a case if its first file exists, under the name as it is written."""
    if not row.commented:
        return False
    first = cell(row, "image") or cell(row, "label")
    if _exists(next(iter(first.values())) if isinstance(first, Mapping) else first, root):
        return False
    logger.warning("%s starts with # and names no file, so it is left out: %s", row.place, brief(row.cells.values()))
    return True


def gathered(rows: Sequence[Row], root: Path, key: str, name_of: Callable[[str], str | None]) -> list[Row]:
    """Where the list has no ``key``, the columns of files that ``name_of`` knows go there, as a table by name."""
    has_key = any(cell(row, key) is not None for row in rows)
    names = {heading: name_of(heading) for heading in dict.fromkeys(heading for row in rows for heading in row.cells)}
    columns = [
        heading
        for heading, name in names.items()
        if name is not None and any(_names_file(row.cells.get(heading), root) for row in rows)
    ]
    result = []
    for row in rows:
        own = [heading for heading in columns if heading in row.cells]
        # In a list with `image`, a row without one must not become a case by a column that the others leave out.
        if not own or (has_key and any(cell(other, key) and own[0] in other.cells for other in rows)):
            result.append(row)
            continue
        table = {names[heading]: row.cells[heading] for heading in own}
        is_unclear = len(table) < len(own) or ("" in table and len(own) > 1)
        fault = f"has its {key} in both {' and '.join(own)}. Remove or rename one." if is_unclear else None
        rest = {heading: value for heading, value in row.cells.items() if heading not in own}
        result.append(replace(row, cells=rest | {key: table.get("", table)}, fault=row.fault or fault))
    return result


def _names_file(value: object, root: Path) -> bool:
    return bool(file_names(value)) or any(_exists(own, root) for own in cell_values(value))
