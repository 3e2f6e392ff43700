"""``image_pattern`` and ``label_pattern``: paths that say where a folder keeps its scans and labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.io.columns import cell_values
from monai_gen.data.io.dicom.files import contour_kind, folders_below, is_dicom_file, visible
from monai_gen.data.io.listing import is_dicom_folder, is_volume_file, list_volumes
from monai_gen.errors import UserError, brief, raise_problems

Cells = dict[str, Any]

_WILDCARD = re.compile(r"(\{[^{}/]*\}|\*+)")
_MAX_WILDCARDS = 16


def files_of(rows: Sequence[Cells], *columns: str) -> list[Path]:
    """The paths in these columns, whose cells may be lists or tables."""
    return [Path(value) for row in rows for column in columns for value in cell_values(row.get(column, []))]


@dataclass(frozen=True)
class Match:
    """A ``path`` that fits a pattern, with the placeholders' ``values``. ``free`` counts the characters left open."""

    path: Path
    values: dict[str, str]
    free: int

    def key(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.values.get(name, "") for name in names)


class Pattern:
    """A path in which each placeholder or ``*`` stands for part of one name. ``role`` is ``image`` or ``label``."""

    def __init__(self, text: str, role: str) -> None:
        self.text, self.setting = text, f"{role}_pattern"
        self.part = "contrast" if role == "image" else "label"
        path = re.sub(r"^(\./)+|/+$", "", str(text).strip().replace("\\", "/"))
        self.pieces = [piece for piece in _WILDCARD.split(path) if piece]
        self.names = {piece[1:-1] for piece in self.pieces if _WILDCARD.fullmatch(piece) and piece[0] == "{"}
        if unknown := self.names - {"patient", "case", self.part}:
            raise UserError(
                f"{self.setting} has {{{min(unknown)}}}. It may have {{patient}}, {{case}}, {{{self.part}}} and *."
            )
        if re.match(r"/|~|[A-Za-z]:/", path) or ".." in path.split("/"):
            raise UserError(f"{self.setting} is '{text}'. Give a path that starts inside the folder of the data.")
        if "**" in path:
            raise UserError(f"{self.setting} has **. Write */ for each level of folders.")
        if len(_WILDCARD.findall(path)) > _MAX_WILDCARDS:
            raise UserError(f"{self.setting} has over {_MAX_WILDCARDS} placeholders and stars. Use fewer.")
        self._outline = re.compile("[^/]*".join(map(re.escape, _WILDCARD.split(path)[::2])))

    def fits(self, relative: str) -> list[tuple[dict[str, str], int]]:
        """A ``Match``'s values for each way in which a path fits. The first gives earlier placeholders the most."""
        return list(_fits(self.pieces, relative, {})) if self._outline.fullmatch(relative) else []


def _fits(pieces: Sequence[str], text: str, values: dict[str, str]) -> Iterator[tuple[dict[str, str], int]]:
    if not pieces:
        if not text:
            yield values, 0
        return
    piece, rest = pieces[0], pieces[1:]
    fixed = values.get(piece[1:-1]) if piece[0] == "{" and piece[-1] == "}" else None if piece == "*" else piece
    if fixed is not None:
        if text.startswith(fixed):
            yield from _fits(rest, text[len(fixed) :], values)
        return
    for length in range(len(text.partition("/")[0]), -1 if piece == "*" else 0, -1):
        taken = values if piece == "*" else values | {piece[1:-1]: text[:length]}
        yield from ((found, free + length) for found, free in _fits(rest, text[length:], taken))


class FolderTree:
    """Everything visible below a folder, listed once, so that many patterns can be tried on it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        below = (path for inner in folders_below(folder) for path in visible(inner))
        self.paths = {path: path.relative_to(folder).as_posix() for path in below}
        self.as_scan, self.as_label = cache(self._as_scan), cache(self._as_label)
        self._is_series = cache(is_dicom_folder)
        self.matches: dict[tuple[str, str], dict[Path, list[Match]]] = {}

    def only(self, paths: Sequence[Path]) -> "FolderTree":
        """The same tree with fewer paths."""
        smaller = copy(self)
        smaller.paths, smaller.matches = {path: self.paths[path] for path in paths}, {}
        return smaller

    def _as_scan(self, path: Path) -> Path | None:
        """The scan that a path stands for, if any. A DICOM slice stands for its series."""
        if path.is_dir():
            return path if self._is_series(path) or [*map(Path.is_dir, list_volumes(path))] == [True] else None
        if is_volume_file(path) or is_bitmap(path):
            return path
        if not is_dicom_file(path) or contour_kind(path):
            return None
        return path.parent if self._is_series(path.parent) else path

    def _as_label(self, path: Path) -> Path | None:
        return path if path.is_dir() or contour_kind(path) else self.as_scan(path)

    def _found(self, pattern: Pattern) -> dict[Path, list[Match]]:
        if (key := (pattern.setting, pattern.text)) not in self.matches:
            found = self.matches[key] = {}
            stands_for = self.as_scan if pattern.part == "contrast" else self.as_label
            for path, relative in self.paths.items():
                if (fits := pattern.fits(relative)) and (own := stands_for(path)):
                    found.setdefault(own, [Match(own, *fit) for fit in fits])
        if not self.matches[key]:
            raise UserError(f"{pattern.setting} is '{pattern.text}', which fits no volume in {self.folder}.")
        return self.matches[key]

    def rows(self, image: Pattern | None, label: Pattern | None) -> list[Cells]:
        """A row for each scan, with the label that has its ``{patient}`` and ``{case}``. Without scans, each label."""
        scans = {path: matches[0] for path, matches in self._found(image).items()} if image else {}
        labels = self._found(label) if label else {}
        if image is None:
            assert label is not None
            return [row for _, row in _cases([matches[0] for matches in labels.values()], label, "label", False)]
        if label is None:
            return [row for _, row in _cases(list(scans.values()), image, "image", False)]
        shared = [name for name in ("patient", "case") if name in label.names]
        if missing := set(shared) - image.names:
            raise UserError(f"label_pattern has {{{min(missing)}}}, so image_pattern needs it too.")
        paired = _take_labels(scans, labels, shared)
        if not paired:
            raise UserError(
                f"No file that fits label_pattern, such as {self.paths.get(min(labels))}, has the {{patient}} and "
                "{case} of a scan that fits image_pattern."
            )
        by_key = {match.key(shared): row for match, row in _cases(paired, label, "label", True)}
        cases = _cases(list(scans.values()), image, "image", True)
        counts = Counter(match.key(shared) for match, _ in cases if match.key(shared) in by_key)
        if (
            (lacking := image.names - label.names - {"contrast"})
            and "patient" not in shared
            and counts.total() > len(counts)
        ):
            raise UserError(f"Several cases would share a label. Put {{{max(lacking)}}} into label_pattern too.")
        return [row | by_key.get(match.key(shared), {}) for match, row in cases]


def _take_labels(scans: dict[Path, Match], labels: dict[Path, list[Match]], shared: Sequence[str]) -> list[Match]:
    """The labels that have a scan. A file that fits both patterns goes to the closer one, and may leave ``scans``."""
    counts, taken = Counter(match.key(shared) for match in scans.values()), []
    # Short names come first, so that p1_liver is known as a label before p1_liver_cyst looks for its scan.
    for path in sorted(labels, key=lambda path: (len(path.name), path)):
        own = scans.get(path)
        with_scan = (m for m in labels[path] if counts[m.key(shared)] > bool(own and own.key(shared) == m.key(shared)))
        if (match := next(with_scan, None)) is None or (own and own.free < match.free):
            continue
        if own and own.free == match.free:
            raise UserError(f"{path} fits image_pattern and label_pattern equally well. Spell out more of one.")
        if own:
            counts[scans.pop(path).key(shared)] -= 1
        taken.append(match)
    return sorted(taken, key=lambda match: match.path)


def _cases(matches: Sequence[Match], pattern: Pattern, column: str, is_paired: bool) -> list[tuple[Match, Cells]]:
    """The files of each case as a row, with one of its matches."""
    # Where nothing has to be paired or gathered, a * may tell cases apart.
    each_alone = not is_paired and pattern.part not in pattern.names
    groups = defaultdict[object, list[Match]](list)
    for match in matches:
        groups[match.path if each_alone else match.key(("patient", "case"))].append(match)
    cases, clashes = [], []
    for own in groups.values():
        files = {match.values.get(pattern.part, ""): str(match.path) for match in own}
        value: Any = files.get("", files)
        if len(files) < len(own):
            if not all(contour_kind(match.path) for match in own):
                clashes.append(brief((match.path for match in own), 4))
            value = [str(match.path) for match in own]
        patient = {"patient": own[0].values["patient"]} if "patient" in pattern.names else {}
        cases.append((own[0], {column: value} | patient))
    raise_problems(
        f"{pattern.setting} fits several files as one. Tell them apart by {{case}} or {{{pattern.part}}}:", clashes[:5]
    )
    return cases
