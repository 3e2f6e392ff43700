"""The intensity rule that a data set gets."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_gen.data.cases import Case, DataList
from monai_gen.data.intensity import Channel, IntensityRule
from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.io.columns import known_modality
from monai_gen.data.training.survey import CaseFacts
from monai_gen.utils.modalities import is_ct

# What tells the channels of one acquisition apart: a colour, a phase, an echo or a b-value.
_PART = re.compile(
    r"r|g|b|red|green|blue|rgb|(pre|post)(contrast|gd)?|native|plain|early|peak|late|delay(ed)?|art(erial)?|portal|"
    r"venous|ph|phase|dce|dyn(amic)?|time|tp|frame|ed|es|echo|te|in|out|opp(osed)?|inphase|outphase"
)
_FILLERS = {"contrast", "enhanced", "gd", "of", "min", "s"}
# Channels whose ranges differ by more than this are in different units, whatever they are called.
_MOST_SPAN_RATIO = 30
_FOUND_IN_SCANS = ("shared_scale", "zero_background", "labels_cover_tissue")


def starting_rule(
    declared: IntensityRule, *, base: IntensityRule | None, recorded: Mapping[str, Any] | None
) -> IntensityRule:
    """A run's rule before its data is read. The data check fills in whatever this does not state.

    A ``base`` model's networks need their own scaling, but the background is that of the new data. A run that has begun
    takes up nothing that its ``recorded`` settings lack, since its networks and caches were made without it.
    """
    stated = declared.model_dump() if base is None else base.model_dump() | {"shared_scale": base.shared_scale}
    stated = {key: value for key, value in stated.items() if key not in ("zero_background", "labels_cover_tissue")}
    if recorded is not None:
        stated = {key: () for key in ("channels", *_FOUND_IN_SCANS) if key not in recorded} | stated
        channels = IntensityRule(channels=recorded.get("channels", ())).channels
        if any(known_modality(own.name) not in (None, own.modality) for own in channels):
            stated["channels"] = channels
    return IntensityRule.model_validate(stated)


def rule_for(rule: IntensityRule, data_list: DataList) -> IntensityRule:
    """A rule that states that it has no channels stays so, where the cases' own modality scales them the same."""
    needed = any(c.window for c in data_list.channels) or any(c.modality == "multimodal" for c in data_list.cases)
    if rule.channels or ("channels" in rule.model_fields_set and not needed):
        return rule
    return rule.model_copy(update={"channels": data_list.channels}) if data_list.channels else rule


def fitted_rule(rule: IntensityRule, cases: Sequence[Case], facts: Mapping[str, CaseFacts]) -> IntensityRule:
    """The rule with the shared scales and the zero background that these scans have, unless it states its own."""
    scans = [case for case in cases if case.latent is None]
    if not scans:
        return rule
    by_modality = defaultdict(list)
    for case in scans:
        by_modality[case.modality or "unknown"].append(facts[case.name])
    zero = [name for name, own in sorted(by_modality.items()) if np.mean([f.zero_background for f in own]) > 0.5]
    covered = [name for name in zero if {f.labels_cover_tissue for f in by_modality[name] if f.labels} == {True}]
    found = zip(_FOUND_IN_SCANS, (tuple(_shared_scale(rule, scans, facts)), tuple(zero), tuple(covered)), strict=True)
    return rule.model_copy(update={key: own for key, own in found if key not in rule.model_fields_set})


def _shared_scale(rule: IntensityRule, scans: Sequence[Case], facts: Mapping[str, CaseFacts]) -> list[tuple[int, ...]]:
    spans = np.median([facts[case.name].spans for case in scans], axis=0)
    in_one_file = all(len(case.images) == 1 for case in scans)
    is_colour = in_one_file and all(is_bitmap(case.images[0]) for case in scans)
    modality = next((case.modality for case in scans if case.modality and not is_ct(case.modality)), "ct")
    acquisitions: dict[object, dict[int, Channel]] = defaultdict(dict)
    for index, channel in enumerate(rule.channels_of(modality, len(spans))):
        if not (channel.window or is_ct(channel.modality)):
            acquisitions[is_colour or _acquisition(channel)][index] = channel
    return [
        tuple(group)
        for group in acquisitions.values()
        if len(group) > 1
        and (in_one_file or any(map(_names_a_part, group.values())))
        and (is_colour or spans[list(group)].max() <= _MOST_SPAN_RATIO * spans[list(group)].min())
    ]


def _words(channel: Channel) -> list[str]:
    return re.findall(r"t[12](?!\d)w?|[a-z]+", channel.name.lower())


def _acquisition(channel: Channel) -> tuple[str, ...]:
    """What a name says apart from its colour, phase and number: ``t1`` for both ``T1_pre`` and ``T1 post 2``."""
    words = _words(channel)
    rest = [word for word in words if not _PART.fullmatch(word)]
    if rest != words:
        rest = [word for word in rest if word not in _FILLERS]
    return ("pet",) * (channel.modality == "pet") + tuple(known_modality(word) or word for word in rest)


def _names_a_part(channel: Channel) -> bool:
    """Files that are only numbered may hold any contrasts, unless their names repeat one."""
    return any(_PART.fullmatch(word) or "_" in (known_modality(word) or "") for word in _words(channel))
