"""FLAIR from T1 and contrast T1: one model that reads both or either, beside a regression U-Net and an intensity map.

python -m tests.benchmarks.several_sources regression train generate score sampling --data glioma/all.json

The list has the contrasts t1, flair and t1c, tumour labels and a validation section. Errors are in percent of the
real FLAIR's 99.5th percentile.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Events
from monai.networks.nets import BasicUNet
from PIL import Image

import monai_gen
from monai_gen.data import read_data_list, read_image
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io import pictures
from monai_gen.data.tissue import background_of
from monai_gen.metrics.intervals import mean_of
from monai_gen.utils.files import write_json
from tests.support import read_json, run_config

T1, FLAIR, T1C = range(3)
READINGS = {"both": ["t1", "t1c"], "t1": ["t1"], "t1c": ["t1c"]}
_BINS = 64


def scans_of(options, held_out):
    """Each case with its (3, X, Y, Z) contrasts, which are each scaled by their own percentiles."""
    cases = read_data_list(options.data, channels=["t1", "flair", "t1c"]).cases
    chosen = [case for case in cases if bool(case.fields.get("held_out")) == held_out]
    return [(case, case.normalize(case.read_image(), IntensityRule()).array) for case in chosen]


def regression(options):
    """MONAI's BasicUNet, which always reads both sources: L1 loss, AdamW with a cosine decay, and mirrored patches."""
    torch.manual_seed(0)
    rng, scans = np.random.default_rng(0), [torch.from_numpy(scan) for _, scan in scans_of(options, False)]
    unet = BasicUNet(2, 2, 1, features=(16, 32, 64, 96, 128, 16), norm="batch").to(memory_format=torch.channels_last)
    optimizer, start, steps = torch.optim.AdamW(unet.parameters(), fused=True), time.process_time(), 0

    def patch(scan, side=64):
        x, y, z = rng.integers(np.subtract(scan.shape[1:], (side - 1, side - 1, 0)))
        return scan[:, x : x + side, y : y + side, z].flip([1] * int(rng.integers(2)))

    while (share := (time.process_time() - start) / (60 * options.minutes)) < 1:
        optimizer.param_groups[0]["lr"] = 2e-3 * min(50 * share, (1 + np.cos(np.pi * share)) / 2)
        batch = torch.stack([patch(scans[index]) for index in rng.integers(len(scans), size=8)])
        optimizer.zero_grad()
        (unet(batch[:, [T1, T1C]]) - batch[:, [FLAIR]]).abs().mean().backward()
        optimizer.step()
        steps += 1
    with torch.no_grad():
        stacks = {case.name: torch.from_numpy(scan[[T1, T1C]]).movedim(-1, 0) for case, scan in scans_of(options, True)}
        guesses = {name: unet.eval()(stack)[:, 0].movedim(0, -1).clip(0).numpy() for name, stack in stacks.items()}
    np.savez(options.folder / "regression.npz", **guesses)
    print(f"The regression U-Net took {steps} steps in {options.minutes} CPU minutes.")


class TrainingTime:
    def attach(self, trainer):
        times = []
        trainer.add_event_handler(Events.STARTED | Events.COMPLETED, lambda: times.append(time.process_time()))
        trainer.add_event_handler(Events.COMPLETED, lambda: print(f"{np.ptp(times) / 60:.1f} CPU minutes of training."))


def train(options):
    run_config(
        "translation:pipeline", data=options.data, output_dir=options.folder / "run", target_contrasts="flair",
        spatial_dims=2, latent_space="voxels", backbone="unet", unet_channels=[8, 16, 48, 64], latent_patch_size=64,
        diffusion_batch_size=8, diffusion_steps=options.steps,
        stages="encode,diffusion", num_previews=0, validation_interval=options.steps, checkpoint_seconds=600,
        train_handlers=[TrainingTime()],
    )  # fmt: skip


def generate(options):
    """The list still names the real FLAIR, as a user's would."""
    listed, held_out = read_json(options.data), options.folder / "held_out.json"
    rows = [{"image": [options.data.resolve().parent / file for file in row["image"]]} for row in listed["validation"]]
    write_json(held_out, {"modality": listed["modality"], "training": rows})
    for name, sources in READINGS.items():
        settings = {"scans": held_out, "source_contrasts": sources, "output_dir": options.folder / name}
        run_config("translation:generate", model_dir=options.folder / "run", **settings)


def intensity_map(scans, source):
    """The median FLAIR for each intensity of one source, in the training heads."""
    values, flair = np.concatenate([scan[[source, FLAIR]][:, ~background_of(scan)][:, ::20] for _, scan in scans], 1)
    parts = np.array_split(np.argsort(values), _BINS)
    curve = [[np.median(own[part]) for part in parts] for own in (values, flair)]
    return lambda scan: np.interp(scan[source], *curve)


def slices(volumes, place):
    return [(key, Image.fromarray(np.uint8(230 * x[..., place].T[::-1].clip(0, 1.1)))) for key, x in volumes.items()]


def compare(title, errors):
    """Each mean, its paired difference from the first with a 95% interval, and in how many patients it is worse."""
    print(title)
    for key, own in errors.items():
        gaps = np.subtract(own, next(iter(errors.values())))
        gap, worse = mean_of(gaps), (gaps > 0).sum()
        print(f"  {key:22}{np.mean(own):6.2f} {gap.value:+.2f} ({gap.low:+.2f} to {gap.high:+.2f}), {worse}/{len(own)}")


def score(options):
    training, regressed = scans_of(options, False), np.load(options.folder / "regression.npz")
    maps = {f"intensity map of {name}": intensity_map(training, index) for name, index in (("t1", T1), ("t1c", T1C))}
    errors, panels = {}, []
    for case, scan in scans_of(options, True):
        name = case.name.removesuffix("_0000")
        files = {key: options.folder / key / f"imagesTr/{name}_000.nii.gz" for key in READINGS}
        guesses = {key: read_image(file).to_ras().array[0] / 1000 for key, file in files.items()}
        guesses |= {"regression U-Net": regressed[case.name]} | {key: own(scan) for key, own in maps.items()}
        head, tumour = ~background_of(scan), case.read_mask().to_ras().array[0] > 0
        for key, guess in guesses.items():
            error = 100 * np.abs(guess - scan[FLAIR])
            measures = error[head].mean(), np.sqrt(np.square(error[head]).mean()), error[tumour].mean()
            errors.setdefault(key, []).append(measures)
        shown = {"T1": scan[T1], "contrast T1": scan[T1C], "real FLAIR": scan[FLAIR]} | dict(list(guesses.items())[:4])
        panels += slices(shown, tumour.sum((0, 1)).argmax())
    pictures.contact_sheet(panels[: 7 * 7], columns=7).save(options.folder / "picture.png")
    for column, title in enumerate(("Mean absolute error, head", "RMS error, head", "Mean absolute error, tumour")):
        compare(title, {key: np.array(rows)[:, column] for key, rows in errors.items()})


def sampling(options):
    """The default against other ways to sample, on the three held-out patients with the fewest slices."""
    model, errors, panels = monai_gen.load(options.folder / "run"), {}, []
    for case, scan in sorted(scans_of(options, True), key=lambda pair: pair[1].shape[-1])[:3]:
        generate = partial(model.generate, {"t1": case.images[T1], "t1c": case.images[T1C]})
        draws = [generate(num_steps=15, index=index).image for index in range(4)]
        guesses = {
            "default": generate().image,
            "guidance 1.5": generate(**{"guidance::scan": 1.5}).image,
            "one draw": draws[0],
            "mean of four draws": sum(draws) / len(draws),
        }
        guesses = {key: guess[0].numpy() / 1000 for key, guess in guesses.items()}
        for key, guess in guesses.items():
            errors.setdefault(key, []).append(100 * np.abs(guess - scan[FLAIR])[~background_of(scan)].mean())
        panels += slices({"real FLAIR": scan[FLAIR]} | guesses, scan.shape[-1] // 2)
    pictures.contact_sheet(panels, columns=5).save(options.folder / "sampling.png")
    compare("Mean absolute error, head", errors)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (regression, train, generate, score, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folder", type=Path, default=Path("several_sources"))
    parser.add_argument("--minutes", type=float, default=8, help="of CPU time for the regression U-Net")
    parser.add_argument("--steps", type=int, default=1500, help="of our model")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.tasks:
        tasks[name](arguments)
