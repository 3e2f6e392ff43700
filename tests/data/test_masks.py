import json

import nibabel as nib
import numpy as np
import pytest

from monai_gen.data import Volume, read_label
from monai_gen.data.labels.body import body_mask, open_air
from monai_gen.data.labels.ct_labels import LABEL_NAMES, LESION_HOSTS
from monai_gen.data.labels.label_tables import embedded_label_names
from monai_gen.data.labels.lesions import remove_islands, remove_lesions, vary_lesions
from monai_gen.data.labels.mapping import LabelMapper
from monai_gen.errors import UserError
from monai_gen.generation.mask_library import read_library, requests_from_library
from tests.support import read_json, run_config, save_nifti


def test_the_vocabulary_has_maisis_ids():
    known = {
        33: "vertebrae L5",
        38: "vertebrae T12",
        56: "vertebrae C1",
        74: "left rib 12",
        75: "right rib 1",
        96: "right hip",
    }
    assert known.items() <= LABEL_NAMES.items()
    assert set(range(133)) - set(LABEL_NAMES) == {2, 16, 18, 20, 21, 129, 130, 131}


def test_lesions_give_way_to_their_hosts():
    label = np.full((20, 8, 8), 200, np.uint8)
    label[:4, 3:5, 3:5], label[14:18, 2:6, 2:6] = 29, 31
    label[4:6, 3:5, 3:5] = label[15, 3, 3] = 23
    label[9, 0, 0], label[9, 6, 6] = 26, 99
    healthy = remove_lesions(label, {**LESION_HOSTS, 99: ()})
    assert [healthy[point] for point in ((5, 4, 4), (15, 3, 3), (9, 0, 0), (9, 6, 6))] == [29, 31, 1, 200]
    assert (healthy != label).sum() == 11


def test_islands_are_cleared():
    clean = np.full((24, 12, 12), 200, np.uint8)
    clean[1:7, 1:7, 1:7], clean[8:12, 7:11, 7:11], clean[14:18, 7:11, 7:11] = 1, 19, 19
    label = clean.copy()
    label[18:22, 1:5, 1:5], label[3, 3, 3] = 1, 19
    assert np.array_equal(remove_islands(label, single=[1]), clean)


def test_varied_lesions_grow_move_and_stay_in_their_organ():
    label = np.full((30, 30, 30), 200, np.uint8)
    label[5:25, 5:25, 5:25], label[12:18, 12:18, 12:18] = 1, 26
    centres = set()
    for seed in range(5):
        varied = vary_lesions(
            label, LESION_HOSTS, np.random.default_rng(seed), spacing=(2, 2, 2), scale=(1.5, 1.5), shift_mm=12
        )
        assert np.array_equal(varied == 200, label == 200)
        assert 0.8 * 9**3 <= (varied == 26).sum() <= 9**3
        centres.add(tuple(np.argwhere(varied == 26).mean(0)))
    assert len(centres) == 5


@pytest.mark.parametrize("indexed", [False, True])
def test_the_library_is_chosen_by_anatomy_region_and_tumours(indexed, tmp_path, log):
    contents = {"liver": [1], "liver_and_lung": [1, 28], "tumor": [1, 26], "head": [22]}
    folder = tmp_path / "all_masks_4000" if indexed else tmp_path
    for name, labels in contents.items():
        mask = np.full((8, 8, 24), 200, np.uint8)
        mask[2 : 2 + len(labels), 4, 21] = labels
        save_nifti(folder / f"{name}.nii.gz", mask, np.diag([2.0, 2, 2, 1]))
    if indexed:
        entries = [
            {"pseudo_label_filename": f"./{name}.nii.gz", "label_list": labels, "dim": [8, 8, 24], "spacing": [2, 2, 2]}
            for name, labels in contents.items()
        ]
        (tmp_path / "candidate_masks_4000.json").write_text(json.dumps(entries))

    def choose(count=2, **wanted):
        grid = {"shape": (16, 16, 16), "spacing": (1, 1, 1)}
        return requests_from_library(read_library(tmp_path), num_samples=count, tumors=[26], **grid, **wanted)

    def labels_in(request):
        return [label for label in np.unique(request.load().array) if label not in (0, 200)]

    assert sorted(map(labels_in, choose(anatomy=[1]))) == [contents["liver"], contents["liver_and_lung"]]
    assert "reused" not in log.text
    assert [(26 in labels_in(own), own.notes["mask_reused"]) for own in choose(anatomy=[26])] == [
        (True, False),
        (True, True),
    ]
    assert "reused" in log.text
    (request,) = choose(1, anatomy=[1], regions=[1, 2])
    mask = request.load()
    assert (mask.shape, mask.spacing, (mask.array == 28).sum()) == ((16, 16, 16), (1, 1, 1), 8)
    with pytest.raises(UserError, match="None of the library's 4 masks"):
        choose(anatomy=[22, 1])


def test_the_body_has_its_lungs_and_arms_but_no_table():
    x, y = np.indices((100, 70))
    torso, arm = np.hypot(x - 45, y - 38) < 28, np.hypot(x - 87, y - 38) < 9
    ct = np.where(torso | arm, 30.0, -1000.0)
    ct[np.hypot(x - 45, y - 38) < 10], ct[5:95, 8:11] = -900, 200
    body = body_mask(Volume(np.repeat(ct[None, :, :, None], 4, 3), np.diag([3.0, 3, 3, 1])))[:, :, 0]
    assert body[45, 38] and body[87, 38] and not body[:30, 8:11].any()
    assert (body == (torso | arm)).mean() > 0.98


def test_names_map_by_meaning_and_new_ones_get_free_ids():
    names = {1: "Kidney_Right", 2: "lesion", 3: "stent"}
    mapper = LabelMapper(aliases={"lesion": "hepatic tumour"})
    assert mapper.table([1, 2, 3], names).tolist() == [0, 5, 26, 0] and mapper.unmatched == {"stent"}
    assert LabelMapper(keep_unmatched=True).table([1, 2, 3], names).tolist() == [0, 5, 2, 16]


def test_totalsegmentators_labels_become_a_maisi_mask(real_data, tmp_path):
    ct, own = real_data / "abdomen/ct.nii.gz", real_data / "abdomen/label.nii.gz"
    mapper, names = LabelMapper(), embedded_label_names(own)
    assert len(set(mapper.table(list(names), names))) == 118 and not mapper.unmatched
    run_config("maisi:map_masks", data=ct, label=own, output_dir=tmp_path)
    mask, before = (
        read_label(tmp_path / read_json(tmp_path / "dataset.json")["training"][0]["label"]).array[0],
        read_label(own).array[0],
    )
    assert np.array_equal(mask == 1, before == 5) and np.array_equal(mask == 5, before == 2)
    hu = nib.load(ct).get_fdata()
    assert -150 < np.median(hu[mask == 200]) < 80 and np.median(hu[mask == 0]) < -900


def test_open_air_takes_haze_and_specks_but_no_lung_gas_or_label():
    ct, label = np.random.default_rng(0).uniform(-1000, -940, (60, 60, 4)), np.zeros((60, 60, 4), np.uint8)
    ct[:40, 10:50], ct[:15, 20:40], ct[25:30, 25:30] = 40, -860, -1000  # a lung that the border cuts, and gas
    ct[50, 5, 1], label[55, 55, 2] = 300, 1
    expected = label == 0
    expected[:40, 10:50] = False
    assert np.array_equal(open_air(ct, label), expected)
