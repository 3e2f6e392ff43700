import json
import shutil

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
from monai.apps.auto3dseg import DataAnalyzer
from monai.transforms import LoadImage
from scipy import ndimage

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.tissue import background_of
from monai_gen.errors import UserError
from monai_gen.nnunet import folder as folder_module
from monai_gen.utils.files import file_checksum
from tests.nnunet.rules import checked, validated_without, verify_with_nnunet, voxels, write_samples
from tests.support import QUICK, ROOT, command, read_json, run_config, run_process, save_nifti, scan_pair, write_dataset

SHEARED = np.array([[-1, 0, 0, 5], [0, -0.9, 0.7, 6], [0, 0, 2, 7], [0, 0, 0, 1]])
OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.2, 1.9) * [1, 0.8, 3], [5, -6, 7])
UNSTATED = {"generator_saw_other_patients": False}


def pair(seed):
    """Each seed has a mask of its own."""
    image, label = scan_pair(seed)
    return image, np.roll(label, seed, axis=1)


def listed(folder, cases, *, affine=None, **header):
    """A data list of ``(image, label)`` by name."""
    rows = []
    for name, arrays in cases.items():
        given = {key: array for key, array in zip(("image", "label"), arrays, strict=True) if array is not None}
        rows.append({key: str(save_nifti(folder / f"{key}s/{name}.nii.gz", given[key], affine)) for key in given})
    (folder / "cases.json").write_text(json.dumps({"modality": {"0": "MRI"}, "training": rows} | header))
    return folder / "cases.json"


def export(folder, **settings):
    """Samples that are made by hand come from a generator that saw nobody."""
    settings = {"generator_saw_other_patients": True} | settings
    run_config("to_nnunet", output_dir=folder / "Dataset001_Test", **settings)
    return folder / "Dataset001_Test"


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and ".monai_gen" not in path.parts]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def phantoms(run):
    return next(run.glob("phantoms/*"))


def test_a_pipelines_samples_join_its_data(quick_run, tmp_path, log):
    out = export(tmp_path, data=phantoms(quick_run), samples=quick_run / "samples", **UNSTATED)
    dataset, splits = checked(out)
    (row,) = read_json(quick_run / "samples/dataset.json")["training"]
    assert dataset["channel_names"] == {"0": "CT"} and dataset["numTraining"] == 7 and len(splits) == 5
    assert splits[0]["val"] == read_json(quick_run / "records/split.json")["validation"] == [row["case"]]
    assert not any("synthetic" in name for fold in splits for name in fold["train"])
    for new, old in (("phantom_001", phantoms(quick_run)), (f"synthetic_{row['name']}", quick_run / "samples")):
        for folder, number in (("imagesTr", "_0000"), ("labelsTr", "")):
            copy, source = (
                out / folder / f"{new}{number}.nii.gz",
                old / folder / f"{new.removeprefix('synthetic_')}.nii.gz",
            )
            assert np.array_equal(voxels(copy), voxels(source)) and np.allclose(
                *(nib.load(p).affine for p in (copy, source))
            )
            assert (b"synthetic" in nib.load(copy).header["descrip"].item()) == (new != "phantom_001")
    trained = {name for name, case in read_json(quick_run / "records/data.json")["cases"].items() if case[0] == "train"}
    assert read_json(out / "provenance.json")["seen_by_generator"] == [sorted(trained & {*f["val"]}) for f in splits]
    assert "1 sample(s) train in no fold" in log.text and "renumbered" not in log.text
    assert checked(export(tmp_path / "baseline", data=phantoms(quick_run), model_dir=quick_run))[1] == splits


def test_the_releases_samples_are_traced_by_name_or_by_mask(tmp_path, log):
    run = shutil.copytree(ROOT / "tests/fixtures/format_1/run", tmp_path / "run")
    index = read_json(run / "samples/dataset.json")
    for case in ("phantom_002", "renamed"):
        index["training"][0]["case"] = case
        (run / "samples/dataset.json").write_text(json.dumps(index))
        checked(out := export(tmp_path, data=phantoms(run), samples=run / "samples"))
        assert read_json(out / "provenance.json")["samples"]["synthetic_phantom_002_000"]["sources"] == ["phantom_002"]
        # As after lesion_scale: only the record's digest is then left of the source's mask.
        label = nib.load(run / "samples/labelsTr/phantom_002_000.nii.gz")
        save_nifti(run / "samples/labelsTr/phantom_002_000.nii.gz", np.roll(label.dataobj, 1, 0), label.affine)
    assert "There are 3 folds" in log.text and "Only the fold(s) 0 train on samples" in log.text


def test_a_renamed_and_turned_mask_leads_to_its_patient_and_trains_only_where_the_model_is_known(
    quick_run, tmp_path, log
):
    mask = nib.load(phantoms(quick_run) / "labelsTr/phantom_004.nii.gz").as_reoriented([[1, -1], [0, 1], [2, -1]])
    nib.save(mask, tmp_path / "mine.nii.gz")
    run_config("generate", model_dir=quick_run, masks=tmp_path / "mine.nii.gz", num_steps=1, output_dir=tmp_path / "s")
    settings = {"data": phantoms(quick_run), "samples": tmp_path / "s", "num_folds": 6} | UNSTATED
    assert len(validated_without(checked(export(tmp_path, **settings))[1], "synthetic_phantom_004_mine_000")) == 6
    assert "No fold trains on the samples" in log.text
    out = export(tmp_path, model_dir=quick_run, **settings)
    trained = read_json(quick_run / "records/split.json")["training"]
    assert validated_without(checked(out)[1], "synthetic_phantom_004_mine_000") == trained
    assert np.array_equal(
        *(voxels(out / f"labelsTr/{n}.nii.gz") for n in ("phantom_004", "synthetic_phantom_004_mine_000"))
    )
    with pytest.raises(UserError, match="made with other weights"):
        export(tmp_path, model_dir=ROOT / "tests/fixtures/format_3/model", **settings)


def test_labels_become_consecutive_and_match_by_name(tmp_path, log):
    (image, label), (other, _) = pair(0), pair(1)
    names = {"0": "air", "3": "ignore", "7": "Liver tumour", "300": "liver"}
    real = np.array([0, 300, 7], np.int16)[label]
    real[-1] = 3
    data = listed(tmp_path, {"a": (image, real), "b": (other, real[::-1])}, labels=names)
    theirs = np.array([0, 7, 1], np.uint8)[label]
    theirs[-1] = 200
    header = {"labels": {"0": "background", "1": "tumor_liver", "7": "liver", "9": "absent", "200": "body"}}
    samples = write_samples(tmp_path / "samples", {"a_000": (image * 2, theirs, {"case": "a"})}, **header)
    out = export(tmp_path, data=data, samples=samples)
    assert checked(out)[0]["labels"] == {"background": 0, "Liver tumour": 1, "liver": 2, "ignore": 3}
    for name, last in (("a", 3), ("synthetic_a_000", 0)):
        found = voxels(out / f"labelsTr/{name}.nii.gz")
        assert np.array_equal(found[:-1], np.array([0, 2, 1])[label][:-1]) and (found[-1] == last).all()
    assert "liver from 300 to 2" in log.text and "liver from 7 to 2" in log.text
    assert "become background: 301 (body)" in log.text

    export(tmp_path, data=data, samples=samples, save_labels="liver")
    assert checked(out)[0]["labels"] == {"background": 0, "liver": 1, "ignore": 2}
    assert np.array_equal(voxels(out / "labelsTr/synthetic_a_000.nii.gz"), label == 1)


def test_a_label_that_may_have_two_names_is_not_guessed(tmp_path):
    data = listed(tmp_path, {"a": pair(0), "b": pair(1)}, labels={"1": "organ", "2": "tumour"})
    samples = write_samples(tmp_path / "samples", {"a_000": (*pair(0), {"case": "a"})})
    with pytest.raises(UserError, match=r"samples have the labels lesion, and only the data has 2 \(tumour\)"):
        export(tmp_path, data=data, samples=samples)


def test_regions_stay_regions(tmp_path):
    regions = {"labels": {"background": 0, "whole": [2, 5], "core": 5, "ignore": 6}, "regions_class_order": [2, 5]}
    cases = {name: (pair(n)[0], np.array([0, 2, 5], np.uint8)[pair(n)[1]]) for n, name in enumerate("ab")}
    made = {"a_000": (pair(5)[0], cases["a"][1], {"case": "a"})}
    samples = write_samples(tmp_path / "samples", made, labels={"2": "label 2", "5": "core"})
    out = export(tmp_path, data=listed(tmp_path, cases, **regions), samples=samples)
    dataset = read_json(out / "dataset.json")
    assert list(dataset["labels"].items()) == [("background", 0), ("whole", [1, 2]), ("core", 2), ("ignore", 3)]
    assert dataset["regions_class_order"] == [1, 2]
    assert all(np.array_equal(voxels(out / f"labelsTr/{name}.nii.gz"), pair(0)[1]) for name in ("a", "synthetic_a_000"))
    verify_with_nnunet(out)


def test_masks_by_organ_become_one_map(tmp_path):
    rows = ["image,label_organ,label_lesion"]
    for number, name in enumerate("ab"):
        image, label = pair(number)
        arrays = {
            name: image,
            f"{name}_organ": (label > 0).view(np.uint8),
            f"{name}_lesion": (label == 2).view(np.uint8),
        }
        rows.append(",".join(str(save_nifti(tmp_path / f"{key}.nii.gz", array)) for key, array in arrays.items()))
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    samples = write_samples(tmp_path / "samples", {"x_000": (pair(5)[0], pair(1)[1], {"case": "x"})})
    out = export(tmp_path, data=tmp_path / "cases.csv", samples=samples)
    dataset, splits = checked(out)
    assert validated_without(splits, "synthetic_b_x_000") == ["b"] and dataset["channel_names"] == {"0": "MRI"}
    ids = np.array([0, dataset["labels"]["organ"], dataset["labels"]["lesion"]])
    assert all(
        np.array_equal(voxels(out / f"labelsTr/{n}.nii.gz"), ids[pair(1)[1]]) for n in ("b", "synthetic_b_x_000")
    )


def test_labels_without_names_match_by_id(tmp_path, log):
    data = listed(tmp_path, {name: (pair(n)[0], pair(n)[1] * 2) for n, name in enumerate("ab")})
    header = {"labels": {"0": "background", "2": "label 2", "4": "lesion"}}
    samples = write_samples(tmp_path / "samples", {"a_000": (pair(5)[0], pair(0)[1] * 2, {"case": "a"})}, **header)
    out = export(tmp_path, data=data, samples=samples)
    assert checked(out)[0]["labels"] == {"background": 0, "label 2": 1, "lesion": 2}
    assert np.array_equal(voxels(out / "labelsTr/synthetic_a_000.nii.gz"), pair(0)[1])
    assert "4 (lesion) have a name only in the data or only in the samples" in log.text


def test_contrasts_match_by_name_and_ct_is_called_ct(tmp_path):
    rows = ["image_PET,image_CT arterial,label"]
    for number, name in enumerate("ab"):
        arrays = {"pet": pair(number)[0] / 7, "ct": pair(number + 2)[0] - 50, "mask": pair(number)[1]}
        rows.append(",".join(str(save_nifti(tmp_path / key / f"{name}.nii.gz", arrays[key])) for key in arrays))
    (data := tmp_path / "cases.csv").write_text("\n".join(rows))
    made = np.stack([pair(seed)[0] for seed in (5, 6)], axis=-1)
    record, names = {"case": "a", "modality": "multimodal"}, {"0": "CT arterial", "1": "PET"}
    samples = write_samples(tmp_path / "samples", {"a_000": (made, pair(0)[1], record)}, channel_names=names)
    for channels, expected in (("null", {"PET": 1, "CT": 0}), (0, {"PET": 1})):
        out = export(tmp_path, data=data, samples=samples, channels=channels)
        assert list(checked(out)[0]["channel_names"].values()) == list(expected)
        assert np.array_equal(voxels(out / "imagesTr/a_0000.nii.gz"), pair(0)[0] / 7)
        for index, source in enumerate(expected.values()):
            assert np.array_equal(voxels(out / f"imagesTr/synthetic_a_000_{index:04d}.nii.gz"), made[..., source])


@pytest.mark.slow
def test_two_patients_with_three_contrasts_reach_nnunet(real_data, tmp_path):
    names, patients = ["T1", "T2", "FLAIR", "lesion"], sorted(real_data.glob("ms/patient*"))
    rows = [",".join(str(folder / f"{name}.nii.gz") for name in names) for folder in patients]
    (data := tmp_path / "cases.csv").write_text("\n".join(["T1,T2,FLAIR,label", *rows]))
    settings = QUICK | {"roi_labels": 1, "stages": "autoencoder,diffusion,controlnet,generate", "mask_split": "all"}
    run_config("pipeline", data=data, target_spacing=3, output_dir=tmp_path / "run", **settings)
    out = export(tmp_path, data=data, samples=tmp_path / "run/samples")
    dataset, splits = checked(out)
    assert (
        list(dataset["channel_names"].values()) == names[:3] and len(analyzed(tmp_path / "run/samples", tmp_path)) == 2
    )
    for folder, other in zip(patients, reversed(patients), strict=True):
        (fold,) = (fold for fold in splits if folder.name in fold["val"][0])
        assert len(fold["train"]) == 1 + (fold is splits[0]) and all(other.name in name for name in fold["train"])
        assert np.array_equal(voxels(out / f"imagesTr/{fold['val'][0]}_0002.nii.gz"), voxels(folder / "FLAIR.nii.gz"))


def test_what_cannot_train_is_named(tmp_path, log):
    data = listed(tmp_path, {"a": pair(0), "b": pair(1), "bare": (pair(2)[0], None)})
    made = {"a_000": pair(0), "flat": (np.zeros((12, 10, 8)), pair(1)[1]), "maskless": (pair(3)[0], None)}
    made["broken"] = (np.full((12, 10, 8), np.nan), pair(1)[1])
    samples = write_samples(tmp_path / "samples", {name: (*arrays, {"case": "a"}) for name, arrays in made.items()})
    out = export(tmp_path, data=data, samples=samples)
    assert checked(out)[0]["numTraining"] == 4 and np.array_equal(voxels(out / "imagesTs/bare_0000.nii.gz"), pair(2)[0])
    assert all(
        text in log.text
        for text in ("in no fold: bare", "their check: flat.", "broken is left out", "maskless is left out")
    )
    with pytest.raises(UserError, match="is ct in the data, but mri in samples"):
        export(tmp_path, data=data, samples=samples, modality="ct")
    (tmp_path / "images/b.nii.gz").write_bytes(b"")
    with pytest.raises(UserError, match="b.nii.gz is truncated"):
        export(tmp_path, data=data, samples=samples)
    checked(out)


def test_an_nnunet_folder_keeps_its_names(tmp_path):
    first = export(tmp_path, data=write_dataset(tmp_path / "data", 2))
    second = export(tmp_path / "again", data=first)
    assert (
        checked(second) == checked(first)
        and contents(second / "imagesTr").keys() == contents(first / "imagesTr").keys()
    )
    with pytest.raises(UserError, match="is an input, and lies in output_dir"):
        export(tmp_path, data=first)


def test_a_rerun_after_a_kill_or_a_change_leaves_what_a_first_run_would(tmp_path, monkeypatch):
    data = listed(tmp_path, {name: pair(n) for n, name in enumerate("abc")})
    samples = write_samples(tmp_path / "samples", {f"{n}_000": (*pair(9), {"case": n}) for n in "ab"})
    out, write, written = export(tmp_path, data=data, samples=samples), folder_module.write_volume, []

    def write_and_stop(path, *arguments, **options):
        if "synthetic_a" in path.name:
            (path.parent / ".partial-0123abcd-left.nii.gz").touch()
            raise OSError("killed")
        write(path, *arguments, **options)

    data = listed(tmp_path, {"a": pair(4), "b": pair(1), "d": pair(5)})
    write_samples(samples, {"a_001": (*pair(8), {"case": "a"})})
    monkeypatch.setattr(folder_module, "write_volume", write_and_stop)
    with pytest.raises(RuntimeError):
        export(tmp_path, data=data, samples=samples)
    assert not (out / "dataset.json").exists() and not (out / "splits_final.json").exists()

    data = listed(tmp_path, {"a": pair(4), "b": pair(1)})
    (out / "labelsTr/b.nii.gz").unlink()
    monkeypatch.setattr(
        folder_module, "write_volume", lambda *a, **k: written.append(a[0].name.split("-")[-1]) or write(*a, **k)
    )
    export(tmp_path, data=data, samples=samples)
    assert sorted(written) == ["b.nii.gz", "synthetic_a_001.nii.gz", "synthetic_a_001_0000.nii.gz"]
    assert contents(out) == contents(export(tmp_path / "fresh", data=data, samples=samples))


@pytest.mark.parametrize(
    "file", ["splits_final.json", "dataset.json", "labelsTr/a.nii.gz", "labelsTr/c.nii.gz", "imagesTr/mine_0000.nii.gz"]
)
def test_a_foreign_or_edited_file_in_the_way_stops_a_second_export_before_it_changes_anything(file, tmp_path):
    out = export(tmp_path, data=listed(tmp_path, {name: pair(n) for n, name in enumerate("abc")}))
    (out / file).write_text("mine")
    before = contents(out)
    with pytest.raises(UserError, match=f"in the way(.|\n)*{file}"):
        export(tmp_path, data=listed(tmp_path, {"a": pair(5), "b": pair(6)}))
    assert contents(out) == before


def test_an_earlier_releases_export_continues_and_nothing_of_the_users_is_lost(tmp_path):
    out = export(tmp_path, data=listed(tmp_path, {name: pair(n) for n, name in enumerate("abc")}))
    shutil.rmtree(out / ".monai_gen")
    records = {f"{file}.json": ["", file_checksum(out / file)] for file in contents(out) if file.endswith(".gz")}
    mine = {"splits_final.json": "my folds", "notes.txt": "my notes", "imagesTs/new_0000.nii.gz": "my scan"}
    for file, content in (
        {f"records/{k}": v for k, v in records.items()} | mine | {"records/exported_files.json": []}
    ).items():
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        (out / file).write_text(json.dumps(content))
    export(tmp_path, data=listed(tmp_path, {"a": pair(5), "b": pair(1)}))
    assert checked(out)[0]["numTraining"] == 2 and np.array_equal(voxels(out / "labelsTr/a.nii.gz"), pair(5)[1])
    assert {json.dumps(text).encode() for text in mine.values()} <= set(contents(out).values())


def standardised(image):
    """As nnU-Net does for skull-stripped scans."""
    inside = ndimage.binary_fill_holes(image != 0)
    return (image - image[inside].mean()) / image[inside].std()


def test_samples_of_skull_stripped_scans_are_standardised_like_real_ones(tmp_path):
    rng, radius = np.random.default_rng(0), np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0)
    label = (radius < 3).astype(np.uint8)
    scans = [((radius < 9) * rng.normal(60, 5, radius.shape) + 30 * label).astype(np.float32) for _ in range(2)]
    noisy = (scans[0] * 10 + rng.normal(40, 8, radius.shape)).clip(0).astype(np.float32)
    data = listed(tmp_path, {"a": (scans[0], label), "b": (scans[1], label)})
    samples = write_samples(tmp_path / "samples", {"a_000": (noisy, label, {"case": "a"})})
    gaps = []
    for choice in ({}, {"exported::clear_background": False}):
        out = export(tmp_path, data=data, samples=samples, **choice)
        made = voxels(out / "imagesTr/synthetic_a_000_0000.nii.gz")
        gaps.append(np.abs(standardised(made) - standardised(scans[0]))[radius < 9].mean())
        assert np.array_equal(made[radius < 9], noisy[radius < 9])
    assert gaps[0] < 0.15 and gaps[1] > 1.5


@pytest.mark.slow
def test_the_background_of_a_real_brain_is_found(real_data):
    scan = np.stack([voxels(real_data / f"ms/patient07/{name}.nii.gz") for name in ("T1", "T2", "FLAIR")])
    rule, brain = IntensityRule(), scan.any(axis=0)
    # What a perfect generator would give, but for noise of 1% of its range.
    made = rule.restore(rule.normalize(scan, "mri") + np.random.default_rng(0).normal(0, 0.01, scan.shape), "mri")
    cleared = np.where(background_of(made), 0, made)
    gaps = [np.abs(standardised(own[2]) - standardised(scan[2]))[brain].mean() for own in (made, cleared)]
    assert gaps[0] > 1 and gaps[1] < 0.1


def awkward_data(kind, folder):
    """Two cases, and a sample of the first."""
    if kind != "pictures":
        affine = {"sheared": SHEARED, "oblique": OBLIQUE}[kind]
        samples = write_samples(folder / "samples", {"a_000": (pair(3)[0], pair(0)[1], {"case": "a"})}, affine=affine)
        return {"data": listed(folder, {"a": pair(0), "b": pair(1)}, affine=affine), "samples": samples}
    for number, name in enumerate("ab"):
        for key, array in zip(("images", "labels"), pair(number), strict=True):
            (folder / key).mkdir(exist_ok=True)
            PIL.Image.fromarray(array[..., 2].astype(np.uint8)).save(folder / key / f"{name}.png")
    return {"data": folder, "modality": "mri"}


@pytest.mark.parametrize("kind", ["sheared", "oblique"])
def test_grids_stay_as_they_are(kind, tmp_path):
    out = export(tmp_path, **awkward_data(kind, tmp_path))
    assert checked(out)[0].get("overwrite_image_reader_writer") == ("NibabelIO" if kind == "sheared" else None)
    for name, seed in (("a", 0), ("synthetic_a_000", 3)):
        image = nib.load(out / f"imagesTr/{name}_0000.nii.gz")
        assert np.allclose(image.affine, nib.load(tmp_path / "images/a.nii.gz").affine, atol=1e-5)
        assert np.array_equal(image.dataobj, pair(seed)[0])


def test_pictures_and_single_slices_are_flat_along_their_coarsest_axis(tmp_path):
    out = export(tmp_path, **awkward_data("pictures", tmp_path))
    image, label = (voxels(out / file) for file in ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"))
    assert checked(out) and np.array_equal(image[..., 0].T, PIL.Image.open(tmp_path / "images/a.png"))
    assert np.array_equal(label[..., 0].T, PIL.Image.open(tmp_path / "labels/a.png"))
    slices = {name: [array[..., 2:3] for array in pair(n)] for n, name in enumerate("ab")}
    out = export(tmp_path / "thin", data=listed(tmp_path / "thin", slices, affine=np.diag([2, 2, 1, 1])))
    assert checked(out) and nib.load(out / "labelsTr/a.nii.gz").header.get_zooms() == (2, 2, 4)


def test_a_dicom_series_becomes_nifti(real_data, tmp_path):
    series, scan = real_data / "formats/dicom_ct_STS_019", real_data / "sarcoma/STS_002/CT_image.nii.gz"
    ct = LoadImage(reader="ITKReader")(series)
    bone = save_nifti(tmp_path / "bone.nii.gz", (ct.numpy() > 200).astype(np.uint8), ct.affine.numpy())
    (tmp_path / "cases.csv").write_text(f"image,label\n{series},{bone}\n{scan},{scan.with_name('CT_mask.nii.gz')}\n")
    out = export(tmp_path, data=tmp_path / "cases.csv", modality="ct")
    image = nib.load(out / f"imagesTr/{series.name}_0000.nii.gz")
    assert checked(out)[0]["channel_names"] == {"0": "CT"} and np.allclose(image.affine, ct.affine, atol=1e-3)
    assert np.array_equal(image.dataobj, ct) and np.array_equal(
        voxels(out / f"labelsTr/{series.name}.nii.gz"), ct > 200
    )


def test_nnunets_own_check_can_fail(tmp_path):
    out = export(tmp_path, **awkward_data("oblique", tmp_path))
    save_nifti(out / "labelsTr/a.nii.gz", pair(0)[1] + 7, OBLIQUE)
    with pytest.raises(RuntimeError, match="unexpected labels"):
        verify_with_nnunet(out)


@pytest.mark.slow
def test_two_ranks_write_what_one_does(quick_run, tmp_path):
    settings = {"data": phantoms(quick_run), "samples": quick_run / "samples"}
    output = run_process(command("to_nnunet", ranks=2, output_dir=tmp_path / "two", **settings)).stdout
    assert contents(tmp_path / "two") == contents(export(tmp_path, **settings)) and output.count("Fold 0 trains") == 1


def analyzed(samples, folder):
    analyzer = DataAnalyzer(
        str(samples / "dataset.json"), str(samples), str(folder / "stats.yaml"), device="cpu", worker=0
    )
    return analyzer.get_all_case_stats()["stats_by_cases"]


def test_auto3dseg_reads_a_samples_folder(quick_run, tmp_path):
    samples = shutil.copytree(quick_run / "samples", tmp_path / "samples")
    # It passes over an image with nothing above 0, as this untrained model's CT is.
    (image,) = samples.glob("imagesTr/*")
    save_nifti(image, voxels(image) + 1000, nib.load(image).affine)
    (case,) = analyzed(samples, tmp_path)
    assert case["label_stats"]["labels"] == np.unique(voxels(case["label_filepath"])).tolist()
    assert case["image_stats"]["intensity"][0]["max"] == pytest.approx(voxels(image).max())
