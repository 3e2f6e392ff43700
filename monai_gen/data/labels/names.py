"""Labels named by id or by name."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache

from monai_gen.errors import UserError, brief, suggestion

_SPELLINGS = {"tumour": "tumor", "oesophagus": "esophagus", "vena": "vein", "urinary": "", "and": "", "of": ""}
_MINUS = re.compile(r"(?<=[^\W_])[-–](?![^\W_])|(?<![^\W_])[-–](?=\d)|(?<=\()-(?=\))")
_WORD = re.compile(r"""[^\s_\-–—.,;:/\\|()\[\]{}'"’&]+""")


def name_key(name: str) -> tuple[str, ...]:
    """What two names share if they differ only in letter case, separators, word order or a common spelling.

    Signs count, as in ``HER2-`` and ``<3mm``, and so does the order of words where there are several numbers.
    """
    text = unicodedata.normalize("NFKC", name).casefold().replace("≥", ">=").replace("≤", "<=")
    text = _MINUS.sub("−", text)
    words = [_SPELLINGS.get(word, word) for word in _WORD.findall(text)]
    words = [word for word in words if word] or text.split()
    return tuple(words if sum(bool(re.search(r"\d", word)) for word in words) > 1 else sorted(words))


def ids_named(name: str, names: Mapping[int, str]) -> list[int]:
    """The labels of exactly this name; else those that differ in letter case; else those that share its key."""
    for form in (str, str.casefold, _cached_key):
        wanted = form(name.strip())
        if found := [label for label, own in names.items() if form(own.strip()) == wanted]:
            return found
    return []


_cached_key = lru_cache(4096)(name_key)


def find_label(name: str, names: Mapping[int, str], *, owner: object) -> int | None:
    """The one label of this name, if there is any. ``owner`` is the file or setting that has the name."""
    if len(found := ids_named(name, names)) > 1:
        raise UserError(
            f"{owner} has '{name}', which could be any of {describe_labels(found, names)}. Give its exact name or id."
        )
    return next(iter(found), None)


def label_ids(labels: Iterable[int | str], names: Mapping[int, str], *, setting: str) -> list[int]:
    """The ids of labels given by id or by name. ``setting`` is named in the error for an unknown one."""
    ids = []
    for label in labels:
        if isinstance(label, int) or (label.strip().isdecimal() and label.strip() not in names.values()):
            ids.append(int(label))
        elif (found := find_label(label, names, owner=setting)) is not None:
            ids.append(found)
        else:
            raise UserError(
                f"{setting} has '{label}', which is no label's name.{suggestion(label, names.values())} "
                f"Known names: {brief(names.values()) or 'none; give ids, or set label_names'}."
            )
    return ids


def describe_labels(labels: Iterable[int], names: Mapping[int, str]) -> str:
    return brief(f"{label} ({names[label]})" if label in names else label for label in sorted(labels))


def ignore_label(names: Mapping[int, str]) -> int | None:
    """nnU-Net's ``ignore``: voxels that nobody annotated, which are no tissue."""
    return next((label for label, name in names.items() if name.casefold() == "ignore"), None)
