"""Reading the report's scans, and telling held-out scans from training scans."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from nibabel import affines

from monai_gen.data.cases import Case, DataList
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.patients import GroupRule, patients_of
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.scaling import fitted_rule
from monai_gen.data.training.scan_record import scans_of_run
from monai_gen.data.training.survey import CaseFacts, survey
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.evaluation.contrasts import channel_count, paired, with_channels
from monai_gen.evaluation.scans import ScanSet
from monai_gen.utils.files import content_checksum
from monai_gen.weights import ModelFolder
from monai_gen.weights.manifest import CaseHashes, Manifest


@dataclass(frozen=True)
class Split:
    """``other`` is the second real set. ``is_training`` says that it is what the model was trained on.

    ``duplicates`` names the training scan of each scan that was listed as held out, but has the very same voxels.
    ``unreached`` counts the model's training scans that are not in ``other``.
    """

    held_out: ScanSet
    other: ScanSet
    is_training: bool
    label_names: Mapping[int, str]
    warnings: Sequence[str] = ()
    duplicates: Mapping[str, str] = field(default_factory=dict)
    unreached: int = 0


class RealScans:
    """Held-out scans and training scans. Nothing is read until ``split`` is asked for.

    Args:
        data: real scans that the model has not seen. Those that ``model`` or ``train_data`` shows to be training scans
            are counted as such. A ``TrainingData`` gives its own split. None is the scans of the run that ``model``
            lies in.
        cache: the folder for what is derived from each scan. With None, nothing is written, and what the run's
            own cache lacks is kept in memory.
        group_by: see ``patients_of``.
        image_pattern, label_pattern, aliases: for ``data`` and ``train_data``. See ``read_data_list``.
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
        group_by: GroupRule = None,
        image_pattern: str | None = None,
        label_pattern: str | None = None,
        aliases: Mapping[str, int | str] | None = None,
    ) -> None:
        self.data, self.train_data, self.cache, self.model = data, train_data, cache and Path(cache), model
        self.modality, self.channels, self.seed, self._declared_dims = modality, channels, seed, spatial_dims
        self.group_by, self.aliases = group_by, aliases
        self.image_pattern, self.label_pattern = image_pattern, label_pattern

    @property
    def _run(self) -> Path:
        return self.model.path.resolve().parent if self.model else Path()

    @cached_property
    def _run_scans(self) -> DataList | None:
        return scans_of_run(self._run) if self._trained_on.hashes else None

    @property
    def are_given(self) -> bool:
        """Whether the user named any real scans, as opposed to their being found from the model's run."""
        return self.data is not None or self.train_data is not None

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
        facts, problems = self._survey(source, cases, rule)
        if self.spatial_dims == 3:
            flat = [case for case in cases if case.name in facts and 1 in facts[case.name].shape]
            problems += [f"{case.images[0]} is a single slice. For 2D, set --spatial_dims 2." for case in flat]
            cases = [case for case in cases if case not in flat]
        return self._scan_set([case for case in cases if case.name in facts], facts, rule), listed.problems + problems

    def _survey(self, source: Path, cases: list[Case], rule: IntensityRule) -> tuple[dict[str, CaseFacts], list[str]]:
        if self.cache:
            return survey(cases, rule, memory=self.cache / f"checked-{content_checksum(source)[:12]}.json")
        # A survey rewrites its memory, so it gets a copy of the run's.
        with TemporaryDirectory(prefix="monai_gen-") as scratch:
            known = self._run / "cache" / "checked.json"
            memory = shutil.copyfile(known, Path(scratch, known.name)) if self._run_scans and known.is_file() else None
            return survey(cases, rule, memory=memory)

    def _scan_set(self, cases: Sequence[Case], facts: Mapping[str, CaseFacts], rule: IntensityRule) -> ScanSet:
        grid = WorkingGrid(spatial_dims=self.spatial_dims)
        facts = {name: _own(found).on(grid) for name, found in facts.items()}
        cache = self.cache or (self._run / "cache" / "report" if self.model else None)
        return ScanSet(cases, facts, rule, cache, self.spatial_dims, read_only=self.cache is None)

    def _rule(self, listed: DataList) -> IntensityRule:
        rule = self.manifest.intensity or IntensityRule()
        return rule.model_copy(update={"channels": rule.channels or listed.channels})

    def _listed(self, source: Path, names: Mapping[int, str]) -> DataList:
        """With its labels in the model's ids, or else in those of ``names``."""
        listed = read_data_list(
            source,
            modality=self.modality,
            channels=self.channels,
            image_pattern=self.image_pattern,
            label_pattern=self.label_pattern,
            aliases=self.aliases,
        )
        return listed.with_label_names({}, {**names, **self.manifest.labels.names})

    def _read_real(self, source: Path, listed: DataList, like: ScanSet | None = None) -> ScanSet:
        """With its channels in the order of the model's, or of ``like``."""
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
        if like is None and self.manifest.intensity is None:
            return replace(scans, intensity=fitted_rule(rule, scans.cases, scans.facts))
        return scans

    @cached_property
    def split(self) -> Split:
        if not isinstance(data := self.data, TrainingData):
            return self._split_of(*self._sources(data))
        scans = replace(self._scan_set([], data.facts, data.intensity), patients=data.patients)
        listed, training = (scans.of(c for c in cases if c.images) for cases in (data.validation, data.train))
        return self._parted(listed, training, data.label_names, _without_scans(data.cases))

    def _sources(self, data: Path | None) -> tuple[ScanSet, ScanSet, dict[int, str], list[str]]:
        """The scans of ``data`` and the training scans, with their label names and what was left out of them."""
        data = data or (None if self._run_scans else self.train_data)
        if (listed := self._listed(data, {}) if data else self._run_scans) is None:
            raise UserError("The real scans are out of reach. Set --data to held-out scans, and --train_data.")
        scans = self._read_real(data or self._run, listed)
        also, training = DataList([]), scans.of([])
        if self.train_data:
            also = self._listed(self.train_data, listed.label_names)
            training = self._read_real(self.train_data, also, scans)
        elif data and self._run_scans and self._unreached(scans):
            of_run = self._read_real(self._run, self._run_scans, scans)
            training = of_run.of(case for case in of_run.cases if self._was_trained_on(of_run, case))
        names = {**self.manifest.labels.names, **also.label_names, **listed.label_names}
        return *_with_patients(scans, training, self.group_by), names, _without_scans(listed.cases + also.cases)

    def _split_of(self, scans: ScanSet, training: ScanSet, names: Mapping[int, str], warnings: list[str]) -> Split:
        if training := training or scans.of(case for case in scans.cases if self._was_trained_on(scans, case)):
            if not self.are_given:
                scans = scans.of(case for case in scans.cases if not self._was_trained_on(scans, case))
            return self._parted(scans, training, names, warnings)
        warnings.append(
            "No training scans are known, so the report cannot tell whether the model has seen the scans in data, and "
            "halves them to give two real sets. Set train_data."
        )
        return Split(*scans.halves(self.seed), False, names, warnings)

    def _parted(self, scans: ScanSet, training: ScanSet, names: Mapping[int, str], warnings: list[str]) -> Split:
        """Of ``scans``, only those of patients who were not trained on are held out."""
        same, files = _duplicates(scans, training), {case.images for case in training.cases}
        seen = [case for case in scans.cases if case.name in same or self._was_trained_on(scans, case)]
        duplicates = {case.name: same[case.name] for case in seen if case.name in same and case.images not in files}
        trained = {*training.groups, *scans.of(seen).groups}
        held_out = scans.of(case for case in scans.cases if scans.patient(case) not in trained)
        if seen:
            named = (f"{own.name} is {duplicates[own.name]}" if own.name in duplicates else own.name for own in seen)
            warnings.append(
                f"{len(seen)} of the {len(scans)} scans in data overlap with the training cases ({brief(named)}), and "
                "are not counted as held out."
            )
        if related := sorted({case.name for case in scans.cases} - {case.name for case in (*seen, *held_out.cases)}):
            warnings.append(
                f"These scans are of patients who were trained on, and are not counted as held out: {brief(related)}."
            )
        if unreached := self._unreached(training):
            warnings.append(f"{unreached} of the model's training scans were not given, so no copy of them is found.")
        return Split(held_out, training, True, names, warnings, duplicates, unreached)

    @cached_property
    def _trained_on(self) -> CaseHashes:
        """Empty for a model that is away from its run's records."""
        return (self.model and self.model.training_cases) or CaseHashes()

    def _was_trained_on(self, scans: ScanSet, case: Case) -> bool:
        return scans.facts[case.name].scan_digest in self._trained_on

    def _unreached(self, scans: ScanSet) -> int:
        known = self._trained_on
        return known.num_unknown + len(set(known.hashes) - {known.hash(own.scan_digest) for own in scans.all_facts})


def _with_patients(first: ScanSet, second: ScanSet, group_by: GroupRule) -> tuple[ScanSet, ScanSet]:
    """Two sets with their patients, who may be in both. Cases of one name are kept apart by a suffix."""
    taken = {case.name for case in first.cases}
    keys = {case.name: case.name + "/" * (case.name in taken) for case in second.cases}
    cases = [*first.cases, *(replace(case, name=keys[case.name]) for case in second.cases)]
    digests = {case.name: own.scan_digest for case, own in zip(cases, first.all_facts + second.all_facts, strict=True)}
    patients = patients_of(cases, group_by=group_by, digests=digests)
    return replace(first, patients=patients), replace(second, patients={n: patients[key] for n, key in keys.items()})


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
