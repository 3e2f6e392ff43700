"""Which scans are compared, and what the reader should know about them."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_gen.data.cases import Case
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.modality import IntensityRule, is_ct
from monai_gen.data.phantoms import write_phantoms
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.survey import survey
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.files import array_checksum, content_checksum
from monai_gen.weights import Manifest, ModelFolder

logger = logging.getLogger(__name__)

# With fewer held-out scans, no threshold flags as few as 5% of them without flagging none.
_ENOUGH_SCANS = 20
MASK_SOURCES = {"training": "training masks", "held_out": "held-out masks", "other": "other masks"}


@dataclass(frozen=True)
class Split:
    """``other`` is the second real set. ``is_training`` says that it is what the model was trained on."""

    held_out: ScanSet
    other: ScanSet
    is_training: bool
    label_names: Mapping[int, str]
    warnings: Sequence[str] = ()


class RealScans:
    """Held-out scans and training scans. Nothing is read until ``split`` is asked for.

    Args:
        data: real scans that the model has not seen; None is the phantoms. Those that ``model`` or ``train_data``
            shows to be training scans are counted as such. A ``TrainingData`` gives its own split.
    """

    def __init__(
        self,
        data: Path | TrainingData | None,
        *,
        cache: Path,
        train_data: Path | None = None,
        model: ModelFolder | None = None,
        modality: str | None = None,
        channels: Sequence[int] | None = None,
        seed: int = 0,
    ) -> None:
        self.data, self.train_data, self.cache, self.model = data, train_data, Path(cache), model
        self.modality, self.channels, self.seed = modality, channels, seed

    @cached_property
    def manifest(self) -> Manifest:
        return self.model.manifest if self.model else Manifest()

    def read(
        self, source: Path, modality: str | None, channels: Sequence[int] | None
    ) -> tuple[ScanSet, Mapping[int, str], list[str]]:
        """The sound scans of a source, its label names and its faults. ``modality`` is for cases that state none."""
        listed = read_data_list(source, modality=self.modality, channels=channels)
        cases = [replace(case, modality=case.modality or modality) for case in listed.cases if case.images]
        if any(case.modality is None for case in cases):
            raise UserError(f"{source} does not give the modality of its scans. Set --modality, such as ct or mri.")
        rule = self.manifest.intensity or IntensityRule()
        facts, problems = survey(cases, rule, memory=self.cache / f"checked-{content_checksum(source)[:12]}.json")
        scans = ScanSet([case for case in cases if case.name in facts], facts, rule, self.cache)
        return scans, listed.label_names, [*listed.problems, *problems]

    def _read_real(self, source: Path) -> tuple[ScanSet, Mapping[int, str]]:
        known = self.manifest.scans.modalities[0] if self.manifest.scans else None
        scans, names, problems = self.read(source, known, self.channels)
        raise_problems(f"{source} has {len(problems)} problem(s):", problems)
        return scans, names

    @cached_property
    def split(self) -> Split:
        if isinstance(data := self.data, TrainingData):
            scans = ScanSet([], data.facts, data.intensity, self.cache)
            held_out, training = (scans.of(c for c in cases if c.images) for cases in (data.validation, data.train))
            return Split(held_out, training, True, data.label_names)
        scans, names = self._read_real(data or write_phantoms(self.cache / "phantoms"))
        training = self._read_real(self.train_data)[0] if self.train_data else scans.of([])
        listed = {facts.scan_digest for facts in training.all_facts}
        hashes = self.manifest.training_cases
        trained_on = set(hashes.hashes if hashes else ())

        def was_trained_on(digest: str) -> bool:
            return digest in listed or (hashes is not None and hashes.hash(digest) in trained_on)

        seen = [case for case in scans.cases if was_trained_on(scans.facts[case.name].scan_digest)]
        held_out, warnings = scans.of(case for case in scans.cases if case not in seen), []
        if seen:
            warnings.append(
                f"{len(seen)} of the {len(scans)} scans in data overlap with the training cases "
                f"({brief((case.name for case in seen), 3)}), and are not counted as held out."
            )
        training = training or scans.of(seen)
        if hashes and (absent := trained_on - {hashes.hash(facts.scan_digest) for facts in training.all_facts}):
            warnings.append(f"{len(absent)} of the model's training scans were not given, so no copy of them is found.")
        names = {**self.manifest.labels.names, **names}
        if training:
            return Split(held_out, training, True, names, warnings)
        warnings.append("No training scans are known, so data is halved to give two real sets. Set train_data.")
        cases = held_out.drawn(seed=self.seed).cases
        return Split(scans.of(cases[::2]), scans.of(cases[1::2]), False, names, warnings)


class Study:
    """The samples beside two real sets: ``held_out``, which both others are compared with, and ``real``.

    Args:
        samples: a folder or data list from any generator; by default, the ``samples`` beside the model.
        max_scans: of each set, for the measures that do not need them all.
        strict: refuse samples of which none can be read. Otherwise the report says so.
    """

    def __init__(
        self, real: RealScans, samples: Path | None, *, max_scans: int = 200, seed: int = 0, strict: bool = True
    ) -> None:
        samples = samples or (real.model.path.parent / "samples" if real.model else None)
        if samples is None or not samples.exists():
            raise UserError("Set --samples to a folder or a data list of synthetic scans.")
        self.model, self.split, self.max_scans, self.seed = real.model, real.split, max_scans, seed
        self.held_out, self.real, self.label_names = self.split.held_out, self.split.other, self.split.label_names
        self.modality = next((case.modality for case in (*self.held_out.cases, *self.real.cases)), None) or "unknown"
        self.samples, _, problems = real.read(samples, self.modality, (0,))
        if strict and not self.samples:
            raise_problems(f"{samples} has no usable sample:", problems)
        self.warnings = [*self.split.warnings, *(f"A sample is left out: {problem}" for problem in problems)]
        if not self.held_out and len(self.real) > 1:
            self.warnings.append(
                "No real scan is held out, so half of the training scans stand in. Figures flatter the model."
            )
            cases = self.real.drawn(seed=seed).cases
            self.held_out, self.real = self.real.of(cases[::2]), self.real.of(cases[1::2])
        self.warnings += self._cautions()

    def _cautions(self) -> list[str]:
        sets = {"held-out real scans": self.held_out, "other real scans": self.real, "samples": self.samples}
        found = [
            f"Too few cases: {len(scans)} {name}. Below {_ENOUGH_SCANS}, intervals are wide and figures unstable."
            for name, scans in sets.items()
            if len(scans) < _ENOUGH_SCANS
        ]
        if self.samples and self.held_out:
            own, real = (np.median([f.spacing for f in s.all_facts], axis=0) for s in (self.samples, self.held_out))
            if not np.allclose(own, real, rtol=0.15):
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
            "intensity": self.samples.intensity.model_dump(),
            "max_scans": self.max_scans,
            "seed": self.seed,
            "intervals": "95%, over scans. They do not cover another training run of the model or of a segmenter.",
        }


def _mask_digests(scans: ScanSet) -> list[bytes]:
    def digest(scan: Scan) -> torch.Tensor:
        assert scan.label is not None
        return torch.tensor(list(bytes.fromhex(array_checksum(scan.label.numpy()))), dtype=torch.uint8)

    return [value.numpy().tobytes() for value in scans.labelled.values("mask", digest)]
