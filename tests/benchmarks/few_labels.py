"""What do a finished few_labels run's pairs add, over several seeds of the segmenter?

python -m tests.benchmarks.few_labels RUN [--seeds 0,1,2] [--self_training False] --data DATA --preset small

Give the run's own settings too. Its last round's teacher and pairs stay, and both segmenters train again in RUN/arms.
The interval is over patients, each with its mean over scans and seeds.
"""

import shutil
from collections import defaultdict
from pathlib import Path

import fire
import numpy as np

from monai_gen.data import read_data_list
from monai_gen.data.patients import patients_of
from monai_gen.evaluation.page import written
from monai_gen.metrics.intervals import mean_of
from tests.support import read_json, run_config

ARMS = ("without_pairs", "with_pairs")


def last_teacher(run):
    return max(run.glob("rounds/*"), key=lambda own: int(own.name), default=run / "model/teacher")


def report_of(run, seed, self_training, settings):
    if self_training and seed == 0:
        return read_json(run / "report.json")
    folder = run / "arms" / f"{'self_training' if self_training else 'supervised'}_{seed}"
    if not (folder / "report.json").exists():
        for name in ("pseudo_labels", "samples"):
            shutil.copytree(run / name, folder / name, dirs_exist_ok=True)
        # One by one, since a run of several stages is first tried in a scratch folder, which lacks those copies.
        for stage in ("segmenter", "rival", "score"):
            run_config(
                "few_labels:pipeline", output_dir=folder, segmenter_seed=seed, self_training=self_training,
                stages=stage, **{"teacher_dir": last_teacher(run)} | settings | {"base_model": run, "rounds": 1},
            )  # fmt: skip
    report = read_json(folder / "report.json")
    assert report["counts"] == read_json(run / "report.json")["counts"], "Give the run's own settings."
    return report


def main(run, seeds=(0, 1, 2), self_training=True, **settings):
    patients = patients_of(read_data_list(settings["data"]).cases, group_by=settings.get("group_by"))
    scores = defaultdict(list)
    for seed in np.atleast_1d(seeds).tolist():
        report = report_of(Path(run), seed, self_training, settings)
        print(f"seed {seed}:", ", ".join(f"{arm} {report['dice']['mean'][arm]['value']:.3f}" for arm in ARMS))
        for name, case in report["cases"].items():
            scores[patients[name]].append([np.mean(list(case[arm].values())) for arm in ARMS])
    without, paired = np.transpose([np.mean(own, axis=0) for own in scores.values()])
    print(f"without pairs {without.mean():.3f}; with {paired.mean():.3f}; gain {written(mean_of(paired - without))}")


if __name__ == "__main__":
    fire.Fire(main)
