import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from monai_gen.data import Volume, read_data_list
from monai_gen.data.phantoms import make_phantom
from monai_gen.errors import UserError
from monai_gen.evaluation import round_trip
from monai_gen.evaluation.scans import ScanSet
from monai_gen.generation.synthesis import Synthesizer
from monai_gen.metrics.features import SliceFeatures
from monai_gen.segmentation import SegmenterTrainer
from tests.evaluation import faults
from tests.support import QUICK, random_extractor, read_json, run_config

SIZE = "all_measures::features::size"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def phantoms():
    pairs = [make_phantom(np.random.default_rng(seed), (24, 24, 16)) for seed in range(60)]
    pairs = [(image.array[0], label.array[0], np.diag([7.0, 7, 7, 1])) for image, label in pairs]
    return {"train_data": pairs[:20], "data": pairs[20:40], "fresh": pairs[40:]}


@pytest.fixture(scope="module")
def evaluate(phantoms, tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    real = {key: faults.write_set(root / key, phantoms[key], labels={"2": MARKUP}) for key in ("data", "train_data")}

    def run(pairs, measures, **settings):
        samples = faults.write_set(tmp_path_factory.mktemp("samples"), pairs)
        settings = real | {"segmenter_steps": 160, SIZE: 24} | settings
        run_config("evaluate", samples=samples, measures=measures, output_dir=root / "out", **settings)
        return read_json(root / "out/report.json") | {"page": (root / "out/report.html").read_text()}

    return run


def figure(report, measure, name):
    found = report["measures"][measure]["figures"][name]
    return found["value"], found["real"]


def overlap(first, second):
    return first["low"] <= second["high"] and second["low"] <= first["high"]


@pytest.mark.parametrize(
    "extractor",
    [
        "random",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("facebook/dinov2-small", "microsoft/resnet-50")),
    ],
)
def test_blur_is_caught_and_fresh_scans_pass(extractor, evaluate, phantoms):
    settings = {"extractor": random_extractor()} if extractor == "random" else {"extractor": extractor, SIZE: 42}
    good, bad = (
        evaluate(pairs, "spectrum,intensity,features", **settings)
        for pairs in (phantoms["fresh"], faults.blurred(phantoms["fresh"]))
    )
    if "features" in good["left_out"] and extractor != "random":
        pytest.skip(good["left_out"]["features"])
    for name in ("spectrum fine_detail", "intensity label_4", "features frechet_mean", "features kernel_mean"):
        assert overlap(*figure(good, *name.split())) and not overlap(*figure(bad, *name.split())), name
    assert figure(bad, "spectrum", "fine_detail")[0]["high"] < -5
    assert "about as sharp as real" in good["verdict"][2] and "smoother than real" in bad["verdict"][2]
    assert figure(good, "features", "classifier_auc")[0]["low"] < 0.6 and "an AUC of 1.00" in bad["verdict"][1]
    assert bad["page"].index(bad["verdict"][0]) < bad["page"].index("<table>")


def test_reconstructions_are_as_far_as_their_autoencoder_takes_them(evaluate, phantoms, quick_run, monkeypatch):
    def distances(**settings):
        report = evaluate(phantoms["fresh"], "features", model_dir=quick_run, extractor=random_extractor(), **settings)
        return [own["value"] for own in figure(report, "features", "frechet_reconstructions")]

    untrained, real = distances()
    monkeypatch.setattr(round_trip, "reconstruction", lambda scan, codec: scan.channels)
    lossless, same = distances(**{SIZE: 20})
    assert untrained > 10 * real and lossless == pytest.approx(same)


def test_one_image_repeated_is_caught(evaluate, phantoms):
    good, bad = (evaluate(pairs, "variety") for pairs in (phantoms["fresh"], faults.repeated(phantoms["fresh"])))
    for name in ("pairwise_ssim", "coverage"):
        assert overlap(*figure(good, "variety", name)) and not overlap(*figure(bad, "variety", name))
    assert figure(bad, "variety", "same_mask_ssim")[0]["value"] == pytest.approx(1)


@pytest.mark.slow
def test_shuffled_masks_are_caught_and_teach_less(evaluate, phantoms):
    good, bad = (
        evaluate(pairs, "masks,usefulness") for pairs in (phantoms["fresh"], faults.shuffled_masks(phantoms["fresh"]))
    )
    assert overlap(*figure(good, "masks", "dice_other_masks"))
    assert (
        figure(bad, "masks", "dice_other_masks")[0]["high"] < figure(good, "masks", "dice_other_masks")[0]["low"] - 0.1
    )
    ratios = [figure(report, "usefulness", "ratio_other_masks")[0] for report in (good, bad)]
    assert ratios[1]["high"] < ratios[0]["low"] and "dice_both" in good["measures"]["usefulness"]["figures"]


def test_a_supplied_segmenter_and_the_source_of_each_mask(evaluate, phantoms, tmp_path):
    spine = torch.nn.Conv3d(1, 5, 1)
    spine.weight.data, spine.bias.data = torch.eye(5)[4].view(5, 1, 1, 1, 1), torch.tensor([0.72, 0, 0, 0, 0])
    torch.export.save(torch.export.export(spine, (torch.zeros(1, 1, 16, 16, 16),)), tmp_path / "spine.pt2")
    pairs = phantoms["train_data"][:2] + phantoms["data"][:3]
    report = evaluate(pairs, "masks", segmenter=tmp_path / "spine.pt2", segmenter_patch_size=16)
    for source, own in (("training", pairs[:2]), ("held_out", pairs[2:])):
        scores = [
            2
            * ((image > 440) & (label == 4)).sum()
            / ((image > 440).sum() + (label == 4).sum())
            / len(set(label.flat) - {0})
            for image, label, _ in own
        ]
        assert figure(report, "masks", f"dice_{source}_masks")[0]["value"] == pytest.approx(np.mean(scores), abs=2e-3)


@pytest.mark.slow
def test_disguised_copies_of_real_scans_are_found(real_data, tmp_path):
    cases = read_data_list(real_data / "hippocampus").cases
    pairs = []
    for case in cases[:40] + cases[60:80] + cases[100:120]:
        image = case.read_image()
        pairs.append((image.array[0], case.read_label(image.shape, image.affine).array[0], image.affine))
    sets = {"train_data": pairs[:40], "data": pairs[40:60], "samples": faults.disguised_copies(pairs[:20]) + pairs[60:]}
    folders = {key: faults.write_set(tmp_path / key, own, "MRI") for key, own in sets.items()}
    run_config("evaluate", measures="copies", output_dir=tmp_path / "out", **folders)
    report = read_json(tmp_path / "out/report.json")
    planted = [int(name[-3:]) < 20 for name in report["measures"]["copies"]["flagged"]]
    assert sum(planted) >= 19 and planted.count(False) <= 4 and figure(report, "copies", "flagged")[1]["value"] <= 0.05
    assert all(pair["sample"] == pair["training_scan"] for pair in report["measures"]["copies"]["closest_pairs"])


def test_names_stay_text_and_the_page_needs_nothing_outside(evaluate, phantoms):
    class Page(HTMLParser):
        text, tags = "", []

        def handle_data(self, data):
            self.text += data

        def handle_starttag(self, tag, attributes):
            self.tags.append((tag, dict(attributes)))

    page = Page()
    page.feed(evaluate(phantoms["fresh"][:3], "intensity,spectrum,copies")["page"])
    assert f"Intensity of {MARKUP}" in page.text and "Too few cases: 3 samples" in page.text
    sources = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert sources and all(source.startswith("data:image/png") for source in sources)


def test_the_rest_runs_without_the_extractor_and_scans_are_not_read_twice(evaluate, phantoms, monkeypatch):
    first = evaluate(phantoms["fresh"], "variety")
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(ScanSet, "read", None)
    report = evaluate(phantoms["fresh"], "features,variety,autoencoder")
    assert report["measures"] == first["measures"] and "model_dir" in report["left_out"]["autoencoder"]
    assert "pip install transformers" in report["left_out"]["features"] and "pip install transformers" in report["page"]


def test_reports_share_work_only_on_the_same_scans(phantoms, tmp_path, monkeypatch):
    def report(name, training):
        sets = {"train_data": training, "data": phantoms["data"][:2], "samples": phantoms["fresh"][:2]}
        folders = {key: faults.write_set(tmp_path / name / key, own) for key, own in sets.items()}
        settings = {"measures": "features,masks", "extractor": random_extractor(), SIZE: 16, "segmenter_steps": 2}
        run_config("evaluate", output_dir=tmp_path / name, report_cache=tmp_path / "shared", **folders, **settings)
        return read_json(tmp_path / name / "report.json")["measures"]

    first = report("first", phantoms["train_data"][:2])
    monkeypatch.setattr(SliceFeatures, "__call__", None)
    monkeypatch.setattr(SegmenterTrainer, "forward", None)
    assert first.keys() == {"features", "masks"} and report("second", phantoms["train_data"][:2]) == first
    assert not report("other", phantoms["train_data"][1:3]) and not (tmp_path / "first/cache").exists()


def test_without_training_scans_the_real_ones_are_halved(evaluate, phantoms):
    report = evaluate(phantoms["fresh"], "spectrum,copies", train_data=None)
    assert report["protocol"]["held_out"]["scans"] == 10 and "train_data" in report["left_out"]["copies"]
    with pytest.raises(UserError, match="Did you mean 'spectrum'"):
        evaluate(phantoms["fresh"], "spectra")


def test_a_model_knows_its_training_scans_and_the_pipeline_reports(quick_run, tmp_path):
    data = next(quick_run.glob("phantoms/*"))
    run_config(
        "evaluate", model_dir=quick_run, data=data, measures="autoencoder", output_dir=tmp_path, precision="fp32"
    )
    report, own = read_json(tmp_path / "report.json"), read_json(quick_run / "report.json")
    assert "5 of the 6 scans in data overlap with the training cases" in report["warnings"][0]
    assert figure(report, "autoencoder", "psnr_2") == figure(own, "autoencoder", "psnr_2")
    assert {"copies", "masks", "spectrum"} <= set(own["measures"]) and "features" in own["left_out"]


def test_generation_withholds_a_copy_and_draws_again(quick_run, tmp_path, monkeypatch):
    run = shutil.copytree(quick_run, tmp_path / "run")
    data = next(run.glob("phantoms/*"))
    roles = read_json(run / "records/data.json")["cases"]
    seen = next(case for case in read_data_list(data).cases if roles[case.name][0] == "train")

    def copying(self, mask, *, noise, **options):
        _, _, index, attempt = noise
        return (
            seen.read_image()
            if index == 0 or attempt == 0
            else Volume(np.random.default_rng(0).normal(0, 100, mask.array.shape), mask.affine)
        )

    monkeypatch.setattr(Synthesizer, "__call__", copying)
    settings = {"masks": seen.label, "num_samples": 2, "num_steps": 1}
    run_config("generate", model_dir=run, output_dir=tmp_path / "out", **settings)
    index = read_json(tmp_path / "out/dataset.json")
    assert [record["attempts"] for record in index["training"] + index["rejected"]] == [2, 3]
    assert [path.name for path in (tmp_path / "out/imagesTr").iterdir()] == [f"{seen.name}_001.nii.gz"]
    run_config("evaluate", model_dir=run, samples=tmp_path / "out", measures="copies", output_dir=tmp_path / "report")
    assert "withheld 1 sample(s) as copies, drew 1 again" in (tmp_path / "report/report.html").read_text()

    shared = shutil.copytree(run / "model", tmp_path / "elsewhere/model")
    run_config("generate", model_dir=shared, output_dir=tmp_path / "other", **settings)
    assert [row["copy_check"] for row in read_json(tmp_path / "other/dataset.json")["training"]] == ["unchecked"] * 2
    with pytest.raises(UserError, match="Set --data"):
        run_config("evaluate", model_dir=shared, samples=tmp_path / "other", output_dir=tmp_path / "report")


def test_sample_metrics_reach_the_trainer(tmp_path, log):
    settings = QUICK | {"val_fraction": 0.3, "stages": "autoencoder,diffusion,controlnet"}
    run_config("pipeline", "overlays/sample_metrics", output_dir=tmp_path, **settings)
    assert "fine_detail" in log.text and "pairwise_ssim" in log.text and "nan" not in log.text
