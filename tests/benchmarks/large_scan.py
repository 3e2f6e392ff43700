"""Peak memory of every stage and measure for 512x512x300 scans with 118 labels, under a cap of 6 GB. It needs Linux.

python -m tests.benchmarks.large_scan [--folder FOLDER] [--steps check,encode,...]

Each step is a process of its own, whose allocations fail beyond the cap. No setting tells it of the cap. With a folder
that is kept, steps can be run again one by one.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np

from monai_gen.runner import resolve
from monai_gen.runner.recipe import RECIPE_VALUES
from tests.support import config_path, random_extractor, read_json, run_config

NETWORKS = {
    "autoencoder_steps": 60,  # With fewer, every sample is air, and the report refuses it.
    "diffusion_steps": 1,
    "controlnet_steps": 1,
    "warmup_steps": 0,
    "autoencoder_channels": [4, 4, 4],
    "unet_channels": [4, 4, 8, 8],  # The middle block has attention, which on a shallow network is very slow.
    "mask_embedding_channels": 4,
    "adversarial_start": 0,
    "num_previews": 1,
    "diffusion_preview::scales": [2],
    "controlnet_preview::scales": [2],
    "roi_labels": [7],
}
COMMON = {"precision": "fp32", "device": "cpu", "num_steps": 1}
TRAINING = ("check", "autoencoder", "encode", "diffusion", "controlnet")
MEASURES = ("features", "intensity", "spectrum", "variety", "masks", "copies", "usefulness", "autoencoder")
STEPS = (*TRAINING, "generate", *(f"report:{name}" for name in MEASURES))


def write_scans(folder, shape, labels):
    """Two scans for training and two held out: int16 CT of a body whose organs are boxes, in LPS."""
    folder.mkdir(parents=True, exist_ok=True)
    x, y = np.ogrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j]
    body, affine, rows = (x / 0.9) ** 2 + (y / 0.7) ** 2 < 1, np.diag([-0.8, -0.8, 1.5, 1]), []
    for index in range(4):
        rng = np.random.default_rng(index)
        label = np.repeat(body[..., None], shape[2], axis=2).astype(np.uint8)
        for value in range(2, labels + 1):
            low = (rng.uniform(0.2, 0.7, 3) * shape).astype(int)
            label[*map(slice, low, low + np.ceil(np.multiply(shape, 0.2 - value / labels / 6)).astype(int))] = value
        image = np.append(-1000, rng.integers(-200, 600, labels)).astype(np.int16)[label]
        image += rng.integers(-30, 30, shape, np.int16)
        rows.append({key: f"{key}_{index}.nii.gz" for key in ("image", "label")})
        for key, array in (("image", image), ("label", label)):
            nib.save(nib.Nifti1Image(array, affine), folder / rows[-1][key])
    names = {value: f"organ {value}" for value in range(1, labels + 1)}
    content = {"modality": "CT", "labels": names, "training": rows[:2], "validation": rows[2:]}
    (folder / "dataset.json").write_text(json.dumps(content))


def run_step(step, folder):
    data, run = folder / "data", folder / "run"
    if step in TRAINING:
        run_config(step, data=data, output_dir=run, **_taken_by(step, NETWORKS | COMMON))
        assert step in ("check", "encode") or list(run.glob(f"previews/{step}/*.png"))
    elif step == "generate":
        shutil.rmtree(run / "samples", ignore_errors=True)
        settings = {"masks": data / "label_2.nii.gz", "num_samples": 2, "mask_guidance": 2, "max_attempts": 1}
        settings |= {"withhold_copies": True, "data": data}
        run_config("generate", model_dir=run, output_dir=run / "samples", **settings, **COMMON)
    else:
        name = step.partition(":")[2]
        settings = {"extractor": random_extractor(), "segmenter_steps": 1, "segmenter_network::init_filters": 4}
        settings |= {"measures": name, "study::max_scans": 1 if name in ("masks", "autoencoder") else 2}
        run_config("evaluate", model_dir=run, data=data, output_dir=folder / "report", **settings, **COMMON)
        report = read_json(folder / "report/report.json")
        assert name in report["measures"], report["left_out"][name]


def _taken_by(config, settings):
    known = resolve([config_path(config)], {})
    known = {*known, *RECIPE_VALUES}
    return {key: value for key, value in settings.items() if key.partition("::")[0] in known}


def measure(step, folder, cap):
    """Whether the step ended well, and its peak of resident bytes."""
    arguments = [sys.executable, "-m", __spec__.name, "--folder", folder, "--inside", step]
    with (folder / f"{step}.log").open("w") as log:
        child = subprocess.Popen(
            arguments, stdout=log, stderr=log, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        )
        _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    return child.returncode == 0 and usage.ru_maxrss * 1024 < cap, usage.ru_maxrss * 1024


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main(folder, options):
    if not (folder / "data/dataset.json").exists():
        write_scans(folder / "data", options.shape, options.labels)
    passed = True
    for step in options.steps.split(","):
        fitted, peak = measure(step, folder, int(options.cap_gb * 1e9))
        print(f"{step:20}{peak / 1e9:5.2f} GB", "" if fitted else " FAILED", flush=True)
        if not fitted:
            print((folder / f"{step}.log").read_text()[-1500:], flush=True)
        passed &= fitted
    for cache in ("run/cache/scans", "report/cache/report"):
        print(f"{cache:20}{size_of(folder / cache) / size_of(folder / 'data'):5.2f} times the source files")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--steps", default=",".join(STEPS))
    parser.add_argument("--shape", type=int, nargs=3, default=(512, 512, 300))
    parser.add_argument("--labels", type=int, default=118)
    parser.add_argument("--cap_gb", type=float, default=6)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        run_step(options.inside, options.folder)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(not main((options.folder or Path(temporary)).resolve(), options))
