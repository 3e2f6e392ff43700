"""Every command that writes files, at the smallest size, on one cohort and one trained run."""

import os
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import monai_gen
from tests.safety.cohort import MARKER, write_cohort
from tests.support import ROOT, run_config

CPU = {"precision": "fp32", "device": "cpu"}
SAMPLING = CPU | {"num_steps": 1}
DATA = {"modality": "ct", "label_names": {1: "liver", 2: "lesion"}}
SHORT = CPU | {"max_steps": 1, "warmup_steps": 0, "num_previews": 0}
NETWORKS = {"autoencoder_channels": [2, 2], "unet_channels": [2, 2], "unet_norm_groups": 1, "adversarial_weight": 0}
TRAINING = DATA | SHORT | NETWORKS
MASKS = TRAINING | SAMPLING | {"mask_embedding_channels": 2, "max_masks": 2, "roi_labels": "lesion"}
_ON_VOXELS = SHORT | {"latent_space": "voxels", "unet_channels": [2, 2, 2], "unet_norm_groups": 1}
_COHORT = (
    TRAINING
    | SAMPLING
    | {"mask_embedding_channels": 2, "mask_model_channels": [8, 16], "num_samples": 3, "measures": []}
)
LONGER = {"max_steps": 2, "accept_changes": True}
RESEEDED = {"seed": 1, "accept_changes": True}


@dataclass(frozen=True)
class Command:
    """One command, and what it is expected to write.

    Args:
        configs: as for ``run_config``, or a function that takes the settings.
        settings: a function of the ``Site``.
        output: the setting that names the folder to write.
        shared: the parts of that folder that are meant to be shared.
        changed: settings with which a second call has other results to write.
    """

    configs: list[str] | Callable
    settings: Callable[["Site"], dict]
    output: str = "output_dir"
    shared: tuple[str, ...] = (".",)
    changed: dict = field(default_factory=dict)


class Site:
    """A hospital's disk, on which each command runs once, when its output is first asked for."""

    def __init__(self, root: Path):
        self.root, self.cohort = root, write_cohort(root / f"{MARKER}ward")
        self.strays: dict[str, list[Path]] = {}

    def folder(self, name):
        return self.root / f"{MARKER}study_{name}" / "Dataset001_Out"

    def output(self, name):
        """The command's folder. ``strays`` gets the files that it made, changed or deleted anywhere else."""
        folder = self.folder(name)
        if name not in self.strays:
            COMMANDS[name].settings(self)  # This runs the commands that it builds on.
            before = self._files()
            self.run(name, folder)
            touched = {path for path, _ in before ^ self._files()}
            self.strays[name] = sorted(path for path in touched if not path.is_relative_to(folder))
        return folder

    def _files(self):
        files = (path for root in (self.root, ROOT / "bundles") for path in root.rglob("*") if path.is_file())
        return {(path, path.stat().st_mtime_ns) for path in files}

    def model(self, name="pipeline"):
        return self.output(name) / "model"

    def run(self, name, folder, **changes):
        command = COMMANDS[name]
        settings = command.settings(self) | {command.output: folder} | changes
        (home := self.root / f"{MARKER}home").mkdir(exist_ok=True)
        with chdir(home), patch.dict(os.environ, HOME=str(home)), patch("tempfile.tempdir", str(home)):
            command.configs(**settings) if callable(command.configs) else run_config(*command.configs, **settings)


def _save_from_python(model_dir, mask, output_dir, file_name="", output_format="nifti", seed=0):
    sample = monai_gen.load(model_dir, **CPU).generate(mask, seed=seed, num_steps=1)
    sample.save(output_dir / file_name, output_format=output_format)


def _training(configs, settings, *, on_base=False, shared=("model",)):
    def of(site):
        return settings | {"data": site.cohort.table} | ({"base_model": site.model()} if on_base else {})

    return Command(configs, of, shared=shared, changed=LONGER)


def _from_masks(**settings):
    def of(site):
        return SAMPLING | {"model_dir": site.model(), "masks": site.cohort.two} | settings

    return Command(["generate"], of, changed=RESEEDED)


def _from_python(**settings):
    def of(site):
        return {"model_dir": site.model(), "mask": site.cohort.mask} | settings

    return Command(_save_from_python, of, changed={"seed": 1})


def _steered(settings):
    def of(site):
        return (
            SAMPLING | {"model_dir": site.model("covariates"), "covariate_values": site.cohort.wanted} | settings(site)
        )

    return Command(["generate"], of, changed=RESEEDED)


def _on_contrasts(site):
    return _ON_VOXELS | SAMPLING | {"data": site.cohort.contrasts}


def _of_the_model(config, output, **options):
    return Command([config], lambda site: {"model_dir": site.model()}, output, **options)


_WITH_SAMPLES = ("model", "samples")
_STUDENT = {"num_teacher_samples": 2, "num_decoded_samples": 2, "num_compared": 4, "student_channels": 2}
_STUDENT |= {"stages": "student,light_decoder"}
_TOKENS = {"autoencoder_channels": [1, 2, 2], "transformer_width": 12, "transformer_depth": 1, "num_samples": 1}
_FEW_LABELS = {"segmenter_channels": [2, 2], "max_labelled": 2, "num_samples": 1, "val_fraction": 0.34}

COMMANDS = {
    "pipeline": _training(
        ["pipeline"], MASKS | {"num_previews": 1, "measures": "intensity,copies"}, shared=_WITH_SAMPLES
    ),
    "check": Command(["check"], lambda site: MASKS | {"data": site.cohort.table}, shared=()),
    "plan": Command(["plan"], lambda site: MASKS | {"data": site.cohort.table, "gpu_memory_gb": 8}, shared=()),
    "generate": _from_masks(),
    "generate_dicom": _from_masks(output_format="dicom"),
    "save": _from_python(output_format="dicom"),
    "save_as_file": _from_python(file_name="sample.nii.gz"),
    "evaluate": Command(
        ["evaluate"],
        lambda site: CPU | {"model_dir": site.model(), "measures": "intensity,copies"},
        shared=(),
        changed={"measures": "intensity"},
    ),
    "inpainting": _training(
        ["inpainting:pipeline"],
        TRAINING | {"roi_labels": "lesion", "stages": "autoencoder,encode,diffusion"},
    ),
    "inpaint": Command(
        ["inpainting:generate"],
        lambda site: SAMPLING | {"model_dir": site.model("inpainting"), "scans": site.cohort.two, "edit": "remove"},
        changed=RESEEDED,
    ),
    "translation": _training(
        ["translation:pipeline"], TRAINING | {"slice_thickness": 2, "stages": "autoencoder,encode,diffusion"}
    ),
    "translate": Command(
        ["translation:generate"],
        lambda site: (
            SAMPLING
            | {"model_dir": site.model("translation"), "scans": site.cohort.series}
            | {"num_samples": 2, "output_format": "dicom"}
        ),
        changed=RESEEDED,
    ),
    "check_contrasts": Command(["translation:check"], _on_contrasts, shared=()),
    "contrasts": Command(["translation:pipeline"], _on_contrasts, shared=_WITH_SAMPLES, changed=LONGER),
    "fill_in": Command(
        ["translation:generate"],
        lambda site: SAMPLING | {"model_dir": site.model("contrasts"), "scans": site.cohort.contrasts},
        changed=RESEEDED,
    ),
    "covariates": _training(["pipeline"], _ON_VOXELS | DATA | {"covariates": "finding", "stages": "diffusion"}),
    "balanced": _steered(lambda site: {}),
    "counterfactual": _steered(lambda site: {"edit": "counterfactual", "scans": site.cohort.two}),
    "counterfactual_dicom": _steered(
        lambda site: (
            {"edit": "counterfactual", "scans": site.cohort.series}
            | {"scan_values": {"finding": "mass"}, "output_format": "dicom"}
        )
    ),
    "save_model": Command(
        lambda model_dir, output_dir: monai_gen.load(model_dir, **CPU).save(output_dir),
        lambda site: {"model_dir": site.model()},
    ),
    "diffusion_autoencoder": _training(["diffusion_autoencoder"], TRAINING | SAMPLING, shared=_WITH_SAMPLES),
    "tokens": _training(["autoregressive:pipeline"], DATA | SHORT | _TOKENS, shared=_WITH_SAMPLES),
    "likelihood": Command(
        ["autoregressive:likelihood"],
        lambda site: CPU | {"model_dir": site.model("tokens"), "scans": site.cohort.scan},
        shared=(),
    ),
    "mask_model": _training(["mask_model"], DATA | SHORT | {"size_labels": ["liver"]}, on_base=True),
    "cohort": Command(
        ["cohort"],
        lambda site: _COHORT | {"data": site.cohort.table},
        shared=("cohort", "evidence.html", "evidence.json"),
        changed={"num_samples": 2},
    ),
    "distillation": _training(["distillation"], DATA | SHORT | {"student_channels": 2}, on_base=True),
    "few_steps": Command(
        ["few_steps"],
        lambda site: SHORT | _STUDENT | {"base_model": site.model(), "masks": site.cohort.table, "num_steps": 2},
        shared=("model",),
        changed=LONGER,
    ),
    "lora": _training(
        ["pipeline", "overlays/lora"],
        DATA | SHORT | {"lora_rank": 1, "stages": "diffusion"},
        on_base=True,
        shared=("model", "adapter.safetensors"),
    ),
    "merge_adapter": Command(
        ["merge_adapter"],
        lambda site: {"base_model": site.model(), "adapter": site.output("lora") / "adapter.safetensors"},
        "model_dir",
    ),
    "few_labels": _training(["few_labels:pipeline"], MASKS | _FEW_LABELS, shared=_WITH_SAMPLES),
    "segment": Command(
        ["few_labels:segment"],
        lambda site: CPU | {"model_dir": site.model("few_labels"), "scans": site.cohort.two},
        shared=(),
    ),
    "to_nnunet": Command(
        ["to_nnunet"],
        lambda site: DATA | {"data": site.cohort.table, "samples": site.output("generate"), "num_folds": 2},
        shared=(),
        changed={"num_folds": 3},
    ),
    "exchange": _of_the_model("exchange", "weights_dir", changed={"int8": True}),
    "restore": Command(["restore"], lambda site: {"weights_dir": site.output("exchange")}, "model_dir"),
    "package": _of_the_model("package", "bundle_dir", changed={"authors": "Another"}),
    "maisi_export": _of_the_model("maisi:export", "weights_dir"),
}
