"""Which channel of one set of scans is which of another, and how each is named in the report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from monai_gen.data.cases import Case
from monai_gen.data.intensity import Channel
from monai_gen.data.io.formats import read_volume
from monai_gen.errors import UserError


@dataclass(frozen=True)
class Contrast:
    """Channel number ``index`` of those that are measured. Keys and titles name it unless it is the ``only`` one."""

    index: int
    channel: Channel
    only: bool

    def key(self, key: str) -> str:
        return key if self.only else f"{key}/{self.channel.name}"

    def title(self, title: str) -> str:
        return title if self.only else f"{title} ({self.channel.name})"


def paired(wanted: Sequence[Channel], given: Sequence[Channel], count: int) -> dict[int, int]:
    """For each ``wanted`` channel that a set of ``count`` has, its place there.

    That is by name, or else by a modality that only one has. Where no channel is found so, they pair in order.
    """
    places: dict[int, int] = {}
    for key in (lambda channel: channel.name.casefold(), lambda channel: channel.modality):
        own, theirs = ([key(channel) for channel in channels] for channels in (wanted, given))
        for number, value in enumerate(own):
            if own.count(value) == theirs.count(value) == 1 and theirs.index(value) not in places.values():
                places.setdefault(number, theirs.index(value))
    return dict(sorted(places.items())) or {place: place for place in range(min(count, len(wanted)))}


def channel_count(cases: Sequence[Case]) -> int:
    """That of the first case that can be read."""
    for case in cases:
        if len(case.images) > 1 or case.channels:
            return len(case.images) * len(case.channels or [0])
        try:
            return len(read_volume(case.images[0]).array)
        except UserError:
            continue
    return 1


def with_channels(case: Case, places: Sequence[int]) -> Case:
    """The case with these of its channels, in this order."""
    if len(case.images) == 1:
        return replace(case, channels=tuple(case.channels[n] if case.channels else n for n in places))
    return replace(case, images=tuple(case.images[n] for n in places)) if max(places) < len(case.images) else case
