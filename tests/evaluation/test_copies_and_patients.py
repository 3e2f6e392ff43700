"""What counts as a copy, and who counts as held out."""

import json

import numpy as np
import pytest
from scipy import ndimage, stats

from monai_gen.data import Volume, check_data, read_data_list
from monai_gen.data.phantoms import make_phantom
from monai_gen.data.training.scan_record import scans_of_run, write_scan_record
from monai_gen.evaluation import Study
from monai_gen.evaluation.copying import Copies, CopyGuard
from monai_gen.evaluation.real_scans import RealScans
from monai_gen.evaluation.realism import LabelIntensities, PowerSpectrum
from monai_gen.evaluation.report import Report
from monai_gen.metrics.intervals import share_of
from tests.evaluation import faults
from tests.evaluation.test_soundness import textured
from tests.support import read_json

GRID = np.diag([7.0, 7, 7, 1])


def with_patients(folder, patients):
    listed = read_json(folder / "dataset.json")
    listed["training"] = [row | {"mrn": own} for row, own in zip(listed["training"], patients, strict=True)]
    (folder / "dataset.json").write_text(json.dumps(listed))
    return folder


def test_what_a_mask_explains_is_no_copy_in_the_guard_or_the_report(tmp_path):
    pairs = [make_phantom(np.random.default_rng(seed), (24, 24, 16)) for seed in range(9)]
    pairs = [(image.array[0], label.array[0], GRID) for image, label in pairs]
    training, held_out = faults.write_set(tmp_path / "a", pairs[:6]), faults.write_set(tmp_path / "b", pairs[6:])
    real, (image, label, _) = RealScans(held_out, train_data=training, cache=None), pairs[0]
    painted = ndimage.gaussian_filter(np.array([-1000.0, 0, 130, 280, 700, -800, -150])[label], 0.5)
    painted += np.random.default_rng(0).normal(0, 10, label.shape)
    samples = [(painted, label, GRID), (ndimage.gaussian_filter(image.astype(float), 0.4), label, GRID)]
    guard, mask = CopyGuard(real), Volume(label[None], GRID)
    assert [bool(guard(Volume(own[None], GRID), "ct", mask)) for own, *_ in samples] == [False, True]
    assert guard(Volume(painted[None], GRID), "ct", mask) == [] and guard(Volume(painted[None], GRID), "ct")
    assert Copies()(Study(real, faults.write_set(tmp_path / "c", samples))).details["flagged"] == ["image_001"]


def test_a_mask_is_a_copy_however_it_is_turned_or_numbered(tmp_path):
    def case(seed):
        field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(24, 24, 20)), 2)
        label = np.digitize(field, np.percentile(field, (60, 85))).astype(np.uint8)
        return 500 + 1000 * field, label, np.eye(4)

    training, held_out = faults.write_set(tmp_path / "a", map(case, range(4))), tmp_path / "b"
    real = RealScans(faults.write_set(held_out, map(case, range(4, 8))), train_data=training, cache=None)
    guard, copy = CopyGuard(real), faults.turned(case(2), np.random.default_rng(0), 20)[1]
    (reason,) = guard.check_mask(Volume(np.array([0, 7, 1], np.uint8)[copy][None], np.eye(4)))
    assert "training mask" in reason and "image_" not in reason
    assert [guard.check_mask(Volume(own[None], np.eye(4))) for own in (case(9)[1], 0 * copy)] == [[], []]
    assert CopyGuard(RealScans(None, cache=None)).check_mask(Volume(copy[None], np.eye(4))) is None


def test_with_too_few_scans_a_copy_is_still_caught_and_the_rest_is_unchecked(tmp_path):
    training = faults.write_set(tmp_path, map(textured, range(3)), "MRI")
    guard = CopyGuard(RealScans(None, train_data=training, cache=None))
    copy, fresh = (guard(Volume(textured(seed)[0][None], np.eye(4)), "mri") for seed in (1, 9))
    assert copy and fresh is None


def test_another_scan_of_a_training_patient_is_not_held_out_and_intervals_count_patients(tmp_path):
    training = with_patients(faults.write_set(tmp_path / "a", map(textured, range(4)), "MRI"), "AABC")
    held_out = with_patients(faults.write_set(tmp_path / "b", map(textured, (4, 5, 8, 11)), "MRI"), "CDDE")
    samples = faults.write_set(tmp_path / "c", map(textured, (0, 1, 9)), "MRI")
    study = Study(RealScans(held_out, train_data=training, cache=None), samples)
    assert [case.name for case in study.held_out.cases] == ["image_001", "image_002", "image_003"]
    figure = PowerSpectrum()(study).figures["fine_detail"]
    assert (figure.value.count, figure.real.count) == (2, 3)
    halves = RealScans(held_out, cache=None).split
    assert halves.other and not set(halves.held_out.groups) & set(halves.other.groups)


def test_samples_labels_are_compared_by_name(tmp_path):
    scans = list(map(textured, range(2)))
    data = faults.write_set(tmp_path / "a", scans, "MRI", {"1": "box"})
    renumbered = [(image, 2 * label + (image > 700) * (label == 0), affine) for image, label, affine in scans]
    samples = faults.write_set(tmp_path / "b", renumbered, "MRI", {"1": "spot", "2": "box"})
    figures = LabelIntensities()(Study(RealScans(data, cache=None), samples)).figures
    assert figures["label_1"].title == "Intensity of box" and figures["label_2"].title == "Intensity of spot"
    assert figures["label_1"].value.value == pytest.approx(figures["label_1"].real.value / 2, abs=1e-3)


def test_a_share_is_as_uncertain_as_its_number_of_patients_makes_it():
    found, wilson = share_of([1, 1, 0, 0, 0, 0], "aabbcc"), stats.binomtest(1, 3).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(wilson))


def test_a_run_leads_to_the_scans_that_are_still_there(tmp_path):
    folder = faults.write_set(tmp_path / "data", map(textured, range(3)), "MRI")
    data = check_data(read_data_list(folder))
    write_scan_record(data, tmp_path)
    data.cases[0].images[0].unlink()
    found = scans_of_run(tmp_path).cases
    assert [(case.images, case.masks) for case in found] == [(case.images, case.masks) for case in data.cases[1:]]
    (tmp_path / "records/scans.json").write_text('{"cases": "$1/0"}')
    assert scans_of_run(tmp_path) is None


def test_a_report_keeps_the_users_files_and_reads_as_a_page(tmp_path):
    data = faults.write_set(tmp_path / "data", map(textured, range(2)), "MRI")
    study, out = Study(RealScans(data, cache=None), data), tmp_path / "out"
    for name, text in (("report.json", "foreign"), ("report.html", "edited")):
        out.mkdir(exist_ok=True)
        (out / name).write_text(text)
        Report(study=study, measures={"spectrum": PowerSpectrum()}, output_dir=out).run()
    assert {path.read_text() for path in out.glob("superseded/*/*")} == {"foreign", "edited"}
    body = (out / "report.html").read_text().partition("<body>")[2]
    assert "shows real patients" in body and "{" not in body
