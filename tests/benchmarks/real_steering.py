"""Restoration and translation on real scans. Each trains a model, prints figures and draws a picture.

python -m tests.benchmarks.real_steering thick_slices --data hippocampus.json --base_model hippocampus
python -m tests.benchmarks.real_steering translation --data sarcoma
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from monai_gen.data import Volume, read_data_list, read_image
from monai_gen.data.io import pictures
from monai_gen.data.training.pairs import Degradation
from monai_gen.generation.scan_planning import ScanPlanner
from monai_gen.metrics.fidelity import psnr, ssim
from monai_gen.utils.files import write_json
from monai_gen.weights import ModelFolder
from tests.benchmarks.baselines import linear_map
from tests.support import read_json, run_config


def draw(path, rows, spacing, columns):
    """Each row is a centre, and (caption, array, modality) for each panel."""
    panels = [
        (text, pictures.image_strip(array, kind, centre, spacing)) for centre, row in rows for text, array, kind in row
    ]
    pictures.contact_sheet(panels, columns=columns).save(path)


def results(folder, case):
    """One sample, the mean and the uncertainty, in RAS."""
    names = f"imagesTr/{case.name}_000", f"mean/{case.name}", f"uncertainty/{case.name}"
    return [read_image(folder / f"samples/{name}.nii.gz").to_ras().array[0] for name in names]


def thick_slices(options, folder):
    run_config(
        "translation:pipeline", "translation:overlays/thick_slices", data=options.data, group_by="patient",
        base_model=options.base_model, preset="small", stages="diffusion,generate", diffusion_steps=1000, added_noise=0,
        num_steps=8, num_previews=0, output_dir=folder,
    )  # fmt: skip
    rule, done = ModelFolder.open(folder).manifest.intensity, read_json(folder / "samples/dataset.json")["summaries"]
    scores, rows = {"cubic": [], "one sample": [], "mean of 4": []}, []
    for case in (case for case in read_data_list(options.data).cases if case.name in done):
        scan = case.read_image()
        low, high = (float(bound.item()) for bound in rule.bounds(scan.array, "mri"))
        truth = (scan.array[0] - low) / (high - low)
        thick = Degradation(4)(Volume(truth[None], np.eye(4)), np.random.default_rng(0))
        cubic = ndimage.affine_transform(
            thick.array[0], np.linalg.inv(thick.affine), output_shape=truth.shape, mode="nearest"
        )
        sample, mean, spread = results(folder, case)
        images = dict(zip(scores, (cubic, (sample - low) / (high - low), (mean - low) / (high - low)), strict=True))
        for name, image in images.items():
            pair = [torch.from_numpy(x).float()[None, None] for x in (image, truth)]
            scores[name].append([float(psnr(*pair)), float(ssim(*pair))])
        shown = {"cubic, from 4 mm": cubic, "one sample": images["one sample"], "real, 1 mm": truth}
        rows.append(([size // 2 for size in truth.shape], [(text, 1000 * x, "mri") for text, x in shown.items()]))
    for name, values in scores.items():
        wins = (np.array(values)[:, 0] > np.array(scores["cubic"])[:, 0]).sum()
        print(f"{name}: PSNR, SSIM {np.mean(values, axis=0).round(3)}; better than cubic in {wins} of {len(values)}")
    draw(folder / "picture.png", rows[:3], (1, 1, 1), 3)


def translation(options, folder):
    patients = sorted(options.data.iterdir())
    rows = [{"image": path / "CT_image.nii.gz", "source_image": path / "MR_T1_image.nii.gz"} for path in patients]
    write_json(folder / "data.json", {"modality": "CT", "training": rows[:-3], "validation": rows[-3:]})
    run_config(
        "translation:pipeline", data=folder / "data.json", output_dir=folder, latent_patch_size=(24, 24, 8),
        diffusion_steps=1500, num_steps=8, num_previews=0,
    )  # fmt: skip
    cases = read_data_list(folder / "data.json").cases
    given = [request.load_scan() for request in ScanPlanner(ModelFolder.open(folder)).requests(cases)]
    truths, covered = (
        [case.read_image().array[0].clip(-1000, 1000) for case in cases],
        [~item.region[0] for item in given],
    )
    linear = linear_map([item.source[0] for item in given[:-3]], truths[:-3], covered[:-3])
    constant = np.concatenate([truth[inside] for truth, inside in zip(truths[:-3], covered, strict=False)]).mean()
    panels = []
    for case, item, truth, inside in list(zip(cases, given, truths, covered, strict=True))[-3:]:
        sample, mean, spread = results(folder, case)
        guesses = {
            "mean value": constant,
            "linear map": linear(item.source[0]),
            "one sample": sample,
            "mean of 4": mean,
        }
        errors = {name: round(float(np.abs(guess - truth)[inside].mean())) for name, guess in guesses.items()}
        tracks = np.corrcoef(spread[inside], np.abs(mean - truth)[inside])[0, 1]
        print(f"{case.name}: mean absolute error in HU {errors}; uncertainty against error r = {tracks:.2f}")
        row = [
            ("MR", 1000 * item.source[0] * inside, "mri"),
            ("mean of 4 samples", mean, "ct"),
            ("real CT", truth, "ct"),
        ]
        panels.append(([int(c) for c in ndimage.center_of_mass(inside)], row))
    draw(folder / "picture.png", panels, given[-1].mask.spacing, 3)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (thick_slices, translation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--base_model", type=Path)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments, Path(arguments.task).resolve())
