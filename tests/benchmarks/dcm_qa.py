"""Compare each DICOM series of neurolabusc's dcm_qa sets with its reference NIfTI, in world space.

    python -m tests.benchmarks.dcm_qa FOLDER... [--dcm2niix PROGRAM]

A FOLDER is a copy of one set, with ``In`` and ``Ref``. Where ``Ref`` has no NIfTI for a series, PROGRAM makes one.
"""

import argparse
import gzip
import itertools
import json
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from pydicom.errors import InvalidDicomError
from scipy import ndimage

from monai_gen.data.io.formats import read_volume
from monai_gen.errors import UserError

# dcm2niix resamples these from the series, or leaves them out of it.
DERIVED = ("_Tilt", "_Eq")


def series_of(folder, scratch):
    """Each series of images in a folder of its own, with its headers."""
    series = defaultdict(list)
    for number, path in enumerate(sorted(path for path in folder.rglob("*") if path.is_file())):
        if path.suffix == ".gz":
            content, path = gzip.decompress(path.read_bytes()), scratch / f"{number}.dcm"
            path.write_bytes(content)
        try:
            item = pydicom.dcmread(path, stop_before_pixels=True)
        except InvalidDicomError:
            continue
        if "Rows" in item:
            series[item.SeriesInstanceUID, item.SeriesNumber, item.SOPClassUID].append(item)
    for number, items in enumerate(series.values()):
        (own := scratch / str(number)).mkdir()
        for index, item in enumerate(items):
            (own / f"{index}.dcm").symlink_to(Path(item.filename).absolute())
        yield own, items


def references(folder, number):
    """The NIfTI files of a series number, each with its factor back to DICOM's rescaled values."""
    found = []
    for path in sorted(folder.glob("*.nii*")):
        sidecar = path.with_name(path.name.partition(".nii")[0] + ".json")
        facts = json.loads(sidecar.read_text(errors="replace")) if sidecar.exists() else {}
        if facts.get("SeriesNumber") == number and not any(mark in path.name for mark in DERIVED):
            own_scale = facts.get("UsePhilipsFloatNotDisplayScaling")
            found.append((path, facts["PhilipsRescaleSlope"] * facts["PhilipsScaleSlope"] if own_scale else 1))
    return found


def tilted_step(items):
    """The RAS step between the slices of a tilted gantry, by their positions, or None for an upright stack.

    dcm2niix gives such a stack's own voxels a step that is shorter by the tilt's cosine, and expects that its
    resampled copy is used.
    """
    if not items[0].get("GantryDetectorTilt") or len(items) < 2:
        return None
    positions = sorted((item.ImagePositionPatient for item in items), key=lambda position: position[2])
    return np.subtract(positions[-1], positions[0]) / (len(items) - 1) * [-1, -1, 1]


def difference(volume, files, step=None):
    """Why some channel equals no reference volume of its own, to 0.05 mm at each corner, or nothing."""
    ours, wanted, gaps = volume.to_ras(), [], []
    for path, factor in files:
        image = nib.as_closest_canonical(nib.load(path))
        if image.shape[:3] == ours.shape and image.get_data_dtype().names is None:
            corners = list(itertools.product(*[(0, size - 1) for size in ours.shape], [1]))
            affine = image.affine.copy()
            affine[:3, 2] = affine[:3, 2] if step is None else step
            gaps.append(np.linalg.norm(corners @ (affine - ours.affine).T, axis=1).max())
            array = image.get_fdata(dtype=np.float32).reshape(*ours.shape, -1) * np.float32(factor)
            wanted += list(np.moveaxis(array, -1, 0)) if gaps[-1] < 0.05 else []
    if not wanted:
        return f"corners {min(gaps):.3f} mm off" if gaps else f"no reference has the shape {ours.shape}"
    for number, values in enumerate(ours.array):
        margin = 1e-4 * np.abs(values).max()
        equal = (index for index, other in enumerate(wanted) if np.abs(values - other).max() <= margin)
        if (index := next(equal, None)) is None:
            return f"volume {number} of {len(ours.array)} equals none of the {len(wanted)} references left"
        del wanted[index]
    return ""


def upright_copy(file):
    """dcm2niix's resampled copy of a tilted stack, and how far it had to move along z to start in its own first slice.

    For one direction of tilt, dcm2niix's two files of a series do not agree.
    """
    own, image = nib.load(file), nib.load(file.with_name(file.name.replace(".nii", "_Tilt_1.nii")))
    normal, affine = np.cross(*own.affine[:3, :2].T), image.affine.copy()
    affine[2, 3] += (moved := normal @ (own.affine - affine)[:3, 3] / normal[2])
    return nib.Nifti1Image(image.dataobj, affine), moved


def follows(volume, image):
    """Whether the image matches best with no shift along any axis."""
    points = np.random.default_rng(0).integers(0, volume.shape, (50_000, 3))
    places = nib.affines.apply_affine(np.linalg.solve(image.affine, volume.affine), points)
    copy, values = image.get_fdata(dtype=np.float32), volume.array[0][tuple(points.T)]
    errors = [
        np.abs(ndimage.map_coordinates(copy, (places + shift).T, order=1, mode="nearest") - values).mean()
        for shift in (np.zeros(3), *np.eye(3), *-np.eye(3))
    ]
    return np.argmin(errors) == 0 and errors[0] < 0.05 * values.std()


def is_true_cause(message, items):
    """Checked on the headers, without the reader."""
    if "without a position" in message:
        return not all("ImagePositionPatient" in item for item in items)
    if "stacks that differ" in message:
        keywords = ("Rows", "Columns", "PixelSpacing", "ImageOrientationPatient")
        return len({str([item.get(keyword) for keyword in keywords]) for item in items}) > 1
    if "unevenly spaced" in message:
        gaps = np.linalg.norm(np.diff(np.unique([item.ImagePositionPatient for item in items], axis=0), axis=0), axis=1)
        return gaps.max() > 1.1 * gaps.min()
    return False


def outcome(folder, items, reference_folder, program):
    try:
        volume = read_volume(folder)
    except UserError as error:
        return "refused with the true cause" if is_true_cause(str(error), items) else "WRONG", str(error)
    files, kind = references(reference_folder, items[0].SeriesNumber), "agree"
    if not files and program:
        (made := folder.with_name(f"{folder.name}-reference")).mkdir()
        subprocess.run([program, "-p", "n", "-f", "%s", "-o", made, folder], capture_output=True)
        files, kind = references(made, items[0].SeriesNumber), "agree with dcm2niix"
    if not files:
        return "no reference", str(items[0].ImageType)
    fault = difference(volume, files)
    if fault and (step := tilted_step(items)) is not None:
        fault, kind = difference(volume, files, step), f"{kind}, tilted"
        copy, moved = upright_copy(files[0][0])
        fault = fault or ("" if follows(volume, copy) else "it is not where the upright copy is")
        if not fault and abs(moved) > 0.05:
            return kind, f"dcm2niix's upright copy is {abs(moved):.1f} mm from its own first file, and was moved there"
    return "WRONG" if fault else kind, fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--dcm2niix")
    options, total = parser.parse_args(), Counter()
    for folder in options.folders:
        counts = Counter()
        with tempfile.TemporaryDirectory() as scratch:
            for own, items in series_of(folder / "In", Path(scratch)):
                kind, detail = outcome(own, items, folder / "Ref", options.dcm2niix)
                counts[kind] += 1
                if detail:
                    print(f"  series {items[0].SeriesNumber}, {items[0].get('SeriesDescription')}: {kind}: {detail}")
        print(f"{folder.name}: {dict(counts)}", flush=True)
        total += counts
    print(f"In all: {dict(total)}")
    raise SystemExit(bool(total["WRONG"]))


if __name__ == "__main__":
    main()
