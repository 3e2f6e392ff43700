"""A case's scans as channels: their files, names and modalities, and which of them are chosen."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
from nibabel.filebasedimages import ImageFileError

from monai_gen.data.intensity import Channel
from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.io.columns import cell_values, known_modality, listed_path
from monai_gen.data.io.folders import NumberedFiles
from monai_gen.data.io.listing import volume_stem
from monai_gen.errors import UserError, brief, suggestion
from monai_gen.utils.modalities import modality_name

logger = logging.getLogger(__name__)

_MISSING_CONTRAST = "Add it, or drop the case. The translation bundle, which has its own check.yaml, takes such cases."


@dataclass(frozen=True)
class Contrast:
    """A channel as far as the source describes it. Without a ``path``, its file is missing.

    ``index`` is its place in a file that has several, and ``is_source`` says that a source column names it.
    """

    name: str
    modality: str | None = None
    window: tuple[float, float] | None = None
    path: Path | None = None
    index: int | None = None
    is_source: bool = False

    @property
    def file(self) -> Path:
        """Of a contrast that is not missing."""
        assert self.path is not None
        return self.path

    @property
    def channel(self) -> Channel:
        return Channel(name=self.name, modality=self.modality or "unknown", window=self.window)


@dataclass(frozen=True)
class Scans:
    """A case's chosen ``files``, the channels to take ``within`` a single one, and what they are."""

    files: tuple[Path, ...]
    within: tuple[int, ...] | None
    modality: str | None
    channels: tuple[Channel, ...]


def _kind(modality: str) -> str:
    return modality.partition("_")[0]


def _modality(text: str) -> str:
    try:
        return modality_name(text)
    except UserError as error:
        raise UserError(f"cannot be used. {error}") from error


def implied_modality(name: str) -> str | None:
    """The modality in a name such as ``FLAIR``, ``CT arterial`` or ``T1_post``."""
    found = {modality for word in re.findall(r"[^\W_]+", name) if (modality := known_modality(word))}
    kinds = set(map(_kind, found))
    return known_modality(name) or (kinds.pop() if len(kinds) == 1 else None)


def declared_contrasts(header: Mapping[str, Any], source: Path) -> list[Contrast]:
    """From ``channels``, nnU-Net's ``channel_names`` or Decathlon's ``modality``: a list or a table."""
    keys = [key for key in ("channels", "channel_names", "modality") if key in header]
    table: Any = next((header[key] for key in keys if key != "channels" or isinstance(header[key], Mapping | list)), [])
    if not isinstance(table, Mapping):
        items = table if isinstance(table, list) else [table]
    elif all(str(key).isdecimal() for key in table):
        items = [table[key] for key in sorted(table, key=int)]
    else:
        items = [
            {"name": key, **(own if isinstance(own, Mapping) else {"modality": own})} for key, own in table.items()
        ]
    return [_declared(item, source) for item in items]


def _declared(item: object, source: Path) -> Contrast:
    if not isinstance(item, Mapping):
        return Contrast(str(item), implied_modality(str(item)))
    try:
        name, modality = str(item["name"]), item.get("modality")
        window = Channel(**{**item, "name": name, "modality": ""}).window
        if window and not window[0] < window[1]:
            raise ValueError(window)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{source} has the channel {item}. A channel has a name, and may have a modality and a window, [low, high]."
        ) from error
    return Contrast(name, modality_name(str(modality)) if modality else implied_modality(name), window)


class ContrastReader:
    """Gives every row of a list the same channels in the same order.

    Args:
        images: each row's files: a path, a list, ``NumberedFiles``, or a table by name.
        choice: the ``channels`` setting, by index or name.
        modality: the setting, which replaces what the source says. It may have one for each chosen channel.
    """

    def __init__(
        self,
        images: Sequence[object],
        declared: Sequence[Contrast],
        root: Path,
        choice: Sequence[int | str] | None,
        modality: str | Sequence[str] | None,
    ) -> None:
        self.declared, self.root, self.modality = list(declared), root, modality
        self.choice = [choice] if isinstance(choice, int | str) else choice
        self.numbers = sorted({number for own in images if isinstance(own, NumberedFiles) for number in own})
        tables = [own for own in images if isinstance(own, Mapping) and not isinstance(own, NumberedFiles)]
        names = {str(name).casefold(): str(name) for own in reversed(tables) for name in own}
        known = {contrast.name.casefold(): contrast for contrast in declared}
        listed = [str(name).casefold() for own in tables for name in own]
        order = dict.fromkeys([*(key for key in known if key in names), *listed])
        self.named = [known.get(key) or Contrast(names[key], implied_modality(names[key])) for key in order]
        self.by_stems = all(_stem_names(own) for own in images if isinstance(own, list))

    def read(self, image: object, stated: object = None) -> Scans:
        """A row's scans. An error's message continues a sentence that starts with the row's place."""
        contrasts, is_one_file = self._contrasts(image)
        if is_one_file and len(contrasts) == 1 and all(isinstance(item, int) for item in self.choice or ()):
            within: Any = self.choice and tuple(self.choice)  # Of a file that may have channels without names.
            chosen = contrasts
        else:
            indices = self._indices(contrasts)
            chosen = [contrasts[index] for index in indices]
            within = tuple(indices) if is_one_file and len(contrasts) > 1 else None
        if missing := [contrast.name for contrast in chosen if contrast.path is None]:
            there = brief(contrast.path for contrast in contrasts if contrast.path)
            raise UserError(f"has no file for the channel(s) {brief(missing)}, only {there}. {_MISSING_CONTRAST}")
        chosen = self._with_modalities(chosen, stated)
        modality = joint_modality({contrast.modality for contrast in chosen})
        if (said := known_modality(str(self.modality or stated or ""))) and _kind(said) == _kind(modality or ""):
            modality = said
        channels = [contrast.channel for contrast in chosen]
        return Scans(
            files=tuple(dict.fromkeys(contrast.path for contrast in chosen if contrast.path)),
            within=within or None,
            modality=modality,
            channels=tuple(channels) if len(chosen) > 1 or chosen[0].window else (),
        )

    def all_files(self, image: object) -> list[Path]:
        """The row's scans, chosen or not."""
        files = [listed_path(own, self.root) for own in cell_values(image) if own and isinstance(own, str | int)]
        return [own for file in files for own in numbered_files(file, len(self.declared)) or [file]]

    def of_mask(self, stated: object) -> str | None:
        """The modality that a row asks for. A mask needs none, so the header's counts only if it is known."""
        if text := self.modality or stated:
            parts = text if isinstance(text, list | tuple) else re.split(r"[,/+]", str(text))
            return joint_modality({_modality(str(part)) for part in parts})
        return joint_modality({contrast.modality for contrast in self.declared})

    def _contrasts(self, image: object) -> tuple[list[Contrast], bool]:
        """All that the row has, and whether one file holds them."""
        if isinstance(image, NumberedFiles):
            count = len(self.declared)
            if count < 2 and len(image) == 1 and (count or len(self.numbers) == 1):
                return self._contrasts(*image.values())
            if self.numbers == [0] and is_bitmap(Path(image[0])):  # nnU-Net keeps colours in one picture.
                return self._described([Path(image[0])] * count, []), True
            numbers = range(count) if count > 1 else self.numbers
            if extra := [path for number, path in image.items() if number not in numbers]:
                logger.warning("%s is left out, because dataset.json names only %d channels.", brief(extra), count)
            return self._described([Path(image[n]) if n in image else None for n in numbers], []), False
        if isinstance(image, Mapping):
            paths = {str(name).casefold(): listed_path(value, self.root) for name, value in image.items() if value}
            own = [replace(contrast, path=paths.get(contrast.name.casefold())) for contrast in self.named]
            return distinct_files(own), len(own) == 1
        if isinstance(image, list) and None in image and any(image):
            raise UserError(f"has null for a contrast. {_MISSING_CONTRAST}")
        files = [listed_path(value, self.root) for value in (image if isinstance(image, list) else [image])]
        if len(files := numbered_files(files[0], len(self.declared)) or files) > 1:
            if len(self.declared) > 1 and len(files) != len(self.declared):
                raise UserError(f"has {len(files)} scans ({brief(files)}), but the list names {len(self.declared)}.")
            return distinct_files(self._described(files, _stem_names(image) if self.by_stems else [])), False
        if len(self.declared) > 1 and may_have_channels(files[0]):
            return self._described(files * len(self.declared), []), True
        if len(self.declared) == 1:
            return [replace(self.declared[0], path=files[0])], True
        modality = joint_modality({contrast.modality for contrast in self.declared})
        return [Contrast("channel 0", None if modality == "multimodal" else modality, path=files[0])], True

    def _described(self, files: Sequence[Path | None], names: Sequence[str]) -> list[Contrast]:
        own = (
            self.declared
            if len(self.declared) == len(files)
            else [Contrast(name, implied_modality(name)) for name in names]
        )
        own = own or [Contrast(f"channel {index}") for index in range(len(files))]
        counts = Counter(contrast.name for contrast in own)
        return [
            replace(contrast, path=path, name=contrast.name + f" {index}" * (counts[contrast.name] > 1))
            for index, (contrast, path) in enumerate(zip(own, files, strict=True))
        ]

    def _indices(self, contrasts: Sequence[Contrast]) -> list[int]:
        names, indices = [contrast.name for contrast in contrasts], []
        for item in self.choice or range(len(names)):
            text, modality = str(item), known_modality(str(item))
            tests = [
                [n for n in range(len(names)) if item == n or item == names[n]],
                [n for n, name in enumerate(names) if text.casefold() in (name.casefold(), str(n))],
                [n for n, contrast in enumerate(contrasts) if modality and contrast.modality == modality],
            ]
            if len(found := next(filter(None, tests), [])) != 1 or found[0] in indices:
                known = brief(f"{index} ({name})" for index, name in enumerate(names))
                raise UserError(
                    f"has the channels {known}, but --channels asks for '{item}'.{suggestion(text, names)} Choose "
                    "each once, by index or name."
                )
            indices += found
        return indices

    def _with_modalities(self, chosen: list[Contrast], stated: object) -> list[Contrast]:
        """What the source says of the whole case fills in what the names leave open, unless it fits none of them."""
        general = self.declared[0] if len(self.declared) == 1 else Contrast("")
        text: Any = self.modality or stated or general.modality or general.name
        if not text or (len(chosen) > 1 and text == "multimodal"):
            if len(chosen) == 1 or not (self.declared or any(contrast.modality for contrast in chosen)):
                return chosen
            return [replace(contrast, modality=contrast.modality or "unknown") for contrast in chosen]
        parts = text if isinstance(text, list | tuple) else re.split(r"[,/+]", str(text))
        if len(parts) > 1 and not (isinstance(text, str) and known_modality(text)):
            if all(contrast.modality for contrast in chosen) and not self.modality:
                return chosen
            if len(parts) == len(chosen):
                return [replace(c, modality=_modality(str(own))) for c, own in zip(chosen, parts, strict=True)]
        name = _modality(str(text))
        alike = [contrast for contrast in chosen if _kind(contrast.modality or "") == _kind(name)]
        kept = [] if len(chosen) == 1 and (self.modality or stated) else alike if self.modality or not alike else chosen
        return [own if own.modality and own in kept else replace(own, modality=name) for own in chosen]


def joint_modality(modalities: set[str | None]) -> str | None:
    """That of a scan whose channels have these."""
    if len(modalities) <= 1:
        return next(iter(modalities), None)
    kinds = {_kind(modality or "unknown") for modality in modalities}
    return "mri" if kinds == {"mri", "unknown"} else kinds.pop() if len(kinds) == 1 else "multimodal"


def distinct_files(contrasts: list[Contrast]) -> list[Contrast]:
    counts = Counter(contrast.path for contrast in contrasts if contrast.path)
    if repeated := [path for path, count in counts.items() if count > 1]:
        raise UserError(f"has {repeated[0]} for several channels. Give each its own file.")
    return contrasts


def _stem_names(image: object) -> list[str]:
    """The contrasts that a list's files are named after, as in ``T1.nii`` or ``p1_flair.nii``, if all are."""
    stems = [volume_stem(Path(str(value).replace("\\", "/"))) for value in image] if isinstance(image, list) else []
    found = [[word for word in re.findall(r"[^\W_]+", stem) if known_modality(word)] for stem in stems]
    names = [words[-1] for words in found if words]
    return names if len(set(map(known_modality, names))) == len(stems) else []


def numbered_files(path: Path, count: int) -> list[Path]:
    """nnU-Net's first version lists ``NAME.nii.gz`` and stores ``NAME_0000.nii.gz``."""
    stem = volume_stem(path)
    files = [path.parent / f"{stem}_{index:04d}{path.name[len(stem) :]}" for index in range(max(count, 1))]
    return files if not os.path.exists(path) and any(map(os.path.exists, files)) else []


def may_have_channels(path: Path) -> bool:
    """False where a header is quick to read and has none: a list's modalities may also be those of different cases."""
    try:
        image: Any = nib.load(path)
    except (OSError, ValueError, EOFError, ImageFileError):
        return not path.is_dir()
    return any(size > 1 for size in image.shape[3:])


def common_channels(scans: Sequence[Scans], problems: list[str]) -> tuple[Channel, ...]:
    """The channels that the rows share. There are none if each case is of one modality, but not of the same."""
    places = {own.channels: own.files[0] for own in reversed(scans)}
    orders = {tuple(known_modality(channel.name) or channel.name for channel in own) for own in places if own}
    rules = {tuple((channel.modality, channel.window) for channel in own) for own in places}
    is_mixed = any(own.modality == "multimodal" or any(c.window for c in own.channels) for own in scans)
    if len(orders) > 1 or (len(rules) > 1 and is_mixed):
        found = (f"{place} has {[f'{c.name} ({c.modality})' for c in own]}" for own, place in places.items())
        problems.append(f"The cases differ in their channels: {brief(found, 3)}. List the same ones, in one order.")
    channels = scans[0].channels if len(rules) == 1 else ()
    if unknown := [channel.name for channel in channels if channel.modality == "unknown" and not channel.window]:
        logger.info("The channel(s) %s have no known modality, and are scaled as MR is.", brief(unknown))
    return channels
