"""The ``data`` and ``masks`` settings: Decathlon and nnU-Net folders, plain folders, and data lists."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_gen.data.cases import Case, DataList, case_names
from monai_gen.data.io.columns import FILE_COLUMNS, absolute, column_key, contrast_of, file_names, listed_path
from monai_gen.data.io.contrasts import ContrastReader, Scans, common_channels, declared_contrasts
from monai_gen.data.io.folders import folder_rows, name_unused
from monai_gen.data.io.formats import is_dicom_folder, volume_stem
from monai_gen.data.io.tables import (
    NESTED_SUFFIXES,
    TABLE_SUFFIXES,
    Row,
    clean_keys,
    csv_rows,
    filled,
    read_table,
    read_text,
)
from monai_gen.data.labels.names import parse_label_names
from monai_gen.errors import UserError, brief, collected

logger = logging.getLogger(__name__)

_LATENT_SUFFIX = "_emb.nii.gz"
_SECTIONS = ("training", "validation")


def read_data_list(
    source: Path | str | None,
    *,
    modality: str | Sequence[str] | None = None,
    channels: Sequence[int | str] | None = None,
    data_root: Path | None = None,
    latents_dir: Path | None = None,
    label: Path | None = None,
    masks_only: bool = False,
) -> DataList:
    """List the cases of a folder, a data list or a single volume, sorted by name. What is left out is logged.

    Args:
        modality: replaces what the source says: one for all channels, or one for each.
        channels: the channels to use, by index or name. By default, all that the source names or has files for.
        data_root: where a list's relative paths start; by default, the list's folder.
        latents_dir: where MAISI keeps ``NAME_emb.nii.gz`` for each scan of the list.
        label: the label file of a source that is a single scan.
        masks_only: take the labels alone, and take bare volumes as labels.
    """
    if source is None:
        raise UserError("Set --data to a folder, a data list or a volume.")
    source = listed_path(str(source), Path.cwd())
    root = absolute(data_root or (source if source.is_dir() else source.parent))
    header, rows = _read_source(source, masks_only)
    rows = _without_comments(rows, root)
    if label is not None:
        if len(rows) != 1:
            raise UserError(f"label is one file, but {source} has {len(rows)} scans. Pair them in a data list.")
        cells = {key: value for key, value in rows[0].cells.items() if column_key(key) != "label"}
        rows = [replace(rows[0], cells=cells | {"label": str(absolute(label))})]
    rows = _gathered(rows, root)
    images = [_cell(row, "image") for row in rows]
    contrasts = ContrastReader(images, declared_contrasts(header, source), root, channels, modality)
    entries, scans, problems = [], dict[str, Scans](), list[str]()
    for row in rows:
        with collected(problems, prefix=f"{row.place} "):
            image, entry = _entry(row, root, masks_only)
            if masks_only:
                entry["modality"] = contrasts.of_mask(entry["fields"].get("modality"))
            else:
                own, found = _scan_entry(image, entry["fields"], contrasts, latents_dir)
                entry |= found
                scans[str(own.files[0])] = own
            entries.append(entry)
    if not entries and not problems:
        raise UserError(f"{source} holds no volumes. Give a Decathlon or nnU-Net folder, a data list or volume files.")
    names = case_names([entry.get("latent") or (entry.get("images") or [entry["label"]])[0] for entry in entries])
    cases = sorted((Case(name, **entry) for name, entry in zip(names, entries, strict=True)), key=lambda c: c.name)
    if not header.get("synthetic"):
        _name_left_out(source, header, cases, is_whole=not (masks_only or problems or channels or latents_dir))
    shared = common_channels(scans, problems)
    return DataList(cases, parse_label_names(header.get("labels", {}), source), _merged(problems, rows), shared)


def _read_source(source: Path, masks_only: bool) -> tuple[dict[str, Any], list[Row]]:
    """The source's own description, and a row for each case."""
    bare_key = "label" if masks_only else "image"
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist. Check the path.")
    if (source / "dataset.json").is_file():
        source = source / "dataset.json"
    if source.is_dir() and not is_dicom_folder(source):
        return {}, folder_rows(source, masks_only=masks_only)
    if source.suffix.lower() not in TABLE_SUFFIXES:
        return {}, [Row(str(source), {bare_key: str(source)})]
    if source.suffix.lower() not in NESTED_SUFFIXES:
        return {}, csv_rows(read_text(source), source)
    content = read_table(source)
    try:
        header = clean_keys(content) if isinstance(content, Mapping) else {"training": content}
    except UserError as error:
        raise UserError(f"{source} {error}") from error
    if "training" not in header and source.name == "dataset.json":
        return header, folder_rows(source.parent, masks_only=masks_only, numbered=True)
    rows: list[Row] = []
    for section in _SECTIONS:
        if not isinstance(listed := header.get(section, [] if section == "validation" else None), list):
            raise UserError(f"{source} needs a list of cases, at its top level or under '{section}'.")
        for item in listed:
            cells = filled(item) if isinstance(item, Mapping) else {bare_key: item}
            rows.append(
                Row(
                    f"Entry {len(rows) + 1} of {source}",
                    cells | {"held_out": True} if section == "validation" else cells,
                )
            )
    return header, rows


def _cell(row: Row, key: str) -> Any:
    return next((value for heading, value in row.cells.items() if column_key(heading) == key), None)


def _exists(value: object, root: Path) -> bool:
    return isinstance(value, str) and "\0" not in value and os.path.exists(listed_path(value, root))


def _without_comments(rows: Sequence[Row], root: Path) -> list[Row]:
    """A row that starts with ``#`` is a case if its first file exists, under the name as it is written."""

    def is_case(row: Row) -> bool:
        scans = [value for key, value in row.cells.items() if contrast_of(key)]
        return _exists(_cell(row, "image") or next(iter(scans), None) or _cell(row, "label"), root)

    comments = [row for row in rows if row.commented and not is_case(row)]
    for row in comments:
        logger.warning(
            "%s starts with # and names no file, so it is left out: %s", row.place, brief(row.cells.values())
        )
    return [row for row in rows if row not in comments]


def _gathered(rows: Sequence[Row], root: Path) -> list[Row]:
    """The rows with the columns of several contrasts as one table under ``image``."""
    with_files = {
        key for row in rows for key, value in row.cells.items() if contrast_of(key) and _names_file(value, root)
    }
    gathered = []
    for row in rows:
        cells = row.cells
        if _cell(row, "image") is None and (own := [key for key in cells if key in with_files]):
            image = {contrast_of(key): cells[key] for key in own}
            fault = f"has two columns for one contrast: {brief(own)}. Remove one." if len(image) < len(own) else None
            row = Row(
                row.place, {k: v for k, v in cells.items() if k not in own} | {"image": image}, fault=row.fault or fault
            )
        gathered.append(row)
    return gathered


def _names_file(value: object, root: Path) -> bool:
    return bool(file_names(value)) or _exists(value, root)


def _entry(row: Row, root: Path, masks_only: bool) -> tuple[object, dict[str, Any]]:
    """What the row has for its scans, and the arguments of a ``Case`` that do not depend on those."""
    if row.fault:
        raise UserError(row.fault)
    cells = clean_keys(row.cells)
    if not cells.get(needed := "label" if masks_only else "image"):
        raise UserError(f"has no {needed}; it has {brief(f'{k}: {v}' for k, v in cells.items()) or 'nothing'}.")
    fields = {key: value for key, value in cells.items() if key not in ("image", "label")}
    fields |= {key: str(listed_path(cells[key], root)) for key in FILE_COLUMNS if key in cells}
    if isinstance(fields.get("held_out"), str | int) and str(fields["held_out"]).lower() in ("true", "yes", "1"):
        fields["held_out"] = True
    return cells.get("image"), {
        "label": listed_path(cells["label"], root) if "label" in cells else None,
        "fields": fields,
    }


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


def _merged(problems: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """A fault that every row has, such as a wrong setting, is said once."""
    causes = {problem.removeprefix(row.place) for problem, row in zip(problems, rows, strict=False)}
    return list(problems[:1] if len(causes) == 1 and len(problems) == len(rows) else dict.fromkeys(problems))


def _name_left_out(source: Path, header: Mapping[str, Any], cases: Sequence[Case], *, is_whole: bool) -> None:
    for key, value in header.items():
        is_cases = isinstance(value, list) and any(isinstance(item, Mapping) and "image" in item for item in value)
        if key not in _SECTIONS and (is_cases or file_names(value) or (key in ("test", "testing") and value)):
            count = f", with {len(value)} entries," * isinstance(value, list)
            logger.warning(
                "The section '%s' of %s%s is left out. Only training and validation are read.", key, source, count
            )
    unread = {key for case in cases for key, value in case.fields.items() if file_names(value)} - set(FILE_COLUMNS)
    if unread:
        logger.warning(
            "The files in the column(s) %s of %s are left out. Scans are read from image, or else from columns such as "
            "t1 or image_NAME; labels from label, or else from columns such as label_NAME.",
            brief(sorted(unread)), source,
        )  # fmt: skip
    if is_whole and source.is_dir() and "training" in header:
        name_unused(source, [file for case in cases for file in case.files])
