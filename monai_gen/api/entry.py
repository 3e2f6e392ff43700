"""The two ways to a model."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_gen import bundles_dir, distributed
from monai_gen.api.model import Model
from monai_gen.errors import UserError, suggestion
from monai_gen.runner.merging import config_file, overlay_file
from monai_gen.runner.messages import show_messages
from monai_gen.runner.workflow import Workflow
from monai_gen.sharing.hub import download_model
from monai_gen.sharing.inference import generation_config
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi.variants import VARIANTS

Overlay = str | os.PathLike | Mapping[str, Any]

_FOR_GENERATION = ("device", "text_encoder", "scratch_dir")


def load(
    source: str | os.PathLike,
    *,
    overlays: Overlay | Sequence[Overlay] = (),
    revision: str | None = None,
    **settings: Any,
) -> Model:
    """Open a model.

    Args:
        source: a model folder, a run's ``output_dir`` or a packaged bundle; a MAISI variant such as ``rflow-ct``,
            which is imported to ``models/VARIANT`` once; or a Hugging Face name, ``OWNER/NAME``.
        overlays: over its ``generate.yaml``, as files or dictionaries.
        revision: of a Hugging Face model.
        settings: of ``generate.yaml``, such as ``device`` and ``precision``, for every sample.

    Example::

        model = monai_gen.load("output", device="cpu")
        model.generate("mask.nii.gz").save("samples")
    """
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"load takes a folder or a name, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    if source in VARIANTS and not path.exists():
        config = bundles_dir() / "maisi/configs/generate.yaml"
        settings = {"variant": source, "model_dir": Path("models", source).absolute(), **settings}
        settings |= {"revision": revision} if revision else {}
    else:
        is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.exists()
        folder = download_model(str(source), revision=revision) if is_name else _local(path)
        config, settings = generation_config(folder.manifest), {**settings, "model_dir": folder.path.absolute()}
    return Model([config, *_overlays(overlays, config)], settings)


def _local(path: Path) -> ModelFolder:
    if not path.exists() and (nearest := suggestion(path.name, VARIANTS)):
        raise UserError(f"{path} is no folder and no MAISI variant.{nearest}")
    return ModelFolder.open(path)


def train(
    config: str | os.PathLike = "latent_diffusion", *, overlays: Overlay | Sequence[Overlay] = (), **settings: Any
) -> Model:
    """Run a pipeline as the command line does, and open its model. The same call continues a run that was stopped.

    Args:
        config: a bundle, for its ``pipeline.yaml``: ``latent_diffusion``, ``inpainting``, ``translation`` or
            ``autoregressive``. Or a config of the first, such as ``mask_model``; or a file.
        overlays: names of shipped ones, such as ``text``; files; or dictionaries.
        settings: the config's, such as ``data``, ``preset`` and ``output_dir``. Handlers may be objects.

    Example::

        model = monai_gen.train(data="my_scans", preset="small", output_dir="output")
    """
    file = config_file(config)
    show_messages()
    workflow = Workflow([file, *_overlays(overlays, file)], **settings)
    if "data_list" not in workflow.parser or "stages" not in workflow.parser:
        raise UserError(f"{file} trains nothing. Run it with monai_gen.runner.Workflow.")
    try:
        workflow.initialize()
        workflow.run()
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None  # In a notebook, an interrupt must not end the kernel.
        raise
    distributed.barrier()
    kept = {key: value for key, value in settings.items() if key in (*_FOR_GENERATION, "precision")}
    return load(Path(workflow.parser.get_parsed_content("output_dir")) / "model", **kept)


def _overlays(given: Overlay | Sequence[Overlay], config: Path) -> list[Any]:
    items = [given] if isinstance(given, str | os.PathLike | Mapping) else given
    return [dict(item) if isinstance(item, Mapping) else overlay_file(item, config).absolute() for item in items]
