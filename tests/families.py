"""What a release offers and what it stores. It runs on that release's own code: python record.py FOLDER"""

import importlib
import inspect
import json
import pkgutil
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from ignite.engine import Events
from monai.bundle import ConfigWorkflow

import monai_gen

DATA = {"max_steps": 4, "num_phantoms": 4, "phantom_size": 16, "warmup_steps": 0, "num_previews": 0}
DATA |= {"precision": "fp32", "device": "cpu", "checkpoint_interval": 1}
UNET = DATA | {"autoencoder_channels": [4, 4], "unet_channels": [4, 8], "discriminator_channels": 2}
WHOLE = UNET | {"mask_embedding_channels": 4, "num_steps": 2, "roi_labels": "liver", "measures": "intensity"}
TOKENS = {"autoencoder_channels": [1, 4, 4], "num_codes": 8, "transformer_width": 12, "transformer_depth": 1}
TOKENS |= {"autoencoder_learning_rate": 0.05}  # Four slower steps leave every sample at the floor of the CT window.
_MAIN = "latent_diffusion/configs/"

# The configs, their settings, and the trainer that is interrupted. A base_model is the run of "masks".
FAMILIES = {
    "masks": ([f"{_MAIN}pipeline.yaml"], WHOLE | {"controlnet_trainer::time_shift": 2}, "ControlNetTrainer"),
    "covariates": (
        [f"{_MAIN}pipeline.yaml", f"{_MAIN}overlays/covariates.yaml", f"{_MAIN}overlays/ddpm.yaml"],
        WHOLE,
        "AutoencoderTrainer",
    ),
    "inpainting": (["inpainting/configs/pipeline.yaml"], WHOLE | {"roi_labels": "spine"}, "DiffusionTrainer"),
    "translation": (
        ["translation/configs/pipeline.yaml", "translation/configs/overlays/controlnet.yaml"],
        WHOLE | {"num_samples": 1},
        "ControlNetTrainer",
    ),
    "lora": (
        [f"{_MAIN}pipeline.yaml", f"{_MAIN}overlays/concatenate.yaml", f"{_MAIN}overlays/lora.yaml"],
        WHOLE | {"base_model": None},
        "DiffusionTrainer",
    ),
    "code": ([f"{_MAIN}diffusion_autoencoder.yaml"], WHOLE, "DiffusionTrainer"),
    "tokens": (["autoregressive/configs/pipeline.yaml"], DATA | TOKENS | {"num_samples": 1}, "TokenTrainer"),
    "student": ([f"{_MAIN}distillation.yaml"], DATA | {"base_model": None}, "DistillationTrainer"),
    "mask_model": ([f"{_MAIN}mask_model.yaml"], UNET | {"base_model": None}, "DiffusionTrainer"),
}


def workflow(bundles, files, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = ConfigWorkflow([str(bundles / file) for file in files], logging_file=False, **settings)
    made.initialize()
    return made


def train(bundles, family, stored, output_dir, **more):
    files, settings, _ = FAMILIES[family]
    base = {"base_model": stored / "masks/whole"} if "base_model" in settings else {}
    workflow(bundles, files, output_dir=output_dir, **settings | base | more).run()


def generate(bundles, family, stored, output_dir, precision):
    run = stored / family / "whole"
    labels, images = (next(run.glob(f"phantoms/*/{kind}sTr/*000.nii.gz")) for kind in ("label", "image"))
    bundle, settings = {
        "covariates": ("latent_diffusion", {"masks": labels, "covariate_values": {"lesion_radius": 4}}),
        "inpainting": ("inpainting", {"scans": images, "label": labels}),
        "translation": ("translation", {"scans": images, "num_samples": 1}),
        "code": ("latent_diffusion", {"scans": images}),
        "tokens": ("autoregressive", {}),
        "mask_model": ("latent_diffusion", {"generate_masks": True, "mask_steps": 2}),
    }.get(family, ("latent_diffusion", {"masks": labels}))
    settings |= {"seed": 3, "precision": precision, "device": "cpu"} | ({} if family == "tokens" else {"num_steps": 3})
    workflow(bundles, [f"{bundle}/configs/generate.yaml"], model_dir=run, output_dir=output_dir, **settings).run()


def parameters(function):
    """The name, kind and default of each."""
    with suppress(TypeError, ValueError):
        return [
            [name, item.kind.name, "required" if item.default is item.empty else repr(item.default).split(" at 0x")[0]]
            for name, item in inspect.signature(function).parameters.items()
        ]


def names():
    """Every name without an underscore that a module defines or a package exports, with its parameters."""
    found = {}
    for listed in pkgutil.walk_packages(monai_gen.__path__, "monai_gen."):
        module = importlib.import_module(listed.name)
        source = Path(module.__file__).read_text()
        for name, value in vars(module).items():
            defined = any(f"\n{start}" in source for start in (f"def {name}(", f"class {name}", f"{name} = "))
            if name.startswith("_") or name == "logger" or not (defined or name in getattr(module, "__all__", ())):
                continue
            found[f"{listed.name}:{name}"] = parameters(value)
            ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("monai_gen")]
            for member in {key for base in ours for key in vars(base) if key == "__call__" or key[0] != "_"}:
                found[f"{listed.name}:{name}.{member}"] = parameters(getattr(value, member))
    return found


def config_keys(bundles, file):
    """Each key of a config once its includes are merged, and each argument of its components."""
    config = workflow(bundles, [file]).parser.get()
    arguments = [f"{key}::{name}" for key, value in config.items() if isinstance(value, dict) for name in value]
    return sorted({*config, *arguments} - {"include", "without", "_meta_::prepared"})


class Interrupt:
    def __init__(self, trainer):
        self.trainer = trainer

    def attach(self, engine):
        if type(engine).__name__ == self.trainer:
            engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: 1 / 0)


def main(stored):
    bundles = monai_gen.bundles_dir()
    files = [str(path.relative_to(bundles)) for path in bundles.glob("*/configs/**/*.*")]
    entries = [str(path.relative_to(bundles)) for path in bundles.glob("*/configs/*.yaml")]
    offered = {"package": monai_gen.__file__, "names": names(), "files": files}
    offered["keys"] = {file: config_keys(bundles, file) for file in entries}
    (stored / "offered.json").write_text(json.dumps(offered))
    for family, (_, _, trainer) in FAMILIES.items():
        train(bundles, family, stored, stored / family / "whole")
        with suppress(RuntimeError):
            train(bundles, family, stored, stored / family / "stopped", train_handlers=[Interrupt(trainer)])
        generate(bundles, family, stored, stored / family / "fp32", "fp32")
    generate(bundles, "masks", stored, stored / "masks/bf16", "bf16")
    workflow(bundles, [f"{_MAIN}exchange.yaml"], model_dir=stored / "masks/whole", weights_dir=stored / "arrays").run()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
