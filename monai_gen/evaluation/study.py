"""Which scans are compared, and what the reader should know about them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_gen.data.cases import Case, matched_to
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.labels.names import describe_labels, ids_named
from monai_gen.data.patients import patients_of
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.evaluation.contrasts import Contrast, channel_count, paired, with_channels
from monai_gen.evaluation.real_scans import RealScans
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.utils.files import array_checksum, content_checksum, read_json
from monai_gen.utils.modalities import is_ct

# With fewer held-out scans, no threshold flags as few as 5% of them without flagging none.
_ENOUGH_SCANS = 20
MASK_SOURCES = {"training": "training masks", "held_out": "held-out masks", "other": "other masks"}


class Study:
    """The samples beside two real sets: ``held_out``, which both others are compared with, and ``real``.

    All three are read with the channels that they share, which ``contrasts`` describes.

    Args:
        real: the real scans, as a ``monai_gen.evaluation.real_scans.RealScans``.
        samples: a folder or data list from any generator; by default, the ``samples`` beside the model.
        max_scans: of each set, for the measures that do not need them all.
        seed: decides which scans those are.
        strict: refuse samples of which none can be read. Otherwise the report says so.

    Example::

        real = RealScans(Path("held_out"), train_data=Path("training"), cache=Path("report/cache"))
        study = Study(real, Path("samples"))
        first = study.samples.read(study.samples.cases[0]).image
    """

    def __init__(
        self, real: RealScans, samples: Path | None, *, max_scans: int = 200, seed: int = 0, strict: bool = True
    ) -> None:
        samples = samples or (real.model.path.parent / "samples" if real.model else None)
        if samples is None or not samples.exists():
            raise UserError("Set --samples to a folder or a data list of synthetic scans.")
        self.model, self.split, self.max_scans, self.seed = real.model, real.split, max_scans, seed
        self.label_names, self.spatial_dims = self.split.label_names, real.spatial_dims
        real_cases = (*self.split.held_out.cases, *self.split.other.cases)
        self.modality = next((case.modality for case in real_cases), None) or "unknown"
        self.warnings = list(self.split.warnings)
        self.copy_checks = _copy_checks(samples)
        self.samples = self._read_samples(real, samples, strict)
        self.held_out, self.real = self.split.held_out, self.split.other
        if not self.held_out and len(set(self.real.groups)) > 1:
            self.warnings.append(
                "No real scan is held out, so half of the training scans stand in. Figures flatter the model."
            )
            self.held_out, self.real = self.real.halves(seed)
        self.samples = replace(self.samples, patients=self._patients_of_samples())
        self.warnings += self._cautions()

    def _read_samples(self, real: RealScans, source: Path, strict: bool) -> ScanSet:
        """It also sets ``contrasts``, and narrows ``split`` to them."""
        listed, some = read_data_list(source, modality=real.modality), self.split.other or self.split.held_out
        cases, rule = [case for case in listed.cases if case.images], some.intensity
        cases = self._in_real_ids(cases, listed.label_names)
        wanted = rule.channels_of(self.modality, some.num_channels)
        count = channel_count(cases) if cases else len(wanted)
        places = paired(wanted, listed.channels, count)
        self.contrasts = [Contrast(n, wanted[own], len(places) == 1) for n, own in enumerate(places)]
        names = [own.name for own in listed.channels] if len(listed.channels) == count else range(count)
        if spare := [name for place, name in enumerate(names) if place not in places.values()]:
            self.warnings.append(f"The real scans lack the samples' channel(s) {brief(spare)}, which are left out.")
        if absent := [channel.name for own, channel in enumerate(wanted) if own not in places]:
            self.warnings.append(f"The samples lack the channel(s) {brief(absent)}, which are left out.")
            held_out, other = (replace(s, picked=tuple(places)) for s in (self.split.held_out, self.split.other))
            self.split = replace(self.split, held_out=held_out, other=other)
        if rule.channels:
            rule = rule.model_copy(update={"channels": tuple(contrast.channel for contrast in self.contrasts)})
        cases = [replace(case, modality=self.modality) for case in cases] if spare else cases
        narrowed = replace(listed, cases=[with_channels(case, list(places.values())) for case in cases])
        scans, problems = real.surveyed(source, narrowed, self.modality, rule)
        problems += [f"{case.name} has no image." for case in listed.cases if not case.images]
        odd = [case for case in scans.cases if scans.facts[case.name].num_channels != len(places)]
        problems += [f"{case.name} does not have the {len(places)} channel(s) of the others." for case in odd]
        scans = scans.of(case for case in scans.cases if case not in odd)
        if strict and not scans:
            raise_problems(f"{source} has no usable sample:", problems)
        self.warnings += [f"A sample is left out: {problem}" for problem in problems]
        return scans

    def _in_real_ids(self, cases: list[Case], names: Mapping[int, str]) -> list[Case]:
        """Labels are compared by id, so those that the real scans number otherwise are renumbered by name."""
        ids = {label: ids_named(name, self.label_names) for label, name in names.items() if label}
        if all(label in real for label, real in ids.items() if real):
            return cases
        new = [names[label] for label, real in ids.items() if not real]
        self.label_names = {**self.label_names, **dict(enumerate(new, start=max(self.label_names) + 1))}
        return matched_to(cases, self.label_names)

    def _cautions(self) -> list[str]:
        sets = {"held-out real scans": self.held_out, "other real scans": self.real, "samples": self.samples}
        found = []
        for name, scans in sets.items():
            if len(scans) < _ENOUGH_SCANS:
                found.append(
                    f"Too few cases: {len(scans)} {name}. Below {_ENOUGH_SCANS}, intervals are wide and figures "
                    "unstable."
                )
            if unused := [case.name for case in scans.drawn(seed=self.seed).cases[self.max_scans :]]:
                found.append(f"study::max_scans leaves these {name} out of most measures: {brief(sorted(unused))}.")
            unlabelled = [case.name for case in scans.cases if not any(scans.facts[case.name].labels)]
            if unlabelled and scans.labelled:
                found.append(
                    f"These {name} show no label, and are left out of measures of labels: {brief(unlabelled)}."
                )
        if self.real.labelled and (new := {*self.samples.labels, *self.held_out.labels} - {*self.real.labels}):
            found.append(
                f"The labels {describe_labels(new, self.label_names)} are in none of the other real scans, so the "
                "report's own segmenters leave them out."
            )
        if self.samples and self.held_out:
            own, real = (np.median([f.spacing for f in s.all_facts], axis=0) for s in (self.samples, self.held_out))
            if not np.allclose(own[: self.spatial_dims], real[: self.spatial_dims], rtol=0.15):
                found.append(
                    f"The samples' spacing is {own.round(2).tolist()} mm and the real scans' {real.round(2).tolist()}. "
                    "The spectrum and the segmenters work in voxels, and will count that as a difference."
                )
        if len({is_ct(case.modality or "") for scans in sets.values() for case in scans.cases}) > 1:
            found.append("The scans mix CT with other modalities. Evaluate one at a time.")
        return found

    def equal_sets(self) -> tuple[ScanSet, ScanSet]:
        """As many samples as other real scans, for the measures that depend on a set's size."""
        count = min(len(self.samples), len(self.real), self.max_scans)
        return self.samples.drawn(count, self.seed), self.real.drawn(count, self.seed)

    def capped(self, scans: ScanSet) -> ScanSet:
        return scans.drawn(self.max_scans, self.seed)

    @cached_property
    def samples_by_mask(self) -> dict[bytes, list[Case]]:
        groups = defaultdict(list)
        for case, digest in zip(self.samples.labelled.cases, _mask_digests(self.samples), strict=True):
            groups[digest].append(case)
        return dict(groups)

    @cached_property
    def samples_by_source(self) -> dict[str, ScanSet]:
        """By where the mask is from, which its content tells. The keys are among those of ``MASK_SOURCES``."""
        sources = dict.fromkeys(_mask_digests(self.real) if self.split.is_training else (), "training")
        sources |= dict.fromkeys(_mask_digests(self.held_out), "held_out")
        of_case = {case.name: sources.get(key) for key, cases in self.samples_by_mask.items() for case in cases}
        groups = {
            source: self.samples.of(c for c in self.samples.cases if (of_case.get(c.name) or "other") == source)
            for source in MASK_SOURCES
        }
        return {source: scans for source, scans in groups.items() if scans}

    def _patients_of_samples(self) -> dict[str, str]:
        """A sample counts as a scan of the patient whose mask it has. Other samples of one mask count as one."""
        owners: dict[bytes, str] = {}
        for scans in (self.real, self.held_out):
            owners |= zip(_mask_digests(scans), scans.labelled.groups, strict=True)
        own = {name: f"sample {patient}" for name, patient in patients_of(self.samples.cases).items()}
        by_mask = self.samples_by_mask.items()
        return own | {case.name: owners.get(mask, own[cases[0].name]) for mask, cases in by_mask for case in cases}

    def label_name(self, label: int) -> str:
        return self.label_names.get(label, f"label {label}")

    def protocol(self) -> dict[str, Any]:
        def describe(scans: ScanSet) -> dict[str, Any]:
            digest = content_checksum(sorted(facts.digest for facts in scans.all_facts))[:12]
            return {"scans": len(scans), "labelled": len(scans.labelled), "checksum": digest}

        networks = self.model.manifest.networks if self.model else {}
        return {
            "samples": describe(self.samples)
            | {MASK_SOURCES[key]: len(s) for key, s in self.samples_by_source.items()},
            "held_out": describe(self.held_out),
            "other_real": describe(self.real) | {"trained_on": self.split.is_training},
            "model": {part: stored.sha256[:12] for part, stored in networks.items()},
            "modality": self.modality,
            **({"channels": [own.channel.name for own in self.contrasts]} if len(self.contrasts) > 1 else {}),
            **({"spatial_dims": 2} if self.spatial_dims == 2 else {}),
            "intensity": self.samples.intensity.model_dump(),
            "max_scans": self.max_scans,
            "seed": self.seed,
            "intervals": "95%, over patients. They do not cover another training run of the model or of a segmenter.",
        }


def _copy_checks(source: Path) -> dict[str, int]:
    """What generation's own check for copies did, where this package's ``dataset.json`` tells."""
    path = source / "dataset.json" if source.is_dir() else source
    index = read_json(path) if path.suffix == ".json" and path.exists() else {}
    if not isinstance(index, dict) or not index.get("synthetic"):
        return {}
    saved, rejected = ([row for row in index.get(key, ()) if isinstance(row, dict)] for key in ("training", "rejected"))
    return {
        "withheld": sum(row.get("copy_check") == "copy" for row in rejected),
        "drawn_again": sum(bool(row.get("copies_drawn")) for row in saved),
        "unchecked": sum(row.get("copy_check", "unchecked") == "unchecked" for row in saved),
    }


def _mask_digests(scans: ScanSet) -> list[bytes]:
    def digest(scan: Scan) -> torch.Tensor:
        assert scan.label is not None
        return torch.tensor(list(bytes.fromhex(array_checksum(scan.label.numpy()))), dtype=torch.uint8)

    return [value.numpy().tobytes() for value in scans.labelled.values("mask", digest)]
