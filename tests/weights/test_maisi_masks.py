"""Masks for MAISI's weights: the clean-up of drawn ones, a library's, and the settings that choose among them."""

import json
import shutil

import numpy as np
import pytest
from scipy import ndimage

from monai_gen.data.io.formats import read_label
from monai_gen.errors import UserError
from monai_gen.generation import plan_samples
from monai_gen.generation.mask_planning import with_varied_lesions
from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.utils.files import content_checksum
from monai_gen.weights import ModelFolder
from tests.support import read_json, run_config, save_nifti
from tests.weights.published import ct_mask

GRID = {"output_size": (32, 32, 32), "spacing": (1.5, 1.5, 1.5)}


def anatomy():
    mask = np.zeros((32, 32, 32), np.uint8)
    mask[2:24, 2:30] = 200
    mask[4:14, 4:14, 2:12], mask[4:14, 16:26, 2:12], mask[4:14, 4:14, 14:24] = 1, 30, 4
    mask[4:14, 16:26, 14:24], mask[15:23, 4:12, 2:10] = 62, 95
    return mask


def flawed():
    mask = anatomy()
    mask[7:11, 7:11, 5:9], mask[7:11, 19:23, 5:9], mask[7:11, 7:11, 17:21] = 26, 23, 24
    mask[7:11, 19:23, 17:21], mask[17:21, 6:10, 4:8], mask[4:6, 4:14, 10:12] = 27, 128, 25
    mask[27:31, 4:8, 4:8] = 200  # It floats.
    mask[27:31, 20:24, 20:24], mask[24:27, 22, 22] = 3, 200  # It hangs by a thread.
    mask[17:21, 16:20, 4:8], mask[17:21, 22:26, 26:30] = 1, 19  # A second liver, and bowel apart from the gut.
    mask[12, 12, 22] = 200  # A hole in the pancreas.
    return mask


@pytest.mark.parametrize("version", [1, 2])
def test_a_drawn_mask_keeps_one_body_and_only_the_tumours_that_were_asked_for(version, imported, tmp_path, monkeypatch):
    def drawn(**settings):
        return plan_samples(imported[version][0], generate_masks=True, **GRID, **settings)[0].load().array[0]

    monkeypatch.setattr(MaskSampler, "_decoded", lambda *_: flawed())
    np.testing.assert_equal(drawn(), anatomy())
    for label, settings in ((26, {"anatomy_sizes": {"hepatic tumor": 0.3}}), (128, {"anatomy": ["bone lesion"]})):
        np.testing.assert_equal(drawn(**settings), np.where(flawed() == label, label, anatomy()))
    (tmp_path / "all_anatomy_size_conditions.json").write_text(json.dumps([{"organ_size": [0.5] * 10}]))
    np.testing.assert_equal(drawn(mask_library=tmp_path, anatomy_sizes={"liver": 0.5}), anatomy())
    assert np.array_equal(drawn(body_region=["chest"]), anatomy())
    with pytest.raises(UserError, match="lacked the head region"):
        drawn(body_region=["head"])


def test_library_masks_vary_for_maisis_controlnet(imported, tmp_path):
    def masks(**settings):
        requests = plan_samples(imported[1][0], mask_library=tmp_path, num_samples=4, spacing=(2, 2, 2), **settings)
        return [request.load().array[0] for request in requests]

    healthy = np.zeros((256, 8, 8), np.uint8)
    healthy[:] = 200
    healthy[8:248, 2:6] = 1
    for name, mask in (("healthy", healthy), ("tumour", ct_mask())):
        save_nifti(tmp_path / f"{name}.nii.gz", mask, np.diag([2.0, 2, 2, 1]))
    varied = masks(anatomy=["hepatic tumor"], output_size=(32, 32, 64))
    assert len({mask.tobytes() for mask in varied}) == 4 and all((mask == 26).any() for mask in varied)
    assert all(
        np.array_equal(np.where(mask == 26, 1, mask), np.where(ct_mask() == 26, 1, ct_mask())) for mask in varied
    )
    lengths = [ndimage.find_objects(mask)[0][0] for mask in masks(output_size=healthy.shape)]
    assert len({box.start for box in lengths}) > 1 and all(abs(box.stop - box.start - 240) <= 4 for box in lengths)
    assert all(np.array_equal(mask, healthy) for mask in masks(output_size=healthy.shape, augment_masks=False))


def test_an_edited_library_mask_does_not_keep_its_sample(quick_run, tmp_path):
    mask = np.zeros((16, 16, 16), np.uint8)
    mask[4:12, 4:12, 4:12] = 1
    library, record = tmp_path / "library", tmp_path / "out/records/samples/sample_000.json"

    def generate():
        settings = {"output_size": 16, "spacing": 1, "num_steps": 1}
        run_config("generate", model_dir=quick_run, mask_library=library, output_dir=tmp_path / "out", **settings)

    save_nifti(library / "a.nii.gz", mask)
    generate()
    original = read_json(record)
    released = original | {"mask_digest": content_checksum("a.nii.gz", [0, 1], [16] * 3, [1.0] * 3)}
    for is_released in (False, True):
        if is_released:
            record.write_text(json.dumps(released))
            shutil.rmtree(tmp_path / "out/.monai_gen")
        save_nifti(library / "a.nii.gz", mask)
        generate()
        assert read_json(record) == original
        save_nifti(library / "a.nii.gz", np.roll(mask, 1, axis=0))
        with pytest.raises(UserError, match="from another mask"):
            generate()
    assert np.array_equal(read_label(tmp_path / "out/labelsTr/sample_000.nii.gz").array[0], mask)


def test_every_setting_that_shapes_a_mask_changes_its_digest(imported):
    model = imported[2][0]
    changes = [
        {}, {"seed": 1}, {"mask_steps": 7}, {"mask_model_guidance": 3}, {"demographics": {"sex": "F"}},
        {"anatomy_sizes": {"lung": 0.5}}, {"anatomy": [1]}, {"body_region": ["chest"]}, {"spacing": (1, 1, 1)},
        {"output_size": (64, 64, 64)},
    ]  # fmt: skip
    requests = [plan_samples(model, generate_masks=True, **change)[0] for change in changes]
    for change in ({"scale": (0.5, 1)}, {"shift_mm": 3}, {"shift_mm": 3, "seed": 1}):
        requests += with_varied_lesions(requests[:1], model, **change)
    assert len({request.digest for request in requests}) == len(changes) + 3


@pytest.mark.parametrize(
    ("source", "name", "value"),
    [
        ("masks", "body_region", ["chest"]),
        ("masks", "mask_steps", 5),
        ("masks", "augment_masks", False),
        ("mask_library", "mask_steps", 5),
        ("mask_library", "mask_model_guidance", 0),
        ("generate_masks", "augment_masks", True),
        ("generate_masks", "mask_model_guidance", 3),
        ("generate_masks", "demographics", {"age": 50}),
        (None, "body_region", ["chest"]),
        (None, "mask_steps", 5),
    ],
)
def test_a_setting_without_effect_is_refused(source, name, value, imported, tmp_path):
    save_nifti(tmp_path / "a.nii.gz", anatomy())
    chosen = {source: source == "generate_masks" or tmp_path} if source else {}
    with pytest.raises(UserError, match=f"Unset {name}|{name} is for"):
        plan_samples(imported[1][0], **chosen, **{name: value})


def test_a_library_sample_names_no_patient_and_counts_are_limited(imported, tmp_path):
    save_nifti(tmp_path / "a.nii.gz", anatomy())
    (library := tmp_path / "masks.csv").write_text("label,patient\na.nii.gz,P7\n")
    assert "P7" not in str(plan_samples(imported[1][0], mask_library=library, **GRID)[0].notes)
    for source in ({"mask_library": library}, {"generate_masks": True}):
        with pytest.raises(UserError, match="Lower num_samples"):
            plan_samples(imported[1][0], num_samples=10**9, **source)


def test_a_model_for_scans_refuses_the_settings_of_masks(quick_run, monkeypatch):
    monkeypatch.setattr("monai_gen.weights.manifest.Manifest.scan_task", "inpainting")
    with pytest.raises(UserError, match="needs --scans"):
        plan_samples(ModelFolder.open(quick_run), spacing=(1, 1, 1))
    with pytest.raises(UserError, match="Unset output_size, anatomy_sizes"):
        plan_samples(ModelFolder.open(quick_run), output_size=(8, 8, 8), anatomy_sizes={"liver": 0.5})
