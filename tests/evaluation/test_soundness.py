"""The report with duplicates, failing measures, several contrasts and slices."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_gen.data import Volume
from monai_gen.data.volume import crop_to
from monai_gen.errors import UserError
from monai_gen.evaluation import Study
from monai_gen.evaluation.copying import Copies, CopyGuard
from monai_gen.evaluation.real_scans import RealScans
from monai_gen.evaluation.realism import PowerSpectrum
from monai_gen.evaluation.report import Report
from monai_gen.weights import ModelFolder
from tests.evaluation import faults
from tests.support import QUICK, random_extractor, read_json, run_config, save_nifti

SIZE = "all_measures::features::size"
STACK = np.diag([1.0, 1, 8, 1])


def textured(seed, shape=(20, 18, 16), affine=None):
    """An MR-like scan with a bright box, its label map and its affine."""
    rng, label = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    x, y = rng.integers(2, 8, 2)
    label[x : x + 8, y : y + 7] = 1
    image = 500 + 400 * ndimage.gaussian_filter(rng.normal(size=shape), (1, 1, 0)) + 150 * label
    return image.clip(0), label, np.eye(4) if affine is None else affine


def report_of(folder, measures, **settings):
    run_config("evaluate", measures=measures, output_dir=folder / "out", device="cpu", **settings)
    return read_json(folder / "out/report.json")


def value(report, measure, key):
    return report["measures"][measure]["figures"][key]["value"]["value"]


@pytest.mark.parametrize("distinct", [pytest.param(0, marks=pytest.mark.slow), 3])
def test_no_duplicate_among_the_held_out_scans_hides_a_copy(distinct, tmp_path):
    training = [textured(seed) for seed in range(5)]
    rescaled = (1.7 * training[1][0] + 5, *training[1][1:])
    held_out = [training[0], rescaled, *faults.disguised_copies(training[2:4]), *map(textured, range(9, 9 + distinct))]
    listed = faults.write_set(tmp_path / "data", training + held_out, "MRI") / "dataset.json"
    rows = read_json(listed)["training"]
    for name, own in (("training", rows[:5]), ("held_out", rows[5:])):
        listed.with_name(f"{name}.json").write_text(json.dumps({"modality": "MRI", "training": own}))
    samples = faults.write_set(tmp_path / "samples", faults.disguised_copies(training[::-1]), "MRI")
    real = RealScans(listed.with_name("held_out.json"), train_data=listed.with_name("training.json"), cache=None)
    study = Study(real, samples)
    finding = Copies()(study)
    assert len(finding.details["flagged"]) == 5
    assert finding.details["duplicates"] == {f"image_00{5 + n}": f"image_00{n}" for n in range(4)}
    assert "image_005 is image_000" in str(study.warnings) and "image_008 repeats image_003" in str(finding.warnings)


@pytest.mark.parametrize(
    ("fail", "cause"),
    [(lambda: torch.empty(2**60, dtype=torch.uint8), "out of memory"), (lambda: 1 / 0, "ZeroDivision")],
)
def test_a_measure_that_fails_is_left_out_and_a_killed_run_leaves_a_report(fail, cause, tmp_path):
    data = faults.write_set(tmp_path / "data", map(textured, range(2)), "MRI")
    study, meanwhile = Study(RealScans(data, cache=tmp_path / "cache"), data), []

    def failing(study):
        meanwhile.extend(map(read_json, tmp_path.glob("report.json")))
        study.samples.values("any", lambda scan: fail())

    measures = {"before": PowerSpectrum(), "failing": failing, "after": PowerSpectrum()}
    Report(study=study, measures=measures, output_dir=tmp_path).run()
    report = read_json(tmp_path / "report.json")
    assert list(report["measures"]) == ["before", "after"] and cause in report["left_out"]["failing"]
    assert cause in report["warnings"][0] and cause in (tmp_path / "report.html").read_text()
    assert list(meanwhile[0]["measures"]) == ["before"] and list(meanwhile[0]["left_out"]) == ["failing", "after"]


def test_the_reports_cache_is_small_and_cases_that_are_not_used_are_named(tmp_path):
    for name, seeds in (("data", range(2)), ("train_data", range(2, 5)), ("samples", range(5, 8))):
        rows = [{"image": f"scan{seed}.nii.gz", "label": f"mask{seed}.nii.gz"} for seed in seeds]
        for seed, row in zip(seeds, rows, strict=True):
            image, label, _ = textured(seed, (40, 40, 24))
            save_nifti(tmp_path / name / row["image"], (image / 5).astype(np.uint8))
            save_nifti(tmp_path / name / row["label"], label * (seed != 7))
        (tmp_path / name / "dataset.json").write_text(json.dumps({"modality": "MRI", "training": rows}))
    sources = {name: tmp_path / name for name in ("data", "train_data", "samples")}
    few = {"segmenter_steps": 1, "segmenter_patch_size": 16, "study::max_scans": 2}
    report = report_of(tmp_path, "variety,masks", **few, **sources)
    cache, files = (sum(path.stat().st_size for path in tmp_path.glob(x)) for x in ("out/cache/report/*/*", "*/*.gz"))
    assert set(report["measures"]) == {"variety", "masks"} and cache < 1.5 * files
    warnings = " ".join(report["warnings"])
    assert "measures of labels: scan7" in warnings and "max_scans leaves these samples out of most" in warnings


def test_withholding_writes_only_under_the_output_and_keeps_no_scan(quick_run, tmp_path):
    model, data = shutil.copytree(quick_run / "model", tmp_path / "model"), next(quick_run.glob("phantoms/*"))
    mask, before = save_nifti(tmp_path / "mask.nii", 2 * textured(0)[1]), set(tmp_path.rglob("*"))
    settings = {"masks": mask, "num_steps": 1, "withhold_copies": True, "data": data}
    with contextlib.suppress(UserError):  # An untrained model's one sample may be withheld.
        run_config("generate", model_dir=model, output_dir=tmp_path / "out", **settings)
    assert (tmp_path / "out/dataset.json").exists()
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "out", *tmp_path.glob("out/**/*")}
    assert not list(tmp_path.glob("out/**/*.safetensors")) and not list(tmp_path.glob("out/**/checked*"))


def ct_and_pet(seed):
    (ct, label, _), (pet, *_) = textured(seed), textured(seed + 100)
    return {"CT": ct - 500, "PET": pet / 100, "label": label}


def write_contrasts(folder, cases, names=("CT", "PET")):
    rows = []
    for number, case in enumerate(cases):
        files = {key: save_nifti(folder / f"p{number}_{key}.nii", x.astype(np.float32)).name for key, x in case.items()}
        rows.append({"image": [files[name] for name in names], "label": files["label"]})
    channels = {"CT": {"name": "CT"}, "PET": {"name": "PET", "window": [0, 20]}}
    (folder / "dataset.json").write_text(json.dumps({"channels": [channels[n] for n in names], "training": rows}))
    return folder


def test_every_contrast_is_measured_by_its_name_and_in_its_own_units(tmp_path):
    training, held_out = ([ct_and_pet(seed) for seed in seeds] for seeds in (range(3), range(3, 6)))
    real = {"train_data": write_contrasts(tmp_path / "a", training), "data": write_contrasts(tmp_path / "b", held_out)}
    samples = [case | {"PET": ndimage.gaussian_filter(case["PET"], 1) + 2} for case in held_out]
    samples[0]["PET"] = ndimage.gaussian_filter(training[1]["PET"], 0.6) + 2
    settings = {"extractor": random_extractor(), SIZE: 16, "segmenter_steps": 1, **real}
    swapped = write_contrasts(tmp_path / "c", samples, ("PET", "CT"))
    report = report_of(tmp_path, "features,intensity,spectrum,variety,masks,copies", samples=swapped, **settings)
    assert list(report["left_out"]) == ["usefulness", "autoencoder"] and report["protocol"]["channels"] == ["CT", "PET"]
    assert value(report, "intensity", "label_1/CT") == pytest.approx(0, abs=0.01)
    assert value(report, "intensity", "label_1/PET") == pytest.approx(2, abs=0.5)
    assert abs(value(report, "spectrum", "fine_detail/CT")) < 0.01 and value(report, "spectrum", "fine_detail/PET") < -5
    assert value(report, "features", "frechet_mean/PET") > 100 * value(report, "features", "frechet_mean/CT")
    assert report["measures"]["copies"]["flagged"][0] == "p0_PET" and value(report, "copies", "flagged/CT") == 0
    assert "The samples' PET images are smoother" in " ".join(report["verdict"])
    assert "Synthetic: p0_PET (CT)" in (tmp_path / "out/report.html").read_text()

    guard = CopyGuard(RealScans(real["data"], train_data=real["train_data"], cache=None)).ready()
    fresh = np.stack([held_out[0]["CT"].T.reshape(20, 18, 16), np.zeros((20, 18, 16))])
    assert not guard(Volume(fresh, np.eye(4)), "multimodal")
    assert guard(Volume(np.stack([fresh[0], training[2]["PET"]]), np.eye(4)), "multimodal")

    report = report_of(tmp_path, "intensity", samples=write_contrasts(tmp_path / "d", samples, ["PET"]), **real)
    assert value(report, "intensity", "label_1") == pytest.approx(2, abs=0.5)
    assert "The samples lack the channel(s) CT" in str(report["warnings"])


@pytest.mark.parametrize("kind", [pytest.param("pictures", marks=pytest.mark.slow), "sagittal stacks"])
def test_in_2d_every_measure_works_on_slices(kind, tmp_path):
    scans = [textured(seed, (24, 24, 1 if kind == "pictures" else 3 + seed % 2), STACK) for seed in range(7)]
    samples = [(image[..., ::-1].copy(), label, affine) for image, label, affine in scans[4:]]
    samples[0][0][..., 0] = scans[1][0][::-1, :, -1]
    sets = {"train_data": scans[:4], "data": scans[4:], "samples": samples}
    if kind != "pictures":
        sets = {key: [(x, label, affine[[2, 0, 1, 3]]) for x, label, affine in own] for key, own in sets.items()}
    sources = {key: faults.write_set(tmp_path / key, own, "MRI") for key, own in sets.items()}
    settings = {"extractor": random_extractor(), SIZE: 16, "segmenter_steps": 40, "spatial_dims": 2}
    report = report_of(tmp_path, "features,intensity,spectrum,variety,masks,copies", **sources, **settings)
    assert list(report["left_out"]) == ["usefulness", "autoencoder"]
    assert list(report["measures"]["features"]["figures"]) == ["frechet_mean", "kernel_mean", "classifier_auc"]
    assert abs(value(report, "spectrum", "fine_detail")) < 1.5
    assert report["measures"]["masks"]["figures"]["dice_held_out_masks"]["real"]["value"] > 0.5
    closest = report["measures"]["copies"]["closest_pairs"][0]
    assert (closest["sample"], closest["training_scan"]) == ("image_000", "image_001") and closest["similarity"] > 0.99
    assert closest["slices"] == [0, 0 if kind == "pictures" else 3]


@pytest.mark.slow
@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_the_autoencoder_is_measured_for_each_contrast_on_its_working_grid(spatial_dims, tmp_path):
    data = write_contrasts(tmp_path / "data", [ct_and_pet(seed) for seed in range(4)])
    settings = {key: QUICK[key] for key in ("max_steps", "autoencoder_channels", "warmup_steps", "precision")}
    settings |= {"spatial_dims": spatial_dims, "target_spacing": 1.25, "num_previews": 0}
    run_config("autoencoder", data=data, output_dir=tmp_path / "run", **settings)
    run_config("encode", data=data, output_dir=tmp_path / "run", spatial_dims=spatial_dims, target_spacing=1.25)
    report = report_of(tmp_path, "autoencoder", model_dir=tmp_path / "run", data=data, samples=data, precision="fp32")
    model = ModelFolder.open(tmp_path / "run")
    (case,) = RealScans(data, cache=None, model=model).split.held_out.cases
    image = torch.from_numpy(
        model.manifest.grid.working(case.normalize(case.read_image(), model.manifest.intensity)).array
    )
    codec = model.codec("cpu")
    decoded = crop_to(codec.decode(codec.normalize(codec.encode(image[None])[0]))[0], image.shape[1:])
    assert image.shape[1] == 16
    for name, error in zip(("CT", "PET"), (decoded - image).square().mean((1, 2, 3)), strict=True):
        assert value(report, "autoencoder", f"psnr/{name}") == pytest.approx(-10 * float(error.log10()), abs=0.01)


def test_the_classifier_cannot_tell_sets_apart_by_knowing_their_patients(tmp_path):
    def visits(name, first_seed):
        """Three scans of each of 11 patients, alike but for noise and a voxel of the mask."""
        scans, rng = [], np.random.default_rng(first_seed)
        for patient, visit in np.ndindex(11, 3):
            image, label, affine = textured(first_seed + patient, (16, 16, 2), STACK)
            label[0, visit, 0] = label[1, patient, 0] = 1
            scans.append((image + rng.normal(size=image.shape), label, affine))
        index = faults.write_set(tmp_path / name, scans, "MRI") / "dataset.json"
        listed = read_json(index)
        for place, row in enumerate(listed["training"]):
            row["patient"] = f"{name} {place // 3}"
        index.write_text(json.dumps(listed))
        return index

    sets = {name: visits(name, seed) for name, seed in (("train_data", 0), ("data", 20), ("samples", 40))}
    report = report_of(tmp_path, "features", **sets, extractor=random_extractor(), spatial_dims=2, **{SIZE: 16})
    found = report["measures"]["features"]["figures"]["classifier_auc"]
    assert found["value"]["value"] < 0.7 and found["real"]["value"] < 0.7
