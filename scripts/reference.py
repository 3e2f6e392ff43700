"""The two reference pages, from the settings' records and from docstrings."""

import importlib
import inspect
import re
from collections import defaultdict
from typing import Any

import yaml

import monai_gen
from monai_gen.runner.includes import included, layered, read_config
from monai_gen.runner.settings import SETTINGS, Setting
from monai_gen.runner.stages import STAGES

_MADE = "<!-- Made by scripts/refresh.py. Edit {source}. -->\n"
_SETTINGS_HEAD = """# Settings

Each setting is a top-level key of a config, and so also a flag, `--max_steps 500`, and a keyword in
[Python](notebook.md). Lists take commas, a size may be one number for all three axes, and `null` unsets. An unknown
flag or a wrong type stops the run before anything loads.

The default is that of the first of `pipeline.yaml`, `generate.yaml` and `evaluate.yaml` to have the setting; other
configs have their own at their top. *preset* is in
[`presets.yaml`](../bundles/latent_diffusion/configs/shared/presets.yaml), or under `presets` in the config that you
run. The last column says what another value means for a stage that
[already has results](long_runs.md#changing-something).
"""
_PACKAGES = ("engines", "handlers", "networks", "diffusion", "inferers", "generation", "data", "losses", "metrics")
_PACKAGES += ("weights", "recipes", "segmentation", "evaluation", "exchange", "sharing", "runner", "planning")
_PACKAGES += ("few_labels", "nnunet")


def _defaults() -> dict[str, Any]:
    main = monai_gen.bundles_dir() / "latent_diffusion/configs"
    first = [main / f"{name}.yaml" for name in ("pipeline", "generate", "evaluate")]
    values: dict[str, Any] = {}
    for path in (*first, *sorted(monai_gen.bundles_dir().glob("*/configs/*.yaml"))):
        content = read_config(path)
        own = layered(included(content, path.parent), content)
        values = {key: value for key, value in own.items() if not str(value).startswith(("$", "@"))} | values
    return values


def _shown(value: Any) -> str:
    if value in (None, [], {}):
        return ""
    return "preset" if value == "<preset>" else f"`{yaml.safe_dump([value], default_flow_style=True, width=200)[1:-2]}`"


def settings_page() -> str:
    defaults, sections = _defaults(), defaultdict(dict)
    trainers = [name for name, stage in STAGES.items() if stage.trains]

    def row(name: str, setting: Setting) -> str:
        return f"| `{name}` | {_shown(defaults.get(setting.name))} | {setting.help} | {setting.change} |\n"

    for setting in sorted(SETTINGS.values(), key=lambda setting: setting.section == "Each trainer"):
        shared = setting.section == "Each trainer"
        name = f"STAGE_{setting.name.partition('_')[2]}" if shared else setting.name
        if setting.name in defaults or not shared and setting.section:
            sections[setting.section].setdefault(name, row(name, setting))
    page = _MADE.format(source="monai_gen/runner/catalog.py") + _SETTINGS_HEAD
    for title, rows in sections.items():
        note = f"`STAGE` is one of {', '.join(f'`{name}`' for name in trainers)}.\n\n" * (title == "Each trainer")
        page += f"\n## {title}\n\n{note}| Setting | Default | Meaning | A change is |\n|---|---|---|---|\n"
        page += "".join(rows.values())
    page += "\n## Stages\n\nThey run in this order.\n\n| Stage | Its engine's key | What it does |\n|---|---|---|\n"
    return page + "".join(f"| `{stage.name}` | `{stage.engine}` | {stage.help} |\n" for stage in STAGES.values())


def _signature(item: Any) -> str:
    signature = inspect.signature(item)
    bare = [part.replace(annotation=part.empty) for name, part in signature.parameters.items() if name != "self"]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<function (\w+) at \w+>", r"\1", re.sub(r"=(<factory>|\w+\(\w+=.*?\))", "=...", text))


def _text(item: Any) -> str:
    """A docstring as Markdown, with each of its Args as an item."""
    text = inspect.cleandoc(vars(item).get("__doc__") or "" if inspect.isclass(item) else item.__doc__ or "")
    if text.startswith(f"{item.__name__}("):
        return ""  # A dataclass's own.
    text = re.sub(r"\n {8}", " ", text.replace("``", "`"))
    return re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", re.sub(r"^(Args|Attributes):\n", "", text, flags=re.M), flags=re.M)


def _entry(name: str, item: Any, *, methods: bool) -> str:
    if not (inspect.isclass(item) or inspect.isfunction(item)):
        return ""
    call = "" if inspect.isclass(item) and issubclass(item, Exception) else f"`{name}{_signature(item)}`\n\n"
    text = f"\n### {name}\n\n{call}{_text(item)}".rstrip() + "\n"
    for key, member in vars(item).items() if methods and inspect.isclass(item) else ():
        if inspect.isfunction(member) and member.__doc__ and not key.startswith("_"):
            text += f"\n**`.{key}{_signature(member)}`** {_text(member)}\n"
    return text


def api_page() -> str:
    page = _MADE.format(source="the docstrings") + "# API reference\n\n## monai_gen\n"
    page += "".join(_entry(name, getattr(monai_gen, name), methods=True) for name in monai_gen.__all__)
    for package in (importlib.import_module(f"monai_gen.{name}") for name in _PACKAGES):
        page += f"\n## {package.__name__}\n\n{package.__doc__}\n"
        own = {name: vars(package)[name] for name in sorted(package.__all__) if name in vars(package)}
        page += "".join(
            _entry(name, item, methods=True) for name, item in own.items() if getattr(item, "__name__", name) == name
        )
    return page
