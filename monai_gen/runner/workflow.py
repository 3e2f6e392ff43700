"""The way from MONAI's bundle runner to a run."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.bundle import BundleWorkflow, ConfigParser, ConfigWorkflow
from monai.bundle.utils import DEFAULT_EXP_MGMT_SETTINGS
from monai.utils import ensure_tuple

from monai_gen.errors import UserError
from monai_gen.runner.flags import flag_texts, flag_value, is_command_line, typed_flags
from monai_gen.runner.listing import settings_text
from monai_gen.runner.merging import apply_overlay, read_config, shipped_configs
from monai_gen.runner.messages import install_messages, show_messages, unwrapped_errors
from monai_gen.runner.references import map_leaves, quoted
from monai_gen.runner.resolution import Source, require_files, resolve
from monai_gen.runner.run import Run
from monai_gen.runner.settings import SETTINGS, Setting
from monai_gen.utils.internals import callers, mark_uninitialized


class Workflow(ConfigWorkflow):
    """A ``ConfigWorkflow`` for Python. Overlays may be dictionaries, text stays text, and errors are not wrapped.

    It takes the stock arguments, and applies no ``logging.conf`` unless one is named. ``flags`` are overrides as
    they were typed: by default those of the command line, unless another config is running and they are its.

    Example::

        workflow = Workflow("bundles/latent_diffusion/configs/generate.yaml", model_dir="output", masks="masks")
        workflow.initialize()
        workflow.run()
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
        flags: Mapping[str, str] | None = None,
        **override: Any,
    ) -> None:
        if is_command_line():
            install_messages()
        files = [config_file] if isinstance(config_file, dict) else ensure_tuple(config_file)
        folder = next((Path(file).parent for file in files if not isinstance(file, dict)), Path())
        meta_file = meta_file or next(map(str, folder.glob("metadata.json")), None)
        BundleWorkflow.__init__(
            self, workflow_type, properties_path, meta_file, str(logging_file) if logging_file else None
        )
        self.config_root_path, self.init_id, self.run_id, self.final_id = folder, init_id, run_id, final_id
        sys.path.insert(1, str(_bundle_root(folder)))  # For the bundle's own scripts, which `imports` may name.
        if flags is None:
            flags = {} if list(callers(ConfigParser)) else typed_flags()
        override = {key: value for key, value in override.items() if not {key, f"+{key}"} & flags.keys()}
        config = resolve(files, override, flags=flags, run_ids=(init_id, run_id, final_id, "help"))
        config["_meta_"] |= ConfigParser.load_config_files(meta_file or {})
        self.parser = ConfigParser(config)
        if tracking is not None:
            self.parser["save_execute_config"] = False
            named = DEFAULT_EXP_MGMT_SETTINGS.get(tracking) if isinstance(tracking, str) else None
            self.patch_bundle_tracking(self.parser, named or ConfigParser.load_config_files(tracking))
        mark_uninitialized(self)

    def initialize(self) -> Any:
        # A property such as `dataset_dir` may have been set since.
        self.parser.set(resolve(self.parser.get(), run_ids=(self.init_id, self.run_id, self.final_id, "help")))
        with unwrapped_errors():
            return super().initialize()

    def run(self) -> Any:
        with unwrapped_errors():
            return super().run()


def current_run() -> Run:
    """The run of the config that MONAI is evaluating. That config and its parser are left as they are."""
    (install_messages if is_command_line() else show_messages)()
    running: list[Any] = list(callers((ConfigParser, ConfigWorkflow)))
    if not running:
        raise RuntimeError("This must be called from a config. From Python, use monai_gen.train or a Workflow.")
    workflow = next((item for item in running if isinstance(item, ConfigWorkflow)), None)
    config = map_leaves(getattr(workflow, "parser", running[0]).get())
    flags = {} if isinstance(workflow, Workflow) else _undo_parsing(config)
    ids = (workflow.init_id, workflow.run_id, workflow.final_id) if workflow else ()
    config = resolve(config, flags=flags, run_ids=(*ids, "help"))
    if config.get("help"):
        print(settings_text(config))
        raise SystemExit(0)
    if workflow and config.get("bundle_root", ".") == ".":
        config["bundle_root"] = quoted(str(_bundle_root(workflow.config_root_path)))
    require_files(config)
    return Run(config, given=_changed_settings(config)).on_this_machine()


def build(name: str) -> Any:
    """The ``run`` of a config without stages: check its settings, and build the component that does its work.

    Example::

        run: [$monai_gen.runner.build('exported')]
    """
    return current_run().value(name)


def _undo_parsing(config: dict[str, Any]) -> dict[str, str]:
    """Restore what the stock runner has changed before any of our code ran. Returns the flags to apply again."""
    for key in (key for key in config.keys() & SETTINGS.keys() if SETTINGS[key].text):
        config[key] = map_leaves(config[key], _with_hashes)
    flags = typed_flags()
    if added := [key[1:] for key in flags if key.startswith("+")]:
        # It has taken `--+stages` for `--stages`.
        typed, before = flag_texts(sys.argv[1:]), dict[str, Any]()
        if "config_file" not in typed or "args_file" in typed:
            raise UserError(
                f"--+{added[0]} needs --config_file, and no --args_file. Or give the list whole, without +."
            )
        files = flag_value(typed["config_file"])
        for file in files.split(",") if isinstance(files, str) and not Path(files).is_file() else ensure_tuple(files):
            apply_overlay(before, read_config(Path(file)))
        apply_overlay(config, {key: ConfigParser(before).get(key) for key in added})
    return flags


def _with_hashes(text: Any) -> Any:
    """MONAI rewrites every ``#`` as ``::``, also in text that is no reference."""
    return text.replace("::", "#") if isinstance(text, str) and not text.startswith("@") else text


def _bundle_root(folder: Path) -> Path:
    return folder.parent if folder.name == "configs" else folder


def _changed_settings(config: dict[str, Any]) -> set[str]:
    """Those with a value that no shipped config has. MONAI has merged the overlays, so only the value can tell."""

    def is_shipped(setting: Setting) -> bool:
        values = [setting.default, *(other[setting.name] for other in shipped_configs() if setting.name in other)]
        return config[setting.name] in values or str(config[setting.name]) in values

    return {key for key in config.keys() & SETTINGS.keys() if not is_shipped(SETTINGS[key])}
