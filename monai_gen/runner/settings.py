"""Settings: the flat keys of a config, each with its type, its help, and what a change means for a run."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from monai_gen.errors import UserError
from monai_gen.moved import moved_names


class Setting(BaseModel):
    """A top-level key of a config, and so a flag.

    Args:
        type: anything that pydantic validates.
        change: what another value means for a stage that is built from it and has results. ``refused`` stops the
            run, ``noted`` continues with a warning, and ``free`` continues.
        default: for a config that refers to the setting without declaring it.
        text: a flag's value is kept as it was typed, and not read as a number or a list.
        literal: from a flag or from Python, ``$``, ``@`` and ``#`` in it are only characters.
        must_exist: it names a file or folder that is read.
        component: it may also be a component or an object.
        section: its heading in the docs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    type: Any
    help: str
    change: Literal["refused", "noted", "free"] = "refused"
    default: Any = None
    text: bool = False
    literal: bool = False
    must_exist: bool = False
    component: bool = False
    section: str = ""

    @cached_property
    def _adapter(self) -> TypeAdapter:
        return TypeAdapter(self.type)

    def read(self, value: Any, *, literal: bool = False) -> Any:
        """The value in its type. Unless it is ``literal``, a reference or an expression is left to MONAI."""
        if isinstance(value, str):
            if value.startswith(("$", "@", "%")) and not literal:
                return value
            is_word = (
                literal and value and self.takes(value) and not self.takes(Path(value))
            )  # A report may say "none".
            value = None if value.lower() in ("null", "none", "") and not is_word else value
        if self.component and (callable(value) or isinstance(value, dict)):
            return value
        converted = self._validated(value)
        if isinstance(value, bool) and not isinstance(converted, bool):
            raise UserError(f"{self.name} needs a value, not true or false.")
        if isinstance(converted, Path):
            # MONAI has rewritten '#' in every string that it parsed.
            return Path(value.replace("::", "#") if isinstance(value, str) and not literal else converted).expanduser()
        return converted

    def takes(self, value: Any) -> bool:
        try:
            self._validated(value)
        except UserError:
            return False
        return True

    def _validated(self, value: Any) -> Any:
        reasons = []
        for candidate in (None, list[Any]()) if value is None else (value,):
            try:
                return self._adapter.validate_python(candidate)
            except ValidationError as error:
                reasons.append(error.errors()[0]["msg"].removeprefix("Value error, ").rstrip("."))
        raise UserError(f"{self.name} is {value!r}. {reasons[0]}.")

    def require_file(self, value: Any) -> None:
        if self.must_exist and isinstance(value, Path) and not value.exists():
            raise UserError(f"{self.name} is {value}, which does not exist.")


SETTINGS: dict[str, Setting] = {}
SETTING_TYPES: dict[str, Any] = {}


def register_setting(setting: Setting) -> Setting:
    """Have every config that uses this key convert, check and record it."""
    SETTINGS[setting.name], SETTING_TYPES[setting.name] = setting, setting.type
    return setting


def read_setting(name: str, value: Any, typed: str | None = None) -> Any:
    """Convert and check one setting. ``typed`` is the flag's own text, if it came from the command line."""
    setting = SETTINGS[name]
    converted = setting.read(typed if typed == "None" or (typed is not None and setting.text) else value)
    setting.require_file(converted)
    return converted


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [word.strip(" '\"") for word in value.strip("[]()").split(",") if word.strip()]
    return value if isinstance(value, list | tuple | dict) else [value]


def _as_triple(value: Any) -> Any:
    value = _as_list(value)
    return list(value) * 3 if len(value) == 1 else value


def _ordered(pair: list[float]) -> list[float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower value should come first")
    return pair


def list_of(item: Any, least: int = 0, most: int | None = None) -> Any:
    """The type of a list that may also be given as one value, or with commas."""
    return Annotated[list[item], BeforeValidator(_as_list), Field(min_length=least, max_length=most)]


def triple_of(item: Any) -> Any:
    """The type of a value for each axis, or of one for all three."""
    return Annotated[list[item], BeforeValidator(_as_triple), Field(min_length=3, max_length=3)]


def patch_size_of(item: Any) -> Any:
    """As ``triple_of``, or two values for 2D, which passes over a third."""
    return Annotated[list[item], BeforeValidator(_as_triple), Field(min_length=2, max_length=3)]


def range_of(item: Any) -> Any:
    return Annotated[list_of(item, 2, 2), AfterValidator(_ordered)]


__getattr__ = moved_names(__name__)
