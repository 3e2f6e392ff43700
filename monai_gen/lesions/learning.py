"""From the training lesions to their profile."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage, special

from monai_gen.data.labels.lesions import Box
from monai_gen.errors import UserError
from monai_gen.lesions.appearance import Appearance, Canvas
from monai_gen.lesions.fields import log_odds, some_rows, widened
from monai_gen.lesions.hosts import Host, Site, fit_tissue, tissue_examples
from monai_gen.lesions.profile import Border, Layer, LesionProfile, Look, Shape, Spread, Tissue
from monai_gen.lesions.shapes import (
    SMALLEST_VOXELS,
    SURROUNDINGS,
    TOUCHING,
    Outline,
    depth_in,
    measure_outline,
    nesting_features,
)

# Each call reads the scans anew, with their patients, so that only one is in memory.
Sites = Callable[[], Iterable[tuple[str, Site]]]

_MEASURED_IN_A_SCAN = 20
_ALIKE_HU = 40
_RAREST_HOST, _RAREST_BORDER, _MOST_BORDERS = 0.2, 0.05, 4


def _pieces(site: Site, labels: Sequence[int]) -> list[tuple[int, Box, np.ndarray]]:
    """The connected lesions, largest first: each one's voxels, a box with its surroundings, and its mask in that."""
    numbers, _ = ndimage.label(np.isin(site.label, labels), TOUCHING)
    found = []
    for number, box in enumerate(ndimage.find_objects(numbers), start=1):
        half = np.array([axis.stop - axis.start for axis in box]) // 4
        box = widened(box, np.maximum(site.reach(SURROUNDINGS), half + 1), numbers.shape)
        found.append((int((mask := numbers[box] == number).sum()), box, mask))
    found.sort(key=lambda piece: -piece[0])
    return found[:1] + [piece for piece in found[1:] if piece[0] >= SMALLEST_VOXELS]


def _nested_labels(sites: Sites) -> list[list[int]]:
    """Groups of labels that mostly lie in the same lesions, each from its outermost label inwards."""
    voxels, depths, shared = Counter[int](), defaultdict[int, float](float), Counter[tuple[int, int]]()
    for _, site in sites():
        for _, box, mask in _pieces(site, site.lesions):
            own, depth = site.label[box][mask], depth_in(site, mask)[mask]
            for label in (present := np.unique(own).tolist()):
                voxels[label] += (count := int((own == label).sum()))
                depths[label] += depth[own == label].sum() - count * depth.mean()
                shared.update({(label, other): count for other in present})
    groups: list[list[int]] = []
    for label, count in voxels.most_common():
        group = next((own for own in groups if any(shared[label, other] > count / 2 for other in own)), None)
        groups.append([label]) if group is None else group.append(label)
    return [sorted(group, key=lambda label: depths[label] / voxels[label]) for group in groups]


def _contacts(label: np.ndarray, mask: np.ndarray) -> dict[int, float]:
    """Each label's share of the voxels that touch the mask."""
    labels, counts = np.unique(label[ndimage.binary_dilation(mask) & ~mask], return_counts=True)
    return dict(zip(labels.tolist(), (counts / counts.sum()).tolist(), strict=True))


def _host_label(site: Site, box: Box, lesion: np.ndarray) -> int:
    """The label that the lesion has taken a bite of, or 0. A cavity may touch it as much, but never lies around it."""
    label, scores = site.label[box], {0: 0.05}
    for other, contact in _contacts(label, lesion).items():
        if other and other not in site.lesions:
            own, between = label == other, np.zeros_like(lesion)
            for axis in range(3):
                before = np.logical_or.accumulate(own, axis)
                between |= before & np.flip(np.logical_or.accumulate(np.flip(own, axis), axis), axis)
            scores[other] = contact * between[lesion].mean()
    return max(scores, key=scores.__getitem__)


class _Places(NamedTuple):
    hosts: dict[int, float]
    borders: list[int]
    tissue: Tissue


def _places(sites: Sites, labels: Sequence[int]) -> _Places:
    votes, contacts, examples, scale_mm = defaultdict[int, float](float), defaultdict[int, float](float), [], 0.0
    for _, site in sites():
        pieces = _pieces(site, labels)[:_MEASURED_IN_A_SCAN]
        for size, box, mask in pieces:
            share = size / sum(piece[0] for piece in pieces)
            votes[_host_label(site, box, mask)] += share
            for other, contact in _contacts(site.label[box], mask).items():
                contacts[other] += share * contact
        if pieces:
            scale_mm = scale_mm or round(site.coarse_mm(site.label.shape), 4)
            examples.append(tissue_examples(site, labels, scale_mm))
    total = sum(votes.values())
    common = {label: vote for label, vote in votes.items() if vote >= _RAREST_HOST * max(votes.values())}
    hosts = {} if votes[0] > total / 2 else {label: round(vote / total, 3) for label, vote in common.items() if label}
    others = [label for label in contacts if label not in (0, *hosts, *site.lesions)]
    others = sorted((label for label in others if contacts[label] > _RAREST_BORDER * total), key=contacts.__getitem__)
    return _Places(hosts, [0, *others[::-1]][:_MOST_BORDERS], fit_tissue(examples, scale_mm))


@dataclass(frozen=True)
class _Lesion:
    """``nested`` has, for each inner label that it holds, that label's share, contrast and examples."""

    patient: str
    voxels: int
    outline: Outline
    appearance: Appearance
    nested: dict[int, tuple[float, np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class _Scan:
    patient: str
    volumes: np.ndarray
    host_volume: float
    attraction: tuple[np.ndarray, np.ndarray]
    lesions: list[_Lesion]


def _measured_lesion(patient: str, host: Host, box: Box, mask: np.ndarray) -> _Lesion:
    site, (inside, closeness) = host.site, host.within(box)
    regions, examples, outer = {}, {}, mask
    for place, label in enumerate(host.own[1:], start=1):
        region = mask & np.isin(site.label[box], host.own[place:])
        if (site.label[box][mask] == label).any() and region.sum() < outer.sum():
            rows, is_inner = nesting_features(site, outer, closeness), region[outer]
            examples[label] = some_rows(rows[is_inner], 300), some_rows(rows[~is_inner], 300)
            regions[label], outer = region, region
    appearance, inner = Canvas(host, box, inside, mask).measure(list(regions.values()))
    sizes = [int(region.sum()) for region in (mask, *regions.values())]
    nested = {label: (sizes[n + 1] / sizes[n], inner[n], *examples[label]) for n, label in enumerate(regions)}
    return _Lesion(patient, sizes[0], measure_outline(site, mask, inside, closeness), appearance, nested)


def _measured_scans(sites: Sites, labels: Sequence[int], places: _Places) -> Iterator[_Scan]:
    for patient, site in sites():
        if pieces := _pieces(site, labels):
            _, box, mask = pieces[0]
            contacts = _contacts(site.label[box], mask)
            present = [label for label in places.hosts if (site.label == label).any()]
            nearest = sorted(present, key=lambda label: contacts.get(label, 0))[-1:]
            try:
                host = Host(site, nearest, labels, places.tissue, places.borders)
            except UserError:
                continue  # Nothing healthy is left to compare its lesions with.
            chosen = pieces[:: -(-len(pieces) // _MEASURED_IN_A_SCAN)]
            lesions = [_measured_lesion(patient, host, box, mask) for _, box, mask in chosen]
            volumes = np.array([piece[0] for piece in pieces]) * site.spacing.prod()
            yield _Scan(patient, volumes, host.volume, host.attraction_examples(), lesions)


def _weights(patients: Sequence[str], sizes: Sequence[float] | None = None) -> np.ndarray:
    """Each patient counts once, and their larger lesions for more, since those are measured better."""
    weights = np.ones(len(patients)) if sizes is None else np.array(sizes, float)
    _, numbers = np.unique(patients, return_inverse=True)
    return weights / np.bincount(numbers, weights)[numbers]


def _weights_of(lesions: Sequence[_Lesion]) -> np.ndarray:
    return _weights([own.patient for own in lesions], [own.voxels**0.5 for own in lesions])


def _contrasts(values: Sequence[np.ndarray] | np.ndarray, weights: np.ndarray) -> list[Spread]:
    sizes = abs(np.average(values, 0, weights))
    return [Spread.fit(own, weights, 0.35 * size) for own, size in zip(np.transpose(values), sizes, strict=True)]


def host_scale(volume: float, usual: float) -> float:
    """How much larger the lesions of a labelled host of this volume are than those of the usual one."""
    return float(np.clip(volume / usual, 1 / 3, 3))


def _shape(scans: Sequence[_Scan], lesions: Sequence[_Lesion], places: _Places) -> Shape:
    by_scan, weights = _weights([scan.patient for scan in scans]), _weights_of(lesions)
    usual = float(f"{np.exp(np.mean(np.log([scan.host_volume for scan in scans]))):.2g}")
    sizes = [np.log(scan.volumes / (host_scale(scan.host_volume, usual) if places.hosts else 1)) for scan in scans]
    largest = Spread.fit([own[0] for own in sizes], by_scan, 0.8)
    further = [(scan.patient, size) for scan, own in zip(scans, sizes, strict=True) for size in own[1:]]
    patients, others = zip(*further or [("", largest.mean - 1.5)], strict=True)
    inside, outside = map(np.concatenate, zip(*(scan.attraction for scan in scans), strict=True))
    attraction, _ = log_odds(inside, outside)
    stretch, roughness, pulls = map(np.array, zip(*(own.outline for own in lesions), strict=True))
    return Shape(
        count=Spread.fit(np.log([len(own) for own in sizes]), by_scan, 0.3),
        largest=largest,
        further=Spread.fit(others, _weights(patients), 0.8),
        host_volume=usual,
        stretch=Spread.fit(stretch, weights, 0.3),
        roughness=Spread.fit(roughness, weights, 0.05),
        borders={
            label: Border(attraction=round(attraction[n], 4), pull=Spread.fit(pulls[:, n], weights, 0.8))
            for n, label in enumerate(places.borders)
        },
    )


def _look(lesions: Sequence[_Lesion]) -> Look:
    weights = _weights_of(lesions)
    columns: list[Any] = list(map(np.array, zip(*(own.appearance for own in lesions), strict=True)))
    seen = Appearance(*columns)
    level = np.average(seen.level, 0, weights)
    offsets, contrasts = seen.level - level, seen.contrast - np.average(seen.contrast, 0, weights)
    # The slope of the contrast against the host's HU. Hosts that hardly differ leave it at 0.
    anchoring = (weights @ (-offsets * contrasts) / (weights @ offsets**2 + _ALIKE_HU**2)).clip(0, 1)
    usual = {
        name: np.exp(np.average(np.log(getattr(seen, name) + 1e-3), 0, weights)).round(4).tolist()
        for name in ("mottling", "mottle_mm", "grain", "edge_mm", "visibility")
    }
    return Look(
        contrast=_contrasts(seen.contrast + anchoring * offsets, weights),
        level=level.round().tolist(),
        anchoring=anchoring.round(4).tolist(),
        core=_contrasts(seen.core, weights),
        spill=round(np.average(seen.spill, weights=weights), 4),
        **usual,
    )


def _layers(labels: Sequence[int], lesions: Sequence[_Lesion]) -> Iterator[Layer]:
    for label in labels:
        if having := [own for own in lesions if label in own.nested]:
            shares, contrasts, inside, outside = zip(*(own.nested[label] for own in having), strict=True)
            weights = _weights_of(having)
            yield Layer(
                label=label,
                chance=round(np.average([label in own.nested for own in lesions], weights=_weights_of(lesions)), 4),
                share=Spread.fit(special.logit(shares), weights, 0.7),
                weights=log_odds(np.concatenate(inside), np.concatenate(outside))[0].round(4).tolist(),
                contrast=_contrasts(contrasts, weights),
            )


def learn_profile(sites: Sites, count: int, spatial_dims: int) -> LesionProfile | None:
    """From ``count`` scans that have lesions. None if they have no healthy tissue to compare those with."""
    kinds = []
    for labels in _nested_labels(sites):
        places = _places(sites, labels)
        if scans := list(_measured_scans(sites, labels, places)):
            lesions = [lesion for scan in scans for lesion in scan.lesions]
            parts = {"shape": _shape(scans, lesions, places), "layers": list(_layers(labels[1:], lesions))}
            parts |= {"hosts": places.hosts, "tissue": places.tissue, "look": _look(lesions)}
            kinds.append({"label": labels[0], "frequency": round(len(scans) / count, 4), **parts})
    return LesionProfile.model_validate({"kinds": kinds, "spatial_dims": spatial_dims}) if kinds else None
