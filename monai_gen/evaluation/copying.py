"""Is it a copy?"""

import logging
from dataclasses import dataclass
from functools import cached_property

import torch

from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.evaluation.findings import Chart, Figure, Finding, LeftOut, require
from monai_gen.evaluation.realism import strip_of
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.evaluation.study import MASK_SOURCES, RealScans, Split, Study
from monai_gen.metrics.copies import CopyDetector, Match, copy_threshold
from monai_gen.metrics.intervals import mean_of, share_of

logger = logging.getLogger(__name__)

_CLOSEST_PAIRS = 5


class _Search:
    """A detector over the training scans, with its threshold from the held-out ones."""

    def __init__(self, split: Split, false_alarms: float) -> None:
        if not split.is_training or not split.other or not split.held_out:
            raise LeftOut("It needs the training scans, as train_data, and real scans that were held out, as data.")
        self.training, self.grid = split.other, split.other.common_grid()
        self.detector = CopyDetector(self.training.thumbnails(self.grid))
        self.held_out = self.similarities(split.held_out)
        self.threshold = copy_threshold(self.held_out, false_alarms)

    def nearest(self, scan: Scan) -> Match:
        return self.detector.nearest(self.grid.thumbnail(scan.image, scan.spacing))

    def similarities(self, scans: ScanSet) -> list[float]:
        training = sorted(facts.scan_digest for facts in self.training.all_facts)
        found = scans.values("nearest", lambda scan: torch.tensor(self.nearest(scan).similarity), self.grid, training)
        return [float(value) for value in found]


@dataclass(frozen=True)
class Copies:
    """``false_alarms`` is the share of held-out real scans that the threshold may flag."""

    false_alarms: float = 0.05
    question = "Is it a copy?"

    def __call__(self, study: Study) -> Finding:
        require(1, samples=study.samples)
        search = _Search(study.split, self.false_alarms)
        scores = dict(zip((c.name for c in study.samples.cases), search.similarities(study.samples), strict=True))
        flagged = sorted((name for name in scores if scores[name] > search.threshold), key=lambda name: -scores[name])
        finding = Finding(
            "The correlation of fine detail with the nearest training scan, over flips and small shifts. A sample is "
            f"flagged above {search.threshold:.3f}, which at most {self.false_alarms:.0%} of the held-out scans "
            "exceed. Passing is no guarantee of privacy, and a mask taken from a patient is itself patient data.",
            protocol={"threshold": search.threshold, "false_alarms": self.false_alarms, "grid": search.grid.shape},
            details={"flagged": flagged, "similarity": scores, "closest_pairs": []},
        )
        lines = {"Real": search.held_out}
        real_share = share_of(value > search.threshold for value in search.held_out)
        groups = {"": ("all samples", study.samples)}
        groups |= {f"_{key}_masks": (f"from {MASK_SOURCES[key]}", s) for key, s in study.samples_by_source.items()}
        for suffix, (title, scans) in groups.items():
            values = [scores[case.name] for case in scans.cases]
            share = share_of(value > search.threshold for value in values)
            finding.figures[f"flagged{suffix}"] = Figure(f"Share flagged, {title}", share, real_share)
            finding.figures[f"similarity{suffix}"] = Figure(
                f"Mean correlation, {title}", mean_of(values), mean_of(search.held_out)
            )
            lines |= {f"Synthetic, {title}": values} if suffix else {}
        curves = {name: [(x, (i + 1) / len(own)) for i, x in enumerate(sorted(own))] for name, own in lines.items()}
        finding.chart = Chart(
            "Correlation with the nearest training scan", "Share at or below", dict(reversed(curves.items()))
        )
        if (finding.figures["flagged"].value.low or 0) > self.false_alarms:  # type: ignore[union-attr]
            finding.warnings.append(
                f"{len(flagged)} of {len(scores)} samples are flagged as copies. Look at the closest pairs."
            )
        self._add_closest_pairs(finding, study, search, scores)
        return finding

    @staticmethod
    def _add_closest_pairs(finding: Finding, study: Study, search: _Search, scores: dict[str, float]) -> None:
        for case in sorted(study.samples.cases, key=lambda case: -scores[case.name])[:_CLOSEST_PAIRS]:
            scan = study.samples.read(case)
            match = search.nearest(scan)
            nearest = search.training.cases[match.index].name
            images = (
                match.aligned(search.grid.thumbnail(scan.image, scan.spacing)),
                search.detector.training[match.index],
            )
            captions = f"Synthetic, aligned: {case.name}", f"Training scan: {nearest}, at {match.similarity:.3f}"
            strips = [strip_of(study, Scan(image[None], None, search.grid.spacing)) for image in images]
            finding.pictures.append(list(zip(captions, strips, strict=True)))
            finding.details["closest_pairs"].append(
                {
                    "sample": case.name,
                    "training_scan": nearest,
                    "similarity": match.similarity,
                    "flipped_axes": match.flips,
                }
            )


class CopyGuard:
    """The report's check for copies, as ``SampleGenerator``'s ``withhold``. It reads no scan until ``ready``."""

    def __init__(self, real: RealScans, *, false_alarms: float = 0.05) -> None:
        self.real, self.false_alarms = real, false_alarms

    def ready(self) -> "CopyGuard":
        """Read the real scans and set the threshold. Every rank must call it."""
        count, threshold = len(self._search.held_out), self._search.threshold
        logger.info("Samples that correlate with a training scan at over %.3f are withheld.", threshold)
        if count * self.false_alarms < 1:
            logger.warning("That threshold is from only %d held-out scan(s), and is unstable.", count)
        for warning in self.real.split.warnings:
            logger.warning(warning)
        return self

    @cached_property
    def _search(self) -> _Search:
        try:
            return _Search(self.real.split, self.false_alarms)
        except LeftOut as reason:
            raise UserError(f"withhold_copies cannot work. {reason}") from None

    def __call__(self, image: Volume, modality: str) -> list[str]:
        """A sentence if the image, in output units, is flagged. It names no patient, since samples get shared."""
        search, ras = self._search, image.to_ras()
        try:
            scaled = search.training.intensity.normalize(ras.array, modality)
        except UserError:
            return []  # A flat image is no copy.
        similarity = search.nearest(Scan(torch.from_numpy(scaled), None, ras.spacing)).similarity
        flagged = similarity > search.threshold
        return [f"it correlates with a training scan at {similarity:.3f}, over {search.threshold:.3f}"] * flagged
