"""The two reference pages, from the settings' records and from docstrings."""

import importlib
import inspect
import re
import textwrap
from itertools import groupby
from typing import Any

import monai_gen
from monai_gen.runner.listing import shown
from monai_gen.runner.recipe import PRESETS, RECIPE_VALUES, preset_values
from monai_gen.runner.settings import SETTINGS, Setting
from monai_gen.runner.stages import STAGES

_MADE = "<!-- Made by scripts/refresh.py. Edit {source}. -->\n"
_SETTINGS_HEAD = """# Settings

A setting is a top-level key of a config. It is also a flag, as in `--max_steps 500`, and a keyword in Python. Lists
take commas, a size may be one number for all three axes, and `null` unsets. An unknown flag or a wrong type stops the
run before any scan is read.

`monai-gen settings CONFIG` lists the settings of one config with that config's defaults, which may differ from those
here. The last column says what a new value means for a stage that [has results](long_runs.md#changing-something).
"""
_RECIPE_HEAD = """
## The recipe

The recipe holds a run's sizes, steps and rates. The table has each preset's values for 3D scans of up to 64³ voxels,
before they are fitted to the scans. A few differ for larger scans, for 2D and for other kinds of model, so read the
recipe that `check.yaml` prints for your data. To fix a value, give it as you would a setting: `--diffusion_steps 5000`.

"""
_PACKAGES = ("engines", "handlers", "networks", "inferers", "inferers.streaming", "data", "losses", "metrics")
_PACKAGES += ("generation", "evaluation", "segmentation", "weights", "exchange", "sharing", "runner")


def _code(value: Any) -> str:
    return f"`{shown(value)}`" if shown(value) else ""


def documented_settings() -> list[Setting]:
    """The shipped ones, with one ``STAGE_handlers`` and one ``STAGE_loss_terms`` for all trainers."""
    settings = [setting for setting in SETTINGS.values() if setting.section and "default" in setting.model_fields_set]
    of_a_stage = [setting for setting in settings if setting.name.rpartition("_handlers")[0] in STAGES]
    of_a_stage = [setting for setting in of_a_stage if setting.name != "generate_handlers"]
    of_a_stage += [setting for setting in settings if setting.name.endswith("_loss_terms")]
    shared = [
        setting.model_copy(
            update={key: getattr(setting, key).replace("diffusion", "STAGE") for key in ("name", "help")}
        )
        for setting in of_a_stage
        if setting.name.startswith("diffusion")
    ]
    return [setting for setting in settings if setting not in of_a_stage] + shared


def settings_page() -> str:
    page = _MADE.format(source="monai_gen/runner/catalog.py and recipe.py") + _SETTINGS_HEAD
    for title, settings in groupby(documented_settings(), lambda setting: setting.section):
        page += f"\n## {title}\n\n| Setting | Default | Meaning | A change is |\n|---|---|---|---|\n"
        page += "".join(f"| `{x.name}` | {_code(x.default)} | {x.help} | {x.change} |\n" for x in settings)
    columns = [preset_values(preset, "latent_diffusion") for preset in PRESETS]
    page += _RECIPE_HEAD + f"| Value | {' | '.join(PRESETS)} | Meaning |\n|---|---|---|---|---|---|\n"
    for name, value in RECIPE_VALUES.items():
        page += f"| `{name}` | {' | '.join(shown(column[name]) for column in columns)} | {value.help} |\n"
    page += "\n## Stages\n\nThey run in this order.\n\n| Stage | Its engine's key | What it does |\n|---|---|---|\n"
    return page + "".join(f"| `{stage.name}` | `{stage.engine}` | {stage.help} |\n" for stage in STAGES.values())


def _signature(item: Any) -> str:
    signature = inspect.signature(item)
    bare = [
        part.replace(annotation=part.empty)
        for name, part in signature.parameters.items()
        if name not in ("self", "cls")
    ]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<function (\w+) at \w+>", r"\1", re.sub(r"=(<factory>|\w+\(\w+=.*?\))", "=...", text))


def _text(item: Any) -> str:
    """A docstring as Markdown, with each of its Args as an item."""
    text = inspect.cleandoc(vars(item).get("__doc__") or "" if inspect.isclass(item) else item.__doc__ or "")
    if text.startswith(f"{item.__name__}("):
        return ""  # A dataclass's own.
    text, _, example = text.replace("``", "`").partition("Example::")
    text = re.sub(r"^(Args|Attributes):\n", "", re.sub(r"\n {8}", " ", text), flags=re.M)
    text = re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", text, flags=re.M)
    return text + (f"```\n{textwrap.dedent(example).strip()}\n```" if example else "")


def _entry(name: str, item: Any, *, methods: bool) -> str:
    if not (inspect.isclass(item) or inspect.isfunction(item)):
        return ""
    call = "" if inspect.isclass(item) and issubclass(item, Exception) else f"`{name}{_signature(item)}`\n\n"
    text = f"\n### {name}\n\n{call}{_text(item)}".rstrip() + "\n"
    for key, member in vars(item).items() if methods and inspect.isclass(item) else ():
        member = member.__func__ if isinstance(member, classmethod) and key.startswith("from_") else member
        if inspect.isfunction(member) and member.__doc__ and not key.startswith("_"):
            text += f"\n**`.{key}{_signature(member)}`** {_text(member)}\n"
    return text


def public_names() -> dict[str, dict[str, Any]]:
    """Every public class and function, by package."""
    packages = [monai_gen, *(importlib.import_module(f"monai_gen.{name}") for name in _PACKAGES)]
    return {package.__name__: {name: getattr(package, name) for name in package.__all__} for package in packages}


def api_page() -> str:
    page = _MADE.format(source="the docstrings") + "# API reference\n\nThese are all the public names. "
    page += "Any other may change in a later version.\n\n| Package | Names |\n|---|---|\n"
    for package, items in public_names().items():
        page += f"| `{package}` | {', '.join(f'[`{name}`](#{name.lower()})' for name in items)} |\n"
    for package, items in public_names().items():
        page += f"\n## {package}\n\n{importlib.import_module(package).__doc__}\n".replace("``", "`")
        page += "".join(_entry(name, item, methods=True) for name, item in items.items())
    return page
