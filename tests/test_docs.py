"""Follows the README, the guides and the changelog. A block with a title is a file, and the others run in order."""

import ast
import contextlib
import importlib.util
import inspect
import pydoc
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import PIL.Image
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import monai_gen
from monai_gen import __main__ as command_line
from monai_gen.data import read_data_list
from monai_gen.runner import resolve
from monai_gen.runner.flags import flag_texts, flag_value
from monai_gen.runner.merging import config_file, overlay_file
from monai_gen.weights import ModelFolder
from scripts.reference import public_names
from scripts.refresh import made_files
from tests.nnunet.rules import checked
from tests.support import QUICK, ROOT, environment, read_json, results, run_config, run_process, save_nifti, scan_pair

PAGES = {page.stem: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
CHANGELOG = (ROOT / "CHANGELOG.md").read_text()
# The parts of the guides whose code the tests below run, each as a page and one or more of its headings.
FOLLOWED = {
    "readme": ("README", "Installing"),
    "python": ("tutorial", "Work from Python", "Feed a segmenter"),
    "lists": ("data", "Folders and lists", "Several contrasts"),
    "tracking": ("long_runs", "Tracking"),
    "memory": ("generation", "Memory"),
    "metric": ("evaluation", "Measure during training"),
    "nnunet": ("segmentation", "Export to nnU-Net"),
    "bundle": ("sharing", "Publish a model", "Use a published model"),
    "export": ("sharing", "Export weights to other tools"),
    "overlays": ("configs", "Change a run with an overlay", "Make a config of your own"),
    "tensors": ("extending", "From tensors to a model"),
    "network": ("extending", "Your own network"),
    "trainer": ("extending", "Your own trainer and loss term"),
    "conditioner": ("extending", "Your own conditioner and stage"),
}


def blocks(text):
    return re.findall(r'```(\w+)(?: title="(.+?)")?\n(.*?)```', text, re.DOTALL)


def section(text, heading):
    """Up to the next heading of its level."""
    return re.search(rf"^(#+) {heading}\n(.*?)(?=^\1 |\Z)", text, re.DOTALL | re.MULTILINE)[2]


def blocks_of(part):
    page, *headings = FOLLOWED[part]
    return [block for heading in headings for block in blocks(section(PAGES[page], heading))]


def commands(source):
    demo = "python -m monai.bundle run --config_file bundles/latent_diffusion/configs/pipeline.yaml"
    lines = source.replace("\\\n", " ").replace("./demo.sh", demo).splitlines()
    return [[word for word in shlex.split(line, comments=True) if word not in ("$@", "&")] for line in lines]


def files_and_flags(words):
    flags = flag_texts(words[words.index("run") + 1 :])
    return flag_value(flags.pop("config_file")), flags


def run_here(words):
    """Run a command in this process, with those of the quick settings that its config takes."""
    if words[0] == "monai-gen":
        command_line.main(words[1:])
    elif "monai.bundle" in words:
        files, flags = files_and_flags(words)
        quick = QUICK if "pipeline" in str(files) else {"precision": "fp32"} if "inference" in str(files) else {}
        monai.bundle.run(config_file=files, **quick | {name: flag_value(text) for name, text in flags.items()})


def follow(part, run=run_here):
    """Do what a part of a guide says, in the working directory, and return its Python's variables."""
    variables = {"__name__": "example"}
    for language, title, source in blocks_of(part):
        if title:
            Path(title).parent.mkdir(exist_ok=True)
            Path(title).write_text(source)
        elif language == "python":
            exec(source, variables)
        elif language == "bash" and run:
            for words in commands(source):
                run(words)
    return variables


def only(stages):
    """Runs commands, and of a pipeline only the stages whose results a test looks at."""
    return lambda words: run_here(words + ["--stages", stages] * ("pipeline" in str(words) and "run" in words))


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "bundles").symlink_to(ROOT / "bundles")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in ("mine", "my_network"):
        sys.modules.pop(name, None)


def voxels(path):
    return nib.load(path).get_fdata(dtype=np.float32)


def test_the_readme(here, quick_run):
    shutil.copytree(quick_run / "model", "output/model")
    shutil.copy(next(quick_run.glob("samples/labelsTr/*")), "mask.nii.gz")
    follow("readme", run=None)
    run_config("generate", masks="mask.nii.gz", seed=3)
    assert np.array_equal(voxels("out/imagesTr/mask_000.nii.gz"), voxels("samples/imagesTr/mask_000.nii.gz"))


def test_the_tutorial_in_python(here, quick_run, monkeypatch):
    shown, train = [], monai_gen.train
    monkeypatch.setattr(monai_gen, "train", lambda **settings: train(**settings, **QUICK), raising=False)
    monkeypatch.setattr(PIL.Image.Image, "show", lambda picture: shown.append(picture))
    found = follow("python")
    assert results(here / "run") == results(quick_run) and len(shown) == 1
    assert torch.equal(found["again"].image, found["sample"].image) and 2 not in found["edited"].label
    assert np.array_equal(voxels("out/imagesTr/phantom_000_000.nii.gz"), found["sample"].image[0])
    (first,), (second,) = found["epochs"]
    assert first.shape == (2, 1, 16, 16, 16) and 0 <= first.min() < first.max() <= 1 and not torch.equal(first, second)


def test_the_data_lists(here):
    for name in ("p1/ct", "p1/pet", "p1/mask", "p2/ct"):
        save_nifti(here / f"{name}.nii.gz", scan_pair()[name == "p1/mask"])
    follow("lists")
    first, second = read_data_list(here / "cases.json").cases
    assert first.label == here / "p1/mask.nii.gz" and second.label is None
    assert [channel.modality for channel in read_data_list(here / "pet_ct.json").channels] == ["ct", "pet"]


def test_overlays(here):
    found = follow("overlays", only("autoencoder,diffusion,generate"))
    assert ModelFolder.open("output").process().prediction == "v_prediction"
    assert read_json("output/samples/dataset.json")["training"][0]["solver"] == "euler"
    assert list(here.glob("output/stock_checkpoints/*.pt"))
    assert type(found["scheduler"]).__name__ == "DDIMScheduler" and found["steps"] == 2400


def test_a_denoising_autoencoder_with_a_further_metric(here):
    follow("metric")
    Path("denoising.yaml").write_text(next(text for _, title, text in blocks_of("overlays") if "denoising" in title))
    run = run_config("autoencoder", here / "fine_detail.yaml", here / "denoising.yaml", **QUICK)
    state = run.parser.get_parsed_content("autoencoder_trainer").state
    assert -np.inf < state.metrics["val_fine_detail"] < -1  # dB: an untrained autoencoder loses detail.
    # The input has the noise, and the target stays within the CT window.
    noisy, clean = state.output["image"], state.output["label"]
    assert 0 < (noisy - clean).std() < 0.055 and not np.array_equal(noisy, noisy.clamp(0, 1))
    assert np.array_equal(clean, clean.clamp(0, 1))


def dice_of_bright(images, masks):
    """The mean overlap of each mask with the voxels of its image that are nearer to 800 than to 200."""
    bright, masks = torch.stack([torch.as_tensor(image)[0] > 500 for image in images]), torch.stack(list(masks))[:, 0]
    return float((2 * (bright & masks).sum((1, 2, 3)) / (bright.sum((1, 2, 3)) + masks.sum((1, 2, 3)))).mean())


def test_from_tensors_to_a_model_whose_samples_follow_new_masks(here):
    found, ((*_, source),) = follow("tensors"), blocks_of("tensors")
    model = monai_gen.load("my_model")
    assert len(source.splitlines()) <= 60 and torch.equal(
        model.generate(found["labels"][0]).image, found["sample"].image
    )
    centres = torch.tensor([[3, 3, 3], [8, 3, 8], [3, 8, 3], [8, 8, 8]]).view(4, 3, 1, 1, 1)
    masks = (found["grid"] - centres).norm(dim=1, keepdim=True) < 3.5
    samples = [model.generate(mask, seed=seed, num_steps=4).image for seed, mask in enumerate(masks)]
    blind = [model.generate(seed=seed, num_steps=4).image for seed in range(len(masks))]
    assert dice_of_bright(samples, masks) > 0.7
    assert max(dice_of_bright(samples[::-1], masks), dice_of_bright(blind, masks)) < 0.35


def test_your_own_network_follows_new_masks_from_its_folder(here):
    found = follow("network", run=None)
    masks = [label.flip(1, 2, 3) for label in found["labels"][:2]]
    samples = [found["model"].generate(mask).image for mask in masks]
    assert dice_of_bright(samples, masks) > 0.8 and dice_of_bright(samples[::-1], masks) < 0.5


@pytest.mark.slow
def test_your_own_network_generates_in_another_process(here):
    found = follow("network", lambda words: run_process([sys.executable, *words[1:]]))
    ((mask,), (image,)) = here.glob("pairs/labelsTr/*"), here.glob("samples/imagesTr/*")
    assert np.allclose(voxels(image), found["model"].generate(mask).image[0], atol=0.1)


def test_your_own_trainer(here, quick_run, log):
    stages = "autoencoder,diffusion,controlnet,generate"
    follow("trainer", only(stages))
    assert "train/smoothness_loss" in EventAccumulator("output/logs/diffusion").Reload().Tags()["scalars"]
    assert ModelFolder.open("output").stored("unet") != ModelFolder.open(quick_run).stored("unet")
    assert "A handler stopped training at step 2" in log.text and list(here.glob("output/samples/imagesTr/*"))
    with pytest.raises(monai_gen.UserError, match="smoothness_weight was 0.1, and is now 0.05"):
        run_config("pipeline", here / "mine.yaml", stages=stages, **QUICK)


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

    follow("conditioner", run)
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


def test_a_packaged_model(here, quick_run):
    shutil.copytree(quick_run, "output")
    found = follow("bundle")
    stored = ModelFolder.open(quick_run).tensors("unet")
    assert all(torch.equal(value, stored[key]) for key, value in found["unet"].state_dict().items())
    (mask,), (image,) = here.glob("output/samples/labelsTr/*"), here.glob("pairs/imagesTr/*")
    packaged, original = (
        model.generate(mask, precision="fp32").image for model in (found["model"], monai_gen.load("output"))
    )
    assert np.array_equal(voxels(image), packaged[0]) and (packaged - original).abs().max() < 0.002


def test_nnunet(here):
    visits, contrasts = ["p1_a", "p1_b", "p2_a", "p3_a"], ["T1", "T2", "FLAIR"]
    for number, visit in enumerate(visits):
        for index, name in enumerate(contrasts):
            image, label = scan_pair(3 * number + index, (16, 16, 16))
            save_nifti(here / visit / f"{name}.nii.gz", image)
        save_nifti(here / visit / "lesion.nii.gz", np.roll(label > 0, number, 0).astype(np.uint8))

    found = follow("nnunet", only("autoencoder,diffusion,controlnet,generate"))
    (dataset, folds), (_, plain) = (checked(folder) for folder in sorted(here.glob("nnUNet_raw/*")))
    assert list(dataset["channel_names"].values()) == contrasts and list(dataset["labels"]) == ["background", "lesion"]
    assert [fold["val"] for fold in folds] == [fold["val"] for fold in plain]
    assert [{name[:2] for name in fold["val"]} for fold in folds] == [{"p1"}, {"p2"}, {"p3"}]
    added = [
        sorted(name[10:12] for name in set(a["train"]) - set(b["train"])) for a, b in zip(folds, plain, strict=True)
    ]
    assert added == [["p2", "p2", "p3", "p3"], [], []]
    sample = voxels("run/samples/imagesTr/p2_a_T1_000.nii.gz")
    for index, name in enumerate(contrasts):
        real, made = (
            f"nnUNet_raw/Dataset001_Mixed/imagesTr/{n}_{index:04d}.nii.gz" for n in ("p2_a_T1", "synthetic_p2_a_T1_000")
        )
        assert np.array_equal(voxels(real), voxels(f"p2_a/{name}.nii.gz")) and np.array_equal(
            voxels(made), sample[..., index]
        )
    assert [case["image_stats"]["channels"] for case in found["statistics"]["stats_by_cases"]] == [3] * 4


def test_exported_weights(here, quick_run):
    shutil.copytree(quick_run / "model", "output/model")
    same = follow("export")["same"].state_dict()
    stored = ModelFolder.open(quick_run).tensors("unet")
    assert set(stored) == set(same) and all(torch.equal(stored[key], same[key]) for key in stored)
    kernel = stored["conv_in.weight"]
    assert 0 < (ModelFolder.open("restored").tensors("unet")["conv_in.weight"] - kernel).abs().max() < 0.01
    source = "".join(path.read_text() for path in here.glob("firmware/unet*"))
    values = re.search(r"int8_t unet_conv_in_weight\[\w+\] = {(.*?)}", source, re.DOTALL)[1].split(",")
    scaled = kernel.flatten(1) / kernel.flatten(1).abs().amax(1, keepdim=True) * 127
    assert np.allclose(list(map(int, values)), scaled.flatten(), atol=0.51)


def test_the_cost_of_streaming():
    cost = follow("memory")["cost"]
    assert 2**30 < cost.device_bytes <= 20 * 2**30 and cost.host_bytes <= 32 * 2**30 and not cost.scratch_bytes


def test_every_block_that_is_no_command_is_followed_above():
    followed = [block for part in FOLLOWED for block in blocks_of(part)]
    assert not [
        block for text in PAGES.values() for block in blocks(text) if block[0] != "bash" and block not in followed
    ]


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```bash" in text])
def test_every_other_command_names_real_configs_settings_and_scripts(page):
    run = [block for part in FOLLOWED for block in blocks_of(part)]
    sources = [block[2] for block in blocks(PAGES[page]) if block[0] == "bash" and block not in run]
    with contextlib.chdir(ROOT):
        for words in (words for source in sources for words in commands(source) if "monai.bundle" in words):
            files, flags = files_and_flags(words)
            resolve(files, flags=flags)
    assert all(map(importlib.util.find_spec, re.findall(r"python -m ([\w.]+)", PAGES[page])))


def arguments_of(component):
    """The names that a component of a config takes: a table's keys, or its class's parameters with its bases'."""
    if "_target_" not in component:
        return set(component)
    target, names = pydoc.locate(component["_target_"]), {"_target_"}
    for item in inspect.getmro(target) if inspect.isclass(target) else [target]:
        parameters = inspect.signature(item).parameters
        names |= set(parameters)
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return names


def has_place(config, key):
    *path, last = key.split("::")
    for step in path:
        config = config.get(step, {}) if isinstance(config, dict) else {}
    return last in arguments_of(config)


def test_every_flag_in_the_guides_prose_exists():
    configs = [resolve(path) for path in ROOT.glob("bundles/*/configs/*.yaml")]
    prose = "".join(re.sub(r"```.*?```", "", text, flags=re.DOTALL) for name, text in PAGES.items() if name != "api")
    flags = set(re.findall(r"(?<=[` ])--([\w:]+)", prose))
    of_other_programs = {"help", "slow", "no", "backend", "seeds", "cases", "precision", "dcm2niix", "logdir", "sizes"}
    of_tracking = {"experiment_name", "run_name", "tracking_uri"}
    known = set(re.findall(r"^\| `(\w+)`", PAGES["settings"], re.MULTILINE)) | of_other_programs | of_tracking
    assert len(flags) > 50 and not [key for key in flags - known if not any(has_place(x, key) for x in configs)]


def table_rows(text):
    return [
        [re.findall(r"`(.+?)`", cell) for cell in line.split("|")[1:-1]] for line in text.splitlines() if "| `" in line
    ]


def test_the_changelog_gives_real_replacements_for_settings():
    rows = table_rows(section(CHANGELOG, "Settings that are gone"))
    for gone, (names,), replacements in rows:
        name, *overlays = names.split()
        config = resolve([file := config_file(name), *(overlay_file(overlay, file) for overlay in overlays)])
        assert all(has_place(config, key) for key in replacements if "::" in key), gone
        assert set(gone) & set(config) == (set() if replacements else set(gone))
    assert len(rows) > 40


def test_the_changelog_gives_real_places_for_names():
    moved = [row for row in table_rows(section(CHANGELOG, "Public names that are gone")) if len(row) == 3]
    paths = [f"{module}.{name}" for _, (module,), names in moved for name in names]
    paths += re.findall(r"`(monai_gen\.[\w.]+\.[A-Z_a-z]+)`", " ".join(re.findall(r"\| `\w+\.\w+` \|.*", CHANGELOG)))
    assert len(paths) > 100 and not [path for path in paths if pydoc.locate(path) is None]


def test_every_public_name_has_an_example_that_compiles():
    wrong = []
    for name, item in (pair for items in public_names().values() for pair in items.items()):
        example = textwrap.dedent(inspect.cleandoc(item.__doc__ or "").partition("Example::")[2]).strip()
        try:
            # An example is Python, or the lines of a config.
            parsed = yaml.safe_load(example) if re.match(r"[\w:+]+:\s", example) else ast.parse(example).body
        except (SyntaxError, yaml.YAMLError):
            parsed = None
        wrong += [name] * (not parsed)
    assert not wrong


def test_what_is_made_from_other_sources_is_fresh():
    assert not [path for path, text in made_files().items() if path.read_text() != text], "python -m scripts.refresh"


def test_every_link_leads_somewhere_and_every_page_and_picture_is_linked():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    reached = set()
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            file, _, anchor = link.partition("#")
            reached.add(target := (page.parent / file if file else page).resolve())
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)
    assert {path.resolve() for path in ROOT.glob("docs/**/*.*")} <= reached
