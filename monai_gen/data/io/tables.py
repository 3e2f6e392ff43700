"""JSON, YAML and CSV files as people and spreadsheets save them."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import chardetng_py
import webencodings
import yaml

from monai_gen.data.io.columns import column_key, contrast_of, file_names, organ_of
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

NESTED_SUFFIXES = (".json", ".yaml", ".yml")
TABLE_SUFFIXES = (*NESTED_SUFFIXES, ".csv", ".tsv", ".txt")
DELIMITERS = ",;\t|"
_MOST_VALUES = 2_000_000
_ADVICE = "Add one with an 'image' column, and 'label' if there are labels."


@dataclass(frozen=True)
class Row:
    """``cells`` has the headings as they are written, and ``place`` names the row in messages.

    A row that is ``commented`` starts with ``#``. ``fault`` continues a sentence that starts with ``place``.
    A row ``from_folder`` has its files in no order that the user chose.
    """

    place: str
    cells: dict[str, Any]
    commented: bool = False
    fault: str | None = None
    from_folder: bool = False


def without_blanks(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Trimmed keys and text, without empty values."""
    pairs = ((str(key).strip(), value.strip() if isinstance(value, str) else value) for key, value in row.items())
    return {key: value for key, value in pairs if key and value is not None and value != ""}


def clean_keys(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Lower-case keys and trimmed text, without empty values."""
    cleaned: dict[str, Any] = {}
    for key, value in row.items():
        for kept in without_blanks({key: value}).values():
            if cleaned.setdefault(column_key(key), kept) not in (kept,):
                raise UserError(f"has two values for '{column_key(key)}'. Remove or rename one.")
    return cleaned


def read_text(path: Path) -> str:
    content = path.read_bytes()
    # A Western domain makes the library keep to cp1252 unless another script is plain to see.
    return webencodings.decode(content, chardetng_py.detect(content, allow_utf8=True, tld=b"fr"))[0]


def read_lines(path: Path) -> list[str]:
    """The lines of a text file, whichever system ended them."""
    try:
        return re.split(r"\r\n?|\n", read_text(path).rstrip("\x1a"))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except LookupError as error:
        raise UserError(f"{path} is in an encoding that is not read. Save it as UTF-8.") from error


def read_table(path: Path) -> Any:
    """The content of a JSON or YAML file."""
    text = "\n".join(read_lines(path))
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=partial(_unique, source=path))
        return yaml.load(text, partial(_TextLoader, source=path))  # type: ignore[arg-type]
    except (json.JSONDecodeError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid {path.suffix[1:].upper()}: {' '.join(str(error).split())}") from error


def _unique(pairs: Iterable[tuple[Any, Any]], source: Path) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) not in (value,):
            raise UserError(f"{source} has the key '{key}' twice in one place, with different values. Keep one.")
    return mapping


class _TextLoader(yaml.SafeLoader):
    """Keeps ``no``, ``007``, ``1.10``, ``12:30`` and dates as they are written, and refuses a repeated key."""

    def __init__(self, stream: str, source: Path) -> None:
        super().__init__(stream)
        self.source = source

    def construct_document(self, node: Any) -> Any:
        @cache
        def count(own: yaml.Node) -> int:
            if isinstance(own, yaml.ScalarNode):
                return 1
            return 1 + sum(map(count, chain(*own.value) if isinstance(own, yaml.MappingNode) else own.value))

        if count(node) > _MOST_VALUES:
            raise UserError(f"{self.source} has over {_MOST_VALUES:,} values. Check its YAML anchors and aliases.")
        return super().construct_document(node)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind not in ("bool", "int", "float", "timestamp", "value") or not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        if kind == "bool" and node.value.lower() in ("true", "false"):
            return node.value.lower() == "true"
        if kind in ("int", "float") and re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d+)?", node.value):
            return number if str(number := json.loads(node.value)) == node.value else node.value
        return node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        own = [pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode) and "merge" not in pair[0].tag]
        _unique(((key.value, self.construct_object(value, deep=True)) for key, value in own), self.source)
        return super().construct_mapping(node, deep)


def rate_list_header(cells: Sequence[str]) -> float:
    """How surely a line is a data list's header: 0 if it is not, and 3 beyond doubt."""
    plain = any(column_key(cell) in ("image", "label") for cell in cells)
    names = [column_key(cell).removeprefix("source_") for cell in cells]
    others = sum(contrast_of(name) is not None or organ_of(name) is not None for name in names)
    if len(cells) > 1 and (plain or others > 1):
        return 3
    return 2 * plain or bool(others)


def csv_rows(
    path: Path, rate_header: Callable[[Sequence[str]], float] = rate_list_header, advice: str = _ADVICE
) -> list[Row]:
    """Every row below the line that ``rate_header`` rates highest. That line also tells the delimiter."""
    lines = [line + "\n" for line in (*read_lines(path), "")]
    try:
        if not (found := _find_header(lines, path, rate_header)):
            raise UserError(f"{path} has no header row. {advice}")
        start, delimiter = found
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        header = _headings(next(reader))
        keys = [column_key(cell) for cell in header]
        if repeated := {name for name in keys if name and keys.count(name) > 1}:
            raise UserError(f"{path} has two columns for '{repeated.pop()}'. Remove or rename one.")
        rows, unnamed, first = [], set[int](), start + reader.line_num
        for cells in reader:
            place, own = f"{path}, line {first + 1},", lines[first : start + reader.line_num]
            first += len(own)
            _check_quotes(own, delimiter, len(header), place)
            if any(map(str.strip, cells)) and [column_key(cell) for cell in cells] != keys:
                unnamed |= {n for n, pair in enumerate(zip(header, cells, strict=False), 1) if _is_unnamed(*pair)}
                fault = f"has more cells than the header. Quote any value that contains '{delimiter}'."
                values = without_blanks(dict(zip(header, cells, strict=False)))
                commented, is_long = cells[0].startswith("#"), any(map(str.strip, cells[len(header) :]))
                rows += [Row(place, values, commented, fault if is_long else None)] * bool(values or is_long)
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}. Look for a quote that is not closed.") from error
    if titles := [line.strip() for line in lines[:start] if not re.fullmatch(r'(sep=.)?[\s,;|"]*', line)]:
        logger.warning("%s has lines above its header, which are left out: %s", path, brief(map(repr, titles)))
    if unnamed:
        logger.warning("%s has no heading for the column(s) %s, which are left out.", path, brief(sorted(unnamed)))
    return rows


def _is_unnamed(heading: str, cell: str) -> bool:
    return bool(cell.strip()) and not heading


def _headings(cells: Sequence[str]) -> list[str]:
    """NumPy and others write the header as a comment."""
    return [re.sub(r"^#\s*(?=\w)", "", cell.strip()) if not n else cell.strip() for n, cell in enumerate(cells)]


def _find_header(lines: Sequence[str], path: Path, rate: Callable[[Sequence[str]], float]) -> tuple[int, str] | None:
    best, found = (0.0, 0), None
    for number, line in enumerate(lines):
        for mark in sorted(DELIMITERS, key=lambda mark: mark != "\t" or path.suffix.lower() != ".tsv"):
            cells = next(csv.reader(lines[number : number + 20], delimiter=mark, skipinitialspace=True), [])
            rating = rate([cell for cell in _headings(cells) if cell]) * (0.9 if line.startswith("#") else 1)
            if rating > best[0] or (found and found[0] == number and (rating, len(cells)) > best):
                best, found = (rating, len(cells)), (number, mark)
        if best[0] >= 3 or (found and found[0] < number and file_names(re.split(f'[{DELIMITERS}"]', line))):
            break
    return found


def _check_quotes(lines: Sequence[str], delimiter: str, width: int, place: str) -> None:
    """A cell may have several lines, but not such as a stray quote has taken from the rows below."""
    if len(lines) == 1:
        return
    try:
        list(
            csv.reader(
                (line.rstrip() + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
            )
        )
        # The last line goes on with the row's own cells, so only its part inside the quotes counts.
        inside = [*lines[1:-1], lines[-1].replace('""', "").partition('"')[0]]
        parts = [line.split(delimiter) for line in inside]
        if not any(len(cells) >= min(width, 2) and any(map(_is_path, cells)) for cells in parts):
            return
    except csv.Error:
        pass
    raise UserError(f'{place} opens a quote that takes in the lines below it. Close it, or write a quote as "".')


def _is_path(cell: str) -> bool:
    return bool(file_names(cell) or re.fullmatch(r"[\w.:-]*([/\\][\w.-]{2,})+/?", cell.strip()))
