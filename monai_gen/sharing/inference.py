"""A packaged bundle's ``inference.json``, and the one class of this package that it names.

The file is stored data, and must run with later releases. So it holds a few settings and nothing from the manifest,
and the installed ``generate.yaml`` does the work.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS

from monai_gen import bundles_dir
from monai_gen.errors import UserError
from monai_gen.exchange.networks import Networks
from monai_gen.runner.flags import is_command_line, typed_flags
from monai_gen.runner.messages import install_messages
from monai_gen.runner.workflow import Workflow
from monai_gen.utils.internals import callers
from monai_gen.weights import ModelFolder
from monai_gen.weights.manifest import Manifest

# Null leaves a setting at the default of generate.yaml, whose other settings work as flags too.
INFERENCE_CONFIG: dict[str, Any] = {
    "bundle_root": ".",
    "output_dir": "samples",
    "masks": None,
    "scans": None,
    "num_samples": None,
    "num_steps": None,
    "seed": None,
    "device": "auto",
    "precision": None,
    "guidance": {},  # MONAI applies --guidance::NAME before any of our code runs, so the table must be here.
    "dataset_dir": None,
    "save_execute_config": False,  # With --tracking, MONAI would take output_dir for an expression.
    "evaluator": {"_target_": "monai_gen.sharing.PackagedModel", "bundle_root": "@bundle_root"},
    "network_def": "$@evaluator.networks()",
    "dataset": "$@evaluator.workflow.dataset",
    "inferer": "$@evaluator.workflow.inferer",
    "run": ["$@evaluator.run()"],
}
_NOT_SETTINGS = {"_meta_", "bundle_root", "evaluator", "run"}
_PATHS = {"output_dir", "masks", "scans", "dataset_dir"}
_TRACKING_KEYS = set(cast(dict, DEFAULT_MLFLOW_SETTINGS["configs"])) - {"output_dir"}


def generation_config(manifest: Manifest) -> Path:
    """The shipped ``generate.yaml`` for this kind of model."""
    by_task = {"inpainting": "inpainting", "translation": "translation", "restoration": "translation"}
    bundle = "autoregressive" if "transformer" in manifest.networks else by_task.get(manifest.scan_task or "")
    return bundles_dir() / (bundle or "latent_diffusion") / "configs" / "generate.yaml"


def _with_hashes(path: Any) -> Any:
    """MONAI rewrites every ``#`` in a config's text as ``::``."""
    return path.replace("::", "#") if isinstance(path, str) else path


class PackagedModel:
    """The ``evaluator`` of a packaged bundle. It runs ``generate.yaml`` with all that was set in the bundle's config.

    Args:
        bundle_root: the bundle's folder. ``.`` stands for the one whose config is running.
        val_handlers: handlers for the engine that generates, such as those that ``--tracking`` adds.

    Example::

        # In inference.json:
        {"evaluator": {"_target_": "monai_gen.sharing.PackagedModel"}, "run": ["$@evaluator.run()"]}
    """

    def __init__(self, bundle_root: Path | str = ".", val_handlers: Sequence[Any] = ()) -> None:
        if is_command_line():
            install_messages()
        running, parser = next(callers(ConfigWorkflow), None), next(callers(ConfigParser), None)
        if parser is None:
            raise UserError("A PackagedModel is declared in a bundle's config. From Python, use monai_gen.load.")
        if running is not None and Path(bundle_root) == Path():
            bundle_root = running.config_root_path.absolute().parent
        self.model = ModelFolder.open(Path(_with_hashes(bundle_root)).absolute())
        tracking = _TRACKING_KEYS if val_handlers else set()
        self.settings = {
            key: _with_hashes(value) if key in _PATHS else value
            for key, value in parser.get().items()
            if key not in _NOT_SETTINGS | tracking and (key not in INFERENCE_CONFIG or value != INFERENCE_CONFIG[key])
        }
        scales = self.settings.pop("guidance", {})
        self.settings |= {f"guidance::{name}": scale for name, scale in scales.items()}
        self.settings |= {"generate_handlers": list(val_handlers)} if val_handlers else {}

    def networks(self) -> Networks:
        """All the networks as one module, which is the bundle's ``network_def``."""
        return Networks.of(self.model)

    @cached_property
    def workflow(self) -> Workflow:
        """The run of ``generate.yaml``, which has the bundle's ``dataset`` and ``inferer``."""
        settings = {"model_dir": self.model.path, **self.settings}
        config = generation_config(self.model.manifest)
        workflow = Workflow([config], workflow_type="inference", flags=typed_flags(), **settings)
        workflow.initialize()
        return workflow

    def run(self) -> None:
        self.workflow.run()
        self.workflow.finalize()
