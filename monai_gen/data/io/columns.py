"""What a data list's column holds, by its heading, and which file a cell names."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_gen.data.io.listing import volume_stem
from monai_gen.errors import UserError
from monai_gen.utils.modalities import modality_name

FILE_COLUMNS = ("source_image", "lesion_mask")
LABEL_WORDS = "labels?|masks?|segs?|segmentations?|rtstruct|structures|contours"
_KEY_SPELLINGS = {"images": "image", "image_path": "image", "mask": "label", "label_path": "label"}


def column_key(key: object) -> str:
    name = re.sub(r"[\s-]+", "_", str(key).strip().lower())
    return _KEY_SPELLINGS.get(name, name)


def known_modality(text: str) -> str | None:
    try:
        return modality_name(text)
    except UserError:
        return None


def _beside(words: str, heading: str) -> str | None:
    """What stands before or after one of ``words`` in a heading."""
    found = re.fullmatch(rf"(?:{words})(?:[\s_:.-]+|(?=\d))(.+)|(.+?)[\s_:.](?:{words})", heading, re.I | re.S)
    return found and (found[1] or found[2])


def _bare(heading: str) -> str:
    return re.sub(r"[\s_-]+(path|file|filename)$", "", heading.strip(), flags=re.I)


def organ_of(heading: str) -> str | None:
    """``liver`` for ``label_liver`` or ``liver mask``, and an empty name for ``seg``. None if it is no label's."""
    if column_key(heading) in FILE_COLUMNS:
        return None
    return "" if re.fullmatch(LABEL_WORDS, _bare(heading), re.I) else _beside(LABEL_WORDS, _bare(heading))


def contrast_of(heading: str) -> str | None:
    """``T1`` for ``T1``, ``image_T1`` or ``T1 path``. None if it is no scan's."""
    if column_key(heading) in (*FILE_COLUMNS, "image") or organ_of(heading) is not None:
        return None
    return _beside("image|img|channel", _bare(heading)) or (_bare(heading) if known_modality(_bare(heading)) else None)


def cell_values(cell: Any) -> list[Any]:
    """The entries of a cell that is a list or a table, or else the cell itself."""
    return list(cell.values()) if isinstance(cell, Mapping) else cell if isinstance(cell, list) else [cell]


def file_names(value: object) -> list[str]:
    """The texts in a cell, or anywhere in a section, that end as a volume's file does."""
    if isinstance(value, dict | list):
        return [name for item in cell_values(value) for name in file_names(item)]
    return [value] if isinstance(value, str) and volume_stem(path := Path(value.strip())) != path.name else []


def absolute(path: Path | str) -> Path:
    """The path without ``..``, which leads out of a link's target as it does for the system. Other links stay."""
    result = (path if isinstance(path, Path) else Path(path)).absolute()
    if ".." not in (parts := result.parts):
        return result
    for part in parts:
        result = result / part if part != ".." else (result.resolve() if os.path.islink(result) else result).parent
    return result


def listed_path(value: object, root: Path) -> Path:
    """The file that a cell names: as it is written if that exists, and else with ``~`` and backslashes read."""
    if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
        raise UserError(f"has {value!r} where a file's path belongs.")
    text, meant = str(value), os.path.expanduser(str(value).replace("\\", "/"))
    return absolute(root / (text if text == meant or os.path.exists(root / text) else meant))
