import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.nets import UNet
from safetensors.torch import load_file
from torch import nn

from monai_gen.data import check_data
from monai_gen.data.cases import Case, DataList
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, register_network
from monai_gen.segmentation.folder import SegmenterFolder
from monai_gen.utils.files import array_checksum
from tests.support import ROOT, read_json, run_config

STORED = ROOT / "tests/fixtures/segmenter_1"
# Sagittal slices, as a scanner may store them: no axis is where RAS has it.
AFFINE = np.array([[0, 0, -3.0, 40], [-1.0, 0, 0, 10], [0, 1.0, 0, -5], [0, 0, 0, 1]])


@register_network
class Threshold(nn.Module):
    """The second class is what is over ``level``."""

    def __init__(self, level=0.6):
        super().__init__()
        self.level = nn.Parameter(torch.tensor(level))

    def forward(self, image):
        return torch.cat([self.level.expand_as(image), image], 1)


def write_scan(path, *, island=False):
    """Returns where its organ is."""
    organ = np.zeros((30, 24, 9), bool)
    organ[:14, 6:16, 2:6] = True
    image = np.where(organ, 500, -100).astype(np.int16)
    image[24:28, 18:22, 7] = 500 if island else -100
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(image, AFFINE), path)
    return organ


def stored(folder, *, level=0.6, window=(8, 8, 8), **options):
    organ = write_scan(folder / "train.nii.gz")
    nib.save(nib.Nifti1Image(organ.astype(np.int16) * 300, AFFINE), folder / "mask.nii.gz")
    case = Case("train", (folder / "train.nii.gz",), folder / "mask.nii.gz", modality="ct")
    data = check_data(DataList([case], {300: "organ"}), val_fraction=0, label_bits=9, **options)
    network = Architecture(name="Threshold", arguments={"level": level}).build()
    SegmenterFolder(folder / "model").save(network, data, window=window)
    return folder / "model"


def segment(model, scans, output_dir):
    run_config(
        "few_labels:segment", model_dir=model, scans=scans, output_dir=output_dir, precision="fp32", device="cpu"
    )


@pytest.mark.parametrize(
    "options", [{}, {"target_spacing": [3, 2, 2]}, {"spatial_dims": 2, "target_spacing": [2], "window": (8, 8)}]
)
def test_a_label_map_has_its_scans_name_and_grid_and_no_island(options, tmp_path):
    organ = write_scan(tmp_path / "scans/new one.nii.gz", island=True)
    segment(stored(tmp_path, **options), tmp_path / "scans", tmp_path / "out")
    found = nib.load(tmp_path / "out/new_one.nii.gz")
    assert np.allclose(found.affine, AFFINE) and np.array_equal(found.dataobj, organ * 300)


def test_only_what_has_changed_is_labelled_again_and_nobodys_file_is_replaced(tmp_path, log):
    model, scans, out = stored(tmp_path), tmp_path / "scans", tmp_path / "out"
    for name in "ab":
        write_scan(scans / f"{name}.nii.gz")
    with pytest.raises(UserError, match="in the way(.|\n)*a.nii.gz"):
        segment(model, scans, scans)
    segment(model, scans, out)
    write_scan(scans / "b.nii.gz", island=True)
    segment(model, scans, out)
    assert "1 of 2 are already done" in log.text
    segment(stored(tmp_path, level=2.0), scans, out)
    assert not nib.load(out / "a.nii.gz").get_fdata().any() and len(list(model.glob("[!.]*"))) == 2
    shutil.copy(tmp_path / "mask.nii.gz", out / "a.nii.gz")
    with pytest.raises(UserError, match="in the way(.|\n)*a.nii.gz"):
        segment(stored(tmp_path), scans, out)


def test_an_earlier_releases_folder_continues_but_for_a_corrected_label(tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    (out / "records/labels").mkdir(parents=True)
    out.joinpath("records/label_names.json").write_text('{"300": "organ", "1": "my note"}')
    for name in "ab":
        organ = write_scan(scans / f"{name}.nii.gz").astype(np.int16)
        nib.save(nib.Nifti1Image(organ * (1 + (name == "b")), AFFINE), out / f"{name}.nii.gz")
        record = {"maker": "another segmenter", "voxels": array_checksum(organ[None])}
        (out / f"records/labels/{name}.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"another folder:\n  - [^\n]*b.nii.gz$"):
        segment(model := stored(tmp_path), scans, out)
    with pytest.raises(UserError, match="the labels 1 have other names"):
        segment(model, scans / "a.nii.gz", out)
    (out / "b.nii.gz").unlink()
    segment(model, scans, out)
    assert all(np.array_equal(nib.load(out / f"{name}.nii.gz").dataobj, organ * 300) for name in "ab")
    assert "my note" in (out / "superseded/edited/records/label_names.json").read_text()


def test_a_bad_scan_is_named_after_the_others_are_labelled(tmp_path):
    for name in "ab":
        write_scan(tmp_path / f"scans/{name}.nii.gz")
    nib.save(nib.Nifti1Image(np.random.rand(8, 8, 8).astype(np.float32), AFFINE), tmp_path / "scans/a.nii.gz")
    with pytest.raises(UserError, match="a.nii.gz is marked as CT but"):
        segment(stored(tmp_path), tmp_path / "scans", tmp_path / "out")
    assert [path.name for path in tmp_path.glob("out/*.gz")] == ["b.nii.gz"]


def test_a_stored_segmenter_of_format_1_gives_its_labels_and_loads_in_stock_monai(tmp_path):
    segment(STORED / "model", STORED / "scan.nii.gz", tmp_path)
    found, expected = (nib.load(path).get_fdata() for path in (tmp_path / "scan.nii.gz", STORED / "label.nii.gz"))
    assert 0.1 < (expected > 0).mean() < 0.9 and (found == expected).mean() > 0.999
    description = read_json(STORED / "model/segmenter.json")
    UNet(**description["architecture"]["arguments"]).load_state_dict(load_file(STORED / "model" / description["file"]))


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "newer"), ({"sha256": "0"}, "checksum"), ({"window": 0}, "valid")]
)
def test_a_damaged_or_newer_segmenter_is_refused(change, message, tmp_path):
    path = shutil.copytree(STORED / "model", tmp_path / "model") / "segmenter.json"
    path.write_text(json.dumps(read_json(path) | change))
    with pytest.raises(UserError, match=message):
        segment(tmp_path, STORED / "scan.nii.gz", tmp_path / "out")
