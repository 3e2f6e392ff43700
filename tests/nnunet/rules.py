"""nnU-Net's rules for a raw data set and ours for its folds, written without the package, and samples made by hand."""

import json
import re

import nibabel as nib
import numpy as np

from tests.support import read_json, save_nifti


def checked(folder):
    """The folder's ``dataset.json`` and folds."""
    dataset, splits = read_json(folder / "dataset.json"), read_json(folder / "splits_final.json")
    labels, count = dataset["labels"], len(dataset["channel_names"])
    assert labels["background"] == 0 and list(labels.values()) == list(range(len(labels)))
    assert labels.get("ignore", len(labels) - 1) == len(labels) - 1
    assert list(dataset["channel_names"]) == [str(index) for index in range(count)]
    names = [path.name.removesuffix(dataset["file_ending"]) for path in (folder / "labelsTr").iterdir()]
    assert len(names) == dataset["numTraining"]
    expected = {f"{name}_{index:04d}.nii.gz" for name in names for index in range(count)}
    assert {path.name for path in (folder / "imagesTr").iterdir()} == expected
    for name in names:
        label = nib.load(folder / f"labelsTr/{name}.nii.gz")
        assert label.ndim == 3 and set(np.unique(label.dataobj)) <= set(labels.values())
        for image in (nib.load(folder / f"imagesTr/{name}_{index:04d}.nii.gz") for index in range(count)):
            assert image.shape == label.shape and np.array_equal(image.affine, label.affine)
            assert np.isfinite(image.dataobj).all()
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
