"""The training pairs of translation, from cases that each have some of the contrasts."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from monai_gen.data.cases import Case, DataList
from monai_gen.data.contrast_roles import ContrastRoles, Names, chosen_contrasts
from monai_gen.data.intensity import Channel
from monai_gen.data.io.contrast_sets import contrast_key, is_unnamed
from monai_gen.data.io.contrasts import Contrast
from monai_gen.errors import UserError, brief, raise_problems

logger = logging.getLogger(__name__)


def translation_pairs(
    data_list: DataList, *, sources: Names = None, targets: Names = None, source_modality: str = "mri"
) -> DataList:
    """A case for each scan that can be a target, with the rest of its row as its ``contrasts``.

    Plain pairs of one ``image`` and one ``source_image`` need no names, and get no ``contrast_roles``. A list that
    was not read ``by_contrast`` is left as it is.

    Args:
        sources, targets: the contrasts to read and to write. One that is not given is all that the other leaves.
            Without both, source columns are read and ``image`` is written, or else every contrast is both.
        source_modality: of the source columns whose names do not tell.
    """
    if not any(case.contrasts for case in data_list.cases):
        if data_list.cases and (sources or targets):
            raise UserError("Restoration reads and writes the same scan. Unset source_contrasts and target_contrasts.")
        return data_list
    raise_problems(f"The data has {len(data_list.problems)} problem(s):", data_list.problems)
    cases = [
        replace(case, contrasts=tuple(_with_modality(own, source_modality) for own in case.contrasts))
        for case in data_list.cases
    ]
    listed = [own for case in cases for own in case.contrasts]
    has_one_image = len({contrast_key(own.name) for own in listed if not own.is_source}) < 2
    if has_one_image and {own.name for own in listed if own.is_source} <= {"source"} and not (sources or targets):
        return _plain_pairs(replace(data_list, cases=cases))
    roles = _roles(cases, sources, targets)
    pairs = {case.name: _pairs_of(case, roles) for case in cases}
    kept = [pair for own in pairs.values() for pair in own]
    if not kept:
        raise UserError(
            f"No case has both a contrast to read ({brief(roles.sources)}) and another to write "
            f"({brief(roles.targets)}). Correct source_contrasts and target_contrasts."
        )
    if unpaired := [name for name, own in pairs.items() if not own]:
        logger.warning(
            "These cases lack a contrast to read or another to write, and are left out: %s.", brief(unpaired)
        )
    # A model must not offer what it never learnt.
    read = Counter(own.name for pair in kept for own in pair.contrasts)
    written = Counter(pair.target.name for pair in kept if pair.target)
    for setting, choice, seen in (("source_contrasts", sources, read), ("target_contrasts", targets, written)):
        if unseen := [name for name in chosen_contrasts(choice, roles.channels, setting) if name not in seen]:
            raise UserError(f"{setting} has {brief(unseen)}, which no case has beside a contrast to pair it with.")
    roles = ContrastRoles(
        channels=roles.channels,
        sources=tuple(name for name in roles.sources if name in read),
        targets=tuple(name for name in roles.targets if name in written),
    )
    counts = brief(f"{name} ({written[name]} scans)" for name in roles.targets)
    logger.info("The model reads any of %s, and writes %s.", brief(roles.sources), counts)
    return replace(data_list, cases=sorted(kept, key=lambda pair: pair.name), contrast_roles=roles)


def _with_modality(contrast: Contrast, source_modality: str) -> Contrast:
    return replace(contrast, modality=contrast.modality or source_modality) if contrast.is_source else contrast


def _pair(case: Case, target: Contrast, sources: Sequence[Contrast]) -> Case:
    within = None if target.index is None else (target.index,)
    return replace(case, images=(target.file,), channels=within, modality=target.modality, contrasts=tuple(sources))


def _plain_pairs(data_list: DataList) -> DataList:
    if unpaired := [case.name for case in data_list.cases if len(case.sources) < 2]:
        raise UserError(
            f"The cases {brief(unpaired, 5)} have no source_image, or no image. Add that column or more contrasts to "
            "the data list, or train on degraded copies with overlays/thick_slices.yaml."
        )
    first = data_list.cases[0].contrasts[0]
    pairs = [_pair(case, case.contrasts[0], case.contrasts[1:]) for case in data_list.cases]
    return replace(data_list, cases=pairs, channels=(first.channel,) if first.window else ())


def _channels(cases: Sequence[Case]) -> list[Channel]:
    """Every contrast once, in the order of the row that has the most."""
    found: dict[str, Contrast] = {}
    places: dict[tuple[bool, int], str] = {}
    problems = []
    for case in sorted(cases, key=lambda case: -len(case.contrasts)):
        for own in case.contrasts:
            first = found.setdefault(contrast_key(own.name), own)
            if (first.modality, first.window) != (own.modality, own.window):
                problems.append(f"{case.name} has {own.name} as {own.modality}, and another case as {first.modality}.")
        for is_source in (False, True):
            group = [own for own in case.contrasts if own.is_source == is_source]
            if group:  # Rows whose scans have no names must all have as many.
                places.setdefault((is_source, len(group) * all(map(is_unnamed, group))), case.name)
    for is_source in (False, True):
        if len(names := [name for (kind, _), name in places.items() if kind == is_source]) > 1:
            problems.append(
                f"Nothing says which scans of {brief(names)} are the same contrast. Name the contrasts, or list them "
                "in one order, with null for a missing one."
            )
    raise_problems("The cases differ in their contrasts:", problems[:10])
    return [own.channel for own in found.values()]


def _roles(cases: Sequence[Case], sources: Names, targets: Names) -> ContrastRoles:
    channels = _channels(cases)
    names = [channel.name for channel in channels]
    read, written = (
        chosen_contrasts(choice, channels, setting)
        for choice, setting in ((sources, "source_contrasts"), (targets, "target_contrasts"))
    )
    if not (read or written):
        in_source_columns = {contrast_key(own.name) for case in cases for own in case.contrasts if own.is_source}
        read = [name for name in names if contrast_key(name) in in_source_columns]
    read, written = (own or [*set(names) - set(other)] for own, other in ((read, written), (written, read)))
    if not (read and written):
        raise UserError(
            f"That leaves none of {brief(names)} to {'write' if read else 'read'}. Name fewer, or set neither "
            "source_contrasts nor target_contrasts for a model that fills in any."
        )
    return ContrastRoles(
        channels=tuple(channels),
        sources=tuple(name for name in names if name in read),
        targets=tuple(name for name in names if name in written),
    )


def _pairs_of(case: Case, roles: ContrastRoles) -> list[Case]:
    """A target is never among its own pair's contrasts, so nothing of it can reach the network's input."""
    names = {contrast_key(name): name for name in roles.names}
    present = [replace(own, name=names[contrast_key(own.name)]) for own in case.contrasts if own.path]
    pairs = []
    for target in (own for own in present if own.name in roles.targets):
        if sources := [own for own in present if own.name in roles.sources and own is not target]:
            suffix = re.sub(r"[^\w.+-]", "_", f"_{target.name}")[:50] * (len(roles.targets) > 1)
            pairs.append(replace(_pair(case, target, sources), name=case.name + suffix, target=target))
    return pairs
