"""Filling in a case's contrasts: which it has, which to draw, and the image that holds them all."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monai_gen.data.cases import Case
from monai_gen.data.contrast_roles import ContrastRoles, Names, chosen_contrasts, find_contrast
from monai_gen.data.intensity import Channel, IntensityRule
from monai_gen.data.io.alignment import align_contrast, covered_share
from monai_gen.data.io.columns import known_modality
from monai_gen.data.io.contrast_sets import contrast_key, is_unnamed, read_contrasts, split_contrast
from monai_gen.data.io.contrasts import Contrast, joint_modality
from monai_gen.data.training.pairs import stacked_sources
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief, collected, raise_problems
from monai_gen.generation.modalities import fitting_modality
from monai_gen.generation.starting_scan import GivenScan
from monai_gen.weights.manifest import Manifest

logger = logging.getLogger(__name__)


def roles_of(manifest: Manifest) -> ContrastRoles | None:
    """What a model of named contrasts reads and writes. None for any other model."""
    return getattr(manifest.with_role("scan"), "roles", None)


def default_num_steps(manifest: Manifest, num_samples: int) -> int:
    """One step from pure noise gives the middle of all samples, so it is the single image with the least error."""
    is_trained_for_it = roles_of(manifest) and getattr(manifest.process, "prediction", None) == "sample"
    return 1 if is_trained_for_it and num_samples == 1 else manifest.sampling.num_steps


@dataclass(frozen=True, kw_only=True)
class GivenContrasts(GivenScan):
    """A sample with a channel for each of ``channels``. ``entries`` has those that the case has, by name."""

    roles: ContrastRoles
    channels: Sequence[Channel]

    def completed(self, draw: Callable[..., Volume]) -> Volume:
        """``draw(given=, modality=)`` makes one contrast on the mask's grid."""
        arrays = []
        for channel in self.channels:
            if channel.name in self.entries:
                arrays.append(self.mask.from_ras(self.entries[channel.name]).array)
                continue
            entries = {"contrast": self.roles.one_hot(channel.name)}
            given = GivenScan(self.mask, self.source, self.region, channel.window, entries=entries)
            arrays.append(draw(given=given, modality=channel.modality).array)
        return Volume(np.concatenate(arrays), self.mask.affine)


class ContrastFiller:
    """Decides for each case what is read, drawn and kept. Nothing is taken from a contrast that is drawn.

    Args:
        sources, targets: narrow the model's own. A target that is named is drawn even if the case has it, unless it
            is named as a source too.
    """

    def __init__(self, roles: ContrastRoles, rule: IntensityRule, sources: Names, targets: Names) -> None:
        self.roles, self.rule = roles, rule
        self.named_sources = self._chosen(sources, roles.sources, "source_contrasts", "read")
        named_targets = self._chosen(targets, roles.targets, "target_contrasts", "write")
        self.sources = self.named_sources or [name for name in roles.sources if name not in named_targets]
        self.channels = [roles.channel(name) for name in roles.targets if name in (named_targets or roles.targets)]

    def _chosen(self, choice: Names, known: Sequence[str], setting: str, verb: str) -> list[str]:
        chosen = chosen_contrasts(choice, self.roles.channels, setting)
        if unlearnt := [name for name in chosen if name not in known]:
            raise UserError(f"{setting} has {brief(unlearnt)}, but the model can {verb} only {brief(known)}.")
        return chosen

    def to_fill(self, cases: Sequence[Case]) -> list[Case]:
        """The cases, if all can be used. A run's pairs that read the same scans count once."""
        distinct, problems = dict[object, Case](), list[str]()
        if any(own.is_source for case in cases for own in case.contrasts):
            # In a list with source columns, a row that has only its image must not have that taken for a source.
            cases = [replace(case, contrasts=(*case.contrasts, Contrast("source", is_source=True))) for case in cases]
        for case in cases:
            with collected(problems):
                read = tuple(self.to_read(case))
                distinct.setdefault(read if case.target else case.name, case)
        raise_problems(f"{len(problems)} case(s) cannot be used:", problems)
        if not any(self.notes(case)["filled"] for case in cases):
            logger.warning("No contrast is missing, so the scans stay as they are. target_contrasts draws one anew.")
        return list(distinct.values())

    def to_read(self, case: Case) -> list[Contrast]:
        """The case's sources in the model's order, and with its names and ways of scaling."""
        present = {name: own for name, own in self._named(case) if own.path}
        read = [self.roles.channel(name) for name in self.roles.sources if name in present.keys() & self.sources]
        if not read:
            raise UserError(
                f"The case {case.name} has nothing to read. It has {brief(present) or 'no known contrast'}, and needs "
                f"one of: {brief(self.sources) or 'the contrasts that target_contrasts does not name'}."
            )
        return [replace(present[own.name], **own.model_dump()) for own in read]

    def _named(self, case: Case) -> list[tuple[str, Contrast]]:
        """The case's contrasts with the model's names for them."""
        contrasts = case.contrasts or tuple(Contrast("image", path=path) for path in case.images)
        # A data set's modality, such as MRI, may say less than its files' names.
        if case.target is None and all(
            (is_unnamed(own) or contrast_key(own.name) == "mri") and not own.is_source for own in contrasts
        ):
            return list(zip(self._guessed_names(case, contrasts), contrasts, strict=True))
        found = [(find_contrast(own.name, self.roles.channels), own) for own in contrasts]
        unknown = [own.name for channel, own in found if own.path and not channel and own.name != "image"]
        if unknown and not self.named_sources:
            raise self._unknown(case, unknown[0])
        return [(channel.name, own) for channel, own in found if channel]

    def _unknown(self, case: Case, name: str) -> UserError:
        return UserError(
            f"The case {case.name} has the contrast '{name}', and the model knows only {brief(self.roles.names)}. "
            "Rename it, or name those to read with source_contrasts."
        )

    def _guessed_names(self, case: Case, contrasts: Sequence[Contrast]) -> Sequence[str]:
        """Of scans that their list does not name: by their files' names, by the setting, or by their number."""
        names = [self._name_of_file(case, own) for own in contrasts]
        by_files = list(dict.fromkeys(filter(None, names)))
        for order in (by_files, self.named_sources, self.roles.names, self.roles.sources):
            if len(order) == len(names) and all(name in (None, own) for name, own in zip(names, order, strict=True)):
                return order
        raise UserError(
            f"Nothing says which of the contrasts {brief(self.roles.names)} the case {case.name} has, in "
            f"{brief(case.images)}. Name them in a data list, or in their order with source_contrasts."
        )

    def _name_of_file(self, case: Case, contrast: Contrast) -> str | None:
        if contrast.path is None or contrast.index is not None:
            return None
        channels, names = self.roles.channels, [name for name in self.roles.names if not is_unnamed(Contrast(name))]
        endings = (split_contrast(contrast.path, own)[1] for own in (names, None))
        for sign in filter(None, (contrast.modality, *endings)):
            if found := find_contrast(sign, channels):
                return found.name
            is_foreign = fitting_modality(known_modality(sign), [channel.modality for channel in channels]) is None
            if is_foreign and not self.named_sources:
                raise self._unknown(case, sign)
        return None

    def notes(self, case: Case) -> dict[str, Any]:
        """What the sample's record says."""
        read = [own.name for own in self.to_read(case)]
        return {
            "modality": joint_modality({channel.modality for channel in self.channels}),
            "channels": [channel.model_dump(exclude_none=True) for channel in self.channels],
            "read": read,
            "filled": [channel.name for channel in self.channels if channel.name not in read],
        }

    def given(self, case: Case, mask_like: Callable[[Volume], Volume]) -> GivenContrasts:
        """``mask_like`` gives the sample's grid and label map for the first source."""
        read = self.to_read(case)
        scans = read_contrasts(read)
        mask = mask_like(scans[0])
        ras, written = mask.to_ras(), [channel.name for channel in self.channels]
        kept = {}
        for own, scan in zip(read, scans, strict=True):
            covered_share(scan, scans[0], paths=(own.file, read[0].file))  # It refuses a distant scan.
            if own.name in written:
                kept[own.name] = align_contrast(scan, ras, paths=(own.file, read[0].file))
        source, region = stacked_sources(self.roles.sources, read, scans, self.rule, ras)
        return GivenContrasts(mask, source, region, entries=kept, roles=self.roles, channels=self.channels)
