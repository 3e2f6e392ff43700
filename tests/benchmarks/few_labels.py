"""Do synthetic pairs help when only 10 scans are labelled?

python -m tests.benchmarks.few_labels RUN --data DATA --output_dir DIR

RUN's autoencoder and U-Net saw no labels. For each seed, a new ControlNet trains on 10 labelled training scans and
samples from their masks. A segmenter then trains on those 10, and another on the 10 and the samples. Both have the
report's augmentation, and are scored on RUN's held-out scans.
"""

import argparse
from pathlib import Path

import numpy as np
from monai.bundle import ConfigWorkflow

from monai_gen.evaluation.page import written
from monai_gen.files import write_json
from monai_gen.metrics.intervals import mean_of
from monai_gen.weights import ModelFolder
from tests.support import config_path, run_config


def evaluation(**settings):
    workflow = ConfigWorkflow(config_path("evaluate"), logging_file=False, workflow_type=None, **settings)
    workflow.initialize()
    return workflow.parser.get_parsed_content


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, default=Path("few_labels"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    split = evaluation(model_dir=options.run, data=options.data, output_dir=options.output_dir)("real_scans").split
    for seed in options.seeds:
        folder, labelled = options.output_dir / f"seed_{seed}", split.other.drawn(10, seed)
        if not (base := ModelFolder(folder / "base")).exists:
            ModelFolder.open(options.run).copy_to(base.path)
            base.save(without=["controlnet"], mask_conditioner=None)
        rows = [{"image": case.images[0], "label": case.label} for case in labelled.cases]
        write_json(folder / "labelled.json", {"modality": "MRI", "labels": split.label_names, "training": rows})
        run_config(
            "pipeline", base_model=base.path, data=folder / "labelled.json", output_dir=folder / "run", seed=seed,
            preset="small", stages="controlnet,generate", controlnet_steps=400, val_fraction=0, num_samples=8,
            num_steps=10, num_previews=0,
        )  # fmt: skip
        parts = evaluation(
            samples=folder / "run/samples", data=options.data, output_dir=folder, seed=seed, segmenter_steps=600
        )
        samples = parts("real_scans").read(folder / "run/samples", "mri", None)[0]
        recipe = parts("segmenter_recipe")
        real, both = (
            recipe.train(sets, like=labelled).dice(split.held_out) for sets in ([labelled], [labelled, samples])
        )
        gain = written(mean_of(np.subtract(both, real)))
        print(
            f"seed {seed}: 10 real {np.mean(real):.4f}; with {len(samples)} synthetic {np.mean(both):.4f}; gain {gain}"
        )


if __name__ == "__main__":
    main()
