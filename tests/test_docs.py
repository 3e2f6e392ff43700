"""The examples in the README and the docs. A block with a title is a file; the others are run in order."""

import contextlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import PIL.Image
import pytest
import torch
from fire.parser import DefaultParseValue
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import monai_gen
from monai_gen import __main__ as command_line
from monai_gen.runner import resolve
from monai_gen.weights import ModelFolder
from scripts.refresh import made_files
from tests.nnunet.rules import checked
from tests.support import QUICK, ROOT, environment, read_json, results, run_config, run_process, save_nifti, scan_pair

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDES = ["README", "configs", "nnunet", "notebook", "own_conditioner", "own_trainer", "sharing", "tracking"]
WITH_SNIPPETS = ["evaluation", "exchange", "families", "generation"]


def blocks(page):
    return re.findall(r'```(\w+)(?: title="(.+?)")?\n(.*?)```', page.read_text(), re.DOTALL)


def commands(source):
    for line in source.replace("\\\n", " ").splitlines():
        line = line.replace(
            "./demo.sh", "monai.bundle run --config_file bundles/latent_diffusion/configs/pipeline.yaml"
        )
        yield shlex.split(line, comments=True)


def flags_of(words):
    words = words[words.index("run") + 1 :]
    return {
        name.removeprefix("--"): DefaultParseValue(text) for name, text in zip(words[::2], words[1::2], strict=True)
    }


def shortened(flags):
    """With those of the quick settings that the config has."""
    known = resolve(flags["config_file"]) if "inference" not in str(flags["config_file"]) else {"precision": 0}
    return {key: value for key, value in QUICK.items() if key in known} | flags


def run_here(words):
    if words[0] == "monai-gen":
        command_line.main(words[1:])
    elif "monai.bundle" in words:
        monai.bundle.run(**shortened(flags_of(words)))


def follow(name, run=run_here):
    """Do what a guide says, in the working directory, and return its Python's variables."""
    variables = {"__name__": "example"}
    for language, title, source in blocks(next(page for page in PAGES if page.stem == name)):
        if title:
            Path(title).parent.mkdir(exist_ok=True)
            Path(title).write_text(source)
        elif language == "python":
            exec(source, variables)
        elif language == "bash" and run:
            for words in commands(source):
                run(words)
    return variables


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "bundles").symlink_to(ROOT / "bundles")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("mine", None)


def voxels(path):
    return nib.load(path).get_fdata(dtype=np.float32)


def test_the_readme(here, quick_run):
    shutil.copytree(quick_run / "model", "output/model")
    shutil.copy(next(quick_run.glob("samples/labelsTr/*")), "mask.nii.gz")
    follow("README", run=None)
    run_config("generate", masks="mask.nii.gz", seed=3)
    assert np.array_equal(voxels("out/imagesTr/mask_000.nii.gz"), voxels("samples/imagesTr/mask_000.nii.gz"))


def test_the_notebook(here, quick_run, monkeypatch):
    shown, train = [], monai_gen.train
    monkeypatch.setattr(monai_gen, "train", lambda **settings: train(**settings, **QUICK), raising=False)
    monkeypatch.setattr(PIL.Image.Image, "show", lambda picture: shown.append(picture))
    found = follow("notebook")
    assert results(here / "run") == results(quick_run) and len(shown) == 1
    assert torch.equal(found["again"].image, found["sample"].image) and 2 not in found["edited"].label
    assert np.array_equal(voxels("out/imagesTr/phantom_000_000.nii.gz"), found["sample"].image[0])
    (first,), (second,) = found["epochs"]
    assert first.shape == (2, 1, 16, 16, 16) and 0 <= first.min() < first.max() <= 1 and not torch.equal(first, second)


def test_configs_and_overlays(here):
    found = follow("configs")
    assert ModelFolder.open("output").process().prediction == "v_prediction"
    assert read_json("output/samples/dataset.json")["training"][0]["solver"] == "euler"
    assert list(here.glob("output/stock_checkpoints/*.pt"))
    assert type(found["scheduler"]).__name__ == "DDIMScheduler" and found["steps"] == 3500
    assert set(ModelFolder.open("no_report").manifest.networks) == {"autoencoder", "unet"}
    optimizer = read_json("no_report/records/autoencoder.json")["settings"]["autoencoder_optimizer"]
    assert optimizer["max_grad_norm"] == 0.5 and optimizer["ema_decay"] == "@ema_decay"
    with pytest.raises(monai_gen.UserError, match="'lora_rank' is not a setting"):
        resolve("no_report.yaml", {"lora_rank": 2})


def test_your_own_trainer(here, quick_run, log):
    found = follow("own_trainer")
    assert len(found["losses"]) == 6 and found["unet"].out[-1].conv.weight.any()
    assert "train/smoothness_loss" in EventAccumulator("output/logs/diffusion").Reload().Tags()["scalars"]
    settings = read_json("output/records/diffusion.json")["settings"]
    assert settings["diffusion_trainer"]["_target_"] == "mine.HighNoiseTrainer" and settings["smoothness_weight"] == 0.1
    assert ModelFolder.open("output").stored("unet") != ModelFolder.open(quick_run).stored("unet")
    assert "A handler stopped training at step 2" in log.text and (here / "output/report.html").exists()
    again = ["pipeline", here / "mine.yaml"]
    run_config(*again, smoothness_weight=0.1, **QUICK)
    assert "A handler stopped this stage at step 2 of 4" in log.text and not (here / "output/superseded").exists()
    with pytest.raises(monai_gen.UserError, match="smoothness_weight was 0.1, and is now 0.05"):
        run_config(*again, **QUICK)


@pytest.mark.slow
def test_a_package_of_your_own_trains_and_generates_from_the_command_line(here):
    env, ran = environment() | {"PYTHONPATH": f"{ROOT}:{here / 'installed'}"}, []

    def run(words, **options):
        if words[0] == "pip":
            words = ["python", "-m", *words, "--no-deps", "--no-build-isolation", "--target", "installed"]
        elif "pipeline" in str(words):
            words = words + [
                word for key, value in (QUICK | {"roi_labels": 2}).items() for word in (f"--{key}", str(value))
            ]
        else:
            words = [*words, "--num_steps", "2"]
        ran.append(words)
        return run_process([sys.executable, *words[1:]], env=env, **options).stdout

    follow("own_conditioner", run)
    manifest = read_json("output/model/manifest.json")
    assert {"site_conditioner", "site_classifier"} <= set(manifest["networks"])
    assert manifest["conditioners"][-1]["arguments"] == {"sites": ["north", "south"], "channels": 3}
    assert list(here.glob("output/checkpoints/site/*.pt"))
    rows = read_json("samples/dataset.json")["training"]
    assert len(rows) == 8 and all(row["fields"] == {"site": "south"} and row["guidance"]["site"] == 2 for row in rows)

    run([*ran[-1][:6], "--masks", "cases.csv", "--guidance::site", "2", "--output_dir", "own"])
    same = [np.array_equal(*(voxels(Path(folder, row["image"])) for folder in ("samples", "own"))) for row in rows]
    assert same == [False, True] * 4
    with pytest.raises(monai_gen.UserError, match="install or import the package"):
        monai_gen.load("output")


def test_tracking(here):
    runs = follow("tracking")["runs"]
    assert set(runs) == {"autoencoder", "encode", "diffusion", "controlnet", "generate", "evaluate"}
    assert runs["diffusion"].params["unet_channels"] == "[4, 8]" and runs["generate"].params["num_steps"] == "2"
    curve = EventAccumulator("output/logs/controlnet").Reload().Scalars("validation/loss")
    assert runs["controlnet"].metrics["val_loss"] == pytest.approx(curve[-1].value)
    assert {"loss", "train_loss"} & set(runs["autoencoder"].metrics)
    figure = read_json("output/report.json")["measures"]["autoencoder"]["figures"]["psnr"]["value"]["value"]
    assert runs["evaluate"].metrics["autoencoder/psnr"] == pytest.approx(figure)


def test_sharing(here, quick_run):
    shutil.copytree(quick_run, "output")
    found = follow("sharing")
    stored = ModelFolder.open(quick_run).tensors("unet")
    assert all(torch.equal(value, stored[key]) for key, value in found["unet"].state_dict().items())
    (mask,), (image,) = here.glob("output/samples/labelsTr/*"), here.glob("pairs/imagesTr/*")
    packaged, original = (
        model.generate(mask, precision="fp32").image for model in (found["model"], monai_gen.load("output"))
    )
    assert np.array_equal(voxels(image), packaged[0]) and (packaged - original).abs().max() < 0.002


def test_nnunet(here, log):
    visits, contrasts = ["p1_a", "p1_b", "p2_a", "p3_a"], ["T1", "T2", "FLAIR"]
    for number, visit in enumerate(visits):
        for index, name in enumerate(contrasts):
            image, label = scan_pair(3 * number + index, (16, 16, 16))
            save_nifti(here / visit / f"{name}.nii.gz", image)
        save_nifti(here / visit / "lesion.nii.gz", np.roll(label > 0, number, 0).astype(np.uint8))

    def without_report(words):
        run_here(words + ["--stages", "autoencoder,diffusion,controlnet,generate"] * ("pipeline" in str(words)))

    found = follow("nnunet", without_report)
    (dataset, folds), (_, plain) = (checked(folder) for folder in sorted(here.glob("nnUNet_raw/*")))
    assert list(dataset["channel_names"].values()) == contrasts and list(dataset["labels"]) == ["background", "lesion"]
    assert [fold["val"] for fold in folds] == [fold["val"] for fold in plain]
    assert [{name[:2] for name in fold["val"]} for fold in folds] == [{"p1"}, {"p2"}, {"p3"}]
    added = [
        sorted(name[10:12] for name in set(a["train"]) - set(b["train"])) for a, b in zip(folds, plain, strict=True)
    ]
    assert added == [["p2", "p2", "p3", "p3"], ["p3", "p3"], ["p2", "p2"]]
    assert "trained on validation patients of fold 1 (p2), fold 2 (p3)." in log.text
    sample = voxels("run/samples/imagesTr/p2_a_T1_000.nii.gz")
    for index, name in enumerate(contrasts):
        real, made = (
            f"nnUNet_raw/Dataset001_Mixed/imagesTr/{n}_{index:04d}.nii.gz" for n in ("p2_a_T1", "synthetic_p2_a_T1_000")
        )
        assert np.array_equal(voxels(real), voxels(f"p2_a/{name}.nii.gz")) and np.array_equal(
            voxels(made), sample[..., index]
        )
    assert [case["image_stats"]["channels"] for case in found["statistics"]["stats_by_cases"]] == [3] * 4


def test_snippets(here, quick_run, capsys):
    shutil.copytree(quick_run / "model", "output/model")
    _, found, _, streaming = (follow(name, run=None) for name in WITH_SNIPPETS)
    on_device, on_host, on_disk = map(int, capsys.readouterr().out.split()[-3:])
    assert 2**30 < on_device == streaming["cost"].device_bytes <= 20 * 2**30 and on_host <= 32 * 2**30 and not on_disk
    stored, restored = ModelFolder.open(quick_run).tensors("unet"), found["same"].state_dict()
    assert set(stored) == set(restored) and all(torch.equal(stored[key], restored[key]) for key in stored)
    source = "".join(path.read_text() for path in here.glob("firmware/unet*"))
    kernel = stored["conv_in.conv.weight"]
    values = re.search(r"int8_t unet_conv_in_conv_weight\[\w+\] = {(.*?)}", source, re.DOTALL)[1].split(",")
    scaled = kernel.flatten(1) / kernel.flatten(1).abs().amax(1, keepdim=True) * 127
    assert np.allclose(list(map(int, values)), scaled.flatten(), atol=0.51)
    overlays = here / "fine_detail.yaml", here / "denoising.yaml"
    run = run_config("pipeline", *overlays, output_dir="run", stages="autoencoder", **QUICK)
    state = run.parser.get_parsed_content("autoencoder_trainer").state
    assert -np.inf < state.metrics["val_fine_detail"] < -1  # dB: an untrained autoencoder loses detail.
    # The input has the noise, and the target stays within the CT window.
    noisy, clean = state.output["image"], state.output["label"]
    assert 0 < (noisy - clean).std() < 0.055 and not np.array_equal(noisy, noisy.clamp(0, 1))
    assert np.array_equal(clean, clean.clamp(0, 1))


def test_every_page_with_code_is_followed_above():
    assert sorted(
        page.stem for page in PAGES if any(kind in ("python", "yaml") for kind, _, _ in blocks(page))
    ) == sorted(GUIDES + WITH_SNIPPETS)


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem not in GUIDES[1:]], ids=lambda page: page.stem)
def test_other_commands_name_real_configs_and_valid_settings(page):
    with contextlib.chdir(ROOT):
        for words in (words for _, _, source in blocks(page) for words in commands(source) if "monai.bundle" in words):
            flags = flags_of([word for word in words if word not in ("$@", "&")])
            known = resolve(flags.pop("config_file"), flags)
            assert {flag.partition("::")[0] for flag in flags} <= set(known)


def test_what_is_made_from_other_sources_is_fresh():
    assert not [path for path, text in made_files().items() if path.read_text() != text], "python -m scripts.refresh"


def test_every_link_leads_somewhere():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", page.read_text(), re.M)
        }

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)
    assert len(links) > 50
