"""Each conditioner steers a trained tiny model in at least 18 of 20 paired seeds, and shuffled conditions do not."""

from dataclasses import replace

import numpy as np
import pytest

from monai_gen.data import Volume, read_data_list, read_label
from monai_gen.data.labels.lesions import remove_lesions
from monai_gen.generation.edits import Edit
from monai_gen.generation.scan_planning import ScanPlanner
from monai_gen.weights import ModelFolder
from tests.benchmarks.baselines import linear_map
from tests.support import read_json, run_config, synthesizer_of

pytestmark = pytest.mark.slow

LIVER, LESION = 2, 6
# Halfway between a lesion's -150 HU and the liver's 130.
LESION_LEVEL = -10


def check_pairs(name, wins, shuffled):
    print(f"{name}: {sum(wins)} of {len(wins)}; shuffled {sum(shuffled)}")
    assert len(wins) == 20 and sum(wins) >= 18 and sum(shuffled) <= 14


def check_sizes(name, small, large):
    """The control deals the 40 requests out at random, so a seed gets the sample for whichever it was dealt."""
    sizes = np.array([small, large])
    dealt = np.random.default_rng(0).permutation(np.repeat([0, 1], 20)).reshape(2, 20)
    shuffled = np.take_along_axis(sizes, dealt, 0)
    print(f"{name}: median voxels {np.median(sizes, axis=1)}")
    check_pairs(name, sizes[1] > sizes[0], shuffled[1] > shuffled[0])


@pytest.mark.parametrize("kind", ["insert", "remove"])
def test_a_lesion_appears_or_vanishes(kind, trained, unseen):
    model = ModelFolder.open(trained("inpainting", "inpainting:pipeline"))
    synthesize, edit, done = synthesizer_of(model), Edit(kind, [LESION], [LIVER]), []
    for seed, case in enumerate(unseen):
        given, before = edit(case, model.manifest.intensity, np.random.default_rng(seed)), read_label(case.label)
        changed = given.mask.array != before.array
        # The control hides the same region, but gets the label map of the opposite request.
        images = [synthesize(mask, modality="ct", noise=[seed], given=given) for mask in (given.mask, before)]
        done.append([(image.array[changed].mean() < LESION_LEVEL) == (kind == "insert") for image in images])
    check_pairs(kind, *np.transpose(done))


def test_a_concatenated_mask_steers_a_lora_adapted_model(trained, demo, unseen):
    overlays = "overlays/concatenate", "overlays/lora"
    run = trained("lora", "pipeline", *overlays, base_model=demo, roi_labels="lesion", diffusion_steps=500)
    check_lesions_follow_masks("concatenated mask with LoRA", run, unseen)


def test_a_transformer_follows_its_concatenated_mask(trained, unseen):
    check_lesions_follow_masks("transformer", trained("dit", "pipeline", backbone="dit", roi_labels="lesion"), unseen)


def check_lesions_follow_masks(name, run, unseen):
    synthesize, dark = synthesizer_of(ModelFolder.open(run)), []
    masks = [read_label(case.label) for case in unseen]
    for seed, mask in enumerate(masks):
        healthy = Volume(remove_lesions(mask.array[0], {LESION: [LIVER]})[None], mask.affine)
        images = [synthesize(own, modality="ct", noise=[seed]) for own in (mask, healthy, masks[seed - 1])]
        dark.append([image.array[mask.array == LESION].mean() < LESION_LEVEL for image in images])
    own, healthy, other = np.transpose(dark)
    check_pairs(name, own & ~healthy, other & ~healthy)


@pytest.mark.parametrize(
    ("overlay", "column", "values"),
    [
        ("text", "report", ("small lesion in the liver", "large lesion in the liver")),
        ("covariates", "lesion_radius", ("3.5", "7")),
    ],
)
def test_the_lesions_size_follows_a_sentence_or_a_number(overlay, column, values, trained, unseen):
    settings = {"stages": "autoencoder,diffusion", "num_phantoms": 100, "diffusion_steps": 1500, "num_previews": 0}
    model = ModelFolder.open(trained(overlay, "pipeline", f"overlays/{overlay}", **settings))
    synthesize = synthesizer_of(model, **{f"{overlay.removesuffix('s')}_guidance": 4})
    masks = [read_label(case.label) for case in unseen]
    mostly_liver = np.mean([np.isin(mask.array, (LIVER, LESION)) for mask in masks], axis=0) > 0.6

    def lesion_voxels(seed, value):
        image = synthesize(masks[seed], modality="ct", noise=[seed], fields={column: value})
        return (image.array[mostly_liver] < LESION_LEVEL - 30).sum()

    small, large = ([lesion_voxels(seed, value) for seed in range(20)] for value in values)
    check_sizes(overlay, small, large)
    # A few dark voxels of noise can be in the right order too. A large lesion has hundreds.
    assert np.median(large) > 100


def test_a_generated_masks_size_follows_the_request(trained, demo, tmp_path):
    run = trained("mask_model", "mask_model", base_model=demo, num_phantoms=200, size_labels="liver", num_previews=0)
    sizes = []
    for size in (0.1, 0.9):
        folder = tmp_path / str(size)
        run_config(
            "generate", model_dir=run, anatomy_sizes={"liver": size}, num_samples=20, num_steps=1, output_dir=folder
        )
        rows = read_json(folder / "dataset.json")["training"]
        sizes.append([(read_label(folder / row["label"]).array == LIVER).sum() for row in rows])
    check_sizes("mask size", *sizes)


@pytest.mark.parametrize("way", ["concatenation", "controlnet"])
def test_translation_beats_the_mean_image_and_the_best_linear_map(way, trained, unseen, request):
    if way == "concatenation":
        run = trained("translation", "translation:pipeline")
    else:
        settings = {"base_model": request.getfixturevalue("demo"), "stages": "controlnet", "controlnet_steps": 800}
        run = trained("translation_controlnet", "translation:pipeline", "translation:overlays/controlnet", **settings)
    model = ModelFolder.open(run)
    planner, synthesize = ScanPlanner(model), synthesizer_of(model)
    training = read_data_list(next(run.glob("phantoms/*"))).cases
    (sources, targets), (given, truth) = (
        ([item.load_scan() for item in planner.requests(cases)], [case.read_image().array for case in cases])
        for cases in (training, unseen)
    )
    linear = linear_map([item.source[0] for item in sources], [target[0] for target in targets])
    guesses = {
        "model": [synthesize(item.mask, modality="ct", noise=[i], given=item).array for i, item in enumerate(given)],
        "shuffled": [
            synthesize(item.mask, modality="ct", noise=[i], given=replace(item, source=given[i - 1].source)).array
            for i, item in enumerate(given)
        ],
        "mean image": [np.mean(targets, axis=0)] * 20,
        "linear map": [linear(item.source[0])[None] for item in given],
    }
    errors = {name: np.sqrt(np.square(np.subtract(own, truth)).mean((1, 2, 3, 4))) for name, own in guesses.items()}
    print(way, "RMS error in HU:", {name: round(float(own.mean())) for name, own in errors.items()})
    best = np.minimum(errors["mean image"], errors["linear map"])
    check_pairs(f"translation by {way}", errors["model"] < best, errors["shuffled"] < best)
