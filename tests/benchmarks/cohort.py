"""Holds a cohort to its bars, or overtrains a model on purpose to see that it is caught.

python -m tests.benchmarks.cohort bars RUN
python -m tests.benchmarks.cohort overtrained RUN NEW_FOLDER [--steps 1500]

RUN is a finished run of cohort.yaml. For `overtrained`, one of pipeline.yaml will do: it lends its autoencoder, ten of
its training patients' scans, and its held-out scans. tests.benchmarks.real_copies plants copies for the screen.
"""

import argparse
import gzip
from pathlib import Path

from monai_gen.data import read_data_list
from monai_gen.data.patients import patients_of
from monai_gen.data.training.scan_record import scans_of_run
from monai_gen.errors import UserError
from monai_gen.evaluation.page import written
from monai_gen.metrics.intervals import Estimate
from monai_gen.utils.files import read_json, write_json
from monai_gen.weights import ModelFolder
from tests.support import run_config

SCANS = 10


def figure(evidence, measure, key):
    value = evidence["measures"].get(measure, {}).get("figures", {}).get(key, {}).get("value")
    return value and Estimate(**value)


def show(title, estimate, is_met):
    print(f"{title}: {written(estimate)}: {'met' if is_met(estimate) else 'MISSED'}" if estimate else f"{title}: none")


def traces(run):
    """The real cases' names and folders that occur in the name or the bytes of a file that is handed over."""
    cases = scans_of_run(run).cases
    words = {word for case in cases for word in (case.name, *(str(file.parent) for file in case.files))}
    files = [path for path in (*(run / "cohort").rglob("*"), *run.glob("evidence.*")) if path.is_file()]
    found = set()
    for path in files:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        found |= {word for word in words if word.encode() in content or word in str(path.relative_to(run))}
    return sorted(found)


def bars(run):
    evidence = read_json(run / "evidence.json")
    print(*evidence["verdict"], evidence["cases"], sep="\n")
    show("Dice over real, at least 0.98", figure(evidence, "usefulness", "ratio"), lambda x: x.value >= 0.98)
    for key in ("auc", "auc_masks"):
        show(f"The cohort's {key}, at most 0.55", figure(evidence, "cohort_attack", key), lambda x: x.value <= 0.55)
    print("Traces of patients:", traces(run) or "none")


def overtrained(run, folder, steps, mask_steps, num_samples):
    model, listed, split = ModelFolder.open(run), scans_of_run(run), read_json(run / "records/split.json")
    patients, cases = patients_of(listed.cases), {case.name: case for case in listed.cases}
    training = list({patients[name]: name for name in split["training"]}.values())[:SCANS]
    rows = {
        side: [
            {"image": cases[name].images[0], "label": cases[name].label, "patient": patients[name]} for name in names
        ]
        for side, names in (("training", training), ("validation", split["validation"]))
    }
    write_json(folder / "data.json", {"modality": listed.cases[0].modality, "labels": listed.label_names, **rows})
    assert len(read_data_list(folder / "data.json").cases) == SCANS + len(split["validation"])
    if not (autoencoder := ModelFolder(folder / "autoencoder")).exists:
        autoencoder.save({"autoencoder": model.network("autoencoder")}, intensity=model.manifest.intensity)
    settings = {"diffusion_steps": steps, "mask_model_steps": mask_steps, "augmented_copies": 0, "num_previews": 0}
    try:
        run_config(
            "cohort", data=folder / "data.json", output_dir=folder / "run", base_model=autoencoder.path, preset="small",
            stages="encode,diffusion,mask_model,generate,cohort", num_samples=num_samples, measures=[],
            keep_best_generator=False, spatial_dims=model.manifest.spatial_dims, **settings,
        )  # fmt: skip
    except UserError as error:
        print(error)
    evidence = read_json(folder / "run/evidence.json")
    print("The cohort is", "WRITTEN" if (folder / "run/cohort").exists() else "refused", evidence["cases"])
    show("Share that the screen withheld", Estimate(**evidence["cases"]["withheld_share"]), lambda x: x.low > 0.5)
    for measure, key in (("cohort_attack", "auc"), ("cohort_attack", "auc_masks"), ("model_attack", "auc")):
        show(f"{measure} {key}, clearly above 0.55", figure(evidence, measure, key), lambda x: x.low > 0.55)
        print("  hit rate:", written(figure(evidence, measure, key.replace("auc", "hit_rate"))))
    print("Error on held-out over training patients:", written(figure(evidence, "model_attack", "error_ratio")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["bars", "overtrained"])
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--mask_steps", type=int, default=1500)
    parser.add_argument("--num_samples", type=int, default=40)
    options = parser.parse_args()
    if options.what == "bars":
        bars(options.run)
    else:
        overtrained(options.run, options.folder, options.steps, options.mask_steps, options.num_samples)
