"""Which entries of a folder are volumes."""

from pathlib import Path

from monai_gen.data.io.bitmaps import BITMAP_SUFFIXES, is_bitmap
from monai_gen.data.io.dicom.files import (
    CONTOUR_MODALITIES,
    DICOM_SUFFIXES,
    Role,
    dicom_files,
    dicom_modality,
    first_role,
    folders_below,
    is_dicom_file,
    series_in,
    visible,
)
from monai_gen.data.io.itk_files import METAIMAGE_SUFFIXES
from monai_gen.data.io.nifti import NIBABEL_SUFFIXES
from monai_gen.data.io.nrrd_files import NRRD_SUFFIXES

VOLUME_SUFFIXES = (*NIBABEL_SUFFIXES, *NRRD_SUFFIXES, *METAIMAGE_SUFFIXES)
_VOXEL_FILE_SUFFIXES = (".img", ".raw", ".zraw")
_NOTE_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".md", ".yaml", ".yml", ".bval", ".bvec", ".log", ".html", ".pdf")


def volume_stem(path: Path) -> str:
    """The file's name without its volume suffix."""
    known = (*VOLUME_SUFFIXES, ".img", *(() if path.is_dir() else (*BITMAP_SUFFIXES, *DICOM_SUFFIXES)))
    suffix = next((suffix for suffix in known if path.name.lower().endswith(suffix)), "")
    return path.name[: len(path.name) - len(suffix)]


def is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def is_dicom_folder(path: Path) -> bool:
    """Whether a folder is one DICOM scan, and not a folder of cases. Masks and scouts may lie with the slices."""
    if not path.is_dir() or _series_folders(path) != [path] or _has_a_series_in_each_file(path):
        return False
    return len(dicom_files(path)) >= sum(map(is_volume_file, visible(path)))


def _series_folders(folder: Path) -> list[Path]:
    """The folders with scans, at any depth. Those with scouts or screenshots count only if there is no other."""
    roles = {path: first_role(path) for path in folders_below(folder)}
    best = next(role for role in Role if role in roles.values())
    return [path for path, role in roles.items() if role is best is not Role.OTHER]


def _has_a_series_in_each_file(folder: Path) -> bool:
    """As a folder of radiographs or of enhanced files has."""
    best, seen = first_role(folder), set()
    for role, uid in series_in(folder):
        if role is best:
            if uid in seen:
                return False
            seen.add(uid)
    return len(seen) > 1


def list_volumes(folder: Path, passed_over: list[str] | None = None, *, contours: bool = False) -> list[Path]:
    """The volume files in ``folder``, and the DICOM series at any depth below it, without hidden ones.

    A subfolder with one series stands for it, so that the case has the patient's name. Pictures count only where
    there is no volume, here or deeper: beside volumes they are screenshots and the like.

    Args:
        passed_over: gets ``PATH (why)`` for everything else, except notes, tables and a header's voxel file.
        contours: also list RTSTRUCT and SEG files, and folders of them.
    """
    entries, notes = visible(folder), [] if passed_over is None else passed_over
    found = [path for path in entries if is_volume_file(path)]
    loose = [path for path in entries if not is_volume_file(path) and is_dicom_file(path)]
    found += _loose_dicom(folder, loose, contours)
    subfolders = [path for path in entries if path.is_dir() and path not in found]
    for path in subfolders:
        found += _in_subfolder(path, notes, contours)
    deeper = (path for top in subfolders for below in folders_below(top) for path in visible(below))
    if not found and not any(map(is_volume_file, deeper)):
        found = [path for path in entries if is_bitmap(path)]
    taken = {*found, *subfolders, *(loose if folder in found else ())}
    for path in entries:
        if path not in taken and not path.name.lower().endswith((*_NOTE_SUFFIXES, *_VOXEL_FILE_SUFFIXES, "dicomdir")):
            notes.append(f"{path} ({'a picture beside volumes' if is_bitmap(path) else 'not a volume'})")
    return sorted(found)


def _loose_dicom(folder: Path, files: list[Path], contours: bool) -> list[Path]:
    """The cases among the DICOM files directly in a folder."""
    if not files:
        return []
    labels = [file for file in files if dicom_modality(file) in CONTOUR_MODALITIES] if contours else []
    best = first_role(folder)
    if best is Role.OTHER or (best is not Role.SCAN and _series_folders(folder) != [folder]):
        return labels
    if len(files) > 1 and not _has_a_series_in_each_file(folder):
        return [folder, *labels]
    return [file for file, (role, _) in zip(files, series_in(folder), strict=False) if role is best] + labels


def _in_subfolder(folder: Path, notes: list[str], contours: bool) -> list[Path]:
    series = _series_folders(folder)
    if contours and not series and any(dicom_modality(file) in CONTOUR_MODALITIES for file in dicom_files(folder)):
        return [folder]
    if not series:
        notes.append(f"{folder} (a folder without a DICOM series)")
    elif len(series) > 1:
        others = (path for path in folders_below(folder) if path not in series and first_role(path) is not Role.OTHER)
        notes += [f"{path} (a {first_role(path).value})" for path in others]
    return [folder] if len(series) == 1 else series
