"""Settings: the flat keys of a config, each with its type, its help, and what a change means for a run."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from monai_gen.errors import UserError

Change = Literal["refused", "noted", "free"]


class Setting(BaseModel):
    """A top-level key of a config, and so a flag.

    Args:
        type: anything that pydantic validates.
        help: one sentence that stands alone.
        change: what another value means for a stage that is built from it and has results. ``refused`` stops the
            run, ``noted`` continues with a warning, and ``free`` continues.
        default: for a config that refers to the setting without declaring it.
        text: from a flag or from Python, the value is only text. It is never read as a number or evaluated.
        must_exist: it names a file or folder that is read.
        component: it may also be a component or an object.
        section: its heading in the configs and the docs.

    Example::

        Setting(name="site_channels", type=int, default=2, help="Length of a site's vector.")
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    type: Any
    help: str
    change: Change = "refused"
    default: Any = None
    text: bool = False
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
            # A radiology report may say "none", but no path or list does.
            is_word = literal and value and self.takes(value) and isinstance(self._validated(value), str)
            value = None if value.lower() in ("null", "none", "") and not is_word else value
        if self.component and (callable(value) or isinstance(value, dict)):
            return value
        converted = self._validated(value)
        if isinstance(value, bool) and not isinstance(converted, bool):
            raise UserError(f"{self.name} needs a value, not true or false.")
        return converted.expanduser() if isinstance(converted, Path) else converted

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


SETTINGS: dict[str, Setting] = {}


def register_setting(setting: Setting) -> Setting:
    """Have every config that uses this key convert, check and record it.

    Example::

        register_setting(Setting(name="site_channels", type=int, default=2, help="Length of a site's vector."))
    """
    SETTINGS[setting.name] = setting
    return setting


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


def size_of(item: Any, least: int = 3) -> Any:
    """The type of a value for each axis, or of one for all three. With ``least`` 2, a 2D size needs no third."""
    return Annotated[list[item], BeforeValidator(_as_triple), Field(min_length=least, max_length=3)]


def range_of(item: Any) -> Any:
    return Annotated[list_of(item, 2, 2), AfterValidator(_ordered)]
