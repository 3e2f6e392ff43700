"""What samples tell of patients, and what writing them leaves alone."""

import copy
import gzip
import json
import re
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from monai.data import DataLoader

import monai_gen
from monai_gen import UserError
from monai_gen.data import read_image
from monai_gen.generation import Synthesizer, plan_samples, sample_folder
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.teacher_requests import TeacherRequests, plan_teacher_requests
from monai_gen.utils.files import file_checksum
from monai_gen.weights import ModelFolder
from tests.support import ROOT, read_json, run_config, save_nifti

FAST = {"num_steps": 1, "precision": "fp32", "device": "cpu", "withhold_copies": False}
GRID = np.diag([4.0, 4.0, 4.0, 1.0])


def organ():
    array = np.zeros((16, 16, 16), np.uint8)
    array[5:9, 6:10, 4:8] = 2
    return array


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def model(quick_run):
    return monai_gen.load(quick_run, **FAST)


@pytest.fixture
def mask(tmp_path):
    return save_nifti(tmp_path / "masks/m.nii.gz", organ(), GRID)


@pytest.fixture
def generate(quick_run, tmp_path):
    def run(**settings):
        run_config("generate", **FAST | {"model_dir": quick_run, "output_dir": tmp_path / "out"} | settings)
        return read_json(tmp_path / "out/dataset.json")

    return run


@pytest.fixture(scope="module")
def learns_skin(quick_run, tmp_path_factory):
    """The quick model, as if it had been trained with add_body."""
    folder = ModelFolder(shutil.copytree(quick_run / "model", tmp_path_factory.mktemp("skin") / "model"))
    folder.save(labels=folder.manifest.labels.model_copy(update={"body_is_optional": True}))
    return folder.path


@pytest.mark.parametrize(
    ("settings", "taken", "words"),
    [
        ({"masks": None}, "nothing", "nothing"),
        ({}, "mask", "a mask"),
        ({"outline_from_scans": True}, "outline", "an outline"),
    ],
)
def test_a_sample_says_what_it_took_and_takes_no_skin_unasked(
    settings, taken, words, generate, learns_skin, mask, tmp_path
):
    ct = np.pad(np.full((11, 10, 12), 40, np.int16), [(2, 3), (3, 3), (2, 2)], constant_values=-1000)
    save_nifti(tmp_path / "ct.nii", ct, GRID)
    (tmp_path / "cases.csv").write_text(f"image,label\nct.nii,{mask}")
    index = generate(**{"model_dir": learns_skin, "masks": tmp_path / "cases.csv"} | settings, output_format="dicom")
    (row,), out = index["training"], tmp_path / "out"
    image = nib.load(out / row["image"])
    assert (image.get_fdata()[ct == -1000] == -1000).all() == (taken == "outline")
    assert row["from_patient"] == index["from_patient"] == taken
    assert read_json(out / f"records/samples/{row['name']}.json")["from_patient"] == taken
    tags = [pydicom.dcmread(path).StudyDescription for path in out.rglob("*.dcm")]
    for text in (index["description"], image.header["descrip"].item().decode(), tags[0], *tags):
        assert f"taking {words} from a patient" in text


def test_a_mask_with_the_body_label_counts_as_an_outline(model, tmp_path):
    skin = save_nifti(tmp_path / "m.nii", np.maximum(organ(), np.pad(np.ones((12,) * 3, np.uint8), 2)), GRID)
    assert model.generate(skin).record["from_patient"] == "outline"


@pytest.mark.parametrize("source", ["masks", "mask_library"])
def test_samples_hold_no_id_column_or_path(source, generate, tmp_path):
    name = "m.nii" if source == "masks" else "SECRET.nii"
    save_nifti(tmp_path / "SECRET_ward" / name, organ(), GRID)
    (listed := tmp_path / "SECRET_ward/SECRET.csv").write_text(f"label,patient,SECRET_note\n{name},SECRET77,SECRET")
    generate(**{source: listed}, output_format="dicom")
    written = contents(tmp_path / "out")
    assert len(written) > 5 and not [
        path for path, text in written.items() if b"SECRET" in text or "SECRET" in str(path)
    ]


@pytest.mark.parametrize("source", ["masks", "mask_library"])
def test_the_only_long_checksums_are_those_of_the_folders_own_files(source, generate, mask, tmp_path):
    generate(**{source: mask.parent})
    out = tmp_path / "out"
    own = {file_checksum(path) for path in out.rglob("*") if path.is_file()}
    notes = [out / "dataset.json", *out.glob("records/samples/*"), *out.glob(".monai_gen/**/*.json*")]
    found = {word for path in notes for word in re.findall(r'"([0-9a-f]{5,})"', path.read_text())}
    assert len(notes) == 4 and found and found <= own


def test_a_copy_of_the_folder_without_its_bookkeeping_still_knows_its_masks(generate, mask, tmp_path):
    generate(masks=mask)
    before = contents(tmp_path / "out/imagesTr")
    shutil.rmtree(tmp_path / "out/.monai_gen")
    with pytest.raises(UserError, match="another mask"):
        generate(masks=save_nifti(tmp_path / "other/m.nii.gz", organ()[::-1], GRID))
    assert generate(masks=mask, num_samples=2)["numTraining"] == 2 and not (tmp_path / "out/superseded").exists()
    assert before.items() < contents(tmp_path / "out/imagesTr").items()


@pytest.mark.parametrize("output_format", ["nifti", "dicom"])
def test_generating_leaves_the_users_series_alone(output_format, generate, mask, tmp_path):
    (mine := tmp_path / "out/dicom/m_000/IM0001.dcm").parent.mkdir(parents=True)
    mine.write_text("a real series")
    if output_format == "dicom":
        with pytest.raises(UserError, match="IM0001.dcm"):
            generate(masks=mask, output_format="dicom")
    else:
        assert "dicom" not in generate(masks=mask)["training"][0]
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "a real series"


def test_generating_again_loses_no_edited_or_foreign_file(generate, mask, tmp_path):
    index, out = generate(masks=mask), tmp_path / "out"
    save_nifti(out / "labelsTr/m_000.nii.gz", organ()[::-1], GRID)
    (out / "imagesTr/m_000.nii.gz").unlink()
    (out / "dataset.json").write_text(json.dumps(index | {"note": "mine"}))
    (out / "contact_sheet.png").write_text("my picture")
    theirs = save_nifti(out / "imagesTr/m_001.nii.gz", organ() * 3, GRID)
    mine = [
        contents(out)[out / name] for name in ("labelsTr/m_000.nii.gz", "dataset.json", "contact_sheet.png", theirs)
    ]
    with pytest.raises(UserError, match="m_001.nii.gz"):
        generate(masks=mask, num_samples=2)
    assert generate(masks=mask)["numTraining"] == 1 and set(mine) <= set(contents(out).values())


def test_a_folder_of_an_earlier_release_continues_and_forgets_its_patients(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format_1/run", tmp_path / "run")
    out, name = run / "samples", "phantom_002_000"
    record = read_json(out / f"records/samples/{name}.json") | {"patient": "SECRET"}
    (out / f"records/samples/{name}.json").write_text(json.dumps(record))
    (out / "dataset.json").write_text(json.dumps(read_json(out / "dataset.json") | {"training": [record]}))
    before, mask = (out / record["image"]).read_bytes(), next(run.glob("phantoms/*/labelsTr/*002.nii.gz"))
    settings = {"num_steps": 2, "precision": "fp32", "device": "cpu", "withhold_copies": False}
    (out / "records/generate.json").unlink()
    monai_gen.load(run, **settings).generate(mask, index=1).save(out)
    assert [row["from_patient"] for row in read_json(out / "dataset.json")["training"]] == ["unrecorded", "outline"]
    assert (out / record["image"]).read_bytes() == before and not (out / "superseded").exists()
    secrets = b"SECRET", record["mask_digest"][:8].encode()
    assert not any(secret in text for text in contents(out).values() for secret in secrets)


def test_saving_a_file_replaces_nothing_of_the_users(model, mask, tmp_path):
    sample, mine = model.generate(mask), save_nifti(tmp_path / "work/case1_label.nii.gz", organ()[::-1], GRID)
    before = mine.read_bytes()
    with pytest.raises(UserError, match="case1_label.nii.gz"):
        sample.save(tmp_path / "work/case1.nii.gz")
    for name in ("x.nrrd", "x.png", "x.json"):
        with pytest.raises(UserError, match="ends in .nii.gz"):
            sample.save(tmp_path / "work" / name)
    assert mine.read_bytes() == before and list(mine.parent.glob("[!.]*")) == [mine]
    sample.save(tmp_path / "work/case2.nii.gz")
    model.generate().save(tmp_path / "work/case2.nii.gz")
    assert not (tmp_path / "work/case2_label.nii.gz").exists()


def test_an_edited_sample_and_an_edited_file_both_stay(model, mask, tmp_path):
    sample = model.generate(mask)
    first = sample.save(tmp_path / "out")
    sample.label[sample.label == 2] = 3
    second = sample.save(tmp_path / "out")
    save_nifti(second, organ() * 9, GRID)
    assert len({first, second, sample.save(tmp_path / "out")}) == 3
    assert nib.load(tmp_path / "out/labelsTr" / first.name).get_fdata().max() == 2
    assert nib.load(second).get_fdata().max() == 18
    assert [row["labels"][-1] for row in read_json(tmp_path / "out/dataset.json")["training"]] == ["2", "3", "3"]


def test_a_save_reads_no_earlier_sample_again_unless_that_was_touched(model, mask, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_folder, "_SHEET_SAMPLES", 2)
    sample, out, read = model.generate(mask), tmp_path / "out", []
    for name in ("read_json", "read_volume"):
        reader = getattr(sample_folder, name)
        monkeypatch.setattr(sample_folder, name, lambda path, reader=reader: read.append(path.name) or reader(path))

    def save(name):
        sample.name = name
        read.clear()
        sample.save(out)
        listed = "".join(row["name"] for row in read_json(out / "dataset.json")["training"])
        return listed, (out / "contact_sheet.png").read_bytes()

    *_, (_, sheet) = map(save, "abc")
    assert save("d") == ("abcd", sheet) and set(read) == {"dataset.json", "d.json"}
    (out / "imagesTr/a.nii.gz").unlink()
    (out / "labelsTr/d.nii.gz").write_bytes(b"cut short")
    listed, redrawn = save("e")
    assert listed == "bce" and redrawn != sheet and list(out.glob("superseded/*/labelsTr/d.nii.gz"))
    (out / "contact_sheet.png").unlink()
    assert save("f") == ("bcef", redrawn)


def test_a_second_model_does_not_rename_a_folders_labels(model, mask, tmp_path):
    sample = model.generate(mask)
    sample.save(tmp_path / "out")
    other = copy.copy(sample)
    other.label_names = {2: "tumour"}
    with pytest.raises(UserError, match="Label 2 is 'liver' there, and 'tumour'"):
        other.save(tmp_path / "out")
    other.label_names = {2: "liver", 40: "stent"}
    other.save(tmp_path / "out")
    assert {"2": "liver", "3": "kidney", "40": "stent"}.items() <= read_json(tmp_path / "out/dataset.json")[
        "labels"
    ].items()


def test_masks_with_one_name_get_noise_of_their_own_in_memory_as_on_disk(model, tmp_path):
    paths = [save_nifti(tmp_path / f"p{number}/mask.nii.gz", organ(), GRID) for number in range(2)]
    stored, loaded = model.dataset(paths), model.dataset(list(map(nib.load, paths)))
    first, last = loaded[0]["image"], loaded[-1]["image"]
    assert not torch.equal(first, last) and torch.equal(last, stored[1]["image"])
    twice = model.dataset([paths[0], paths[0]])
    assert not torch.equal(twice[0]["image"], twice[1]["image"])
    unnamed = [nib.Nifti1Image(organ(), GRID)] * 2
    assert torch.equal(model.dataset(unnamed)[-1]["image"], model.dataset(unnamed)[1]["image"])


def test_a_late_item_plans_only_itself_and_no_call_reads_the_config_again(model, monkeypatch):
    items, made, init = model.dataset(length=50_000), [], SampleRequest.__init__
    monkeypatch.setattr(SampleRequest, "__init__", lambda *own, **named: made.append(init(*own, **named)))
    model.generate()
    for name in ("api.model.resolve", "api.generation.new_parser", "weights.ModelFolder.network"):
        monkeypatch.setattr(f"monai_gen.{name}", None)
    assert torch.equal(items[-1]["image"], model.generate(index=np.int64(49_999), seed=0).image)
    assert len(made) < 20


def test_a_library_sample_is_the_same_when_it_is_planned_alone(model, tmp_path):
    for number in range(3):
        save_nifti(tmp_path / f"{number}.nii", np.roll(organ(), number, 0), GRID)
    whole = plan_samples(model.folder, mask_library=tmp_path, num_samples=5)
    alone = [plan_samples(model.folder, mask_library=tmp_path, first_index=n, num_samples=n + 1) for n in range(5)]
    assert [own.digest for (own,) in alone] == [own.digest for own in whole] and len({own.digest for own in whole}) == 3


def test_a_patients_folder_and_a_pattern_give_their_masks(model, tmp_path):
    for number in range(2):
        save_nifti(tmp_path / f"p{number}/ct.nii.gz", np.random.default_rng(0).normal(0, 400, (16,) * 3), GRID)
        save_nifti(tmp_path / f"p{number}/seg.nii.gz", np.roll(organ(), number, 0), GRID)
    expected = np.roll(organ(), 1, 0)
    assert np.array_equal(model.generate(tmp_path / "p1").label[0], expected)
    assert np.array_equal(model.dataset([tmp_path / "p0", tmp_path / "p1"])[1]["label"][0], expected)
    (tmp_path / "p1/seg.nii.gz").rename(tmp_path / "p1/drawn by A.nii.gz")
    (item,) = DataLoader(model.dataset(tmp_path, label_pattern="{patient}/drawn*.nii.gz"))
    assert np.array_equal(item["label"][0, 0], expected)


class Guard:
    """Takes the first ``copies`` images that it sees for copies."""

    def __init__(self, copies):
        self.copies, self.masks = copies, []

    def ready(self):
        return self

    def __call__(self, image, modality, mask):
        self.masks.append(mask)
        return ["it is a copy"] * (len(self.masks) <= self.copies)


def test_a_copy_is_drawn_again_and_never_written(model, quick_run, generate, mask, tmp_path, monkeypatch):
    unchecked, guard = model.generate(mask), Guard(1)
    monkeypatch.setattr("monai_gen.evaluation.copying.CopyGuard", lambda **_: guard)
    redrawn = monai_gen.load(quick_run, **FAST | {"withhold_copies": True}).generate(mask)
    assert unchecked.record["copy_check"] == "unchecked" and not torch.equal(unchecked.image, redrawn.image)
    assert (redrawn.record["copy_check"], redrawn.record["copies_drawn"]) == ("passed", 1)
    assert np.array_equal(guard.masks[0].array[0], organ())
    guard.copies = 5
    with pytest.raises(UserError, match="withheld as copies"):
        generate(masks=mask, withhold_copies=True)
    assert read_json(tmp_path / "out/dataset.json")["rejected"][0]["copy_check"] == "copy"
    assert not list((tmp_path / "out").rglob("*.nii.gz"))


def test_a_student_is_compared_on_patients_whose_masks_it_never_saw(model, tmp_path):
    names = [f"{patient}{visit}" for patient in "abcd" for visit in "xyz"]
    for number, name in enumerate(names):
        save_nifti(tmp_path / f"{name}.nii", np.roll(organ(), number, 0), GRID)
    (listed := tmp_path / "list.csv").write_text("\n".join(["label,patient", *(f"{n}.nii,{n[0]}" for n in names)]))
    requests = TeacherRequests.of(plan_teacher_requests(model.folder, masks=listed, count=12, held_out=6))
    trained, held_out = ({own.case.name[0] for own in side} for side in (requests.train, requests.held_out))
    assert len(held_out) == 1 and trained == set("abcd") - held_out


def test_a_model_in_its_run_withholds_a_copy_and_a_moved_one_marks_it_unchecked(quick_run, tmp_path, monkeypatch):
    name = read_json(quick_run / "records/split.json")["training"][0]
    scan, mask = (next(quick_run.glob(f"phantoms/*/{kind}Tr/{name}.nii.gz")) for kind in ("images", "labels"))
    monkeypatch.setattr(Synthesizer, "__call__", lambda *_, **__: read_image(scan))
    before = contents(quick_run)
    with pytest.raises(UserError, match="rejected in 3 attempt.*training scan"):
        monai_gen.load(quick_run, device="cpu").generate(mask)
    assert contents(quick_run) == before
    moved = shutil.copytree(quick_run / "model", tmp_path / "shared/model")
    assert monai_gen.load(moved, device="cpu").generate(mask).record["copy_check"] == "unchecked"
