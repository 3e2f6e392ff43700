"""Which contrasts a translation model reads and writes, and how they are found by name."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, model_validator

from monai_gen.data.intensity import Channel
from monai_gen.data.io.columns import known_modality
from monai_gen.data.io.contrast_sets import contrast_key
from monai_gen.errors import UserError, brief, suggestion

Names = Sequence[int | str] | None


class ContrastRoles(BaseModel):
    """All the contrasts of a model's data in their order, and by name those that it can read and can write."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    channels: tuple[Channel, ...]
    sources: tuple[str, ...]
    targets: tuple[str, ...]

    @model_validator(mode="after")
    def _names_its_channels(self) -> "ContrastRoles":
        if not (self.sources and self.targets and {*self.sources, *self.targets} <= set(self.names)):
            raise ValueError("sources and targets must each name some of the channels")
        return self

    @property
    def names(self) -> list[str]:
        return [channel.name for channel in self.channels]

    def channel(self, name: str) -> Channel:
        return self.channels[self.names.index(name)]

    def one_hot(self, target: str) -> list[float]:
        return [float(name == target) for name in self.targets]


def find_contrast(name: str, channels: Sequence[Channel]) -> Channel | None:
    """The channel of this name in any spelling, or else the only one of this modality."""
    named = [own for own in channels if contrast_key(own.name) == contrast_key(name)]
    found = named or [own for own in channels if own.modality == known_modality(name)]
    return found[0] if len(found) == 1 else None


def chosen_contrasts(choice: Names, channels: Sequence[Channel], setting: str) -> list[str]:
    """The channels' own names for a setting's, which may also count them from 0."""
    names, chosen = [channel.name for channel in channels], []
    for item in map(str, choice or ()):
        by_place = channels[int(item)] if item.isdecimal() and int(item) < len(channels) else None
        if (found := find_contrast(item, channels) or by_place) is None:
            raise UserError(f"{setting} has '{item}'.{suggestion(item, names)} The contrasts are: {brief(names)}.")
        chosen.append(found.name)
    return list(dict.fromkeys(chosen))
