"""Every family trains and generates on the `sim` device, with no mixed devices and nothing that MPS or CUDA lack."""

import nibabel as nib
import numpy as np
import pytest
import torch

import monai_gen
from monai_gen.metrics.features import SliceFeatures
from tests import families as record
from tests.support import QUICK, ROOT, run_config, save_nifti
from tests.weights.published import narrow_the_variants, write_published
from tests.weights.test_maisi import ct_mask

BUNDLES = ROOT / "bundles"
SHORT = {"device": "sim", "max_steps": 2, "checkpoint_interval": None}


def watched(function, *args, **kwargs):
    """What the device's rules refuse in a call, and each 3D convolution whose kernel is not as stock MONAI has it."""
    from tests.devices import device_rules, simdevice

    def note_layout(op, tensors):
        if op is torch.ops.aten.convolution.default and tensors[1].ndim == 5 and not tensors[1].is_contiguous():
            device_rules.faults[f"a kernel is not contiguous at {simdevice.site()}"] += 1

    simdevice.checks.append(note_layout)
    function(*args, **kwargs)
    assert simdevice.counts["kernels"] > 100
    return list(device_rules.faults)


def assert_images(folder):
    images = [nib.load(path).get_fdata() for path in folder.glob("imagesTr/*")]
    assert images and all(np.isfinite(image).all() for image in images)


def pipeline(folder, **settings):
    every_term = {"contrastive_weight": 0.01, "image_loss::max_level": 1, "dropout::mask": 0.5, "adversarial_start": 1}
    run_config("pipeline", "overlays/image_loss", output_dir=folder, **QUICK | SHORT | every_term | settings)


def pipeline_with_report(folder):
    pipeline(folder, measures="intensity,spectrum,masks,copies,usefulness,autoencoder", segmenter_steps=1)


@pytest.fixture(scope="module")
def stored(on_sim, tmp_path_factory):
    """A folder with the main pipeline's run where ``record.train`` looks for a base model, and that run's faults."""
    folder = tmp_path_factory.mktemp("families")
    return folder, on_sim(watched, pipeline_with_report, folder / "masks/whole")


def test_the_main_pipeline_and_its_report(stored):
    folder, faults = stored
    assert not faults and list(folder.glob("masks/whole/**/report.json"))
    assert_images(folder / "masks/whole/samples")


@pytest.mark.slow
def test_reduced_precision(on_sim, tmp_path):
    assert not on_sim(watched, pipeline, tmp_path, precision="bf16", measures="intensity", num_phantoms=4)
    assert_images(tmp_path / "samples")


def train_and_generate(family, folder):
    run = folder / family / "whole"
    record.train(BUNDLES, family, folder, run, **SHORT)
    common = {"model_dir": run, "output_dir": folder / family / "more", "device": "sim", "precision": "fp32"}
    scan = next(run.glob("phantoms/*/imagesTr/*000.nii.gz"))
    if family == "tokens":
        run_config("autoregressive:likelihood", scans=scan, **common)
    elif family == "covariates":
        values = {"scan_values": {"lesion_radius": 3}, "covariate_values": {"lesion_radius": 7}}
        run_config("generate", scans=scan, edit="counterfactual", covariate_guidance=2, num_steps=2, **values, **common)
    elif family == "mask_model":
        run_config("generate", generate_masks=True, num_steps=2, **common | {"requests::mask_steps": 2})


@pytest.mark.parametrize("family", [name for name in record.FAMILIES if name != "masks"])
def test_a_family(on_sim, stored, family):
    folder = stored[0]
    assert not on_sim(watched, train_and_generate, family, folder)
    assert (folder / family / "whole/model/manifest.json").is_file()
    assert family == "student" or [*(folder / family).glob("*/samples/imagesTr/*"), *folder.glob(f"{family}/more/*")]


def generate_in_python(run):
    mask = next(run.glob("phantoms/*/labelsTr/*000.nii.gz"))
    there, here = (
        monai_gen.load(run, device=device, precision="fp32", num_steps=2).generate(mask).image
        for device in ("sim", "cpu")
    )
    assert here.std() > 0 and torch.allclose(there, here, atol=0.05)  # In HU.


def test_python_generates_what_a_cpu_does(on_sim, stored):
    assert not on_sim(watched, generate_in_python, stored[0] / "masks/whole")


def import_and_generate(variant, folder):
    with pytest.MonkeyPatch.context() as patches:
        narrow_the_variants(patches)
        write_published(folder / "hub", variant)
        common = {"variant": variant, "weights_dir": folder / "hub", "model_dir": folder / "model"}
        run_config("maisi:import", **common)
        mask = save_nifti(folder / "mask.nii.gz", ct_mask((32, 32, 32)))
        settings = {"device": "sim", "num_steps": 2, "quality_check": "skip"}
        run_config("maisi:generate", masks=mask, output_dir=folder / "out", **settings, **common)


@pytest.mark.parametrize("variant", ["rflow-ct", "ddpm-ct"])
def test_maisi(on_sim, variant, tmp_path):
    assert not on_sim(watched, import_and_generate, variant, tmp_path)
    assert_images(tmp_path / "out")


def slice_features():
    """A run this small has too few scans for the report's measures on features."""
    from tests.devices import device_rules

    network, image = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 16, 16), torch.nn.Flatten()), torch.rand(9, 12, 10)
    here, there = (SliceFeatures(network, size=32, device=name, precision="fp32")(image) for name in ("cpu", "sim"))
    return torch.allclose(here, there, atol=1e-5), list(device_rules.faults)


def test_the_reports_features(on_sim):
    assert on_sim(slice_features) == (True, [])


@pytest.mark.slow
def test_a_transformer_with_a_concatenated_mask(on_sim, tmp_path):
    assert not on_sim(watched, pipeline, tmp_path, backbone="dit", measures="intensity", augmented_copies=1)
    assert_images(tmp_path / "samples")
