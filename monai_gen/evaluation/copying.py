"""Is it a copy?"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from monai_gen import distributed
from monai_gen.data.volume import Volume
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError, brief
from monai_gen.evaluation.contrasts import Contrast
from monai_gen.evaluation.findings import Figure, Finding, LeftOut, require
from monai_gen.evaluation.page import Chart
from monai_gen.evaluation.real_scans import RealScans, Split
from monai_gen.evaluation.realism import strip_of
from monai_gen.evaluation.scans import Scan, ScanSet, compact
from monai_gen.evaluation.study import MASK_SOURCES, Study
from monai_gen.metrics.copies import CopyDetector
from monai_gen.metrics.intervals import Estimate, mean_of, share_of
from monai_gen.metrics.thumbnails import Resolution, labelled_box

logger = logging.getLogger(__name__)

_CLOSEST_PAIRS = 5


class _Search:
    """A detector over one channel of the training scans, with its threshold from the held-out ones.

    With no ``channel`` it is over their masks. ``duplicates`` names the training scan that each held-out scan repeats,
    if it does.
    """

    def __init__(self, training: ScanSet, held_out: ScanSet, channel: int | None, false_alarms: float) -> None:
        self.training, self.channel, dims = training, channel, training.spatial_dims
        shapes, spacings = zip(*((facts.shape, facts.spacing) for facts in training.all_facts), strict=True)
        if channel is None:
            self.resolution = Resolution.of([own.tolist() for own in training.values("box", _box)], spacings, dims)
            thumbnails = training.derived(
                "mask_thumbnail", lambda scan: compact("mask", self.thumbnail(scan)[None]), self.resolution, key="mask"
            )
        else:
            self.resolution = Resolution.of(shapes, spacings, dims)
            thumbnails = training.thumbnails(self.resolution, channel)
        self.detector = CopyDetector(thumbnails, spatial_dims=dims, of_masks=channel is None)
        matches = self.matches(held_out)
        threshold = self.detector.threshold([similarity for similarity, _ in matches], false_alarms)
        self.threshold, self.held_out, self.calibrated = threshold.value, threshold.basis, threshold.calibrated
        self.duplicates = {held_out.cases[place].name: matches[place][1] for place in threshold.duplicates}
        self.similarities = {case.name: own for case, (own, _) in zip(held_out.cases, matches, strict=True)}

    def thumbnail(self, scan: Scan) -> torch.Tensor:
        if self.channel is not None:
            return self.resolution.thumbnail(scan.channels[self.channel], scan.spacing)
        assert scan.label is not None
        return self.resolution.mask_thumbnail(scan.label, scan.spacing)

    def matches(self, scans: ScanSet) -> list[tuple[float, str]]:
        """For each scan, its similarity with the nearest training scan, and that one's name."""

        def match(scan: Scan) -> torch.Tensor:
            found = self.detector.matches(self.thumbnail(scan))[0]
            return torch.tensor([found.similarity, found.source.scan])

        found = scans.values("nearest", match, *self._protocol)
        return [(float(similarity), self.training.cases[int(index)].name) for similarity, index in found]

    @property
    def _protocol(self) -> tuple[object, ...]:
        return self.resolution, self.channel, self.training.picked, [facts.digest for facts in self.training.all_facts]

    def copy_similarity(self, image: torch.Tensor, label: torch.Tensor | None, spacing: Sequence[float]) -> float:
        """The similarity of an (X, Y, Z) image that is a copy, and 0 for any other."""
        matches = self.detector.matches(self.resolution.thumbnail(image, spacing))
        is_near = matches[0].similarity > self.threshold
        labels = self.resolution.label_thumbnails(label, spacing) if is_near and label is not None else []
        return next((own.similarity for own in matches if self.detector.is_copy(own, labels, self.threshold)), 0.0)

    def copies(self, scans: ScanSet) -> set[str]:
        def similarity(scan: Scan) -> torch.Tensor:
            assert self.channel is not None
            return torch.tensor(self.copy_similarity(scan.channels[self.channel], scan.label, scan.spacing))

        matches = zip(scans.cases, self.matches(scans), strict=True)
        near = scans.of(case for case, (own, _) in matches if own > self.threshold)
        found = near.values("copy", similarity, *self._protocol, self.threshold)
        return {case.name for case, own in zip(near.cases, found, strict=True) if own}


def _box(scan: Scan) -> torch.Tensor:
    assert scan.label is not None
    return torch.tensor([own.stop - own.start for own in labelled_box(scan.label)])


def _searches(split: Split, false_alarms: float) -> list[_Search]:
    """One for each channel. They share the false alarms, since any of them can flag a scan."""
    if not split.is_training or not split.other:
        raise LeftOut("It needs the training scans, as train_data.")
    count = split.other.num_channels
    return [_Search(split.other, split.held_out, channel, false_alarms / count) for channel in range(count)]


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
    if not all(search.calibrated for search in searches):
        found.append("There are too few real scans to set a threshold for copies, so only near-duplicates are found.")
    elif any(len(search.duplicates) == len(search.similarities) for search in searches):
        found.append("No distinct scan is held out, so the threshold for copies is from the training scans alone.")
    return found


def _share(scans: ScanSet, flagged: Collection[str]) -> Estimate | None:
    return share_of((case.name in flagged for case in scans.cases), scans.groups) if scans else None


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
            f", or a part of it, once the two are registered. A sample is flagged above {limits}, which at most "
            f"{self.false_alarms:.0%} of the held-out scans exceed, unless its mask alone explains the likeness. "
            "Passing is no guarantee of privacy, and a mask taken from a patient is itself patient data.",
            protocol={"false_alarms": self.false_alarms, "voxel_size": searches[0].resolution.side},
            details={
                "closest_pairs": [],
                "duplicates": {**study.split.duplicates, **_near_duplicates(searches)},
            },
            chart=Chart("Correlation with the nearest training scan", "Share at or below", {}),
            warnings=_cautions(searches),
        )
        copies: dict[str, float] = {}
        distinct = study.split.held_out.of(
            case for case in study.split.held_out.cases if case.name not in finding.details["duplicates"]
        )
        real_copies = set[str]()
        for contrast, search in zip(study.contrasts, searches, strict=True):
            scores = {name: own for name, (own, _) in zip(names, search.matches(study.samples), strict=True)}
            flagged, real = search.copies(study.samples), search.copies(distinct)
            copies |= {name: max(scores[name], copies.get(name, 0)) for name in flagged}
            real_copies |= real
            self._add_figures(finding, study, contrast, search, scores, flagged, _share(distinct, real))
            self._add_closest_pairs(finding, study, contrast, search, scores, flagged)
        finding.details["flagged"] = sorted(copies, key=lambda name: (-copies[name], name))
        if len(searches) > 1:
            shares = _share(study.samples, copies), _share(distinct, real_copies)
            finding.figures = {"flagged": Figure("Share flagged in any channel", *shares), **finding.figures}
        if copies:
            finding.warnings.append(
                f"{len(copies)} of {len(names)} samples are flagged as copies: {brief(finding.details['flagged'])}. "
                "Look at the closest pairs before you share them."
            )
        return finding

    @staticmethod
    def _add_figures(
        finding: Finding,
        study: Study,
        contrast: Contrast,
        search: _Search,
        scores: dict[str, float],
        flagged: set[str],
        real_share: Estimate | None,
    ) -> None:
        finding.protocol[contrast.key("threshold")] = search.threshold
        finding.details[contrast.key("similarity")] = scores
        lines = {"Real": search.held_out}
        groups = {"": ("all samples", study.samples)}
        groups |= {f"_{key}_masks": (f"from {MASK_SOURCES[key]}", s) for key, s in study.samples_by_source.items()}
        for suffix, (title, scans) in groups.items():
            values = [scores[case.name] for case in scans.cases]
            finding.figures[contrast.key(f"flagged{suffix}")] = Figure(
                contrast.title(f"Share flagged, {title}"), _share(scans, flagged), real_share
            )
            means = mean_of(scans.by_patient(values)), mean_of(search.held_out)
            title_of_means = contrast.title(f"Mean correlation, {title}")
            finding.figures[contrast.key(f"similarity{suffix}")] = Figure(title_of_means, *means)
            lines |= {f"Synthetic, {title}": values} if suffix else {}
        assert finding.chart is not None
        for name, own in reversed(lines.items()):
            finding.chart.lines[contrast.title(name)] = [(x, (i + 1) / len(own)) for i, x in enumerate(sorted(own))]

    @staticmethod
    def _add_closest_pairs(
        finding: Finding, study: Study, contrast: Contrast, search: _Search, scores: dict[str, float], flagged: set[str]
    ) -> None:
        closest = sorted(study.samples.cases, key=lambda case: (case.name not in flagged, -scores[case.name]))
        for case in closest[:_CLOSEST_PAIRS]:
            match = search.detector.matches(search.thumbnail(study.samples.read(case)))[0]
            nearest = search.training.cases[match.source.scan].name
            images = {
                f"Synthetic, aligned: {case.name}{', flagged' * (case.name in flagged)}": match.pair[0],
                f"Real training scan: {nearest}, at {match.similarity:.3f}": match.pair[1],
            }
            scan = Scan(match.pair, None, [search.resolution.side] * 3)
            finding.pictures.append(
                [(contrast.title(k), strip_of(study, scan, x, contrast)) for k, x in images.items()]
            )
            pair = {"sample": case.name, "training_scan": nearest, "similarity": match.similarity}
            pair |= {"share": match.share, **({"slices": match.slices} if study.spatial_dims == 2 else {})}
            finding.details["closest_pairs"].append(
                pair | ({} if contrast.only else {"channel": contrast.channel.name})
            )


class CopyGuard:
    """The report's check for copies, for use during generation. It reads no scan until ``ready``."""

    def __init__(self, real: RealScans, *, false_alarms: float = 0.05) -> None:
        self.real, self.false_alarms = real, false_alarms
        self._searches: list[_Search] | None = None
        self._mask_search: _Search | None = None

    def ready(self) -> "CopyGuard":
        """Read the real scans and set the threshold, once. Only a fault in scans that the user named is an error."""
        if self._searches is not None:
            return self
        try:
            with distributed.alone():
                self._searches = _searches(self.real.split, self.false_alarms)
        except (LeftOut, UserError) as reason:
            if self.real.are_given and isinstance(reason, UserError):
                raise
            logger.info("Samples are not checked for copies, and are marked as unchecked. %s", reason)
            self._searches = []
            return self
        logger.info("Samples are checked for copies of %d training scan(s).", len(self.real.split.other))
        for warning in (*self.real.split.warnings, *_cautions(self._searches)):
            logger.warning(warning)
        return self

    def __call__(self, image: Volume, modality: str, mask: Volume | None = None) -> list[str] | None:
        """A sentence if the image, in output units, is a copy. It names no patient, since samples get shared.

        For any other image the list is empty. None means unchecked: training scans are out of reach, or too few.
        """
        self.ready()
        if not (searches := self._searches):
            return None
        training = searches[0].training
        grid, rule = WorkingGrid(spatial_dims=training.spatial_dims), training.intensity
        turned = grid.working(image)
        label = None if mask is None else torch.from_numpy(grid.working_label(mask).array[0].copy())
        channels = rule.channels_of(modality, len(turned.array))
        for search, channel, array in zip(searches, channels, turned.array, strict=False):
            own = rule.model_copy(update={"channels": (channel,), "shared_scale": ()})
            try:
                scaled = own.normalize(array[None], channel.modality)
            except UserError:
                continue  # A flat image is no copy.
            if similarity := search.copy_similarity(torch.from_numpy(scaled[0]), label, turned.spacing):
                return [f"it is a copy of a training scan, with a correlation of {similarity:.3f}"]
        return self._passed(searches)

    def check_mask(self, mask: Volume) -> list[str] | None:
        """The same for a label map, against the training scans' masks. Its labels' ids do not matter."""
        self.ready()
        if not self._searches or not (training := self.real.split.other.labelled):
            return None
        if (search := self._mask_search) is None:
            with distributed.alone():
                search = _Search(training, self.real.split.held_out.labelled, None, self.false_alarms)
            self._mask_search = search
        turned = WorkingGrid(spatial_dims=training.spatial_dims).working_label(mask)
        thumbnail = search.resolution.mask_thumbnail(torch.from_numpy(turned.array[0].copy()), turned.spacing)
        if (similarity := search.detector.matches(thumbnail)[0].similarity) > search.threshold:
            return [f"it is a copy of a training mask, with a correlation of {similarity:.3f}"]
        return self._passed([search])

    def _passed(self, searches: Sequence[_Search]) -> list[str] | None:
        return [] if all(search.calibrated for search in searches) and not self.real.split.unreached else None
