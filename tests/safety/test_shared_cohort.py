"""cohort.yaml: what it writes, what it refuses, and that nothing of a patient leaves with it."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest

from monai_gen.cohort import attacks
from monai_gen.cohort.candidates import CandidateGenerator, Selection, shared_spacing
from monai_gen.cohort.checks import Limits
from monai_gen.data import check_data, read_data_list
from monai_gen.data.training.scan_record import scans_of_run
from monai_gen.errors import UserError
from monai_gen.evaluation.findings import Figure, Finding
from monai_gen.metrics.intervals import Estimate
from tests.nnunet.rules import verify_with_nnunet
from tests.safety.cohort import MARKER, NUMBERS
from tests.safety.commands import COMMANDS
from tests.safety.test_shared_outputs import unpacked
from tests.support import QUICK, command, read_json, run_config, run_process, write_dataset

NAMES = ["sample_000", "sample_001", "sample_002"]


@pytest.fixture
def run(site, tmp_path):
    return shutil.copytree(site.output("cohort"), tmp_path / "run")


def handed_over(run):
    files = [path for path in (*(run / "cohort").rglob("*"), *run.glob("evidence.*")) if path.is_file()]
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in files}


def assert_no_marker(run):
    for name, content in handed_over(run).items():
        text = name.encode() + unpacked(content).lower().replace(b"\0", b"")
        assert not [word for word in (MARKER, *NUMBERS.values(), "<img", str(run).lower()) if word.encode() in text]


def test_the_cohort_holds_its_cases_and_nothing_else(site):
    run = site.output("cohort")
    volumes = {f"cohort/{kind}Tr/{name}.nii.gz" for kind in ("images", "labels") for name in NAMES}
    assert set(handed_over(run)) == {*volumes, "cohort/dataset.json", "evidence.html", "evidence.json"}
    assert [case.name for case in read_data_list(run / "cohort").cases] == NAMES
    assert read_json(run / "cohort/dataset.json")["from_patient"] == "nothing"
    assert_no_marker(run)


def test_the_evidence_says_that_one_held_out_patient_shows_little(site):
    evidence = read_json(site.output("cohort") / "evidence.json")
    assert evidence["written"] and evidence["checks"]["cohort_attack"]["outcome"] == "undecided"
    assert "too little to show that the cohort hides" in (site.output("cohort") / "evidence.html").read_text()
    for attack in ("cohort_attack", "model_attack"):
        area = evidence["measures"][attack]["figures"]["auc"]["value"]
        assert area["high"] - area["low"] > 0.5 and area["count"] == 1


def test_a_cohort_of_copies_is_refused_and_takes_the_earlier_one_with_it(site, run, monkeypatch):
    trained = [
        case for case in scans_of_run(run).cases if case.name in read_json(run / "records/split.json")["training"]
    ]
    monkeypatch.setattr(
        CandidateGenerator, "draw_image", lambda _, loaded: trained[loaded.request.index % len(trained)].read_image()
    )
    monkeypatch.setattr(CandidateGenerator, "load_request", _on_the_grid_of(trained[0].read_mask().to_ras()))
    shutil.rmtree(run / "cache/candidates")
    with pytest.raises(UserError, match=r"(?s)not written.*Most are copies.*fewer steps"):
        site.run("cohort", run, stages="generate,cohort")
    evidence = read_json(run / "evidence.json")
    assert not evidence["written"] and evidence["cases"]["withheld"] == evidence["cases"]["drawn"]
    assert evidence["measures"]["cohort_attack"]["figures"]["auc"]["value"]["value"] == 1
    assert not (run / "cohort").exists() and (run / "superseded/cohort/dataset.json").exists()
    assert_no_marker(run)


def _on_the_grid_of(mask, load=CandidateGenerator.load_request):
    return lambda self, request: load(self, replace(request, load=lambda: mask))


@pytest.mark.slow
def test_a_withheld_case_is_replaced_and_leaves_no_gap(site, run, monkeypatch):
    check, before = CandidateGenerator.check_image, handed_over(run)

    def flagging(self, loaded, image):
        verdict = check(self, loaded, image)
        return verdict._replace(copies=["a copy"]) if loaded.request.index in (0, 3) else verdict

    monkeypatch.setattr(CandidateGenerator, "check_image", flagging)
    shutil.rmtree(run / "cache/candidates")
    site.run("cohort", run)
    cases, now = read_json(run / "evidence.json")["cases"], handed_over(run)
    assert (cases["drawn"], cases["withheld"]) == (5, 2) and now.keys() == before.keys()
    assert now["cohort/imagesTr/sample_000.nii.gz"] == before["cohort/imagesTr/sample_001.nii.gz"]


@pytest.mark.slow
def test_an_attack_that_cannot_run_fails_the_cohort_and_its_error_stays_out(site, run, monkeypatch):
    def broken(*_, **__):
        raise OSError(f"{MARKER} cannot be read")

    monkeypatch.setattr(attacks, "local_likeness", broken)
    with pytest.raises(UserError, match="not written"):
        site.run("cohort", run)
    assert_no_marker(run)


@pytest.mark.slow
def test_other_formats_replace_the_cohort_and_draw_nothing_anew(site, run):
    before, drawn = handed_over(run), (run / "cache/candidates/imagesTr/sample_000.nii.gz").stat().st_mtime_ns
    image = nib.load(run / "cohort/imagesTr/sample_001.nii.gz").get_fdata()
    site.run("cohort", run, output_format="dicom")
    assert_no_marker(run)
    (series,) = read_data_list(run / "cohort/dicom/sample_001/image").cases
    assert np.allclose(series.read_image().array[0], image, atol=0.51)
    site.run("cohort", run, output_format="nnunet")
    assert_no_marker(run)
    verify_with_nnunet(run / "cohort")
    assert sorted(path.name for path in (run / "cohort").iterdir()) == ["dataset.json", "imagesTr", "labelsTr"]
    assert np.array_equal(nib.load(run / "cohort/imagesTr/sample_001_0000.nii.gz").get_fdata(), image)
    site.run("cohort", run)
    assert handed_over(run) == before
    assert (run / "cache/candidates/imagesTr/sample_000.nii.gz").stat().st_mtime_ns == drawn


@pytest.mark.slow
def test_a_finished_pipeline_is_not_trained_again(quick_run, tmp_path):
    run = shutil.copytree(quick_run, tmp_path / "run")
    stamps = {path: path.stat().st_mtime_ns for path in run.glob("checkpoints/*/*.pt")}
    run_config("cohort", output_dir=run, num_samples=2, measures="anatomy,variety,intensity,spectrum", **QUICK)
    assert stamps and stamps == {path: path.stat().st_mtime_ns for path in stamps}
    assert read_json(run / "evidence.json")["left_out"] == ["usefulness", "features"]


@pytest.mark.slow
def test_two_ranks_write_a_cohort_of_slices_with_drawn_covariates(tmp_path):
    settings = QUICK | {"num_phantoms": 14, "spatial_dims": 2, "covariates": "lesion_radius", "measures": "usefulness"}
    run_process(command("cohort", ranks=2, output_dir=tmp_path, num_samples=3, **settings))
    rows = read_json(tmp_path / "cohort/dataset.json")["training"]
    assert len(rows) == 3 and all(row["fields"]["lesion_radius"] for row in rows)


@pytest.mark.slow
def test_what_could_give_no_evidence_is_refused_before_training(site, tmp_path):
    def refused(match, **settings):
        with pytest.raises(UserError, match=match):
            run_config("cohort", output_dir=tmp_path / "run", **COMMANDS["cohort"].settings(site) | settings)
        assert not (tmp_path / "run/checkpoints").exists()

    refused("none is held out", val_fraction=0)
    refused("always screened", withhold_copies=False)
    refused("no record here", base_model=shutil.copytree(site.model("cohort"), tmp_path / "moved/model"))
    refused("not among the training scans", base_model=site.model("cohort"), data=site.cohort.two)
    (tmp_path / "run/cohort").mkdir()
    (tmp_path / "run/cohort/notes.txt").write_text("Mine")
    refused("notes.txt")


def test_a_pipeline_refuses_the_cohorts_own_format_before_training(tmp_path):
    with pytest.raises(UserError, match="run to_nnunet.yaml"):
        run_config("pipeline", output_dir=tmp_path, output_format="nnunet", **QUICK)
    assert not (tmp_path / "checkpoints").exists()


def test_a_spacing_that_is_one_patients_is_rounded(tmp_path):
    data = check_data(read_data_list(write_dataset(tmp_path, 5)), val_fraction=0)

    def spacing(*sizes):
        facts = {
            name: replace(own, spacing=[x, x, 2]) for (name, own), x in zip(data.facts.items(), sizes, strict=True)
        }
        return shared_spacing(replace(data, facts=facts))

    assert spacing(0.6, 0.7, 0.7422, 0.8, 0.9) == [0.74, 0.74, 2]
    assert spacing(0.6, 0.7422, 0.7422, 0.7422, 0.9) == [0.7422, 0.7422, 2]


def outcomes(withheld=0, wanted=40, **findings):
    verdicts = ["copy"] * withheld + ["passed"] * 200
    records = [{"index": n, "copy_check": own, "quality": "", "quality_faults": []} for n, own in enumerate(verdicts)]
    selection = Selection.of(SimpleNamespace(path=None, records=lambda: records), wanted)
    return {name: check.outcome for name, check in Limits().checks(selection, findings).items()}


def attacked(members, others):
    attacks._add_figures(finding := Finding(""), (members, others), "", "")
    return outcomes(cohort_attack=finding)["cohort_attack"]


def test_the_attacks_check_fails_both_sides_but_not_by_chance_and_passes_only_on_evidence():
    normal = np.random.default_rng(0).normal
    assert {attacked(normal(size=100), normal(size=20)) for _ in range(50)} == {"undecided"}
    assert attacked(normal(size=3000), normal(size=3000)) == "passed"
    assert attacked(normal(3, size=10), normal(size=20)) == attacked(normal(-3, size=10), normal(size=20)) == "failed"
    few_copied = [*normal(-0.2, size=1800), *[9] * 200]
    assert attacked(few_copied, normal(size=2000)) == "failed"


def test_the_other_checks_fail_only_beyond_their_intervals():
    def finding(**figures):
        return Finding("", {key: Figure("", Estimate(*x, 20), Estimate(*x, 20)) for key, x in figures.items()})

    assert [outcomes(count)["screen"] for count in (4, 25, 28)] == ["passed", "undecided", "failed"]
    assert outcomes(3, wanted=1)["screen"] == "undecided"
    for ratio, overtraining in {(1.1, 1, 1.2): "passed", (1.3, 1.1, 1.5): "undecided", (2, 1.5, 3): "failed"}.items():
        assert outcomes(model_attack=finding(error_ratio=ratio))["model_attack"] == overtraining
    for dice, ratio, expected in [
        (0.9, 0.98, "passed"),
        (0.9, 0.79, "undecided"),
        (0.9, 0.5, "failed"),
        (0.2, 0.5, "undecided"),
    ]:
        usefulness = finding(dice=(dice, dice, dice), ratio=(ratio, ratio - 0.02, ratio + 0.02))
        assert outcomes(usefulness=usefulness)["usefulness"] == expected
