import json

import nibabel as nib
import numpy as np
import pytest

from monai_gen.data import check_data, read_data_list
from monai_gen.errors import UserError

GRID = np.diag([2.0, 2, 3, 1])
NAMES = ("T1", "T2", "FLAIR")


def scan(seed, low=0, high=900):
    return np.random.default_rng(seed).uniform(low, high, (8, 7, 6)).astype(np.float32)


def save(path, array, affine=GRID):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine), path)
    return path


def listed(folder, content, name="list.json"):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / name


def nnunet(folder, names, scans=None):
    for case in range(2):
        for number in range(len(names)):
            save(folder / f"imagesTr/c{case}_{number:04d}.nii", scans[number] if scans else scan(10 * case + number))
    listed(folder, {"channel_names": dict(enumerate(names)), "labels": {"background": 0}}, "dataset.json")
    return folder


@pytest.fixture
def patients(tmp_path):
    for case in range(2):
        for number, name in enumerate(NAMES):
            save(tmp_path / f"p{case}/{name}.nii", scan(10 * case + number))
    return tmp_path


def files(case, order=NAMES, key="{}"):
    return {key.format(name): f"p{case}/{name}.nii" for name in order}


def table(heading):
    return "\n".join([",".join(files(0, key=heading)), *(",".join(files(case).values()) for case in range(2))])


FORMS = {
    "list": [{"image": list(files(case).values())} for case in range(2)],
    "named list": {"channel_names": NAMES, "training": [{"image": list(files(case).values())} for case in range(2)]},
    "table in two orders": [{"image": files(0)}, {"images": files(1, NAMES[::-1])}],
    "keys": {"modality": "MRI", "training": [files(case) for case in range(2)]},
    "columns": table("{}"),
    "image columns": table("image_{}"),
    "path columns": table("{} path"),
}


@pytest.mark.parametrize("form", [*FORMS, "nnU-Net"])
def test_every_form_gives_all_contrasts_by_name(form, patients):
    if form == "nnU-Net":
        source = nnunet(patients / "set", NAMES)
    else:
        source = listed(patients, FORMS[form], "list.csv" if "columns" in form else "list.json")
    data_list = read_data_list(source)
    assert [(own.name, own.modality) for own in data_list.channels] == [(n, f"mri_{n.lower()}") for n in NAMES]
    assert [case.modality for case in data_list.cases] == ["mri"] * 2 and not data_list.problems
    assert np.array_equal(data_list.cases[1].read_image().array, [scan(10), scan(11), scan(12)])
    for choice in ([2, 0], ["flair", "T1w"], ["2", "T1"]):
        chosen = read_data_list(source, channels=choice)
        assert [own.name for own in chosen.channels] == ["FLAIR", "T1"]
        assert np.array_equal(chosen.cases[0].read_image().array, [scan(2), scan(0)])
    single = read_data_list(source, channels=["T2"])
    assert single.cases[0].modality == "mri_t2" and not single.channels
    for choice in (["T3"], [3], [0, "T1"]):
        with pytest.raises(UserError, match=r"0 \(T1\), 1 \(T2\), 2 \(FLAIR\), but --channels"):
            check_data(read_data_list(source, channels=choice))


def test_a_missing_channel_is_refused_and_never_replaced(patients):
    (nnunet(patients / "set", NAMES) / "imagesTr/c0_0001.nii").unlink()
    sources = {
        "c0_0000": patients / "set",
        "line 2": listed(patients, table("{}").replace("p0/T2.nii", ""), "list.csv"),
        "Entry 1": listed(patients, [{"image": files(0, NAMES[::2])}, {"image": files(1)}]),
    }
    for place, source in sources.items():
        for channels in (None, ["T2"]):
            (problem,) = read_data_list(source, channels=channels).problems
            assert place in problem and "no file for the channel(s) T2" in problem
        assert np.array_equal(read_data_list(source, channels=["FLAIR"]).cases[0].read_image().array[0], scan(2))


def test_lists_in_different_orders_are_refused(patients):
    rows = [{"image": list(files(0).values())}, {"image": list(files(1, NAMES[::-1]).values())}]
    assert "differ in their channels" in read_data_list(listed(patients, rows)).problems[0]


def test_each_channel_is_scaled_by_its_own_rule(tmp_path):
    ct, pet = scan(0, -1500, 1500), scan(1, 0, 20)
    data = check_data(read_data_list(nnunet(tmp_path, ["CT", "SUV", "zscore"], [ct, pet, pet - 9])), val_fraction=0)
    assert data.modalities == ["multimodal"]
    by_percentiles = (pet - pet.min()) / (np.percentile(pet, 99.5) - pet.min())
    expected = [(ct.clip(-1000, 1000) + 1000) / 2000, by_percentiles, by_percentiles]
    assert np.allclose(data.network_input(data.train[0]).array, expected, atol=1e-5)

    row = {"image": {"suv": "imagesTr/c0_0001.nii", "low dose": "imagesTr/c0_0000.nii"}}
    channels = {"low dose": "CT", "SUV": {"window": [0, 10]}}
    data = check_data(read_data_list(listed(tmp_path, {"channels": channels, "training": [row]})))
    assert np.allclose(data.network_input(data.train[0]).array, [expected[0], pet.clip(0, 10) / 10], atol=1e-5)


def test_names_that_are_no_modality(tmp_path):
    data_list = read_data_list(nnunet(tmp_path, ["noNorm", "noNorm"]))
    assert [(own.name, own.modality) for own in data_list.channels] == [(f"noNorm {n}", "unknown") for n in range(2)]
    assert [own.modality for own in read_data_list(tmp_path, modality="CT,PET").channels] == ["ct", "pet"]
    with pytest.raises(UserError, match="--modality"):
        check_data(read_data_list(tmp_path, channels=[1]))
    assert read_data_list(tmp_path, channels=[1], modality="t2").cases[0].modality == "mri_t2"


def test_the_named_channels_of_one_file_are_all_used(tmp_path):
    save(tmp_path / "a.nii", np.stack([scan(0), scan(1)], -1))
    source = listed(tmp_path, {"modality": {"0": "T2", "1": "ADC"}, "training": ["a.nii"]})
    assert np.array_equal(read_data_list(source).cases[0].read_image().array, [scan(0), scan(1)])
    assert np.array_equal(read_data_list(source, channels=["adc"]).cases[0].read_image().array, [scan(1)])


def test_a_contrast_on_another_grid_is_resampled_in_world_space(tmp_path, log):
    def ramp(shape, affine):
        world = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return (100 + world @ [1, 2, 3]).astype(np.float32)

    coarse = np.array([[-4.0, 0, 0, 16], [0, 0, 5, -2], [0, 4, 0, -1], [0, 0, 0, 1]])
    save(tmp_path / "ct.nii", scan(0, -1000))
    save(tmp_path / "pet.nii", ramp((6, 4, 5), coarse), coarse)
    (case,) = read_data_list(listed(tmp_path, "ct,pet\nct.nii,pet.nii", "list.csv")).cases
    pet = case.read_image().array[1]
    assert np.allclose(pet[..., :4], ramp((8, 7, 4), GRID), atol=1e-3)
    assert (pet[..., 5] == ramp((6, 4, 5), coarse).min()).all() and "pet.nii is on another grid" in log.text
    save(tmp_path / "pet.nii", scan(1), np.eye(4))
    with pytest.raises(UserError, match="lost its header"):
        case.read_image()
    save(tmp_path / "pet.nii", scan(1), GRID + np.eye(4, k=3) * 300)
    with pytest.raises(UserError, match="pet.nii and .*ct.nii cover different places"):
        case.read_image()


def test_real_contrasts(real_data, tmp_path):
    rows = "t1,t2,flair,label\n" + "".join(
        f"{p}/T1.nii.gz,{p}/T2.nii.gz,{p}/FLAIR.nii.gz,{p}/lesion.nii.gz\n" for p in ("patient07", "patient19")
    )
    data_list = read_data_list(listed(tmp_path, rows, "ms.csv"), data_root=real_data / "ms")
    assert [case.name for case in data_list.cases] == ["patient07_T1", "patient19_T1"] and len(data_list.channels) == 3
    rows = "ct,pet,mr_t1,label\nCT_image.nii.gz,PET_image.nii.gz,MR_T1_image.nii.gz,CT_mask.nii.gz"
    data = check_data(read_data_list(listed(tmp_path, rows, "sts.csv"), data_root=real_data / "sarcoma/STS_003"))
    image = data.network_input(data.train[0])
    tumour = data.train[0].read_label(image.shape, image.affine).array[0] > 0
    assert image.array[1][tumour].mean() > 3 * image.array[1][~tumour].mean()
