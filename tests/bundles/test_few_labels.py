import shutil
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from scipy import stats

from monai_gen.data import Volume, write_phantoms
from monai_gen.data.cases import Case, DataList
from monai_gen.engines import SampleGenerator
from monai_gen.errors import UserError
from monai_gen.few_labels.cases import hold_out_labelled
from monai_gen.few_labels.comparison import verdict
from monai_gen.few_labels.pairs import PairGenerator
from monai_gen.few_labels.shapes import deformed, filled_in, moved, swollen
from monai_gen.generation.maker import Verdict
from monai_gen.metrics.intervals import Estimate
from monai_gen.segmentation.folder import SegmenterFolder
from tests.support import QUICK, command, read_json, run_config, run_process

SETTINGS = QUICK | {"max_steps": 2, "num_previews": 0, "segmenter_channels": [4, 4], "num_samples": 2}
SETTINGS |= {"max_labelled": 1, "val_fraction": 0.34, "use_pairs": True}
SETTINGS |= {"confident_data::share": 0.67, "segmenter_patches::synthetic_share": 1}
LATER = "teacher,pseudo_label,encode_labels,controlnet,generate,segmenter,rival,score"


def train(folder, **changes):
    run_config("few_labels:pipeline", output_dir=folder, **SETTINGS | changes)
    return read_json(folder / "report.json")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few_labels")
    train(folder / "run", data=write_phantoms(folder / "data", count=6, shape=(16, 16, 16)))
    return folder / "run"


def data_of(run):
    return next(run.parent.glob("data/**/dataset.json")).parent


def test_the_report_has_the_dice_of_the_label_maps_that_segment_writes(run, tmp_path):
    report, data, means = read_json(run / "report.json"), data_of(run), {}
    assert report["counts"] == {"labelled": 1, "unlabelled": 3, "pairs": 6, "held_out": 2}
    for arm, model in (("with_pairs", run), ("without_pairs", run / "model/rival")):
        run_config("few_labels:segment", model_dir=model, scans=data, output_dir=tmp_path / arm, precision="fp32")
        for name in report["cases"]:
            found, true = (nib.load(own / f"{name}.nii.gz").get_fdata() for own in (tmp_path / arm, data / "labelsTr"))
            both = [(found == label, true == label) for label in np.unique(true)[1:]]
            means.setdefault(arm, []).append(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in both]))
        assert report["dice"]["mean"][arm]["value"] == pytest.approx(np.mean(means[arm]))
    interval, gain = stats.ttest_rel(*means.values()).confidence_interval(), report["dice"]["mean"]["gain"]
    assert (gain["low"], gain["high"]) == pytest.approx(tuple(interval), abs=1e-5) and gain["value"]
    assert report["verdict"] in (run / "report.html").read_text()


def test_pairs_come_from_the_surest_training_masks_and_go_to_nnunet(run, tmp_path):
    rows, held_out = read_json(run / "samples/dataset.json")["training"], read_json(run / "report.json")["cases"]
    sure = {path.stem: read_json(path)["confidence"] for path in run.glob("pseudo_labels/records/labels/*")}
    assert {row["case"] for row in rows if row["mask_source"] == "model-labelled"} == set(
        sorted(sure, key=sure.get)[1:]
    )
    assert not {row["case"] for row in rows} & set(held_out)
    for row in (row for row in rows if row["case"] in sure):
        paths = run / "samples" / row["label"], run / f"pseudo_labels/{row['case']}.nii.gz"
        assert np.array_equal(*(nib.load(path).dataobj for path in paths)) != row["deformed"]
    run_config(
        "to_nnunet", data=data_of(run), samples=run / "samples", output_dir=tmp_path / "Dataset001_A", num_folds=2
    )
    assert read_json(tmp_path / "Dataset001_A/dataset.json")["numTraining"] == 12
    first, second = read_json(tmp_path / "Dataset001_A/splits_final.json")
    assert first["val"] == sorted(held_out) == second["train"] and len(first["train"]) == 4 + 6


@pytest.mark.slow
def test_no_label_but_the_kept_one_trains_and_a_new_teacher_starts_what_follows_again(run, tmp_path, log):
    data, report = shutil.copytree(data_of(run), tmp_path / "data"), read_json(run / "report.json")
    (kept,) = {
        row["case"] for row in read_json(run / "samples/dataset.json")["training"] if row["mask_source"] == "given"
    }
    for path in (path for path in data.glob("labelsTr/*") if not path.name.startswith(kept)):
        label = nib.load(path)
        nib.save(nib.Nifti1Image(np.asarray(label.dataobj)[::-1], label.affine), path)
    other = train(tmp_path / "run", data=data)
    assert other["segmenters"] == report["segmenters"] and other["dice"] != report["dice"]
    steps = {"max_steps": None, "teacher_steps": 4, "controlnet_steps": 2, "segmenter_steps": 2}
    again = train(tmp_path / "run", data=data, stages=LATER, **steps)
    assert all(again["segmenters"][name] != own for name, own in report["segmenters"].items())
    assert all(f"so {stage} starts again" in log.text for stage in ("controlnet", "generate", "segmenter", "rival"))


def test_self_training_runs_without_a_generator_and_spares_the_users_files(run, tmp_path, monkeypatch):
    mine = {"report.json", "report.html", "pseudo_labels/notes.txt"}
    for file in mine:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(file)
    monkeypatch.setattr("monai_gen.runner.pipeline._MANY_STEPS", 0)
    report = train(tmp_path, data=data_of(run), use_pairs=False, stages="teacher,pseudo_label,segmenter,score")
    assert report["segmenters"]["without_pairs"] == read_json(run / "report.json")["segmenters"]["without_pairs"]
    assert {file.encode() for file in mine} <= {path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("dims", "shipped"), [(2, True), (3, False)])
def test_small_ships_the_pairs_only_in_2d(dims, shipped, tmp_path):
    settings = {"preset": "small", "spatial_dims": dims, "planned_recipe": False, "num_phantoms": 4, "stages": []}
    parser = run_config("few_labels:pipeline", output_dir=tmp_path, **settings).parser
    assert parser.get_parsed_content("use_pairs") is shipped


def test_rounds_wait_for_a_segmenter_and_need_no_generator(run, tmp_path, log):
    settings = {"data": data_of(run), "use_pairs": False, "rounds": 2}
    run_config("few_labels:pipeline", output_dir=tmp_path, stages="teacher", **SETTINGS | settings)
    assert "no segmenter yet" in log.text and not (tmp_path / "model").exists()
    report = train(tmp_path, stages="teacher,pseudo_label,segmenter,score", **settings)
    assert report["segmenters"]["teacher"] == read_json(run / "report.json")["segmenters"]["without_pairs"]


def listed(*patients, held_out=()):
    cases = [
        Case(
            f"{name}{n}",
            label="mask" if name.isupper() else None,
            fields={"patient": name, "held_out": name in held_out},
        )
        for name in patients
        for n in range(2)
    ]
    return DataList(cases)


@pytest.mark.parametrize(("patients", "count"), [("ABCDwxyz", 0), ("ABCDEwxyz", 1), ("ABCDEFGHIJz", 2)])
def test_only_whole_labelled_patients_are_held_out(patients, count):
    held_out = [case for case in hold_out_labelled(listed(*patients)).cases if case.fields["held_out"]]
    assert len(held_out) == 2 * count == 2 * len({case.fields["patient"] for case in held_out if case.label})


def test_a_lists_own_split_stays_and_keeps_its_labels():
    cases = hold_out_labelled(listed(*"ABCDEFz", held_out="F"), max_labelled=2).cases
    assert [case.name for case in cases if case.fields["held_out"] and case.label] == ["F0", "F1"]
    assert len({case.fields["patient"] for case in cases if case.label}) == 2


def test_a_deformed_mask_keeps_its_layers_and_in_2d_its_slices():
    radius = np.hypot(*np.ogrid[-32:32, -32:32])[..., None].repeat(5, 2)
    label = ((radius < 16).astype(np.uint8) + (radius < 10)) * np.array([0, 1, 1, 0, 1], np.uint8)
    bent = deformed(label, 0.05, (0, 1), np.random.default_rng(0))
    assert 0.05 < (bent != label).sum() / (label > 0).sum() < 0.5
    assert np.array_equal(bent.any((0, 1)), label.any((0, 1))) and np.abs(np.diff(bent.astype(int), axis=0)).max() == 1


@pytest.mark.parametrize("axes", [(0, 1), (0, 1, 2)])
@pytest.mark.parametrize("factor", [0.4, 2])
def test_a_swollen_cavity_has_the_volume_asked_for_and_its_wall_keeps_its_own(axes, factor):
    radius = np.linalg.norm((np.indices((48, 48, 48 if 2 in axes else 1)) - 23.5)[list(axes)], axis=0)
    label = (radius < 13).astype(np.uint8) + (radius < 9)
    new = moved(label, swollen(label, np.zeros((3, *label.shape), np.float32), np.array([1, 1, factor]), axes))
    assert (np.bincount(new.ravel()) / np.bincount(label.ravel()))[1:] == pytest.approx([1, factor], rel=0.2)
    assert np.abs(np.diff(new.astype(int), axis=0)).max() == 1


@pytest.mark.parametrize(("axes", "cores"), [((0, 1), [4, 0]), ((0, 1, 2), [12, 6])])
def test_only_an_enclosed_label_is_filled_in_and_its_narrow_part_first(axes, cores):
    radius = np.hypot(*np.ogrid[-24:24, -24:24])[..., None]
    label = np.pad((radius < [16, 16]).astype(np.uint8) + (radius < [12, 6]), [(0, 0), (0, 0), (1, 1)])
    label[40:, 20:28, 1] = 4
    new = filled_in(label, axes, SimpleNamespace(random=lambda: 2 / 3))
    assert np.sqrt((new == 2).sum((0, 1))[1:3] / np.pi) == pytest.approx(cores, abs=0.5)
    assert (label[new != label] == 2).all() and (new[new != label] == 1).all()


@pytest.mark.parametrize(("rows", "rejected"), [(1, True), (2, False)])
def test_a_pair_is_rejected_if_the_teacher_finds_too_little_of_its_mask(rows, rejected, monkeypatch):
    monkeypatch.setattr(SampleGenerator, "__init__", lambda self: None)
    monkeypatch.setattr(SampleGenerator, "check_image", lambda *_: Verdict(None, False))
    mask, found = (Volume(np.arange(8).reshape(1, 8, 1, 1) < count, np.eye(4)) for count in (4, rows))
    generator = PairGenerator(segmenter=lambda *_: found, least_agreement=0.5)
    assert generator.check_image(SimpleNamespace(kept=mask, modality="ct"), mask).rejected == rejected


@pytest.mark.parametrize(
    ("low", "high", "said"),
    [(0.01, 0.03, "helped."), (-0.01, 0.05, "no clear"), (-0.2, -0.1, "harm"), (None, None, "cannot")],
)
def test_the_verdict_follows_the_interval(low, high, said):
    assert said in verdict(Estimate(0.02, low, high, 5))


def test_data_without_labels_is_refused_before_anything_trains(run, tmp_path):
    with pytest.raises(UserError, match="No training case has a label"):
        train(tmp_path, data=data_of(run) / "imagesTr", modality="ct", roi_labels=[])
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_two_rounds_in_2d_resume_and_keep_the_rival_from_the_pairs(tmp_path, log):
    settings = {"rounds": 2, "spatial_dims": 2, "modality": "unknown"}
    report = train(tmp_path, **settings)
    assert report["segmenters"]["teacher"] == read_json(tmp_path / "rounds/1/report.json")["segmenters"]["with_pairs"]
    starts = [read_json(tmp_path / f"records/{name}.json")["builds_on"]["teacher"] for name in ("segmenter", "rival")]
    assert starts == [SegmenterFolder(tmp_path / "rounds/1/model" / name).identity for name in ("", "rival")]
    assert starts[0] != starts[1]
    assert train(tmp_path, **settings) == report and "starts again" not in log.text
    with pytest.raises(UserError, match="holds round 2"):
        train(tmp_path, **settings | {"rounds": 3})


@pytest.mark.slow
def test_a_stopped_segmenter_resumes_to_the_same_weights(run, tmp_path):
    whole = train(tmp_path, data=data_of(run), checkpoint_interval=1)
    for stage in ("teacher", "segmenter"):
        max((tmp_path / "checkpoints" / stage).glob("*.pt")).unlink()
    assert train(tmp_path, data=data_of(run), checkpoint_interval=1) == whole


@pytest.mark.slow
def test_a_run_whose_pairs_are_all_rejected_still_gives_its_segmenter(run, tmp_path):
    assert "No synthetic pair" in train(tmp_path, data=data_of(run), least_agreement=1)["verdict"]
    assert len(read_json(tmp_path / "samples/dataset.json")["rejected"]) == 6
    assert (tmp_path / "model/segmenter.json").exists()


@pytest.mark.slow
def test_two_ranks_write_one_report(run, tmp_path):
    run_process(command("few_labels:pipeline", ranks=2, output_dir=tmp_path, data=data_of(run), **SETTINGS))
    assert read_json(tmp_path / "report.json")["counts"] == read_json(run / "report.json")["counts"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "said"), [({"val_fraction": 0}, "not known"), ({"max_labelled": 9}, "Dice changed")]
)
def test_it_runs_with_no_held_out_scan_and_with_no_unlabelled_one(changes, said, run, tmp_path):
    assert said in train(tmp_path, data=data_of(run), **changes)["verdict"]
    assert (tmp_path / "model/segmenter.json").exists()
