"""One table for the labels of many files, which are matched by name."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from monai_gen.data.labels.aliases import BACKGROUND, Aliases, merged_table, new_names
from monai_gen.data.labels.mask_files import MaskFile, Segment, segments_of
from monai_gen.data.labels.masks import Masks
from monai_gen.data.labels.names import describe_labels, ids_named, ignore_label
from monai_gen.data.labels.white import with_one_white
from monai_gen.errors import UserError, brief, suggestion

logger = logging.getLogger(__name__)

_Segments = tuple[Segment, ...]


class _Table:
    """Finds ids for the segments of ``files``: in ``names``, else in ``known``, else new ones."""

    def __init__(self, files: Sequence[MaskFile], names: Mapping[int, str], known: Mapping[int, str]) -> None:
        self.names, self.known = dict(names), {label: name for label, name in known.items() if label not in names}
        # Most files of a data set have the same header.
        self.files = {(file.kind, file.segments): file for file in files}
        self.renamed = dict[str, int]()

    def _kept(self) -> list[tuple[MaskFile, Segment]]:
        return [(file, segment) for file in self.files.values() for segment in file.segments if not segment.dropped]

    def find(self, file: MaskFile, segment: Segment) -> int | None:
        if self.names.get(segment.number or -1) == segment.name:
            return segment.number
        # Two names that one file tells apart stay apart.
        others = {other.name for other in file.segments} - {segment.name}
        for table in (self.names, self.known):
            found = [label for label in ids_named(segment.name, table) if table[label] not in others]
            if len(found) > 1 and segment.number not in found:
                raise UserError(
                    f"{file.path} has '{segment.name}', which could be any of {describe_labels(found, table)}."
                )
            if found:
                return segment.number if segment.number in found else found[0]
        return None

    def accept_other_words(self) -> None:
        """The user's table may rename a value of label maps, if they agree on it and none uses the table's word."""
        claimed, uses = {self.find(*pair) for pair in self._kept()}, defaultdict[object, set[object]](set)
        for _, segment in self._kept():
            uses[segment.name].add(segment.number)
            uses[segment.number].add(segment.name)
        self.renamed = {
            segment.name: segment.number
            for file, segment in self._kept()
            if file.kind in ("plain", "named")
            and segment.number in self.names.keys() - claimed - {ignore_label(self.names)}
            and len(uses[segment.name]) == len(uses[segment.number]) == 1
            and self.find(file, segment) is None
            and ignore_label({0: segment.name}) is None
        }

    def add_missing(self, *, extend: bool) -> None:
        """Each new name keeps its own number if that is free. With ``extend``, the others get the lowest free ids."""
        for keeps_number in (True, False)[: 1 + extend]:
            for file, segment in self._kept():
                if segment.name in self.renamed:
                    continue
                label, taken = self.find(file, segment), {0, *self.names, *self.known}
                if label is None and not keeps_number:
                    label = next(free for free in itertools.count(1) if free not in taken)
                elif label is None and segment.number not in taken and _is_fit_id(file, segment, extend):
                    label = segment.number
                if label is not None:
                    self.names.setdefault(label, self.known.get(label, segment.name))

    def numbered(self, file: MaskFile) -> _Segments:
        return tuple(self._numbered(file, own) for own in file.segments)

    def _numbered(self, file: MaskFile, segment: Segment) -> Segment:
        if segment.dropped:
            return segment
        if label := self.renamed.get(segment.name):
            return replace(segment, label=label, name=self.names[label], written=segment.written or segment.name)
        return replace(segment, label=self.find(file, segment))

    def changes(self, file: MaskFile, numbered: _Segments, against: str) -> Iterator[str]:
        changed = [own for own, old in zip(numbered, file.segments, strict=True) if own.label not in (old.label, None)]
        if moves := [f"'{own.name}' from {own.number} to {own.label}" for own in changed if own.number]:
            yield f"labels are renumbered to match {against} by name: {', '.join(moves)}."
        renamed = [(own.name, self.renamed[own.name]) for own in file.segments if own.name in self.renamed]
        if words := [f"{label} is '{name}', and is read as '{self.names[label]}'" for name, label in renamed]:
            yield f"{'; '.join(words)}, as {against} says."


def _is_fit_id(file: MaskFile, segment: Segment, extend: bool) -> bool:
    """A DICOM segment's number is only its place in the file, and means nothing to a model."""
    return not file.is_dicom or (extend and 0 < (segment.number or 0) < 256)


def _apply(all_masks: Sequence[Masks], table: _Table, against: str) -> list[Masks]:
    """Files with the same change share a warning."""
    new = {key: table.numbered(file) for key, file in table.files.items()}
    if not any(new.values()):  # No file names a label.
        return list(all_masks)
    notices = {key: list(table.changes(file, new[key], against)) for key, file in table.files.items()}
    result, affected = [], defaultdict[str, list[Path]](list)
    for masks in all_masks:
        for file in masks.files:
            for notice in notices.get((file.kind, file.segments), ()):
                affected[notice].append(file.path)
        files = (replace(file, segments=new.get((file.kind, file.segments), file.segments)) for file in masks.files)
        result.append(replace(masks, files=tuple(files)))
    for notice, paths in affected.items():
        logger.warning("In %s, %s", brief(paths, 100), notice)
    return result


def in_common_table(
    all_masks: Sequence[Masks],
    names: Mapping[int, str],
    known: Mapping[int, str] | None = None,
    aliases: Aliases | None = None,
) -> tuple[list[Masks], dict[int, str]]:
    """The masks in one table, and that table. It has ``names``, which are also those of maps that name nothing.

    A name that ``known`` has, such as a base model's, gets its id there, and no other name takes one of its ids.
    """
    all_masks = with_one_white(all_masks, {**(known or {}), **names})
    all_masks, names = with_aliases(all_masks, names, aliases or {})
    files = [file for masks in all_masks for file in masks.files]
    table = _Table([file for file in files if file.kind != "plain"], names, known or {})
    table.accept_other_words()
    table.add_missing(extend=True)
    return _apply(all_masks, table, "the data's table"), dict(sorted(table.names.items()))


def check_comparable(all_masks: Sequence[Masks]) -> None:
    """Where no table is given, the ids of separate masks are arbitrary, so no bare label map can share them."""
    files = [file for masks in all_masks for file in masks.files]
    bare = [file.path for file in files if file.kind == "plain" and not file.segments]
    if bare and (named := [file.path for file in files if file.kind not in ("plain", "named")]):
        raise UserError(
            f"{brief(bare, 3)} do not name their labels, so they cannot be matched to those of {named[0]}. Set "
            "label_names to their ids and names."
        )


def with_aliases(
    all_masks: Sequence[Masks], names: Mapping[int, str], aliases: Aliases
) -> tuple[list[Masks], dict[int, str]]:
    """The masks and the table ``names``, with every aliased name replaced."""
    all_masks = _with_table(all_masks, names)
    if not (renamed := new_names(all_masks, names, aliases)):
        return all_masks, dict(names)
    table = merged_table(names, renamed)
    ids = {name: label for label, name in table.items()}

    def aliased(segment: Segment, is_plain: bool) -> Segment:
        if (written := segment.written or segment.name) not in renamed:
            return segment
        name = renamed[written]
        label = ids.get(name) if is_plain else segment.label
        return replace(segment, name=name, written=written, label=label, dropped=segment.dropped or name == BACKGROUND)

    def in_file(file: MaskFile) -> MaskFile:
        return replace(file, segments=tuple(aliased(own, file.kind == "plain") for own in file.segments))

    return [replace(masks, files=tuple(map(in_file, masks.files))) for masks in all_masks], table


def _with_table(all_masks: Sequence[Masks], names: Mapping[int, str]) -> list[Masks]:
    """The label maps that name nothing themselves get ``names``, and keep what was dropped from them."""
    segments = segments_of(names)

    def named(file: MaskFile) -> MaskFile:
        dropped = {own.number: own for own in file.segments if own.dropped}
        return replace(file, segments=tuple(dropped.get(own.number, own) for own in segments) if dropped else segments)

    def differs(file: MaskFile) -> bool:
        return file.kind == "plain" and file.segments != segments

    return [replace(masks, files=(named(masks.files[0]),)) if differs(masks.files[0]) else masks for masks in all_masks]


def in_models_table(all_masks: Sequence[Masks], names: Mapping[int, str]) -> list[Masks]:
    """The masks with a model's ids. One is refused when it is read, if it shows a label that has no place there."""
    table = _Table([file for masks in all_masks for file in masks.files], names, {})
    table.add_missing(extend=False)
    return _apply(all_masks, table, "the model")


def with_choices(all_masks: Sequence[Masks], order: Sequence[str], dropped: Sequence[str]) -> list[Masks]:
    """``order`` ranks names above all others, its last highest. ``dropped`` are read as background."""
    if not order and not dropped:
        return list(all_masks)
    segments = [own for masks in all_masks for file in masks.files for own in file.segments]
    names = dict(enumerate(dict.fromkeys(name for own in segments for name in (own.name, own.written) if name)))

    def chosen(name: str, setting: str) -> Collection[str]:
        if not (found := ids_named(str(name), names)):
            raise UserError(
                f"{setting} has '{name}', which no label file names.{suggestion(str(name), names.values())} "
                f"They name: {brief(names.values()) or 'nothing'}."
            )
        return [names[index] for index in found]

    ranks = {own: rank for rank, name in enumerate(order, start=1) for own in chosen(name, "label_order")}
    unwanted = {own for name in dropped for own in chosen(name, "drop_labels")}

    def marked(own: Segment) -> Segment:
        rank = ranks.get(own.written) or ranks.get(own.name, 0)
        return replace(own, rank=rank, dropped=own.dropped or bool({own.name, own.written} & unwanted))

    def in_file(file: MaskFile) -> MaskFile:
        return replace(file, segments=tuple(map(marked, file.segments)))

    return [replace(masks, files=tuple(map(in_file, masks.files))) for masks in all_masks]
