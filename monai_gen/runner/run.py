"""A run: one resolved config, and the few objects that all of its stages share."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monai.bundle import ComponentLocator, ConfigParser

from monai_gen import distributed
from monai_gen.runner.messages import quiet
from monai_gen.runner.records import Record
from monai_gen.runner.references import dependencies, is_import, map_leaves, strings, without_handlers
from monai_gen.runner.resolution import evaluated_settings
from monai_gen.runner.stages import STAGES, Stage
from monai_gen.utils.device_memory import default_device_memory_gb, free_device_memory_gb
from monai_gen.utils.devices import choose_device, free_memory_gb, resolve_device
from monai_gen.utils.files import partial_prefix

_LOCATOR = ComponentLocator()  # It indexes all of MONAI on first use, which each new parser would do again.


def new_parser(config: Mapping[str, Any]) -> ConfigParser:
    """A parser on a copy of the config, since parsing rewrites what it is given."""
    parser = ConfigParser(map_leaves(dict(config)))
    parser.locator = _LOCATOR
    return parser


@dataclass(frozen=True)
class Run:
    """Gives each stage a fresh parser, so that it reads what earlier stages wrote and holds none of their networks.

    Args:
        shared: objects that are built once, and take the place of their definitions in every parser.
        given: the settings that the user has changed.
    """

    config: Mapping[str, Any]
    shared: Mapping[str, Any] = field(default_factory=dict)
    given: Collection[str] = ()
    started: float = field(default_factory=time.monotonic)

    def parser(self, **replaced: Any) -> ConfigParser:
        return new_parser({**self.config, **self.shared, **replaced})

    def _parser_for(self, *names: str) -> ConfigParser:
        """One with only what these need, since MONAI goes through a whole config for each item that it resolves."""
        config = {**self.config, **self.shared}
        imports = [key for key, value in config.items() if any(map(is_import, strings(value)))]
        needed = set(dependencies(config, [*imports, *names]))
        return new_parser({key: value for key, value in config.items() if key in needed})

    def value(self, name: str) -> Any:
        """A setting, a component or a value of the recipe. None if the config has none of that name."""
        if name in self.shared or name not in self.config:
            return self.shared.get(name, getattr(self.shared.get("recipe"), name, None))
        value = self.config[name]
        is_plain = not isinstance(value, dict) and not any(text.startswith(("$", "@", "%")) for text in strings(value))
        return value if is_plain else self._parser_for(name).get_parsed_content(name)

    @property
    def output_dir(self) -> Path:
        return Path(self.value("output_dir"))

    def changed(self, **replaced: Any) -> "Run":
        return replace(self, config={**self.config, **replaced})

    def sharing(self, *names: str, **objects: Any) -> "Run":
        """The run with these objects, and with the components of these names built."""
        parser = self._parser_for(*names)
        built = {name: parser.get_parsed_content(name) for name in names if name in self.config}
        return replace(self, shared={**self.shared, **built, **objects})

    def on_this_machine(self) -> "Run":
        """Join the other ranks, and settle the device, precision, memory limits and settings that are expressions."""
        if "device" not in self.config:
            return self.evaluated()
        device, precision = choose_device(self.value("device"), self.value("precision") or "auto")
        distributed.start(device)
        if not distributed.is_main():
            for name in ("monai_gen", "monai.bundle.scripts"):
                logging.getLogger(name).setLevel(logging.ERROR)
        run = self.changed(device=str(device), precision=precision).evaluated()
        return run.changed(**distributed.on_main(lambda: _memory_limits(run)))

    def evaluated(self) -> "Run":
        """The run with the first rank's value for each setting that is an expression."""
        evaluate = self.parser().get_parsed_content
        return self.changed(**distributed.on_main(lambda: evaluated_settings(self.config, evaluate)))

    @contextmanager
    def in_scratch(self, stages: Sequence[Stage], **replaced: Any) -> Iterator["Run"]:
        """A quiet copy of the run in a temporary folder, without any handler, for trying and timing its stages."""
        # These are fitted to all the cases and read no network, so the real ones serve.
        used = dependencies(self.config, [stage.engine for stage in stages])
        fitted = ("sentence_encoder", "field_conditioners", "mask_survey", "lesion_profile")
        real = self.sharing(*(key for key in fitted if key in used))
        engines = {stage.engine: without_handlers(self.config[stage.engine]) for stage in stages}
        with TemporaryDirectory(prefix=partial_prefix(), dir=self.output_dir) as folder, quiet():
            config = {**self.config, **engines, "output_dir": Path(folder), "withhold_copies": False, **replaced}
            yield Run(config, {name: item for name, item in real.shared.items() if name != "model"})


def _memory_limits(run: Run) -> dict[str, float]:
    """For each that is unset, the limit that this run had before if that much is still free, or else the default."""
    device, host = resolve_device(run.config["device"]), free_memory_gb()
    free_and_default = {"memory_limit_gb": (host, host / 2)}
    if device.type != "cpu":
        default = default_device_memory_gb(device)
        free_and_default["device_memory_gb"] = free_device_memory_gb(device) or default, default
    unset = {key: limits for key, limits in free_and_default.items() if run.config.get(key, 0) is None}
    records = [Record(run.output_dir, name).read() for name in STAGES] if unset else []
    before = {key: value for record in records for key, value in record.get("settings", {}).items()}
    return {
        key: before[key] if isinstance(before.get(key), float) and before[key] <= free else default
        for key, (free, default) in unset.items()
    }
