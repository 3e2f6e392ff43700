"""Reading the report's scans, and telling held-out scans from training scans."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from nibabel import affines

from monai_gen import distributed
from monai_gen.data.cases import Case, DataList
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.modality import IntensityRule
from monai_gen.data.phantoms import write_phantoms
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.survey import CaseFacts, survey
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.evaluation.contrasts import channel_count, paired, with_channels
from monai_gen.evaluation.scans import ScanSet
from monai_gen.files import content_checksum
from monai_gen.weights import Manifest, ModelFolder


@dataclass(frozen=True)
class Split:
    """``other`` is the second real set. ``is_training`` says that it is what the model was trained on.

    ``duplicates`` names the training scan of each scan that was listed as held out, but has the very same voxels.
    """

    held_out: ScanSet
    other: ScanSet
    is_training: bool
    label_names: Mapping[int, str]
    warnings: Sequence[str] = ()
    duplicates: Mapping[str, str] = field(default_factory=dict)


class RealScans:
    """Held-out scans and training scans. Nothing is read until ``split`` is asked for.

    Args:
        data: real scans that the model has not seen; None is the phantoms. Those that ``model`` or ``train_data``
            shows to be training scans are counted as such. A ``TrainingData`` gives its own split.
        cache: the folder for what is derived from each scan. With None, that is kept in memory.
        spatial_dims: 2 for pictures and stacks of slices. A 2D model or ``TrainingData`` implies it.
    """

    def __init__(
        self,
        data: Path | TrainingData | None,
        *,
        cache: Path | None,
        train_data: Path | None = None,
        model: ModelFolder | None = None,
        modality: str | None = None,
        channels: Sequence[int] | None = None,
        seed: int = 0,
        spatial_dims: int = 3,
    ) -> None:
        self.data, self.train_data, self.cache, self.model = data, train_data, cache and Path(cache), model
        self.modality, self.channels, self.seed, self._declared_dims = modality, channels, seed, spatial_dims

    @cached_property
    def manifest(self) -> Manifest:
        return self.model.manifest if self.model else Manifest()

    @cached_property
    def spatial_dims(self) -> int:
        if isinstance(self.data, TrainingData):
            return self.data.spatial_dims
        if self.model and self._declared_dims < self.manifest.spatial_dims:
            raise UserError(f"spatial_dims is 2, but {self.model.path} is a 3D model. Leave out one of the two.")
        return min(self._declared_dims, self.manifest.spatial_dims)

    def read(
        self, source: Path, modality: str | None, channels: Sequence[int] | None
    ) -> tuple[ScanSet, Mapping[int, str], list[str]]:
        """The sound scans of a source, its label names and its faults. ``modality`` is for cases that state none."""
        listed = read_data_list(source, modality=self.modality, channels=channels)
        scans, problems = self.surveyed(source, listed, modality, self._rule(listed))
        return scans, listed.label_names, problems

    def surveyed(
        self, source: Path, listed: DataList, modality: str | None, rule: IntensityRule
    ) -> tuple[ScanSet, list[str]]:
        """The sound scans of a source's list, and the faults of the others."""
        cases = [replace(case, modality=case.modality or modality) for case in listed.cases if case.images]
        if any(case.modality is None for case in cases):
            raise UserError(f"{source} does not give the modality of its scans. Set --modality, such as ct or mri.")
        memory = self.cache and self.cache / f"checked-{content_checksum(source)[:12]}.json"
        facts, problems = survey(cases, rule, memory=memory)
        if self.spatial_dims == 3:
            flat = [case for case in cases if case.name in facts and 1 in facts[case.name].shape]
            problems += [f"{case.images[0]} is a single slice. For 2D, set --spatial_dims 2." for case in flat]
            cases = [case for case in cases if case not in flat]
        return self._scan_set([case for case in cases if case.name in facts], facts, rule), listed.problems + problems

    def _scan_set(self, cases: Sequence[Case], facts: Mapping[str, CaseFacts], rule: IntensityRule) -> ScanSet:
        grid = WorkingGrid(spatial_dims=self.spatial_dims)
        facts = {name: _own(found).on(grid) for name, found in facts.items()}
        return ScanSet(cases, facts, rule, self.cache, self.spatial_dims)

    def _rule(self, listed: DataList) -> IntensityRule:
        rule = self.manifest.intensity or IntensityRule()
        return rule.model_copy(update={"channels": rule.channels or listed.channels})

    def _read_real(
        self, source: Path, like: ScanSet | None = None, names: Mapping[int, str] | None = None
    ) -> tuple[ScanSet, DataList]:
        """With its channels in the order of the model's, or of ``like``, and its labels in their ids."""
        listed = read_data_list(source, modality=self.modality, channels=self.channels)
        listed = listed.with_label_names({}, {**(names or {}), **self.manifest.labels.names})
        rule = like.intensity if like is not None else self._rule(listed)
        if len(rule.channels) > 1 and rule.channels != listed.channels:
            count = channel_count([case for case in listed.cases if case.images])
            if len(places := paired(rule.channels, listed.channels, count)) < max(len(rule.channels), count):
                own = brief(channel.name for channel in listed.channels) or count
                raise UserError(
                    f"{source} has the channels {own}, where {brief(channel.name for channel in rule.channels)} are "
                    "needed. List those, or choose them with --channels."
                )
            cases = [with_channels(case, list(places.values())) if case.images else case for case in listed.cases]
            listed = replace(listed, cases=cases)
        known = self.manifest.scans.modalities[0] if self.manifest.scans else None
        scans, problems = self.surveyed(source, listed, known, rule)
        if len(counts := {facts.num_channels for facts in [*scans.all_facts, *(like.all_facts if like else ())]}) > 1:
            problems.append(f"The real scans have {brief(sorted(counts))} channels. Choose with --channels.")
        raise_problems(f"{source} has {len(problems)} problem(s):", problems)
        return scans, listed

    def _phantoms(self) -> Path:
        if self.cache:
            return write_phantoms(self.cache / "phantoms")
        self._temporary = tempfile.TemporaryDirectory()
        return write_phantoms(Path(distributed.on_main(lambda: self._temporary.name)))

    @cached_property
    def split(self) -> Split:
        if not isinstance(data := self.data, TrainingData):
            return self._split_of(data)
        scans = self._scan_set([], data.facts, data.intensity)
        held_out, training = (scans.of(c for c in cases if c.images) for cases in (data.validation, data.train))
        warnings = _without_scans(data.cases)
        if duplicates := _duplicates(held_out, training):
            pairs = brief(f"{name} is {other}" for name, other in duplicates.items())
            warnings.append(f"These duplicates of training scans are not counted as held out: {pairs}.")
        held_out = held_out.of(case for case in held_out.cases if case.name not in duplicates)
        return Split(held_out, training, True, data.label_names, warnings, duplicates)

    def _split_of(self, data: Path | None) -> Split:
        scans, listed = self._read_real(data or self._phantoms())
        warnings, training = _without_scans(listed.cases), scans.of([])
        if self.train_data:
            training, also = self._read_real(self.train_data, scans, listed.label_names)
            warnings += _without_scans(also.cases)
        duplicates, hashes = _duplicates(scans, training), self.model.training_cases if self.model else None
        trained_on = set(hashes.hashes if hashes else ())

        def was_trained_on(case: Case) -> bool:
            return case.name in duplicates or bool(
                hashes and hashes.hash(scans.facts[case.name].scan_digest) in trained_on
            )

        if seen := [case for case in scans.cases if was_trained_on(case)]:
            warnings.append(
                f"{len(seen)} of the {len(scans)} scans in data overlap with the training cases "
                f"({brief(case.name for case in seen)}), and are not counted as held out."
            )
        if data is None and not seen:
            warnings.append("data is not set, so phantoms stand in for the held-out real scans. Set --data.")
        held_out, training = scans.of(case for case in scans.cases if case not in seen), training or scans.of(seen)
        if hashes and (absent := trained_on - {hashes.hash(facts.scan_digest) for facts in training.all_facts}):
            warnings.append(f"{len(absent)} of the model's training scans were not given, so no copy of them is found.")
        names = {**self.manifest.labels.names, **(also.label_names if self.train_data else {}), **listed.label_names}
        if training:
            return Split(held_out, training, True, names, warnings, duplicates)
        warnings.append("No training scans are known, so data is halved to give two real sets. Set train_data.")
        cases = held_out.drawn(seed=self.seed).cases
        return Split(scans.of(cases[::2]), scans.of(cases[1::2]), False, names, warnings)


def _own(facts: CaseFacts) -> CaseFacts:
    """On the scan's own grid, where samples are too."""
    if facts.own_shape is None:
        return facts
    spacing = affines.voxel_sizes(np.array(facts.affine)).round(5).tolist()
    return replace(facts, shape=facts.own_shape, spacing=spacing, own_shape=None)


def _duplicates(scans: ScanSet, training: ScanSet) -> dict[str, str]:
    known = {training.facts[case.name].scan_digest: case.name for case in training.cases}
    digests = {case.name: scans.facts[case.name].scan_digest for case in scans.cases}
    return {name: known[digest] for name, digest in digests.items() if digest in known}


def _without_scans(cases: Sequence[Case]) -> list[str]:
    names = [case.name for case in cases if not case.images]
    return [f"These real cases have no scan, and are left out: {brief(names)}."] if names else []
