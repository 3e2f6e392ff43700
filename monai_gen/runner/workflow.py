"""Our configs in MONAI's bundle runner."""

import logging
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from monai.bundle import BundleWorkflow, ConfigParser, ConfigWorkflow
from monai.bundle.utils import DEFAULT_EXP_MGMT_SETTINGS
from monai.utils import ensure_tuple

from monai_gen import distributed
from monai_gen.device_memory import default_device_memory_gb, free_device_memory_gb
from monai_gen.devices import free_memory_gb, resolve_device, resolve_precision
from monai_gen.errors import collected, raise_problems
from monai_gen.internals import callers, mark_uninitialized
from monai_gen.runner import teaching as teaching  # Registers its stages.
from monai_gen.runner.earlier_runs import keep_earlier_presets
from monai_gen.runner.messages import install_messages, show_messages, unwrapped_errors
from monai_gen.runner.records import Record
from monai_gen.runner.resolution import Source, resolve
from monai_gen.runner.settings import SETTINGS


class Workflow(ConfigWorkflow):
    """A ``ConfigWorkflow`` whose parser holds ``resolve(config_file, override)``. Its errors are not wrapped.

    It takes the stock arguments, and overlays may be dictionaries. It applies no ``logging.conf`` unless it is named.
    """

    def __init__(
        self,
        config_file: Source | Sequence[Source],
        meta_file: str | None = None,
        logging_file: str | bool | None = None,
        init_id: str = "initialize",
        run_id: str = "run",
        final_id: str = "finalize",
        tracking: str | dict | None = None,
        workflow_type: str | None = "train",
        properties_path: Path | str | None = None,
        **override: Any,
    ) -> None:
        if _is_command_line():
            install_messages()
        files = [config_file] if isinstance(config_file, dict) else ensure_tuple(config_file)
        folder = next((Path(file).parent for file in files if not isinstance(file, dict)), Path())
        meta_file = meta_file or next(map(str, folder.glob("metadata.json")), None)
        # The stock constructor would apply `name::argument` before the includes.
        BundleWorkflow.__init__(
            self, workflow_type, properties_path, meta_file, str(logging_file) if logging_file else None
        )
        self.config_root_path, self.init_id, self.run_id, self.final_id = folder, init_id, run_id, final_id
        _reach_scripts(folder)
        config = resolve(files, override, flags=_typed_flags(), run_ids=(init_id, run_id, final_id))
        config["_meta_"] |= ConfigParser.load_config_files(meta_file or {})
        self.parser = ConfigParser(config)
        if tracking is not None:
            self.parser["save_execute_config"] = False
            named = DEFAULT_EXP_MGMT_SETTINGS.get(tracking) if isinstance(tracking, str) else None
            self.patch_bundle_tracking(self.parser, named or ConfigParser.load_config_files(tracking))
        mark_uninitialized(self)

    def initialize(self) -> Any:
        with unwrapped_errors():
            return super().initialize()

    def run(self) -> Any:
        with unwrapped_errors():
            return super().run()


def running_workflow() -> ConfigWorkflow:
    for workflow in callers(ConfigWorkflow):
        return workflow
    raise RuntimeError("This function must be called from a config that MONAI's bundle runner is running.")


def prepare() -> None:
    """Call it first in a config's ``initialize``. It resolves the running workflow's config, fits it to this machine
    and to what ``output_dir`` holds, and joins the other ranks."""
    (install_messages if _is_command_line() else show_messages)()
    workflow = running_workflow()
    parser, folder = workflow.parser, workflow.config_root_path
    root = _reach_scripts(folder)
    ids = (workflow.init_id, workflow.run_id, workflow.final_id)
    config = resolve(parser.get(), folder=folder, flags=_typed_flags(), run_ids=ids)
    if config.get("bundle_root", ".") == ".":
        config["bundle_root"] = str(root)
    require_files(config)
    parser.set(config)
    if "device" in config:
        output_dir = Path(parser.get_parsed_content("output_dir"))
        config["device"] = parser.get_parsed_content("device")
        _join_ranks(config)
        config |= distributed.on_main(lambda: keep_earlier_presets(config, output_dir))
        config |= distributed.on_main(lambda: _memory_limits(config, output_dir))
    parser.set(config)
    parser.parse(reset=True)


def require_files(config: dict[str, Any]) -> None:
    problems: list[str] = []
    for key in sorted(set(config) & set(SETTINGS)):
        with collected(problems):
            SETTINGS[key].require_file(config[key])
    raise_problems("Invalid settings:", problems)


def _reach_scripts(folder: Path) -> Path:
    """Put the bundle's folder on the path. MONAI does so only after the config's imports are first needed."""
    root = folder.parent if folder.name == "configs" else folder
    if str(root) not in sys.path:
        sys.path.insert(1, str(root))
    return root


def _is_command_line() -> bool:
    return sys.argv[0].endswith(str(Path("monai", "bundle", "__main__.py")))


def flag_texts(words: Sequence[str]) -> dict[str, str]:
    """Each flag's text as typed, since the command-line parser drops ``None`` and reads ``2024_01`` as a number."""
    flags = {}
    for word, following in pairwise([*words, "--"]):
        name, equals, text = word.partition("=")
        if word.startswith("--") and (equals or not following.startswith("--")):
            flags[name[2:].replace("-", "_")] = text if equals else following
    return flags


def _typed_flags() -> dict[str, str]:
    return flag_texts(sys.argv[1:]) if _is_command_line() else {}


def _join_ranks(config: dict[str, Any]) -> None:
    device = resolve_device(config["device"])
    config["device"], config["precision"] = str(device), resolve_precision(config["precision"], device)
    distributed.start(device)
    if not distributed.is_main():
        for name in ("monai_gen", "monai.bundle.scripts"):
            logging.getLogger(name).setLevel(logging.ERROR)


def _memory_limits(config: dict[str, Any], output_dir: Path) -> dict[str, float]:
    """For each that is unset, the limit that this run had before if that much is still free, or else the default."""
    device, recorded, host = torch.device(config["device"]), Record(output_dir, "config").read(), free_memory_gb()
    free_and_default = {"memory_limit_gb": (host, host / 2)}
    if device.type != "cpu":
        default = default_device_memory_gb(device)
        free_and_default["device_memory_gb"] = free_device_memory_gb(device) or default, default
    return {
        key: recorded[key] if isinstance(recorded.get(key), float) and recorded[key] <= free else default
        for key, (free, default) in free_and_default.items()
        if config.get(key, 0) is None
    }
