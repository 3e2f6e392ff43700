"""Writing real cases and samples in nnU-Net's layout."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import affines, orientations
from tqdm import tqdm

from monai_gen import __version__, distributed
from monai_gen.data.patients import cases_by_patient
from monai_gen.data.tissue import background_of
from monai_gen.data.volume import Volume
from monai_gen.errors import brief
from monai_gen.generation.sample_index import from_patient_of
from monai_gen.nnunet.cases import CaseSet, Examined, read_case
from monai_gen.nnunet.channels import ChannelTable, match_channels
from monai_gen.nnunet.folder import DatasetFolder
from monai_gen.nnunet.folds import Fold
from monai_gen.nnunet.labels import LabelTable, match_labels
from monai_gen.nnunet.patients import Patients
from monai_gen.utils.background import Writers

logger = logging.getLogger(__name__)

_ENDING = ".nii.gz"
_WRITERS = 3
# Below this median share of a grid, nnU-Net standardises over the non-zero voxels.
_CROPPED_SHARE = 0.75


@dataclass(frozen=True)
class _Entry:
    """A case of the data set. It gets these ``channels`` of its scan, and the order of axes that ``like`` has."""

    name: str
    item: Examined
    channels: Sequence[int]
    like: np.ndarray
    synthetic: bool = False

    @property
    def files(self) -> list[str]:
        folder = "imagesTr" if self.item.case.label else "imagesTs"
        images = [f"{folder}/{self.name}_{index:04d}{_ENDING}" for index in range(len(self.channels))]
        return images + [f"labelsTr/{self.name}{_ENDING}"] * bool(self.item.case.label)


def _entries(real: CaseSet, samples: CaseSet, patients: Patients, channels: ChannelTable) -> list[_Entry]:
    """nnU-Net does not reorient. So real cases keep their axes, and a sample takes its source's, or the commonest."""
    own = {item.name: item.affine for item in real.cases}
    codes = {name: orientations.aff2axcodes(affine) for name, affine in own.items()}
    counts = Counter(codes.values())
    typical = max(own, key=lambda name: counts[codes[name]])
    entries = [_Entry(item.name, item, range(item.num_channels), item.affine) for item in real.cases]
    for item in samples.cases:
        lineage = patients.lineages[item.name]
        like = own[lineage.sources[0] if lineage.sources else typical]
        entries.append(_Entry(lineage.name, item, channels.of_samples, like, synthetic=True))
    return entries


def _compact(array: np.ndarray) -> np.ndarray:
    """In int16 if that loses nothing."""
    whole = array.clip(-(2**15), 2**15 - 1).astype(np.int16)
    return whole if np.array_equal(whole, array) else array


def _on_grid(array: np.ndarray, affine: np.ndarray, like: np.ndarray) -> Volume:
    volume = Volume(array, affine).oriented_like(Volume(array, like))
    sizes = affines.voxel_sizes(volume.affine)
    if volume.shape[2] > 1 or sizes[2] >= sizes.max():
        return volume
    # nnU-Net slices along the coarsest axis, which for a picture must be its third.
    return Volume(volume.array, volume.affine @ np.diag([1, 1, 2 * sizes.max() / sizes[2], 1]))


def _volumes(entry: _Entry, labels: LabelTable, clear_background: bool) -> list[Volume]:
    """One for each of the entry's files."""
    image, label = read_case(entry.item.case, real=not entry.synthetic)
    scan = image.array[list(entry.channels)]
    # An edited scan keeps its own background.
    is_edit = entry.item.case.fields.get("from_scan") in ("inpainting", "counterfactual")
    if clear_background and entry.synthetic and label and not is_edit:
        scan = np.where(background_of(scan, label.array[0]), 0, scan)
    arrays = [_compact(channel[None]) for channel in scan]
    arrays += [labels.renumber(label.array, synthetic=entry.synthetic)] if label else []
    return [_on_grid(array, image.affine, entry.like) for array in arrays]


def _is_sheared(affine: np.ndarray) -> bool:
    axes = affine[:3, :3] / affines.voxel_sizes(affine)
    return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)


def _description(entries: Sequence[_Entry], labels: LabelTable, channels: ChannelTable) -> dict[str, Any]:
    """It names no case, since nnU-Net copies it into every trained model."""
    synthetic, labelled = sum(e.synthetic for e in entries), sum(bool(e.item.case.label) for e in entries)
    content = {
        "description": f"{labelled - synthetic} real and {synthetic} synthetic cases, from monai_gen {__version__}",
        "channel_names": {str(index): name for index, name in enumerate(channels.names)},
        **labels.dataset_entries(),
        "numTraining": labelled,
        "file_ending": _ENDING,
    }
    # nnU-Net's usual reader, SimpleITK, has no sheared grids.
    sheared = any(_is_sheared(entry.item.affine) for entry in entries)
    return content | ({"overwrite_image_reader_writer": "NibabelIO"} if sheared else {})


def _provenance(samples: CaseSet, patients: Patients, folds: Sequence[Fold], labels: LabelTable) -> dict[str, Any]:
    """A patient goes by the name of their first case, since an id may be a record number."""
    first_case = {patient: names[0] for patient, names in cases_by_patient(patients.of_case).items()}
    return {
        "patients": {name: first_case[patient] for name, patient in patients.of_case.items()},
        "samples": {
            lineage.name: {"sample": name, "sources": lineage.sources, "traced": lineage.traced}
            for name, lineage in patients.lineages.items()
        },
        "left_out": samples.left_out,
        "seen_by_generator": [sorted(first_case[patient] for patient in fold.seen) for fold in folds],
        "new_label_ids": {"data": labels.real, "samples": labels.synthetic},
    }


def _summarize(path: Path, real: CaseSet, samples: CaseSet, folds: Sequence[Fold]) -> None:
    if unlabelled := [item.name for item in real.cases if not item.case.label]:
        logger.warning("These cases have no label map, so they are in imagesTs and in no fold: %s.", brief(unlabelled))
    names = {item.name for item in real.cases}
    for number, fold in enumerate(folds):
        count = len(names.intersection(fold.train))
        logger.info(
            "Fold %d trains on %d real and %d synthetic cases, and validates on %d.",
            number, count, len(fold.train) - count, len(fold.val),
        )  # fmt: skip
    logger.info("%d real and %d synthetic cases are in %s", len(real.labelled), len(samples.cases), path)
    if not re.match(r"Dataset\d{3}_.", path.resolve().name):
        logger.info("nnU-Net finds a data set in nnUNet_raw by a name such as Dataset001_Liver. Rename it so.")


def samples_alone(samples: CaseSet, names: Sequence[str]) -> tuple[dict[str, Any], Iterator[tuple[str, Volume]]]:
    """``dataset.json`` and each file's volume, for a data set of only these samples, in their order and so named."""
    labels, channels = match_labels(samples, samples), match_channels(samples, samples)
    items = sorted(samples.cases, key=lambda item: int(item.case.fields["index"]))
    entries = [_Entry(name, x, channels.of_samples, x.affine, True) for name, x in zip(names, items, strict=True)]
    files = (pair for entry in entries for pair in zip(entry.files, _volumes(entry, labels, False), strict=True))
    return _description(entries, labels, channels), files


def export_dataset(
    output_dir: Path,
    *,
    real: CaseSet,
    samples: CaseSet,
    patients: Patients,
    folds: Sequence[Fold],
    labels: LabelTable,
    channels: ChannelTable,
    clear_background: bool | None = None,
) -> Path:
    """Write a NIfTI file for each channel and label map, the folds, ``provenance.json`` and ``dataset.json``.

    Args:
        clear_background: set samples to zero outside their tissue. By default this is done where nnU-Net standardises
            the real scans over their non-zero voxels, since a sample's tissue would otherwise come out far brighter.
    """
    folder, entries = DatasetFolder(output_dir), _entries(real, samples, patients, channels)
    is_cropped = np.median([item.occupied for item in real.labelled]) < _CROPPED_SHARE
    if clear_background is None and samples.cases and is_cropped and "CT" not in channels.names:
        clear_background = True
        logger.info("The real scans are zero outside their tissue, so the samples are given that background too.")

    def write() -> None:
        files, inputs = [f for e in entries for f in e.files], [f for e in entries for f in e.item.case.files]
        with folder.rewriting(files, inputs=inputs), closing(Writers(_WRITERS)) as writers:
            for entry in tqdm(entries, desc="writing", unit="case", delay=2):
                header = {"from_patient": from_patient_of(entry.item.case.fields) if entry.synthetic else None}
                for file, volume in zip(entry.files, _volumes(entry, labels, bool(clear_background)), strict=True):
                    writers.submit(partial(folder.write, file, volume, **header))
            writers.wait()
            folder.describe(
                dataset=_description(entries, labels, channels),
                splits=[{"train": fold.train, "val": fold.val} for fold in folds],
                provenance=_provenance(samples, patients, folds, labels),
            )

    distributed.on_main_at_length(write)
    _summarize(folder.path, real, samples, folds)
    return folder.path
