"""A case as a set of named contrasts, of which some may be missing. Translation reads its data in this way."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_gen.data.io.columns import cell_values, column_key, known_modality, listed_path, organ_of
from monai_gen.data.io.contrasts import (
    Contrast,
    ContrastReader,
    distinct_files,
    implied_modality,
    may_have_channels,
    numbered_files,
)
from monai_gen.data.io.formats import read_image, read_volume
from monai_gen.data.io.listing import volume_stem
from monai_gen.data.io.rows import cell, gathered
from monai_gen.data.io.tables import Row
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief

_READERS = 4


def contrast_key(name: str) -> str:
    """The same for all spellings of a contrast, such as ``T1ce`` and ``t1_gd``."""
    return known_modality(name) or "_".join(re.findall(r"[^\W_]+", name.casefold())) or name


def is_unnamed(contrast: Contrast) -> bool:
    """Whether it is known only by its place in its row."""
    return bool(re.fullmatch(r"image|channel \d+|source( \d+)?", contrast.name))


def split_contrast(path: Path, names: Sequence[str] | None = None) -> tuple[Path, str | None]:
    """The path without the contrast that ends its name, and that contrast: one of ``names``, or else any modality."""
    stem, keys = volume_stem(path), {contrast_key(name): name for name in names or ()}
    for word in re.finditer(r"[^\W_]+", stem):
        ending, rest = stem[word.start() :], stem[: word.start()].rstrip("_-. ")
        if name := (known_modality(ending) and ending) if names is None else keys.get(contrast_key(ending)):
            return path.parent / (rest and rest + path.name[len(stem) :]), name
    return path, None


def read_contrasts(contrasts: Sequence[Contrast]) -> list[Volume]:
    """Each on its own grid and in its own units. A file that holds several of them is read once."""
    scans: dict[Contrast, Volume] = {}
    for path in dict.fromkeys(own.file for own in contrasts):
        within = [own for own in contrasts if own.path == path]
        whole = read_image(path, [own.index for own in within if own.index is not None] or None)
        scans |= {own: Volume(values[None], whole.affine) for own, values in zip(within, whole.array, strict=True)}
    return [scans[own] for own in contrasts]


def _source_of(heading: str) -> str | None:
    """``t1`` for ``source_t1`` or ``source_image_t1``, and ``source`` for ``source`` or ``source_image``."""
    found = re.fullmatch(r"source(?:_image)?s?_?(.*?)(?:_?(?:image|path|file))?", column_key(heading))
    if not found or organ_of(heading) is not None:
        return None
    return f"source {found[1]}" if found[1].isdecimal() else found[1] or "source"


def _with_cell(row: Row, key: str, heading: str) -> Row:
    """The row with the cell of ``key`` under another heading."""
    return replace(row, cells={heading if column_key(own) == key else own: value for own, value in row.cells.items()})


def with_contrasts_gathered(rows: Sequence[Row], root: Path) -> list[Row]:
    """The rows with all sources under ``source_image``, and one row for a folder's ``p1_t1`` and ``p1_t2``."""
    # Under its own heading, source_image would keep the other source columns from joining it.
    rows = [_with_cell(row, "source_image", "source_file") for row in rows]
    rows = gathered(rows, root, "source_image", _source_of)
    groups = defaultdict[object, list[tuple[str | None, Row]]](list)
    for place, row in enumerate(rows):
        is_loose = row.from_folder and isinstance(row.cells.get("image"), str) and "label" not in row.cells
        rest, name = split_contrast(Path(row.cells["image"])) if is_loose else (None, None)
        groups[rest if name else place].append((name, row))
    if len(groups) == len(rows) or any(len(dict(group)) < len(group) for group in groups.values()):
        return rows
    return [
        replace(first, cells=first.cells | {"image": {key: row.cells["image"] for key, row in group}})
        if name
        else first
        for group in groups.values()
        for name, first in group[:1]
    ]


def _unwrapped(source: object) -> object:
    """A source column without a name may hold one file, a list or a table."""
    return source["source"] if isinstance(source, Mapping) and list(source) == ["source"] else source


def _filled_channels(path: Path) -> list[bool] | UserError:
    """Which channels of a file are not blank. A file that can be seen to have just one is not read."""
    try:
        return [bool(x.min() != x.max()) for x in read_volume(path).array] if may_have_channels(path) else [True]
    except UserError as error:
        return error


class _ReaderWithGaps(ContrastReader):
    """Gives a row's contrasts one by one. A null, an absent column and a blank channel each have no ``path``."""

    def __init__(self, images: Sequence[object], *arguments: Any) -> None:
        super().__init__(images, *arguments)
        lists = [[value for value in own if value] for own in images if isinstance(own, list)]
        names = [[split_contrast(Path(str(value)))[1] for value in own] for own in lists]
        are_told_apart = all(len(set(own) - {None}) == len(own) for own in names)
        self.by_stems = are_told_apart and any(len(own) > 1 for own in names)
        alone = [own for own in images if not isinstance(own, Mapping) and len(cell_values(own)) == 1]
        files = [file for own in alone for file in self.all_files(own)[:1]]
        with ThreadPoolExecutor(_READERS) as readers:
            self._filled = dict(zip(files, readers.map(_filled_channels, files), strict=True))

    def contrasts(self, image: object) -> list[Contrast]:
        """Those that the ``channels`` setting chooses, in the row's own order."""
        contrasts = self._separate(image)
        return [contrasts[index] for index in sorted(self._indices(contrasts))]

    def with_modalities(self, image: object, stated: object) -> list[Contrast]:
        return self._with_modalities(self.contrasts(image), stated)

    def _separate(self, image: object) -> list[Contrast]:
        if isinstance(image, Mapping):
            contrasts, is_one_file = self._contrasts(image)
            is_shared = is_one_file and len(contrasts) > 1
            return [replace(own, index=index) for index, own in enumerate(contrasts)] if is_shared else contrasts
        paths = [listed_path(value, self.root) if value else None for value in cell_values(image)]
        count = len(self.declared)
        if len(paths) == 1 and paths[0]:
            if numbered := numbered_files(paths[0], count):
                return self._described([path if os.path.exists(path) else None for path in numbered], [])
            if isinstance(filled := self._filled[paths[0]], UserError):
                raise filled
            if len(filled) > 1:
                if 1 < count != len(filled):
                    raise UserError(f"has {len(filled)} channels in {paths[0]}, but the list names {count}.")
                contrasts = self._described([paths[0] if own else None for own in filled], [])
                return [replace(own, index=index) for index, own in enumerate(contrasts)]
        if 1 < count != len(paths) and (placed := self._placed(list(filter(None, paths)))):
            return self._described(placed, [])
        names = {split_contrast(path)[1]: path for path in paths if path}
        if count < 2 and self.by_stems and all(names):
            return [Contrast(name, implied_modality(name), path=path) for name, path in names.items() if name]
        if len(paths) == 1:
            return self._contrasts(image)[0][:1] if count < 2 else [Contrast("channel 0", path=paths[0])]
        if 1 < count != len(paths):
            raise UserError(
                f"has {len(paths)} scans ({brief(paths)}), but the list names {count}. Write null for a missing one."
            )
        return distinct_files(self._described(paths, []))

    def _placed(self, paths: Sequence[Path]) -> list[Path | None] | None:
        """Each declared contrast's file, if all the files end in a contrast's name or in its nnU-Net number."""
        names = [contrast.name for contrast in self.declared]
        endings = [*names, *(f"{index:04d}" for index in range(len(names)))]
        found = {split_contrast(path, endings)[1]: path for path in paths}
        places = {endings.index(ending) % len(names): path for ending, path in found.items() if ending}
        return [places.get(index) for index in range(len(names))] if len(places) == len(paths) else None


class ContrastSets:
    """Reads each row's ``image`` and ``source_image``. Its arguments after ``rows`` are a ``ContrastReader``'s."""

    def __init__(self, rows: Sequence[Row], declared: Sequence[Contrast], root: Path, *choices: Any) -> None:
        self.images = _ReaderWithGaps([cell(row, "image") for row in rows], declared, root, *choices)
        self.sources = _ReaderWithGaps([_unwrapped(cell(row, "source_image")) for row in rows], [], root, None, None)

    def read(self, image: object, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a ``Case``. An error's message continues a sentence that starts with the row's place."""
        fields = dict(fields)
        source = _unwrapped(fields.pop("source_image", None))
        images = self.images.with_modalities(image, fields.get("modality")) if image else []
        sources = self.sources.contrasts(source) if source else []
        if len(images) == 1 and is_unnamed(images[0]):
            images = [replace(images[0], name="image")]
        if len(sources) == 1 and is_unnamed(sources[0]) and not isinstance(source, Mapping):
            sources = [replace(sources[0], name="source")]
        sources = [replace(own, name=re.sub(r"^channel (?=\d)", "source ", own.name)) for own in sources]
        contrasts = (*images, *(replace(own, is_source=True) for own in sources))
        present = [own for own in contrasts if own.path]
        if not present:
            raise UserError(f"has none of its contrasts ({brief(own.name for own in contrasts)}). Add one, or drop it.")
        if len({(own.path, own.index or 0) for own in present}) < len(present):
            raise UserError(f"has one scan for several contrasts, in {brief(own.path for own in present)}.")
        keys = Counter(contrast_key(own.name) for own in present)
        if twice := [f"{own.name} ({own.path})" for own in present if keys[contrast_key(own.name)] > 1]:
            raise UserError(f"has the same contrast more than once: {brief(twice)}. Rename or remove one.")
        return {"images": tuple(dict.fromkeys(own.path for own in present)), "contrasts": contrasts, "fields": fields}


def naming_paths(sets: Sequence[Sequence[Contrast]]) -> list[Path]:
    """What each case is named after: its first file, less the contrast, so that it is the same whichever it has."""
    firsts, shorter = [], []
    for contrasts in sets:
        first = next(own for own in contrasts if own.path)
        is_one_of_many = first.index is None and sum(own.is_source == first.is_source for own in contrasts) > 1
        endings = [first.name, f"{contrasts.index(first):04d}"] * is_one_of_many
        firsts.append(first.file)
        shorter.append(split_contrast(first.file, endings)[0])
    counts = Counter(shorter)
    return [short if counts[short] == 1 else first for first, short in zip(firsts, shorter, strict=True)]
