"""On 2D phantoms: does a balanced synthetic set help a classifier, and does a counterfactual change only the lesion?

python -m tests.benchmarks.classes classifier FOLDER [--seeds 0,1,2] [--steps 1500] [--SETTING VALUE]
python -m tests.benchmarks.classes counterfactual FOLDER [--ddpm] [--SETTING VALUE]

A phantom's ``finding`` is ``lesion`` or ``healthy``. Each command trains its own model in FOLDER, unless that has one,
and further settings go to that training. Every figure is from phantoms that no network was trained on.
"""

import csv
from collections import defaultdict
from pathlib import Path

import fire
import numpy as np
import torch
from monai.metrics import compute_roc_auc
from scipy import ndimage
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from monai_gen.data.io.formats import read_volume, write_volume
from monai_gen.data.phantoms import make_phantom
from monai_gen.data.volume import Volume
from monai_gen.utils.seeding import numpy_generator
from monai_gen.weights import ModelFolder
from tests.support import read_json, run_config

FINDINGS = ("healthy", "lesion")
SHAPE, WINDOW, LIVER, LESION = (32, 32, 16), (-300, 400), 2, 6
TRAINING = {"spatial_dims": 2, "covariates": "finding", "ct_window": WINDOW, "stages": "autoencoder,encode,diffusion"}
TRAINING |= {"diffusion_batch_size": 16, "diffusion_steps": 1000}
LESION_BELOW = -10  # In HU, halfway between a lesion and the liver.
NUM_REAL, NUM_TESTED, NUM_EDITED = 400, 400, 40
CLASSIFIER_BATCH = 32


def phantom_slice(key, finding):
    """The slice in which a phantom's lesions are largest, and its labels. A healthy one is the same without them."""
    image, label = make_phantom(numpy_generator(*key), SHAPE)
    place = int((label.array[0] == LESION).sum((0, 1)).argmax())
    if finding == "healthy":
        image, label = make_phantom(numpy_generator(*key), SHAPE, lesion_radius=1e-6)
    assert (label.array[..., place] == LESION).any() == (finding == "lesion")
    return [Volume(volume.array[..., place : place + 1], volume.affine) for volume in (image, label)]


def write_cases(folder, count, lesion_every):
    """A data list of slices without labels, of which every so many has a lesion."""
    if not (table := folder / "cases.csv").exists():
        rows = [(f"p{n:03d}.nii.gz", "ct", FINDINGS[n % lesion_every == 0]) for n in range(count)]
        for number, (name, _, finding) in enumerate(rows):
            write_volume(folder / name, phantom_slice((folder.name, number), finding)[0], from_patient="nothing")
        with table.open("w", newline="") as stream:
            csv.writer(stream).writerows([("image", "modality", "finding"), *rows])
    return table


def trained(folder, data, settings, overlays=()):
    if not any(folder.glob("model/unet-*")):
        run_config("pipeline", *overlays, data=data, output_dir=folder, **TRAINING | settings)
    return folder / "model"


def scaled(arrays):
    return ((torch.as_tensor(np.stack(arrays))[..., 0].float() - WINDOW[0]) / (WINDOW[1] - WINDOW[0])).clamp(0, 1)


def labelled(folder, rows):
    """The images and classes of pairs of a file and its finding."""
    files, findings = zip(*rows, strict=True)
    return scaled([read_volume(folder / f).array for f in files]), torch.tensor(list(map(FINDINGS.index, findings)))


def scores(images, classes, test, seed, steps, *, oversample=False):
    """Balanced accuracy and AUC. Every training set gets this network, these steps and these shifts."""
    torch.manual_seed(seed)
    blocks = [[nn.Conv2d(*widths, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for widths in ((1, 8), (8, 16), (16, 32))]
    network = nn.Sequential(*sum(blocks, []), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    weights = 1 / classes.bincount()[classes] if oversample else torch.ones(len(classes))
    order = WeightedRandomSampler(weights, steps * CLASSIFIER_BATCH)
    for batch, target in DataLoader(TensorDataset(images, classes), CLASSIFIER_BATCH, sampler=order):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(batch.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))), target).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        margin, truth = network(test[0]).diff()[:, 0], test[1]
    return np.mean([((margin[truth == own] > 0) == own).float().mean() for own in (0, 1)]), compute_roc_auc(
        margin, truth
    )


def classifier(folder, seeds=(0, 1, 2), steps=1500, run="rare", **settings):
    """``run`` names the generator's folder, so that several can share the phantoms."""
    folder = Path(folder)
    table, samples = write_cases(folder / "real", NUM_REAL, 20), folder / f"{run}_samples"
    model = trained(folder / f"{run}_run", table, settings)
    wanted = {"finding": list(FINDINGS)}
    run_config("generate", model_dir=model, output_dir=samples, covariate_values=wanted, num_samples=NUM_REAL // 2)
    index = read_json(samples / "dataset.json")
    for finding in FINDINGS:
        own = [row for row in index["training"] + index["rejected"] if row["fields"]["finding"] == finding]
        copies, draws = (sum(row.get(key, 0) for row in own) for key in ("copies_drawn", "attempts"))
        print(f"{finding}: {sum('image' in row for row in own)} samples; {copies / draws:.0%} of draws were copies")
    synthetic = labelled(samples, [(row["image"], row["fields"]["finding"]) for row in index["training"]])
    with table.open() as stream:
        real = labelled(table.parent, [(row["image"], row["finding"]) for row in csv.DictReader(stream)])
    classes = torch.arange(NUM_TESTED) % 2
    test = scaled([phantom_slice(("tested", n), FINDINGS[own])[0].array for n, own in enumerate(classes)]), classes
    print(
        f"a classifier of the test phantoms finds {scores(*test, synthetic, 0, 500)[0]:.1%} of samples in their class"
    )
    arms = {"real": (real, False), "real, oversampled": (real, True), "synthetic": (synthetic, False)}
    for name, (data, oversample) in arms.items():
        results = np.array([scores(*data, test, seed, steps, oversample=oversample) for seed in np.atleast_1d(seeds)])
        accuracy, auc = (f"{own.mean():.3f} ({own.min():.3f} to {own.max():.3f})" for own in results.T)
        print(f"{name}: balanced accuracy {accuracy}, AUC {auc}")


def counterfactual(folder, ddpm=False, **settings):
    folder, run = Path(folder), "ddpm" if ddpm else "even"
    model = trained(
        folder / f"{run}_run", write_cases(folder / "even", NUM_REAL, 2), settings, ["overlays/ddpm"] * ddpm
    )
    table, samples = write_cases(folder / "edited", NUM_EDITED, 2), folder / f"{run}_counterfactuals"
    wanted = {"finding": list(FINDINGS)}
    run_config(
        "generate", model_dir=model, output_dir=samples, scans=table, edit="counterfactual", covariate_values=wanted
    )
    codec, figures = ModelFolder.open(model).codec(), defaultdict(list)
    for row in read_json(samples / "dataset.json")["training"]:
        twins = {finding: phantom_slice(("edited", int(row["case"][1:])), finding) for finding in FINDINGS}
        before, after = row["scan_fields"]["finding"], row["fields"]["finding"]
        scan, label = twins[before][0].array, twins["lesion"][1].array
        image = read_volume(samples / row["image"]).array
        body, lesion, liver, change = label > 0, label == LESION, np.isin(label, (LIVER, LESION)), abs(image - scan)
        if before == after:
            decoded = codec.decode(codec.normalize(codec.encode(scaled([scan]))[0])).clamp(0, 1)
            error = (decoded - scaled([scan])).abs()[0, ..., None].numpy() * np.ptp(WINDOW)
            figures["unchanged: largest change"].append(change.max())
            figures["unchanged: the autoencoder's mean error in the body"].append(error[body].mean())
            continue
        # A lesion may be drawn anywhere in the liver.
        place, kind = (lesion, "removed") if before == "lesion" else (liver, "added")
        is_dark = image < LESION_BELOW
        is_done = is_dark[lesion].mean() < 0.25 if before == "lesion" else (is_dark & (scan > 80) & liver).sum() >= 9
        figures[f"{kind}: share of scans"].append(is_done)
        figures[f"{kind}: mean change in the {'lesion' if before == 'lesion' else 'liver'}"].append(
            change[place].mean()
        )
        elsewhere = body & ~ndimage.binary_dilation(place, iterations=2)
        figures[f"{kind}: mean change in the body, beyond 2 pixels from that"].append(change[elsewhere].mean())
        if before == "lesion":
            figures["removed: the true change in the lesion"].append((twins[after][0].array - scan)[lesion].mean())
    for name, values in sorted(figures.items()):
        print(f"{name}: {max(values) if 'largest' in name else np.mean(values):.2f}, over {len(values)} scans")


if __name__ == "__main__":
    fire.Fire({"classifier": classifier, "counterfactual": counterfactual})
