"""The ``data`` and ``masks`` settings: Decathlon and nnU-Net folders, plain folders, and data lists."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_gen.data.cases import FILE_COLUMNS, Case, DataList, case_names
from monai_gen.data.io.formats import is_dicom_folder, list_volumes, volume_stem
from monai_gen.data.io.tables import TABLE_SUFFIXES, clean_keys, read_table
from monai_gen.data.labels.names import parse_label_names
from monai_gen.data.modality import is_ct, modality_name
from monai_gen.errors import UserError, brief

_FOLDER_PAIRS = (("imagesTr", "labelsTr"), ("images", "labels"), ("images", "masks"))
_LATENT_SUFFIX = "_emb.nii.gz"


def read_data_list(
    source: Path | str | None,
    *,
    modality: str | None = None,
    channels: Sequence[int] | None = None,
    data_root: Path | None = None,
    latents_dir: Path | None = None,
    label: Path | None = None,
    masks_only: bool = False,
) -> DataList:
    """List the cases of a folder, a data list or a single volume, sorted by name.

    Args:
        modality: replaces what the source says.
        channels: the channels to use, of 4D files or of nnU-Net's numbered files.
        data_root: where a list's relative paths start; by default, the list's folder.
        latents_dir: where MAISI keeps ``NAME_emb.nii.gz`` for each scan of the list.
        label: the label file of a source that is a single scan.
        masks_only: take the labels alone, and take bare volumes as labels.
    """
    if source is None:
        raise UserError("Set --data to a folder, a data list or a volume.")
    source = Path(os.path.abspath(Path(source).expanduser()))
    header, rows = _read_source(source, "label" if masks_only else "image")
    if label is not None:
        if len(rows) != 1:
            raise UserError(f"label is one file, but {source} has {len(rows)} scans. Pair them in a data list.")
        rows[0]["label"] = os.path.abspath(label)
    root = Path(os.path.abspath(data_root or (source if source.is_dir() else source.parent)))
    channel_names = _channel_names(header)
    entries, problems = [], []
    for number, row in enumerate(rows, start=1):
        try:
            entry = _entry(row, root, channels, len(channel_names), latents_dir, masks_only)
            entry["modality"] = _modality(modality or entry["fields"].get("modality"), channel_names, channels)
        except UserError as error:
            if not (masks_only and "label" in row):
                problems.append(str(error).replace("{entry}", f"Entry {number} of {source}"))
                continue
            entry = {"label": _path(row["label"], root), "fields": {}}  # A mask needs no modality.
        entries.append(entry)
    if not entries and not problems:
        raise UserError(f"{source} holds no volumes. Give a Decathlon or nnU-Net folder, a data list or volume files.")
    names = case_names([entry.get("latent") or (entry.get("images") or [entry["label"]])[0] for entry in entries])
    cases = sorted((Case(name, **entry) for name, entry in zip(names, entries, strict=True)), key=lambda c: c.name)
    return DataList(cases, parse_label_names(header.get("labels", {}), source), list(dict.fromkeys(problems)))


def _read_source(source: Path, bare_key: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The source's own description, and a row for each case."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Check the path.")
    if (source / "dataset.json").is_file():
        source = source / "dataset.json"
    if source.is_dir() and not is_dicom_folder(source):
        return {}, _folder_rows(source, bare_key)
    if source.suffix.lower() not in TABLE_SUFFIXES:
        return {}, [{bare_key: str(source)}]
    content = read_table(source)
    header = clean_keys(content) if isinstance(content, Mapping) else {"training": content}
    if "training" not in header and source.name == "dataset.json":
        return header, _folder_rows(source.parent, bare_key, numbered=True)
    rows = []
    for section in ("training", "validation"):
        listed = header.get(section, [] if section == "validation" else None)
        if not isinstance(listed, list):
            raise UserError(f"{source} needs a list of cases, at its top level or under '{section}'.")
        for item in listed:
            row = clean_keys(item) if isinstance(item, Mapping) else {bare_key: item}
            rows.append({**row, "held_out": True} if section == "validation" else row)
    return header, rows


def _folder_rows(folder: Path, bare_key: str, numbered: bool = False) -> list[dict[str, Any]]:
    pairs = [(folder / images, folder / labels) for images, labels in _FOLDER_PAIRS]
    present = [pair for pair in pairs if pair[bare_key == "label"].is_dir()]
    if not present:
        return [{bare_key: str(path)} for path in list_volumes(folder)]
    image_dir, label_dir = max(present, key=lambda pair: pair[1].is_dir())
    labels = {volume_stem(path): str(path) for path in list_volumes(label_dir)} if label_dir.is_dir() else {}
    if bare_key == "label":
        return [{"label": path} for path in labels.values()]
    rows: dict[str, dict[str, Any]] = {}
    for path in list_volumes(image_dir):
        stem = volume_stem(path)
        base = re.sub(r"_\d{4}$", "", stem)
        name = base if stem not in labels and (numbered or base in labels) else stem
        rows.setdefault(name, {"image": []})["image"].append(str(path))
    for name, path_text in labels.items():
        rows.setdefault(name, {})["label"] = path_text
    return list(rows.values())


def _path(value: object, root: Path) -> Path:
    if not isinstance(value, str):
        raise UserError(f"{{entry}} has {value!r} where a file's path belongs.")
    path = root / Path(value).expanduser()
    if "\\" in value and not os.path.exists(path):
        path = root / value.replace("\\", "/")
    return Path(os.path.abspath(path))


def _entry(
    row: Mapping[str, Any],
    root: Path,
    channels: Sequence[int] | None,
    num_channels: int,
    latents_dir: Path | None,
    masks_only: bool,
) -> dict[str, Any]:
    """The arguments of a ``Case``, less its name and modality."""
    fields = {key: value for key, value in row.items() if key not in ("image", "label")}
    fields |= {key: str(_path(row[key], root)) for key in FILE_COLUMNS if key in row}
    entry: dict[str, Any] = {"label": _path(row["label"], root) if "label" in row else None, "fields": fields}
    needed = "label" if masks_only else "image"
    if not row.get(needed):
        raise UserError(f"{{entry}} has no {needed}; it has {brief(f'{k}: {v}' for k, v in row.items()) or 'nothing'}.")
    if masks_only:
        return entry
    images = [_path(value, root) for value in (row["image"] if isinstance(row["image"], list) else [row["image"]])]
    images = _numbered_files(images[0], num_channels) or images
    if images[0].name.endswith(_LATENT_SUFFIX):
        return {**entry, "latent": images[0]}
    if latents_dir is not None:
        relative = images[0].relative_to(root).parent if images[0].is_relative_to(root) else Path()
        latent = Path(os.path.abspath(latents_dir / relative / (volume_stem(images[0]) + _LATENT_SUFFIX)))
        sidecar = latent.with_name(latent.name + ".json")
        fields.update(clean_keys(read_table(sidecar)) if sidecar.exists() else {})
        return {**entry, "latent": latent}
    if len(images) == 1:
        return {**entry, "images": tuple(images), "channels": None if channels is None else tuple(channels)}
    if channels is None or max(channels) >= len(images):
        raise UserError(f"{images[0]} is one of {len(images)} channel files. Choose, for example with --channels 0.")
    return {**entry, "images": tuple(images[channel] for channel in channels)}


def _numbered_files(path: Path, num_channels: int) -> list[Path]:
    """nnU-Net's first version lists ``NAME.nii.gz`` and stores ``NAME_0000.nii.gz``."""
    stem = volume_stem(path)
    files = [path.with_name(f"{stem}_{index:04d}{path.name[len(stem) :]}") for index in range(max(num_channels, 1))]
    return files if not os.path.exists(path) and os.path.exists(files[0]) else []


def _channel_names(header: Mapping[str, Any]) -> list[str]:
    names = header.get("channel_names", header.get("modality", []))
    if isinstance(names, Mapping):
        return [str(names[key]) for key in sorted(names, key=lambda key: str(key).zfill(4))]
    return [str(name) for name in names] if isinstance(names, list) else [str(names)]


def _modality(stated: object, channel_names: Sequence[str], channels: Sequence[int] | None) -> str | None:
    if stated is not None:
        return modality_name(str(stated))
    chosen = [name for index, name in enumerate(channel_names) if channels is None or index in channels]
    names = {modality_name(name) for name in chosen or channel_names}
    if len(names) <= 1:
        return next(iter(names), None)
    if len({is_ct(name) for name in names}) > 1:
        raise UserError(f"The channels mix CT with other scans ({brief(chosen)}). Choose one kind with --channels.")
    return "ct" if is_ct(names.pop()) else "mri"
