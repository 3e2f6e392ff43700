"""Is it a copy?"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from monai_gen.data.volume import Volume
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError, brief
from monai_gen.evaluation.contrasts import Contrast
from monai_gen.evaluation.findings import Figure, Finding, LeftOut, require
from monai_gen.evaluation.page import Chart
from monai_gen.evaluation.real_scans import RealScans, Split
from monai_gen.evaluation.realism import strip_of
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.evaluation.study import MASK_SOURCES, Study
from monai_gen.metrics.copies import CopyDetector
from monai_gen.metrics.intervals import mean_of, share_of

logger = logging.getLogger(__name__)

_CLOSEST_PAIRS = 5


class _Search:
    """A detector over one channel of the training scans, with its threshold from the held-out ones.

    ``duplicates`` names the training scan that each held-out scan repeats, if it does.
    """

    def __init__(self, split: Split, channel: int, false_alarms: float) -> None:
        self.training, self.grid, self.channel = split.other, split.other.common_grid(), channel
        thumbnails = self.training.thumbnails(self.grid, channel)
        self.detector = CopyDetector(thumbnails, spatial_dims=self.grid.spatial_dims)
        matches = self.matches(split.held_out)
        threshold = self.detector.threshold([similarity for similarity, _ in matches], false_alarms)
        self.threshold, self.held_out = threshold.value, threshold.basis
        self.duplicates = {split.held_out.cases[place].name: matches[place][1] for place in threshold.duplicates}
        self.similarities = {case.name: own for case, (own, _) in zip(split.held_out.cases, matches, strict=True)}

    def thumbnail(self, scan: Scan) -> torch.Tensor:
        return self.grid.thumbnail(scan.channels[self.channel], scan.spacing)

    def matches(self, scans: ScanSet) -> list[tuple[float, str]]:
        """For each scan, its similarity with the nearest training scan, and that one's name."""

        def match(scan: Scan) -> torch.Tensor:
            found = self.detector.nearest(self.thumbnail(scan))
            return torch.tensor([found.similarity, found.index])

        training = [facts.scan_digest for facts in self.training.all_facts]
        found = scans.values("nearest", match, self.grid, self.channel, self.training.picked, training)
        return [(float(similarity), self.training.cases[int(index)].name) for similarity, index in found]


def _searches(split: Split, false_alarms: float) -> list[_Search]:
    """One for each channel. They share the false alarms, since any of them can flag a scan."""
    if not split.is_training or not split.other or not (split.held_out or split.duplicates):
        raise LeftOut("It needs the training scans, as train_data, and real scans that were held out, as data.")
    count = split.other.num_channels
    return [_Search(split, channel, false_alarms / count) for channel in range(count)]


def _near_duplicates(searches: Sequence[_Search]) -> dict[str, str]:
    return {name: other for search in searches for name, other in search.duplicates.items()}


def _cautions(searches: Sequence[_Search]) -> list[str]:
    found = []
    if duplicates := _near_duplicates(searches):
        pairs = brief(f"{name} repeats {other}" for name, other in duplicates.items())
        found.append(
            f"The threshold for copies ignores these held-out scans, which are near-duplicates of training scans: "
            f"{pairs}. They flatter the other measures, so remove them, or split by patient."
        )
    if any(len(search.duplicates) == len(search.similarities) for search in searches):
        found.append("Every held-out scan repeats a training scan, so the threshold is from the training scans alone.")
    return found


@dataclass(frozen=True)
class Copies:
    """``false_alarms`` is the share of held-out real scans that the threshold may flag."""

    false_alarms: float = 0.05
    question = "Is it a copy?"

    def __call__(self, study: Study) -> Finding:
        require(1, samples=study.samples)
        searches, names = _searches(study.split, self.false_alarms), [case.name for case in study.samples.cases]
        limits = ", ".join(own.title(f"{s.threshold:.3f}") for own, s in zip(study.contrasts, searches, strict=True))
        finding = Finding(
            f"The correlation of fine detail with the nearest training {'slice' if study.spatial_dims == 2 else 'scan'}"
            f", over flips and small shifts. A sample is flagged above {limits}, which at most "
            f"{self.false_alarms:.0%} of the held-out scans exceed. Passing is no guarantee of privacy, and a mask "
            "taken from a patient is itself patient data.",
            protocol={"false_alarms": self.false_alarms, "grid": searches[0].grid.shape},
            details={"closest_pairs": [], "duplicates": {**study.split.duplicates, **_near_duplicates(searches)}},
            chart=Chart("Correlation with the nearest training scan", "Share at or below", {}),
            warnings=_cautions(searches),
        )
        excess = dict.fromkeys(names, -2.0)
        for contrast, search in zip(study.contrasts, searches, strict=True):
            scores = {name: own for name, (own, _) in zip(names, search.matches(study.samples), strict=True)}
            excess = {name: max(excess[name], scores[name] - search.threshold) for name in names}
            self._add_figures(finding, study, contrast, search, scores)
            self._add_closest_pairs(finding, study, contrast, search, scores)
        flagged = finding.details["flagged"] = sorted((n for n in names if excess[n] > 0), key=lambda n: -excess[n])
        share = share_of(excess[name] > 0 for name in names)
        if len(searches) > 1:
            distinct = [name for name in searches[0].similarities if name not in finding.details["duplicates"]]
            real = [any(search.similarities[name] > search.threshold for search in searches) for name in distinct]
            overall = Figure("Share flagged in any channel", share, share_of(real) if real else None)
            finding.figures = {"flagged": overall, **finding.figures}
        if (share.low or 0) > self.false_alarms:
            finding.warnings.append(
                f"{len(flagged)} of {len(names)} samples are flagged as copies. Look at the closest pairs."
            )
        return finding

    @staticmethod
    def _add_figures(
        finding: Finding, study: Study, contrast: Contrast, search: _Search, scores: dict[str, float]
    ) -> None:
        finding.protocol[contrast.key("threshold")] = search.threshold
        finding.details[contrast.key("similarity")] = scores
        lines = {"Real": search.held_out}
        real_share = share_of(value > search.threshold for value in search.held_out) if search.held_out else None
        groups = {"": ("all samples", study.samples)}
        groups |= {f"_{key}_masks": (f"from {MASK_SOURCES[key]}", s) for key, s in study.samples_by_source.items()}
        for suffix, (title, scans) in groups.items():
            values = [scores[case.name] for case in scans.cases]
            share = share_of(value > search.threshold for value in values)
            finding.figures[contrast.key(f"flagged{suffix}")] = Figure(
                contrast.title(f"Share flagged, {title}"), share, real_share
            )
            finding.figures[contrast.key(f"similarity{suffix}")] = Figure(
                contrast.title(f"Mean correlation, {title}"), mean_of(values), mean_of(search.held_out)
            )
            lines |= {f"Synthetic, {title}": values} if suffix else {}
        assert finding.chart is not None
        for name, own in reversed(lines.items()):
            finding.chart.lines[contrast.title(name)] = [(x, (i + 1) / len(own)) for i, x in enumerate(sorted(own))]

    @staticmethod
    def _add_closest_pairs(
        finding: Finding, study: Study, contrast: Contrast, search: _Search, scores: dict[str, float]
    ) -> None:
        for case in sorted(study.samples.cases, key=lambda case: -scores[case.name])[:_CLOSEST_PAIRS]:
            thumbnail = search.thumbnail(study.samples.read(case))
            match = search.detector.nearest(thumbnail)
            nearest = search.training.cases[match.index].name
            images = {
                f"Synthetic, aligned: {case.name}": match.aligned(thumbnail),
                f"Training scan: {nearest}, at {match.similarity:.3f}": match.matched(search.detector.training),
            }
            scan = Scan(thumbnail[None], None, search.grid.spacing)
            finding.pictures.append(
                [(contrast.title(k), strip_of(study, scan, x, contrast)) for k, x in images.items()]
            )
            pair = {"sample": case.name, "training_scan": nearest, "similarity": match.similarity}
            pair |= {"flipped_axes": match.flips, **({"slices": match.slices} if match.slices else {})}
            finding.details["closest_pairs"].append(
                pair | ({} if contrast.only else {"channel": contrast.channel.name})
            )


class CopyGuard:
    """The report's check for copies, as ``SampleGenerator``'s ``withhold``. It reads no scan until ``ready``."""

    def __init__(self, real: RealScans, *, false_alarms: float = 0.05) -> None:
        self.real, self.false_alarms = real, false_alarms

    def ready(self) -> "CopyGuard":
        """Read the real scans and set the threshold. Every rank must call it."""
        count = min(len(search.held_out) for search in self._searches)
        limits = ", ".join(f"{search.threshold:.3f}" for search in self._searches)
        logger.info("Samples that correlate with a training scan at over %s are withheld.", limits)
        if count * self.false_alarms < 1:
            logger.warning("That threshold is from only %d held-out scan(s), and is unstable.", count)
        for warning in (*self.real.split.warnings, *_cautions(self._searches)):
            logger.warning(warning)
        return self

    @cached_property
    def _searches(self) -> list[_Search]:
        try:
            return _searches(self.real.split, self.false_alarms)
        except LeftOut as reason:
            raise UserError(f"withhold_copies cannot work. {reason}") from None

    def __call__(self, image: Volume, modality: str) -> list[str]:
        """A sentence if the image, in output units, is flagged. It names no patient, since samples get shared."""
        training = self._searches[0].training
        turned, rule = WorkingGrid(spatial_dims=training.spatial_dims).working(image), training.intensity
        for search, channel in zip(self._searches, rule.channels_of(modality, len(turned.array)), strict=False):
            own = rule.model_copy(update={"channels": (channel,)})
            try:
                scaled = own.normalize(turned.array[search.channel, None], channel.modality)
            except UserError:
                continue  # A flat image is no copy.
            thumbnail = search.grid.thumbnail(torch.from_numpy(scaled[0]), turned.spacing)
            if (similarity := search.detector.nearest(thumbnail).similarity) > search.threshold:
                return [f"it correlates with a training scan at {similarity:.3f}, over {search.threshold:.3f}"]
        return []
