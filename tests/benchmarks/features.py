"""Every feature that `breadth` times, with its input at any size.

Networks are narrow, so that what surrounds them shows. The package is imported only inside functions, since
importing it is part of what is timed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

import monai_gen

SHAPE = (32, 32, 32)
SHORT = {"warmup_steps": 0, "num_previews": 0}
NARROW = {"unet_channels": "8,16"}


@dataclass(frozen=True)
class Feature:
    """``settings(inputs, size)`` are for ``configs``, or for ``python(output, **settings)`` if there is one.

    ``size`` is the small input's number of ``units``, and ``output`` is the setting that names the folder to write.
    """

    configs: tuple[str, ...]
    size: int
    units: str
    settings: Callable[["Inputs", int], dict]
    output: str = "output_dir"
    python: Callable | None = None

    @property
    def files(self):
        named = (config.rpartition(":") for config in self.configs)
        return [
            str(monai_gen.bundles_dir() / (own or "latent_diffusion") / f"configs/{stem}.yaml")
            for own, _, stem in named
        ]

    def from_python(self, output, **settings):
        if self.python:
            return self.python(output, **settings)
        return run_workflow(self.files, **settings, **{self.output: output})


def run_workflow(files, **settings):
    workflow = monai_gen.runner.Workflow(files, **settings)
    workflow.initialize()
    workflow.run()


@dataclass(frozen=True)
class Inputs:
    """Each is made under ``root`` when it is first asked for."""

    root: Path

    def _once(self, name, make):
        if not (folder := self.root / name).exists():
            make(folder)
        return folder

    def phantoms(self, count=6, **options):
        return monai_gen.data.write_phantoms(self.root, count=count, shape=SHAPE, **options)

    def masks(self, count):
        return self.phantoms(count, seed=1) / "labelsTr"

    def many_masks(self, count):
        """No two have the same header."""

        def write(folder):
            folder.mkdir()
            rng = np.random.default_rng(0)
            for index in range(count):
                mask, corner = np.zeros(rng.integers(16, 25, 3), np.uint8), rng.integers(1, 6, 3)
                mask[*map(slice, corner, corner + rng.integers(4, 9, 3))], mask[*corner + 1] = 1, 2
                affine = nib.affines.from_matvec(np.diag(rng.uniform(1, 2, 3) * [-1, -1, 1]), rng.normal(0, 50, 3))
                image = nib.Nifti1Image(mask, affine)
                image.set_qform(affine, "scanner")
                nib.save(image, folder / f"case{index}.nii.gz")

        return self._once(f"masks_{count}", write)

    def result(self, name, size=1, **changes):
        """What a feature's command writes."""
        feature = FEATURES[name]

        def make(folder):
            run_workflow(feature.files, **feature.settings(self, size) | changes, **{feature.output: folder})

        return self._once("_".join(map(str, (name, size, *changes.values()))), make)

    def model(self, width=8):
        stages, sizes = "autoencoder,encode,diffusion,controlnet", f"{width},{2 * width}"
        settings = SHORT | {"data": self.phantoms(), "max_steps": 2, "stages": stages, "unet_channels": sizes}
        files = monai_gen.bundles_dir() / "latent_diffusion/configs/pipeline.yaml"
        return self._once(f"run_{width}", lambda folder: run_workflow(files, output_dir=folder, **settings)) / "model"

    def series(self, count):
        def write(folder):
            from monai_gen.data.intensity import IntensityRule
            from monai_gen.data.io.dicom.writing import write_dicom

            listed, channels = monai_gen.data.read_data_list(self.phantoms(count)), IntensityRule().channels_of("ct", 1)
            for case in listed.cases:
                volumes = case.read_image(), case.read_mask()
                write_dicom(folder / case.name, *volumes, channels=channels, label_names=listed.label_names)

        return self._once(f"series_{count}", write)


def _trainer(*configs, base=None, phantoms=None, **settings):
    def of(inputs, steps):
        start = {"base_model": inputs.model() if base == "model" else inputs.result(base) / "model"} if base else {}
        return SHORT | start | {"data": inputs.phantoms(**phantoms or {}), "max_steps": steps} | settings

    return Feature(configs, 2, "steps", of)


def _student(inputs, steps):
    taught = {"num_teacher_samples": 2, "num_decoded_samples": 2, "num_compared": 4, "stages": "student,light_decoder"}
    return SHORT | taught | {"base_model": inputs.model(), "masks": inputs.masks(4), "max_steps": steps, "num_steps": 2}


def _from_masks(inputs, count):
    return {"model_dir": inputs.model(), "masks": inputs.masks(count), "num_steps": 2}


def _from_scans(config, trained):
    def of(inputs, count):
        scans = inputs.phantoms(count, seed=1) / "imagesTr"
        return {"model_dir": inputs.result(trained) / "model", "scans": scans}

    return Feature((config,), 3, "scans", of)


def _generate_and_save(output, model_dir, masks, output_format="nifti", **settings):
    model = monai_gen.load(model_dir, **settings)
    for mask in sorted(masks.iterdir()):
        model.generate(mask).save(output, output_format=output_format)


def _read_dataset(output, model_dir, masks, **settings):
    list(monai_gen.load(model_dir, **settings).dataset(masks))


def _plan(output, model_dir, masks):
    monai_gen.generation.plan_samples(monai_gen.weights.ModelFolder.open(model_dir), masks=masks)


def _report(inputs, count):
    """With every measure but the feature distances, which need a download."""
    given = {"model_dir": inputs.model(), "samples": inputs.result("generate", count), "segmenter_steps": 2}
    return given | {"measures": "intensity,spectrum,variety,masks,copies,usefulness,autoencoder"}


def _export(config, output, **settings):
    # Weights grow with the square of the width.
    def of(inputs, size):
        return {"model_dir": inputs.model({1: 16, 10: 48}[size])} | settings

    return Feature((config,), 1, "model", of, output)


FEATURES = {
    "check": Feature(("check",), 10, "scans", lambda inputs, count: {"data": inputs.phantoms(count)}),
    "encode": Feature(
        ("encode",), 5, "scans", lambda inputs, count: {"data": inputs.phantoms(count), "base_model": inputs.model()}
    ),
    "autoencoder": _trainer("autoencoder"),
    "diffusion": _trainer("diffusion", base="autoencoder", **NARROW),
    "controlnet": _trainer("controlnet", base="model"),
    "lora": _trainer("pipeline", "overlays/lora", base="model", stages="diffusion"),
    "inpainting": _trainer("inpainting:pipeline", base="autoencoder", stages="diffusion", **NARROW),
    "translation": _trainer(
        "translation:pipeline", base="autoencoder", stages="diffusion", phantoms={"paired": True}, **NARROW
    ),
    "diffusion_autoencoder": _trainer("diffusion_autoencoder", base="autoencoder", stages="diffusion", **NARROW),
    "tokens": _trainer("autoregressive:pipeline", stages="autoencoder,transformer"),
    "mask_model": _trainer("mask_model", base="model"),
    "distillation": _trainer("distillation", base="model"),
    "few_steps": Feature(("few_steps",), 2, "steps", _student),
    "segmenter": _trainer(
        "few_labels:pipeline", stages="teacher,pseudo_label,segmenter", max_labelled=2, segmenter_channels="4,8"
    ),
    "plan": Feature(
        (), 2000, "masks", lambda inputs, n: {"model_dir": inputs.model(), "masks": inputs.many_masks(n)}, python=_plan
    ),
    "generate": Feature(("generate",), 3, "masks", _from_masks, python=_generate_and_save),
    "dataset": Feature((), 3, "masks", _from_masks, python=_read_dataset),
    "segment": _from_scans("few_labels:segment", "segmenter"),
    "likelihood": _from_scans("autoregressive:likelihood", "tokens"),
    "report": Feature(("evaluate",), 3, "samples", _report),
    "nnunet": Feature(
        ("to_nnunet",),
        3,
        "scans and samples",
        lambda inputs, n: {"data": inputs.phantoms(n, seed=1), "samples": inputs.result("generate", n), "num_folds": 2},
    ),
    "arrays": _export("exchange", "weights_dir"),
    "c": _export("exchange", "weights_dir", weight_format="c"),
    "onnx": _export("exchange", "weights_dir", weight_format="onnx"),
    "package": _export("package", "bundle_dir"),
    "dicom_in": Feature(
        ("check",), 2, "series with a SEG", lambda inputs, count: {"data": inputs.series(count), "modality": "ct"}
    ),
    "dicom_out": Feature(
        ("generate",),
        2,
        "masks",
        lambda inputs, count: _from_masks(inputs, count) | {"output_format": "dicom"},
        python=_generate_and_save,
    ),
}
