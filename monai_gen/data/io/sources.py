"""The ``data`` and ``masks`` settings: Decathlon and nnU-Net folders, plain folders, and data lists."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_gen.data.cases import Case, DataList, case_names, with_masks
from monai_gen.data.io.columns import FILE_COLUMNS, absolute, column_key, file_names, listed_path
from monai_gen.data.io.contrast_sets import ContrastSets, naming_paths, with_contrasts_gathered
from monai_gen.data.io.contrasts import ContrastReader, Scans, common_channels, declared_contrasts
from monai_gen.data.io.folders import name_unused
from monai_gen.data.io.listing import volume_stem
from monai_gen.data.io.rows import SECTIONS, cell, read_rows
from monai_gen.data.io.tables import Row, clean_keys, read_table, without_blanks
from monai_gen.data.labels.label_tables import parse_label_names, parse_regions
from monai_gen.data.labels.masks import Masks, find_masks
from monai_gen.data.labels.numbering import in_common_table, with_aliases, with_choices
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

_LATENT_SUFFIX = "_emb.nii.gz"


def read_data_list(
    source: Path | str | None,
    *,
    modality: str | Sequence[str] | None = None,
    channels: Sequence[int | str] | None = None,
    data_root: Path | None = None,
    latents_dir: Path | None = None,
    label: Path | None = None,
    masks_only: bool = False,
    label_order: Sequence[str] = (),
    drop_labels: Sequence[str] = (),
    image_pattern: str | None = None,
    label_pattern: str | None = None,
    aliases: Mapping[str, int | str] | None = None,
    by_contrast: bool = False,
) -> DataList:
    """List the cases of a folder, a data list or a single volume, sorted by name. What is left out is logged.

    Args:
        source: a folder, a JSON, YAML or CSV data list, or one volume.
        modality: replaces what the source says: one for all channels, or one for each.
        channels: the channels to use, by index or name. By default, all that the source names or has files for.
        data_root: where a list's relative paths start; by default, the list's folder.
        latents_dir: where MAISI keeps ``NAME_emb.nii.gz`` for each scan of the list.
        label: the label file of a source that is a single scan.
        masks_only: take the labels alone, and take bare volumes as labels.
        label_order: names that win where labels overlap, the last over all others. It replaces the list's own.
        drop_labels: names to read as background. It replaces the list's own.
        image_pattern: where a folder has its scans, as a path with ``{patient}``, ``{case}``, ``{contrast}`` and ``*``.
        label_pattern: where it has their labels, as a path with ``{patient}``, ``{case}``, ``{label}`` and ``*``.
        aliases: label names, each with the name or id of the label that it is read as. It replaces the list's own.
        by_contrast: for translation, list a case's scans and sources as ``contrasts``, of which some may be missing.

    Example::

        kits = read_data_list("kits", image_pattern="{patient}/imaging.nii.gz", label_pattern="{patient}/seg*.nii.gz")
        [case.name for case in kits.cases]
    """
    if source is None:
        raise UserError("Set --data to a folder, a data list or a volume.")
    source = listed_path(str(source), Path.cwd())
    root = absolute(data_root or (source if source.is_dir() else source.parent))
    header, rows = read_rows(
        source, root, masks_only=masks_only, image_pattern=image_pattern, label_pattern=label_pattern
    )
    if not rows:
        raise UserError(f"{source} lists no cases. Add a row for each scan.")
    if label is not None:
        if len(rows) != 1:
            raise UserError(f"label is one file, but {source} has {len(rows)} scans. Pair them in a data list.")
        cells = {key: value for key, value in rows[0].cells.items() if column_key(key) != "label"}
        rows = [replace(rows[0], cells=cells | {"label": str(absolute(label))})]
    if by_contrast and latents_dir:
        raise UserError("Translation trains on scans, and not on ready-made latents. Unset latents_dir.")
    rows = with_contrasts_gathered(rows, root) if by_contrast else rows
    reading = declared_contrasts(header, source), root, channels, modality
    contrasts = ContrastReader([cell(row, "image") for row in rows], *reading)
    sets = ContrastSets(rows, *reading) if by_contrast else None
    cases, scans, problems = _cases(rows, contrasts, latents_dir, masks_only, sets)
    if not header.get("synthetic"):
        _name_left_out(source, header, cases, is_whole=not (masks_only or problems or channels or latents_dir))
    shared, table = common_channels(scans, problems), header.get("labels", {})
    declared = parse_label_names(table, source)
    order, dropped = _names(label_order or header.get("label_order")), _names(drop_labels or header.get("drop_labels"))
    aliases = aliases or header.get("aliases") or {}
    if not isinstance(aliases, Mapping):
        raise UserError(f"aliases is {aliases!r}. Give a table such as {{GTV_1: GTV}}.")
    masks, _ = with_aliases([case.masks for case in cases if case.masks], declared, aliases)
    masks, names = in_common_table(with_choices(masks, order, dropped), declared, aliases=aliases)
    return DataList(
        with_masks(cases, masks),
        names,
        problems,
        shared,
        declared_names=declared,
        regions=parse_regions(table, source),
        regions_class_order=header.get("regions_class_order", ()),
        aliases=aliases,
    )


def _names(value: Any) -> list[str]:
    return [str(name) for name in (value if isinstance(value, list | tuple) else [value] if value else [])]


def _cases(
    rows: Sequence[Row],
    contrasts: ContrastReader,
    latents_dir: Path | None,
    masks_only: bool,
    sets: ContrastSets | None,
) -> tuple[list[Case], list[Scans], list[str]]:
    """A case for each sound row, their scans, and a problem for each other row."""
    entries, scans, faults = [], [], []
    for row in rows:
        try:
            image, entry = _entry(row, contrasts, masks_only, by_contrast=sets is not None)
            if sets is not None:
                entry |= sets.read(image, entry["fields"])
            elif masks_only:
                entry["modality"] = contrasts.of_mask(entry["fields"].get("modality"))
            else:
                own, found = _scan_entry(image, entry["fields"], contrasts, latents_dir)
                entry |= found
                scans.append(own)
            entries.append(entry)
        except UserError as error:
            faults.append((row.place, str(error)))
    if not entries and len({cause for _, cause in faults}) == 1:
        del faults[1:]  # A wrong setting is said once.
    firsts = [entry.get("latent") or (entry.get("images") or [entry["label"]])[0] for entry in entries]
    names = case_names(naming_paths([entry["contrasts"] for entry in entries]) if sets else firsts)
    cases = sorted((Case(name, **entry) for name, entry in zip(names, entries, strict=True)), key=lambda c: c.name)
    return cases, scans, [f"{place}{':' * cause.startswith('/')} {cause}" for place, cause in faults]


def _entry(
    row: Row, contrasts: ContrastReader, masks_only: bool, *, by_contrast: bool
) -> tuple[object, dict[str, Any]]:
    """What the row has for its scans, and the arguments of a ``Case`` that do not depend on those."""
    if row.fault:
        raise UserError(row.fault)
    cells, root = clean_keys(row.cells), contrasts.root
    if not cells.get(needed := "label" if masks_only else "image") and not (by_contrast and cells.get("source_image")):
        raise UserError(f"has no {needed}; it has {brief(f'{k}: {v}' for k, v in cells.items()) or 'nothing'}.")
    fields = {key: value for key, value in cells.items() if key not in ("image", "label")}
    single_files = (cells.keys() & FILE_COLUMNS) - ({"source_image"} if by_contrast else set())
    fields |= {key: str(listed_path(cells[key], root)) for key in sorted(single_files)}
    if str(fields.get("held_out")).lower() in ("true", "yes", "1"):
        fields["held_out"] = True
    masks = _masks(cells.get("label"), root, contrasts.all_files(cells.get("image")))
    if masks and row.from_folder and len(masks.files) > 1:
        masks = replace(masks, by_size=True)
    return cells.get("image"), {"label": masks and masks.path, "masks": masks, "fields": fields}


def _masks(value: object, root: Path, scans: Sequence[Path]) -> Masks | None:
    given: Any
    if isinstance(value, Mapping):
        given = {name: listed_path(own, root) for name, own in without_blanks(value).items()}
    elif isinstance(value, list):
        given = [listed_path(own, root) for own in value]
    else:
        given = None if value is None else listed_path(value, root)
    return find_masks(given, scans) if given else None


def _scan_entry(
    image: object, fields: Mapping[str, Any], contrasts: ContrastReader, latents_dir: Path | None
) -> tuple[Scans, dict[str, Any]]:
    scans, root = contrasts.read(image, fields.get("modality")), contrasts.root
    if (first := scans.files[0]).name.endswith(_LATENT_SUFFIX):
        return scans, {"latent": first, "modality": scans.modality}
    if latents_dir is None:
        return scans, {"images": scans.files, "channels": scans.within, "modality": scans.modality}
    relative = first.relative_to(root).parent if first.is_relative_to(root) else Path()
    latent = absolute(latents_dir / relative / (volume_stem(first) + _LATENT_SUFFIX))
    sidecar = latent.with_name(latent.name + ".json")
    fields = {**fields, **(clean_keys(read_table(sidecar)) if sidecar.exists() else {})}
    scans = contrasts.read(image, fields.get("modality"))
    return scans, {"latent": latent, "fields": fields, "modality": scans.modality}


def _name_left_out(source: Path, header: Mapping[str, Any], cases: Sequence[Case], *, is_whole: bool) -> None:
    """``is_whole`` says that the cases have every file that the list names."""
    for key, value in header.items():
        is_cases = isinstance(value, list) and any(isinstance(item, Mapping) and "image" in item for item in value)
        is_named = key in ("test", "testing", "train", "val", "valid") and isinstance(value, list) and value
        if key not in (*SECTIONS, "file_ending") and (is_cases or is_named or file_names(value)):
            count = f", with {len(value)} entries," if isinstance(value, list) else ""
            message = "The section '%s' of %s%s is left out. Only training and validation are read."
            logger.warning(message, key, source, count)
    unread = {key for case in cases for key, value in case.fields.items() if file_names(value)} - set(FILE_COLUMNS)
    if unread := unread - {"patient"}:  # A pattern may take a whole file name for the id.
        message = (
            "The files in the column(s) %s of %s are left out. Scans are read from image, or else from columns such "
            "as t1 or image_NAME; labels from label, or else from columns such as label_NAME."
        )
        logger.warning(message, brief(sorted(unread)), source)
    if is_whole and source.is_dir() and "training" in header:
        name_unused(source, [file for case in cases for file in case.files])
