"""nnU-Net's own check of a raw data set, our rules for its folds, and samples made by hand."""

import json
import multiprocessing.dummy
import re
from types import SimpleNamespace
from unittest.mock import patch

import nibabel as nib
import numpy as np
from nnunetv2.experiment_planning import verify_dataset_integrity as integrity

from tests.support import read_json, save_nifti


def verify_with_nnunet(folder):
    """In threads, since each of its processes would take seconds to import PyTorch."""
    with patch.object(integrity, "multiprocessing", SimpleNamespace(get_context=lambda _: multiprocessing.dummy)):
        integrity.verify_dataset_integrity(str(folder), num_processes=1)


def checked(folder):
    """The folder's ``dataset.json`` and folds."""
    dataset, splits = read_json(folder / "dataset.json"), read_json(folder / "splits_final.json")
    verify_with_nnunet(folder)
    names = [path.name.removesuffix(dataset["file_ending"]) for path in (folder / "labelsTr").iterdir()]
    real = [name for name in names if not re.match("synthetic_", name)]
    assert sorted(name for fold in splits for name in fold["val"]) == sorted(real)
    for fold in splits:
        assert set(fold) == {"train", "val"} and fold["val"] and set(fold["train"]) <= set(names)
        assert set(real) - set(fold["train"]) == set(fold["val"])
    return dataset, splits


def validated_without(splits, name):
    """The validation cases of the folds that do not train on a sample."""
    return sorted(case for fold in splits if name not in fold["train"] for case in fold["val"])


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def write_samples(folder, samples, *, affine=None, **header):
    """A folder as version 0.1.0 wrote it, from ``(image, label, record)`` by name."""
    rows = []
    for name, (image, label, record) in samples.items():
        rows.append({"image": f"./imagesTr/{name}.nii.gz", "name": name, "modality": "mri", **record})
        save_nifti(folder / rows[-1]["image"], image, affine)
        if label is not None:
            rows[-1]["label"] = f"./labelsTr/{name}.nii.gz"
            save_nifti(folder / rows[-1]["label"], label, affine)
    content = {"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "organ", "2": "lesion"}, "training": rows}
    (folder / "dataset.json").write_text(json.dumps(content | header))
    return folder
