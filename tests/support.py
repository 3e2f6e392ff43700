"""Small networks, files and runs that the tests share."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.bundle import ConfigWorkflow
from monai.networks.nets import AutoencoderKL

from monai_gen.diffusion.process import FlowProcess
from monai_gen.errors import UserError
from monai_gen.networks import Denoiser
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.runner import Workflow
from monai_gen.runner.messages import short_message

ROOT = Path(__file__).parents[1]
# A whole pipeline in a few seconds.
QUICK = {
    "max_steps": 4,
    "num_phantoms": 6,
    "phantom_size": 16,
    "autoencoder_channels": [4, 4],
    "unet_channels": [4, 8],
    "mask_embedding_channels": 4,
    "adversarial_start": 2,
    "warmup_steps": 0,
    "num_steps": 2,
    "num_previews": 1,
    "roi_labels": "liver",
    "precision": "fp32",
    "device": "cpu",
}


def config_path(name):
    bundle, _, stem = str(name).rpartition(":")
    return (
        str(name)
        if isinstance(name, Path)
        else str(ROOT / "bundles" / (bundle or "latent_diffusion") / "configs" / f"{stem}.yaml")
    )


def run_config(*names, **settings):
    """Run configs, such as "pipeline" or "maisi:import", in this process, and return what their ``run`` gives."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Can't merge entry")
        workflow = ConfigWorkflow(
            [config_path(name) for name in names], logging_file=False, workflow_type=None, **settings
        )
    try:
        workflow.initialize()
        return workflow.run()[0]
    except RuntimeError as error:
        if (message := short_message(error)) is None:
            raise
        raise UserError(message) from error


def launcher(ranks, python=sys.executable):
    """The start of a command line for Python, under ``torchrun`` if there are several ranks."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc_per_node={ranks}", *meeting]
    return [str(python), *(torchrun if ranks > 1 else [])]


def command(name, *, ranks=1, python=sys.executable, **settings):
    flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    files = str([config_path(item) for item in name]) if isinstance(name, list) else config_path(name)
    return [*launcher(ranks, python), "-m", "monai.bundle", "run", "--config_file", files, *flags]


def environment(threads=1):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return {**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONPATH": str(ROOT), **loopback}


def run_process(arguments, *, check=True, timeout=600, **options):
    options.setdefault("env", environment())
    result = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout, **options
    )
    assert not check or result.returncode == 0, result.stdout[-6000:]
    return result


def relative_error(value, reference):
    """RMS error over the reference's standard deviation."""
    value, reference = (torch.as_tensor(x).detach().double() for x in (value, reference))
    assert value.shape == reference.shape
    return float((value - reference).square().mean().sqrt() / reference.std())


def randomized(network):
    """Fill the layers that start at zero or one, without which outputs are zero and comparisons prove nothing."""
    for parameter in network.parameters():
        if parameter.min() == parameter.max():
            spread = 0.1 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
            parameter.data += torch.randn_like(parameter) * spread
    return network


def small_autoencoder(maisi=False, **changes):
    arguments = {
        "spatial_dims": 3,
        "in_channels": 1,
        "out_channels": 1,
        "latent_channels": 2,
        "norm_num_groups": 2,
        "num_res_blocks": (1, 2, 1),
        "attention_levels": (False,) * 3,
        "with_encoder_nonlocal_attn": False,
        "with_decoder_nonlocal_attn": False,
    } | changes
    if maisi:
        return randomized(AutoencoderKlMaisi(num_channels=(4, 8, 12), **{"num_splits": 1} | arguments))
    return randomized(AutoencoderKL(channels=(4, 8, 12), **arguments))


SMALL_UNET = {
    "spatial_dims": 3,
    "in_channels": 2,
    "num_channels": (8, 16),
    "num_res_blocks": 1,
    "norm_num_groups": 2,
    "attention_levels": (False, True),
    "num_head_channels": 8,
    "num_class_embeds": 16,
    "include_fc": True,
    "resblock_updown": True,
}


def small_unet(**changes):
    return randomized(
        DiffusionModelUNetMaisi(**SMALL_UNET | {"out_channels": 2, "include_spacing_input": True} | changes)
    )


def small_controlnet(**changes):
    embedding = {"conditioning_embedding_in_channels": 8, "conditioning_embedding_num_channels": (4, 4, 8)}
    return randomized(ControlNetMaisi(**SMALL_UNET | embedding | changes))


def small_denoiser(control=False, process=None, lesions=(), **options):
    torch.manual_seed(1)
    unet = small_unet()
    conditioners = conditioners_for(unet) + [MaskConditioner(lesions)] * control
    controlnet = small_controlnet() if control else None
    return Denoiser(unet, process or FlowProcess(), conditioners=conditioners, controlnet=controlnet, **options)


def latent_items(count):
    generator = torch.Generator().manual_seed(2)
    return [
        {
            "image": torch.randn(2, 4, 4, 4, generator=generator),
            "label": torch.randint(0, 4, (1, 16, 16, 16), generator=generator, dtype=torch.uint8),
            "spacing": torch.rand(3, generator=generator) + 1,
            "modality": torch.tensor(1),
            "case": f"case{index}",
        }
        for index in range(count)
    ]


def save_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.asarray(array), np.eye(4) if affine is None else affine), path)
    return path


def scan_pair(seed=0, shape=(12, 10, 8)):
    """An MR-like image and a label map with no symmetry."""
    rng = np.random.default_rng(seed)
    label = np.zeros(shape, np.uint8)
    label[1:5, 2:7, 1:4], label[6:8, 1:3, 4:7] = 1, 2
    return (rng.integers(0, 100, shape) + 60 * label).astype(np.float32), label


def write_dataset(folder, count=4, shapes=None, **header):
    training = []
    for index in range(count):
        image, label = scan_pair(index, *([shapes[index]] if shapes else []))
        training.append({"image": f"imagesTr/case{index}.nii.gz", "label": f"labelsTr/case{index}.nii.gz"})
        save_nifti(folder / training[-1]["image"], image)
        save_nifti(folder / training[-1]["label"], label)
    content = {
        "modality": {"0": "MRI"},
        "labels": {"0": "background", "1": "organ", "2": "lesion"},
        "training": training,
    }
    (folder / "dataset.json").write_text(json.dumps(content | header))
    return folder


def read_json(path):
    return json.loads(Path(path).read_text())


def results(folder):
    """A run's weights and samples, byte for byte."""
    files = [*folder.glob("model/*.safetensors"), *folder.glob("samples/*Tr/*"), *folder.glob("samples/dataset.json")]
    assert files
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def random_extractor():
    """Stands in for a pretrained image network."""
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.AdaptiveMaxPool2d(2), torch.nn.Flatten()
    )


def synthesizer_of(model, **settings):
    """generate.yaml's own, with its ControlNet, for tests that bring their own masks, scans and noise."""
    denoiser = "$@model.denoiser(@device, codec=@codec, text_encoder=@sentence_encoder)"
    workflow = Workflow(config_path("generate"), model_dir=model.path, **settings, sampling_denoiser=denoiser)
    workflow.initialize()
    return workflow.parser.get_parsed_content("synthesizer")
