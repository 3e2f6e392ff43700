"""Which entries of a folder are volumes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from monai_gen.data.io.bitmaps import BITMAP_SUFFIXES, is_bitmap
from monai_gen.data.io.dicom.files import (
    DICOM_SUFFIXES,
    Role,
    contour_kind,
    contours_below,
    dicom_files,
    first_role,
    folders_below,
    roles_in,
    visible,
)
from monai_gen.data.io.itk_files import METAIMAGE_SUFFIXES
from monai_gen.data.io.nifti import NIBABEL_SUFFIXES
from monai_gen.data.io.nrrd_files import NRRD_SUFFIXES

VOLUME_SUFFIXES = (*NIBABEL_SUFFIXES, *NRRD_SUFFIXES, *METAIMAGE_SUFFIXES)
FORMAT_ADVICE = "Convert to NIfTI, with the voxel spacing. NRRD, MHA, DICOM and pictures such as PNG are read too."


def volume_stem(path: Path) -> str:
    """The file's name without its volume suffix."""
    name, of_files = path.name, (*BITMAP_SUFFIXES, *DICOM_SUFFIXES)
    suffix = next(filter(name.lower().endswith, (*VOLUME_SUFFIXES, ".img", *of_files)), "")
    return name if suffix in of_files and path.is_dir() else name[: len(name) - len(suffix)]


def is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def is_dicom_folder(path: Path) -> bool:
    """Whether a folder is one DICOM scan, and not a folder of cases. Masks and scouts may lie with the slices."""
    if not path.is_dir() or first_role(path) is Role.OTHER:
        return False
    if _with_scans(_roles_below(path)) != [path] or _dicom_cases(path) != [path]:
        return False
    return len(dicom_files(path)) >= sum(map(is_volume_file, visible(path)))


def _roles_below(folder: Path) -> dict[Path, Role]:
    return {path: role for path in folders_below(folder) if (role := first_role(path)) is not Role.OTHER}


def _with_scans(roles: Mapping[Path, Role]) -> list[Path]:
    """Folders of scouts or screenshots count only if there is no other."""
    best = next((role for role in Role if role in roles.values()), None)
    return [path for path, role in roles.items() if role is best]


def _dicom_cases(folder: Path) -> list[Path]:
    """The folder, or its files if each is a series of its own, as radiographs and enhanced files are."""
    best, files = first_role(folder), dict[str, Path]()
    for path, role, uid in roles_in(folder):
        if role is best and files.setdefault(uid, path) != path:
            return [folder]
    return list(files.values()) if len(files) > 1 else [folder]


def list_volumes(folder: Path, *, contours: bool = False) -> list[Path]:
    """The volume files in ``folder``, and the DICOM series at any depth below it, without hidden ones.

    A subfolder with one series stands for it, so that the case has the patient's name. Pictures count only where
    there is no volume, here or deeper: beside volumes they are screenshots and the like.
    With ``contours``, RTSTRUCT and SEG files, and folders of them, are listed too.
    """
    entries, roles = visible(folder), _roles_below(folder)
    series = [case for path in _with_scans(roles) for case in _dicom_cases(path)]
    tops = {case: folder.joinpath(*case.relative_to(folder).parts[:1]) for case in series}
    counts = Counter(tops.values())
    found = {top if counts[top] == 1 else case for case, top in tops.items()}
    if folder in found and len(loose := dicom_files(folder)) == 1:
        found = found - {folder} | set(loose)
    found |= {path for path in entries if is_volume_file(path) or (contours and _holds_contours(path, counts))}
    if not found and not any(is_volume_file(path) for below in folders_below(folder) for path in visible(below)):
        found = {path for path in entries if is_bitmap(path)}
    return sorted(found, key=lambda path: path.parts)


def _holds_contours(path: Path, with_scans: Mapping[Path, int]) -> bool:
    return bool(path not in with_scans and contours_below(path) if path.is_dir() else contour_kind(path))
