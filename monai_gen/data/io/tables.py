"""JSON, YAML and CSV files as people and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from monai_gen.errors import UserError

TABLE_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".tsv", ".txt")
_KEY_SPELLINGS = {"images": "image", "image_path": "image", "mask": "label", "label_path": "label"}


def clean_keys(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Lower-case keys and trimmed text, without empty values."""
    values = {column_key(key): value.strip() if isinstance(value, str) else value for key, value in row.items()}
    return {key: value for key, value in values.items() if key and value is not None and value != ""}


def column_key(key: object) -> str:
    name = re.sub(r"[\s-]+", "_", str(key).strip().lower())
    return _KEY_SPELLINGS.get(name, name)


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def read_table(path: Path) -> Any:
    """The content of a JSON or YAML file, or the rows of a CSV file as dictionaries."""
    text, suffix = read_text(path), path.suffix.lower()
    try:
        if suffix == ".json":
            return json.loads(text)
        if suffix in (".yaml", ".yml"):
            return yaml.safe_load(text)
        return _csv_rows(text, path)
    except (json.JSONDecodeError, yaml.YAMLError, csv.Error) as error:
        raise UserError(f"{path} is not valid {suffix[1:].upper()}: {' '.join(str(error).split())}") from error


def _csv_rows(text: str, path: Path) -> list[dict[str, Any]]:
    # The header is the first line that has a path column. It tells the delimiter, and what is above it is a title.
    lines = text.split("\n")
    for number, line in enumerate(lines):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in ",;\t|"}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        header = [column_key(cell) for cell in splits[delimiter]]
        if {"image", "label"} & set(header):
            body = io.StringIO("\n".join(lines[number + 1 :]))
            break
    else:
        raise UserError(f"{path} has no header row. Add one with an 'image' column, and 'label' if there are labels.")
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise UserError(f"{path} has two columns for '{repeated.pop()}'. Remove or rename one.")
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    rows = []
    for cells in reader:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{path}, line {number + 1 + reader.line_num}, has more cells than the header. "
                f"Quote any value that contains '{delimiter}'."
            )
        if not cells or cells[0].startswith("#") or [column_key(cell) for cell in cells] == header:
            continue
        if row := clean_keys(dict(zip(header, cells, strict=False))):
            rows.append(row)
    return rows
