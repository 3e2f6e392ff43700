"""Models that work at ``target_spacing``, and return each input's own grid."""

import highdicom
import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from monai_gen.data import Volume, read_image, read_label
from tests.data.label_files import OBLIQUE, ct, listed, nifti, organs, painted
from tests.data.test_dicom_writing import read_by_itk
from tests.support import QUICK, read_json, run_config

FEW = QUICK | {"max_steps": 2, "num_previews": 0, "roi_labels": []}
FEW = {key: value for key, value in FEW.items() if "phantom" not in key}


def test_a_dicom_series_with_a_mask_for_each_organ_comes_back_as_dicom(real_data, tmp_path):
    scan = read_image(series := real_data / "formats/dicom_ct_STS_019")
    masks = {"fat": (scan.array[0] > -150) & (scan.array[0] < -50), "bone": scan.array[0] > 300}
    for name, mask in masks.items():
        nifti(tmp_path / f"organs/{name}.nii", mask, scan.affine)
    data = listed(tmp_path, {"modality": "CT", "training": [{"image": str(series), "label": "organs"}]})
    stages = "autoencoder,diffusion,controlnet,generate"
    run_config(
        "pipeline",
        **FEW,
        data=data,
        target_spacing=5,
        output_format="dicom",
        stages=stages,
        output_dir=tmp_path / "run",
    )

    manifest, samples = read_json(tmp_path / "run/model/manifest.json"), tmp_path / "run/samples"
    assert manifest["target_spacing"] == [5, 5, 5] == pytest.approx(manifest["scans"]["spacing"])
    index = read_json(samples / "dataset.json")
    (row,) = index["training"]
    saved, label = nib.load(samples / row["image"]), np.asarray(nib.load(samples / row["label"]).dataobj)
    assert scan.has_grid(saved.shape, saved.affine)
    assert all(np.array_equal(label == n, masks[index["labels"][str(n)]]) for n in (1, 2))
    ours, theirs = Volume(saved.get_fdata()[None], saved.affine).to_ras(), read_by_itk(samples / row["dicom"] / "image")
    assert theirs.to_ras().has_grid(ours.shape, ours.affine) and np.array_equal(theirs.to_ras().array, ours.array)
    segmentation = highdicom.seg.segread(samples / row["dicom"] / "segmentation.dcm")
    volume = segmentation.get_volume().array
    assert [volume[..., n].sum() for n in (0, 1)] == [(label == n).sum() for n in (1, 2)]


def test_an_edit_at_another_spacing_changes_only_its_own_place(tmp_path):
    rows = [{"image": str(nifti(tmp_path / f"s{n}.nii", ct(n), OBLIQUE)), "label": f"m{n}.nii"} for n in range(2)]
    for row in rows:
        nifti(tmp_path / row["label"], painted({"liver": 1, "tumour": 2}), OBLIQUE)
    data = listed(tmp_path, {"modality": "CT", "labels": {"1": "liver", "2": "tumour"}, "training": rows})
    settings = {key: value for key, value in FEW.items() if key != "mask_embedding_channels"} | {"roi_labels": "tumour"}
    run_config("inpainting:pipeline", **settings, data=data, target_spacing=2.5, output_dir=tmp_path / "run")
    model, out = tmp_path / "run/model", tmp_path / "out"
    run_config("inpainting:generate", model_dir=model, scans=data, edit="remove", num_steps=1, output_dir=out)
    row = read_json(out / "dataset.json")["training"][0]
    edited, region = read_image(out / row["image"]), read_label(out / row["region"]).array[0] > 0
    changed = edited.array[0] != ct(0)
    assert edited.has_grid(ct(0).shape, OBLIQUE) and changed[organs()["tumour"]].all()
    blended = ndimage.distance_transform_edt(~region) <= 2
    assert not changed[~blended].any() and blended.mean() < 0.9
