"""Whether inserted lesions teach a segmenter: python -m tests.benchmarks.lesions DATA FOLDER --lesions 3 4 --host 2

DATA has few.json and all.json, with the same validation patients. Each arm's scans and scores are kept in FOLDER.
"""

import argparse
import json
import time
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

import monai_gen
from monai_gen.metrics.intervals import mean_of
from tests.benchmarks.lesion_baselines import CopyPaste, HandCrafted, with_contrast
from tests.benchmarks.lesion_segmenter import Slices, lesion_dice, train

BASELINES = {"copy_paste": CopyPaste, "hand_crafted": HandCrafted}
DRAWINGS = {
    "ours": {},
    "faint": {"lesion_contrast": [0.35, 1.1]},
    "network": {"requests::edit_options::painter": "network"},
}
ARMS = ["few", "few+copy_paste", "few+hand_crafted", "few+ours", "all", "all+ours"]


def timed(title, work):
    started = time.process_time()
    result = work()
    print(f"{title}: {time.process_time() - started:.0f} s of CPU", flush=True)
    return result


class Benchmark:
    def __init__(self, options):
        self.options, self.pairs, self.slices = options, cache(self._pairs), cache(self._slices)

    def _pairs(self, listing, split):
        def read(name):
            return np.asarray(nib.load(self.options.data / name).dataobj)

        rows = json.loads((self.options.data / f"{listing}.json").read_text())[split]
        rows.sort(key=lambda row: row["label"])  # as dataset() orders them
        return [(np.float32([read(name) for name in np.ravel(row["image"])]), read(row["label"])) for row in rows]

    def generated(self, listing, painter):
        """The training scans in turn, each with new lesions, from the bundle's pipeline and ``dataset()``."""
        options, data = self.options, self.options.data / f"{listing}.json"
        if not (file := options.folder / f"{listing}+{painter}.pt").exists():
            settings = {"stages": "lesions", "output_dir": options.folder / f"{listing}+{painter}", "spatial_dims": 2}
            if painter == "network":
                settings |= {"stages": "lesions,diffusion", "latent_space": "voxels", "backbone": "lean"}
                settings |= {"max_steps": options.network_steps}
            model = timed(
                "training", lambda: monai_gen.train("inpainting", data=data, roi_labels=options.lesions, **settings)
            )
            scans = model.dataset(data, mask_split="training", **DRAWINGS[painter])
            items = (scans[n % len(scans)] for n in range(options.scans))
            arrays = ((own["image"].as_tensor().half(), own["label"].as_tensor()[0].byte()) for own in items)
            torch.save(timed("generation", lambda: list(arrays)), file)
        return [(image.float().numpy(), label.numpy()) for image, label in torch.load(file)]

    def _slices(self, listing, method=None):
        pairs = real = self.pairs(listing, "training")
        if method in BASELINES:
            draw, rng = BASELINES[method](real, self.options.lesions, self.options.host), np.random.default_rng(0)
            ours = self.generated(listing, "ours")
            pairs = (draw(*real[n % len(real)], label, rng) for n, (_, label) in enumerate(ours))
        elif method == "network_contrast":
            scans = zip(self.generated(listing, "network"), self.generated(listing, "ours"), strict=True)
            pairs = (with_contrast(*drawn, ours[0], real[n % len(real)][1]) for n, (drawn, ours) in enumerate(scans))
        elif method:
            pairs = self.generated(listing, method)
        return Slices(pairs, self.options.lesions)

    def scores(self, arm, seed):
        """The Dice of each validation patient who has a lesion."""
        options, (listing, *methods) = self.options, arm.split("+")
        if not (file := options.folder / f"{arm}-{options.steps}-{seed}.json").exists():
            sets = [self.slices(listing), *(self.slices(listing, method) for method in methods)]
            network = timed(f"{arm}, seed {seed}", lambda: train(sets, options.steps, seed))
            file.write_text(json.dumps(lesion_dice(network, self.pairs(listing, "validation"), options.lesions)))
        return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lesions", type=int, nargs="+", required=True, help="the last labels, in a row")
    parser.add_argument("--host", type=int, default=0, help="the label in which the baselines draw")
    parser.add_argument("--arms", nargs="+", default=ARMS, help="also few+faint, few+network, few+network_contrast")
    for name, default in {"seeds": 3, "steps": 3000, "scans": 440, "network_steps": 2000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(options)
    scores = {arm: np.array([benchmark.scores(arm, seed) for seed in range(options.seeds)]) for arm in options.arms}
    for arm, own in scores.items():
        line = f"{arm:18} {own.mean():.3f}  seeds {own.mean(1).round(3)}"
        if (ours := f"{arm.split('+')[0]}+ours") in scores and ours != arm:
            gain = mean_of((scores[ours] - own).mean(0))
            line += f"  ours less this: {gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f}), {gain.count} patients"
        print(line)
    if {"few", "few+ours", "all"} <= set(scores):
        few, ours, most = (scores[arm].mean() for arm in ("few", "few+ours", "all"))
        print(f"Our lesions close {(ours - few) / (most - few):.0%} of the gap.")


if __name__ == "__main__":
    main()
