"""``monai_gen.load`` and ``train`` beside the command line."""

import pickle
import signal
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, MetaTensor
from monai.transforms import LoadImage, Orientation

import monai_gen
from monai_gen import UserError
from monai_gen.data.io import pictures
from monai_gen.networks.conditioners.fields import TextEncoder
from tests.families import DATA, MASKS, TOKENS, UNET
from tests.support import QUICK, read_json, results, run_config, save_nifti, write_dataset
from tests.weights.published import narrow_the_variants, write_published

FAST = {"num_steps": 2, "precision": "fp32", "device": "cpu"}
NO_SAMPLES = UNET | {"stages": "autoencoder,diffusion"}


@pytest.fixture(scope="module")
def model(quick_run):
    return monai_gen.load(quick_run, **FAST)


@pytest.fixture
def files(quick_run, tmp_path):
    """A scan and its mask, stored as LPS with swapped axes, and of a size that the networks do not divide."""
    paths = []
    for kind in ("images", "labels"):
        image = nib.load(next(quick_run.glob(f"phantoms/*/{kind}Tr/*001.nii.gz"))).slicer[:15, :, :13]
        image = image.as_reoriented(np.array([[1, -1], [0, -1], [2, 1]]))
        paths.append(save_nifti(tmp_path / kind / "case.nii.gz", image.dataobj, image.affine))
    return paths


def assert_same(sample, folder):
    for kind, tensor in (("images", sample.image), ("labels", sample.label)):
        path = folder / f"{kind}Tr/{sample.name}.nii.gz"
        assert path.exists() == (tensor is not None)
        if tensor is not None:
            assert np.array_equal(tensor[0], nib.load(path).dataobj) and np.allclose(
                tensor.affine, nib.load(path).affine
            )
    assert sample.image.std() > 0 and sample.image.shape[0] == 1


KINDS = {
    "masks": (None, "generate", {"masks": 1, "lesion_shift_mm": 8}),
    "none": (None, "generate", {"output_size": [12, 16, 20]}),
    "inpainting": ({"config": "inpainting", **NO_SAMPLES}, "inpainting:generate", {"scans": 0, "label": 1}),
    "translation": ({"config": "translation", **NO_SAMPLES}, "translation:generate", {"scans": 0}),
    "text": ({"overlays": "text", **NO_SAMPLES}, "generate", {"text": "large lesion"}),
    "tokens": (
        {"config": "autoregressive", "stages": "autoencoder,transformer", **DATA, **TOKENS},
        "autoregressive:generate",
        {},
    ),
    "mask model": ({"config": "mask_model", **MASKS}, "generate", {"generate_masks": True, "requests::mask_steps": 2}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_python_and_generate_yaml_give_the_same_voxels(kind, quick_run, files, tmp_path):
    training, config, settings = KINDS[kind]
    if kind == "text":
        try:
            TextEncoder().signature()
        except UserError as error:
            pytest.skip(str(error))
    base = {"base_model": quick_run} if kind == "mask model" else {}
    model = monai_gen.train(output_dir=tmp_path / "run", **training, **base) if training else monai_gen.load(quick_run)
    images = {key: files[value] for key, value in settings.items() if key in ("masks", "scans", "label")}
    settings = settings | images | {"seed": 3} | ({"precision": "fp32", "device": "cpu"} if training else {})
    run_config(config, model_dir=model.folder.path, output_dir=tmp_path / "out", num_samples=2, **settings)
    for index, read in enumerate((str, nib.load)):
        given = settings | {key: read(path) for key, path in images.items()}
        assert_same(
            model.generate(given.pop("masks", None) or given.pop("scans", None), index=index, **given), tmp_path / "out"
        )


def test_a_maisi_variant_loads_by_name(tmp_path, monkeypatch):
    narrow_the_variants(monkeypatch)
    write_published(tmp_path / "hub", "rflow-mr")
    monkeypatch.chdir(tmp_path)
    settings = FAST | {"weights_dir": "hub", "output_size": 32}
    sample = monai_gen.load("rflow-mr", **settings).generate(modality="T2")
    run_config("maisi:generate", variant="rflow-mr", modality="T2", **settings)
    assert_same(sample, tmp_path / "samples")
    with pytest.raises(UserError, match="Did you mean 'rflow-ct'"):
        monai_gen.load("rflow_ct")


def test_every_form_of_mask_gives_the_same_image_on_its_own_grid(model, files):
    expected = model.generate(files[1])
    loaded = LoadImage()(files[1])
    for mask in (loaded, loaded[None].long(), LoadImage(reader="ITKReader", affine_lps_to_ras=False)(files[1])):
        sample = model.generate(mask=mask)
        assert torch.equal(sample.image, expected.image) and np.allclose(sample.image.affine, expected.image.affine)
    turned = model.generate(Orientation("RAS")(loaded[None]))
    assert torch.equal(turned.image, Orientation("RAS")(expected.image)) and turned.image.shape != expected.image.shape
    assert not torch.equal(model.generate(files[1], seed=1).image, expected.image)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sed": 1}, "Did you mean 'seed'"),
        ({"num_steps": "many"}, "num_steps is 'many'"),
        ({"mask": "missing.nii"}, "does not exist"),
        ({"mask": np.zeros((8, 8, 8))}, "no affine"),
        ({"mask": MetaTensor(torch.full((8, 8, 8), 0.5))}, "the given mask/mask.nii has labels that are not whole"),
        ({"mask": MetaTensor(torch.zeros(2, 1, 8, 8, 8))}, "one volume"),
        ({"scan": MetaTensor(torch.rand(8, 8, 8))}, "takes no scans"),
        ({"modality": "mri"}, "knows only: ct"),
        ({"text": "$1/0"}, "not trained on text"),
        ({"num_samples": 2}, "dataset"),
    ],
)
def test_a_mistake_raises_one_plain_error(model, arguments, message):
    with pytest.raises(UserError, match=message) as caught:
        model.generate(**arguments)
    assert caught.value.__cause__ is None


def test_several_masks_and_a_missing_model_are_named(model, quick_run, tmp_path):
    with pytest.raises(UserError, match="phantom_000_000, phantom_001_000.*dataset"):
        model.generate(next(quick_run.glob("phantoms/*")))
    with pytest.raises(UserError, match="not a model folder"):
        monai_gen.load(tmp_path)
    with pytest.raises(UserError, match="Did you mean 'inpainting'"):
        monai_gen.train("inpaint")
    with pytest.raises(UserError, match="holds no scan or mask"):
        monai_gen.train(data=tmp_path, output_dir=tmp_path / "run")


def test_saving_adds_to_a_folder_and_overwrites_nothing(model, files, quick_run, tmp_path):
    samples = [model.generate(files[1], seed=seed) for seed in (0, 1, 0)]
    paths = [sample.save(tmp_path / "out") for sample in samples]
    assert [path.name for path in paths] == ["case_000.nii.gz", "case_000_2.nii.gz", "case_000.nii.gz"]
    assert_same(samples[0], tmp_path / "out")
    assert [row["seed"] for row in read_json(tmp_path / "out/dataset.json")["training"]] == [0, 1]
    samples[1].save(tmp_path / "one.nii.gz")
    assert np.array_equal(nib.load(tmp_path / "one_label.nii.gz").dataobj, nib.load(files[1]).dataobj)
    for taken in (write_dataset(tmp_path / "real"), quick_run / "samples"):
        with pytest.raises(UserError, match="Choose another folder"):
            samples[0].save(taken)


def test_a_sheet_has_the_patients_left_on_the_left_and_a_legend():
    label = np.zeros((16, 16, 16), np.uint8)
    label[:5] = 3  # Low RAS x is the patient's left.
    strip = pictures.label_strip(label, (2, 8, 8), (1, 1, 1))
    colour = strip.getpixel((25, 20))
    assert colour != strip.getpixel((120, 20))
    marks = [np.array(strip)[62:82, left : left + 12] for left in (0, 132, 288)]
    yellow = [(mark[..., 0] > 150) & (mark[..., 2] < 40) for mark in marks]
    # An L has no ink at its upper right, unlike an R or a P.
    upper = [mark[: np.flatnonzero(mark.any(1)).min() + 3].sum() for mark in yellow]
    assert 0 < upper[0] < min(upper[1:])
    bare, sheet = (pictures.contact_sheet([("mask", strip)], columns=1, legend=own) for own in ({}, {3: "kidney"}))
    assert sheet.getpixel((6, bare.height + 6)) == colour and np.array(sheet)[bare.height :, 18:].any()


def test_a_dataset_gives_new_pairs_each_epoch_and_the_same_for_any_workers(model, quick_run, files):
    masks = sorted(quick_run.glob("phantoms/*/labelsTr/*"))[:2]

    def epochs(dataset, count=2, **options):
        loader = DataLoader(dataset, batch_size=2, **options)
        return torch.stack([batch["image"] for _ in range(count) for batch in loader])

    plain = epochs(model.dataset(masks))
    assert len({item.numpy().tobytes() for item in plain.flatten(0, 1)}) == 4
    assert torch.equal(plain[0, 1], model.generate(masks[1]).image)
    assert (epochs(model.dataset(list(map(nib.load, masks))), num_workers=2) - plain).abs().max() < 0.01
    resumed = pickle.loads(pickle.dumps(model.dataset(masks)))
    resumed.set_epoch(1)
    assert torch.equal(epochs(resumed, 1)[0], plain[1])
    whole = model.dataset(masks[0].parent, transform=lambda item: item | {"label": item["label"] + 1})
    assert len(whole) == 6 and np.array_equal(whole[1]["label"][0] - 1, nib.load(masks[1]).dataobj)
    bare = model.dataset(length=3)
    assert set(bare[2]) == {"image"} and torch.equal(bare[1]["image"], model.generate(index=1).image)
    with pytest.raises(UserError, match="Did you mean 'seed'"):
        model.dataset(masks, sed=1)


def test_an_interrupt_leaves_the_process_as_it_was_and_training_continues(quick_run, tmp_path, monkeypatch):
    class Interrupt:
        def attach(self, engine):
            engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: signal.raise_signal(signal.SIGINT))

    def hooks():
        return sys.excepthook, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGUSR1)

    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    before = hooks()
    with pytest.raises(KeyboardInterrupt):
        monai_gen.train(output_dir=tmp_path, diffusion_handlers=[Interrupt()], **QUICK)
    monai_gen.train(output_dir=tmp_path, **QUICK)
    assert hooks() == before and results(tmp_path) == results(quick_run)
