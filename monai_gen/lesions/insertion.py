"""New lesions in a real scan. One that cannot be seen, or that seems to reach beyond its label, is drawn again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from monai_gen.data.labels.lesions import Box
from monai_gen.errors import UserError
from monai_gen.lesions.appearance import MARGIN, Canvas, draw_contrast
from monai_gen.lesions.fields import box_around
from monai_gen.lesions.hosts import Host, Site
from monai_gen.lesions.learning import host_scale
from monai_gen.lesions.profile import LesionKind, LesionProfile, Spread
from monai_gen.lesions.shapes import SURROUNDINGS, draw_layers, draw_outline

_MOST_LESIONS = 200
# A scan needs its first lesion, and can do without a further one.
_DRAWS_IN_AN_ATTEMPT, _DRAWS_OF_FURTHER = 10, 4
# Faint lesions are the hard ones, and teach most. So only those far below the real ones' visibility are dropped.
_FAINTEST = 0.4
_SPILL_ALLOWED = 0.1
_TEXTURE_RANGE = (0.6, 1.5)


@dataclass
class Insertion:
    """The scan and label map with the new lesions, and the ``region`` outside which nothing has changed.

    Each lesion has a volume in cubic mm and a visibility. ``faults`` says why none passed the checks, in which case
    the last draw is kept.
    """

    image: np.ndarray
    label: np.ndarray
    region: np.ndarray
    volumes: list[float] = field(default_factory=list)
    visibilities: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


class _Draft(NamedTuple):
    canvas: Canvas
    image: np.ndarray
    regions: dict[int, np.ndarray]
    visibility: float
    fault: str | None


def _restricted(kind: LesionKind, labels: Sequence[int]) -> LesionKind:
    """With only these labels. A nested one that is left outermost keeps its contrast against the host."""
    first = next(place for place, label in enumerate(kind.labels) if label in labels)
    contrast = [
        Spread(mean=sum(own.mean for own in spreads), deviation=spreads[-1].deviation)
        for spreads in zip(kind.look.contrast, *(layer.contrast for layer in kind.layers[:first]), strict=True)
    ]
    layers = [layer for layer in kind.layers[first:] if layer.label in labels]
    look = kind.look.model_copy(update={"contrast": contrast, **({"visibility": 0, "spill": 1} if first else {})})
    return kind.model_copy(update={"label": kind.labels[first], "layers": layers, "look": look})


@dataclass(frozen=True)
class Inserter:
    """Draws lesions from a profile. Each range that is None follows the real lesions.

    Args:
        labels: the lesion labels to draw.
        hosts: the labels to draw them in, in place of those that were learnt.
        count: the range of the number of lesions of each kind.
        radius_mm: that of the radius of a ball with a lesion's volume, or in a picture of a disc with its area.
        contrast, texture: those of the contrast and of the texture's strength, where 1 is the real lesions' mean.
        attempts: each is ten draws of a lesion.
    """

    profile: LesionProfile
    labels: Sequence[int]
    hosts: Sequence[int] = ()
    count: Sequence[int] | None = None
    radius_mm: tuple[float, float] | None = None
    contrast: tuple[float, float] | None = None
    texture: tuple[float, float] | None = None
    attempts: int = 3

    def __call__(self, site: Site, rng: np.random.Generator, lesion_mask: np.ndarray | None = None) -> Insertion:
        """With ``lesion_mask``, that is the one lesion's outline."""
        kinds = [own for own in self.profile.kinds if set(own.labels) & set(self.labels)]
        if (channels := len(kinds[0].look.contrast)) != len(site.image):
            raise UserError(f"The model's lesions have {channels} contrast(s), and this scan has {len(site.image)}.")
        label = site.label.astype(np.int16 if max(self.labels) > 255 else site.label.dtype)
        result = Insertion(site.image.astype(np.float32), label, np.zeros(label.shape, bool))
        site = replace(site, image=result.image, label=label, lesions=self.profile.labels)
        if lesion_mask is not None:
            kind = next(own for own in kinds if self.labels[0] in own.labels)
            self._fill(result, _restricted(kind, self.labels), site, lesion_mask, rng)
            return result
        choices = [(kind, hosts) for kind in kinds if (hosts := self._host_labels(kind, site, rng)) is not None]
        if not choices:
            wanted = list(self.hosts) or sorted({label for kind in kinds for label in kind.hosts})
            raise UserError(f"Its label map has none of host_labels, {wanted}, to put a lesion in.")
        shares = np.array([kind.frequency for kind, _ in choices])
        chosen = [choice for choice, share in zip(choices, shares, strict=True) if rng.random() < share]
        for kind, hosts in chosen or [choices[rng.choice(len(choices), p=shares / shares.sum())]]:
            host = Host(site, hosts, kind.labels, kind.tissue, list(kind.shape.borders))
            self._scatter(result, _restricted(kind, self.labels), host, rng)
        if not result.volumes:
            raise UserError("Its host has no room for a lesion. Name a larger one with host_labels.")
        return result

    def _host_labels(self, kind: LesionKind, site: Site, rng: np.random.Generator) -> list[int] | None:
        """Empty for a tissue that is found by intensity, as it is in a scan without organ labels. None for no host."""
        present = [label for label in self.hosts or kind.hosts if label not in site.lesions and label in site.label]
        if present and not self.hosts:
            shares = np.array([kind.hosts[label] for label in present])
            return [present[rng.choice(len(present), p=shares / shares.sum())]]
        is_unlabelled = not (self.hosts or (kind.hosts and not np.isin(site.label, [0, *site.lesions]).all()))
        return present or ([] if is_unlabelled else None)

    def _volumes(self, kind: LesionKind, host: Host, rng: np.random.Generator) -> list[float]:
        shape, site = kind.shape, host.site
        count = np.exp(min(shape.count.draw(rng), np.log(_MOST_LESIONS)))
        count = rng.integers(self.count[0], self.count[1] + 1) if self.count else max(round(count), 1)
        if self.radius_mm:
            radii = rng.uniform(*self.radius_mm, count)
            is_picture = site.label.shape[site.stack_axis] == 1
            return (np.pi * radii**2 * (site.spacing[site.stack_axis] if is_picture else 4 / 3 * radii)).tolist()
        largest = shape.largest.draw(rng)
        sizes = np.minimum([largest, *(shape.further.draw(rng) for _ in range(count - 1))], min(largest, 50))
        is_learnt = host.labels and set(host.labels) <= set(kind.hosts)
        return (np.exp(sizes) * (host_scale(host.volume, shape.host_volume) if is_learnt else 1)).tolist()

    def _scatter(self, result: Insertion, kind: LesionKind, host: Host, rng: np.random.Generator) -> None:
        chances = host.chances([border.attraction for border in kind.shape.borders.values()]).cumsum()
        for volume in self._volumes(kind, host, rng):
            draft, is_needed = None, not result.volumes
            for _ in range(self.attempts * _DRAWS_IN_AN_ATTEMPT if is_needed or self.count else _DRAWS_OF_FURTHER):
                middle = host.points[chances.searchsorted(rng.random() * chances[-1])]
                if outline := draw_outline(kind.shape, host, middle, volume, rng):
                    draft = self._draft(kind, host, *outline, rng)
                    if draft.fault is None:
                        break
            if draft and (draft.fault is None or is_needed):
                _add(result, draft)

    def _fill(
        self, result: Insertion, kind: LesionKind, site: Site, mask: np.ndarray, rng: np.random.Generator
    ) -> None:
        under = np.bincount(site.label[mask & ~np.isin(site.label, site.lesions)], minlength=1).argmax()
        host = Host(site, [int(under)] if under else [], kind.labels, kind.tissue, list(kind.shape.borders))
        box = box_around(mask, site.reach(SURROUNDINGS))
        for _ in range(self.attempts * _DRAWS_IN_AN_ATTEMPT):
            if (draft := self._draft(kind, host, box, mask[box], rng)).fault is None:
                break
        _add(result, draft)

    def _draft(self, kind: LesionKind, host: Host, box: Box, lesion: np.ndarray, rng: np.random.Generator) -> _Draft:
        look, (inside, closeness) = kind.look, host.within(box)
        canvas = Canvas(host, box, inside | lesion, lesion)
        regions = draw_layers(host.site, kind.layers, lesion, closeness, rng)
        spreads = [look.contrast, look.core, *(layer.contrast for layer in kind.layers if layer.label in regions)]
        factor = rng.uniform(*self.contrast) if self.contrast else 1
        contrasts = np.array(
            [[factor * own.mean for own in row] if self.contrast else draw_contrast(row, rng) for row in spreads]
        )
        contrasts[0] += factor * np.multiply(look.anchoring, look.level - canvas.level) * host.site.is_ct
        inner = list(regions.values())
        image = canvas.painted(look, contrasts, inner, rng.uniform(*self.texture or _TEXTURE_RANGE), rng)
        visibility, spill = canvas.checks(image, inner)
        # Whoever asks for faint lesions gets them.
        faint, fault = min(factor, 1), None
        if visibility < _FAINTEST * faint * look.visibility:
            fault = "its lesion is too faint to be seen"
        elif spill > (_SPILL_ALLOWED + 1.5 * look.spill) / faint:
            fault = "its lesion seems to reach beyond its label"
        return _Draft(canvas, image, {kind.label: lesion, **regions}, visibility, fault)


def _add(result: Insertion, draft: _Draft) -> None:
    canvas, site = draft.canvas, draft.canvas.host.site
    # A background of zeros stays as it is, and so does the least value of a scan that has no negative ones.
    changed = (canvas.distance <= MARGIN) & (canvas.lesion | canvas.image.any(0) | any(site.is_ct))
    least = np.where(site.is_ct, -np.inf, np.minimum(canvas.image.min((1, 2, 3)), 0))[:, None]
    result.image[:, *canvas.box][:, changed] = np.maximum(draft.image[:, changed], least)
    result.region[canvas.box] |= changed
    for label, region in draft.regions.items():
        result.label[canvas.box][region] = label
    result.volumes.append(round(float(canvas.lesion.sum() * site.spacing.prod()), 1))
    result.visibilities.append(round(draft.visibility, 2))
    result.faults += [draft.fault] if draft.fault else []
