"""The data set's channel names, by which nnU-Net chooses its normalisation, and the samples' channel for each."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from monai_gen.data.intensity import Channel
from monai_gen.errors import UserError, brief
from monai_gen.nnunet.cases import CaseSet
from monai_gen.utils.modalities import is_ct

logger = logging.getLogger(__name__)

# Under these names nnU-Net would keep the scans' own units, which samples lack.
_IN_OWN_UNITS = ("nonorm", "rgb_to_0_1")
_STANDARDISED = "zscore"


@dataclass(frozen=True)
class ChannelTable:
    """``of_samples`` is the samples' channel for each of ``names``."""

    names: list[str]
    of_samples: list[int]


def _kinds(cases: CaseSet) -> list[set[str]]:
    """The stated modalities of each channel."""
    count = cases.cases[0].num_channels
    if len(cases.channels) == count:
        return [{channel.modality} - {"unknown"} for channel in cases.channels]
    return [{item.case.modality or "unknown" for item in cases.cases} - {"unknown", "multimodal"}] * count


def _named_positions(wanted: Sequence[Channel], given: Sequence[Channel]) -> list[int] | None:
    """Where each wanted channel is, if names or else modalities tell that."""
    for key in ("name", "modality"):
        own, theirs = ([getattr(channel, key).casefold() for channel in side] for side in (wanted, given))
        if own and len(set(own)) == len(own) and all(theirs.count(value) == 1 for value in own):
            return [theirs.index(value) for value in own]
    return None


def _positions(real: CaseSet, samples: CaseSet) -> list[int]:
    kinds, theirs = _kinds(real), _kinds(samples)
    wanted = real.channels or [Channel(name=name, modality=name) for own in kinds if len(own) == 1 for name in own]
    if len(wanted) == len(kinds) and (found := _named_positions(wanted, samples.channels)) is not None:
        return found
    if len(kinds) != len(theirs):
        raise UserError(
            f"The data has {len(kinds)} channel(s), and the samples have {len(theirs)} that do not match them by name. "
            "Choose the model's with --channels."
        )
    if len(kinds) > 1:
        logger.warning("The names of the data's channels and the samples' differ, so they are matched in order.")
    return list(range(len(kinds)))


def _is_like(first: str, second: str) -> bool:
    """``mri`` is like ``mri_t1``, and ``ct_contrast`` like any CT."""
    return f"{first}_".startswith(f"{second}_") or f"{second}_".startswith(f"{first}_") or is_ct(first) & is_ct(second)


def _name(kinds: set[str], given: str | None, *, with_samples: bool) -> str:
    """nnU-Net clips and scales a channel named ``CT`` as the whole set's, and standardises any other scan by scan."""
    if kinds and all(map(is_ct, kinds)):
        return "CT"
    if any(map(is_ct, kinds)):
        logger.warning("One channel has both CT and other scans, so nnU-Net will standardise each scan by itself.")
        return _STANDARDISED
    if given and given.casefold() in _IN_OWN_UNITS and with_samples:
        logger.warning("The channel %s is renamed %s, since samples do not have its units.", given, _STANDARDISED)
        return _STANDARDISED
    if given or len(kinds) != 1:
        return given or _STANDARDISED
    return next(iter(kinds)).removeprefix("mri_").upper()


def match_channels(real: CaseSet, samples: CaseSet) -> ChannelTable:
    """Match by name, or else in order. A channel whose modality the data does not state takes the samples'."""
    kinds, positions = _kinds(real), _positions(real, samples) if samples.cases else []
    for index, position in enumerate(positions):
        theirs = _kinds(samples)[position]
        if kinds[index] and (foreign := [a for a in theirs if not any(_is_like(a, b) for b in kinds[index])]):
            problem = f"Channel {index} is {brief(sorted(kinds[index]))} in the data, but {foreign[0]} in samples."
            if any(is_ct(name) not in map(is_ct, kinds[index]) for name in foreign):
                raise UserError(f"{problem} Correct --modality, or give other samples.")
            logger.warning("%s Check --channels and --modality.", problem)
        kinds[index] = kinds[index] or theirs
    if not any(kinds) and any(item.case.modality is None for item in real.cases):
        raise UserError("The data does not give its modality, which nnU-Net needs. Set --modality, such as ct or mri.")
    given = [channel.name for channel in real.channels] if len(real.channels) == len(kinds) else [None] * len(kinds)
    names = [_name(own, name, with_samples=bool(positions)) for own, name in zip(kinds, given, strict=True)]
    return ChannelTable(names, positions)
