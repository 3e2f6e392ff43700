"""Do inserted lesions teach a segmenter?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from monai_gen.data.cases import Case
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.evaluation.findings import Figure, Finding, LeftOut, require
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.evaluation.segmenter import Segmenter, SegmenterRecipe
from monai_gen.evaluation.study import Study
from monai_gen.generation.edits import Edit
from monai_gen.metrics.intervals import Estimate, mean_of
from monai_gen.utils.files import content_checksum
from monai_gen.utils.seeding import numpy_generator

# If neither segmenter reaches this, they have not learnt the lesions at all.
_USELESS_DICE = 0.1


@dataclass(frozen=True)
class _WithLesions(Case):
    """A real case whose scan and label map get their new lesions as they are read."""

    draw: Callable[[], tuple[Volume, Volume]] = field(kw_only=True)

    def read_image(self) -> Volume:
        return self.draw()[0]

    def read_label(self, shape: Sequence[int], affine: np.ndarray) -> Volume:
        return self.draw()[1]


def _with_lesions(real: ScanSet, edit: Edit, count: int, seed: int) -> ScanSet:
    """The scans in turn. One that takes no lesion stays as it is."""

    @lru_cache(maxsize=1)
    def draw(number: int) -> tuple[Volume, Volume]:
        case = real.cases[number % len(real)]
        scan = case.read_image()
        try:
            made = edit.inserted(case, scan, real.intensity, numpy_generator(seed, "lesions", case.name, number))
        except UserError:
            made = None
        if made is None or made.faults:
            return scan, case.read_label(scan.shape, scan.affine)  # type: ignore[return-value]
        return Volume(made.image, scan.affine), Volume(made.label[None], scan.affine)

    cases, facts = [], {}
    for number in range(count):
        case = real.cases[number % len(real)]
        own, name = real.facts[case.name], f"{case.name}+{number}"
        cases.append(replace(_WithLesions(**vars(case), draw=partial(draw, number)), name=name))
        facts[name] = replace(own, digest=content_checksum(own.digest, repr(edit), seed, number))
    return replace(real, cases=cases, facts=facts)


def _dice(segmenter: Segmenter, scans: ScanSet, lesions: Sequence[int]) -> list[float]:
    """For each patient, of all lesion labels together."""

    def score(scan: Scan) -> float:
        assert scan.label is not None
        found = segmenter(scan.image if len(scan.channels) == 1 else scan.channels)
        found, true = (torch.isin(own.cpu().long(), torch.tensor(lesions)) for own in (found, scan.label))
        return float(2 * (found & true).sum() / (found.sum() + true.sum()))

    return scans.by_patient(score(scans.read(case)) for case in scans.cases)


def conclusion(before: float, after: float, gain: Estimate) -> str:
    change = (
        f"a segmenter's Dice on the lesions of {gain.count} held-out patient(s) went from {before:.2f} to {after:.2f}"
    )
    if max(before, after) < _USELESS_DICE:
        return f"The segmenter is too weak to tell whether inserted lesions help: {change}. Raise segmenter_steps."
    if gain.low is None or gain.high is None or gain.low <= 0 <= gain.high:
        return f"Inserted lesions made no clear difference: {change}, which may be chance."
    return f"Inserted lesions {'helped' if gain.value > 0 else 'did harm'}: {change}."


@dataclass(frozen=True)
class LesionBenefit:
    """Trains one segmenter on the real scans, and again with new lesions in them, up to ``num_scans`` times over all.

    ``edit_options`` are those of generation.
    """

    recipe: SegmenterRecipe
    edit_options: Mapping[str, Any] = field(default_factory=dict)
    num_scans: int = 100
    question = "Do inserted lesions help?"

    def __call__(self, study: Study) -> Finding:
        if study.model is None or study.model.manifest.lesions is None:
            raise LeftOut("The model has learnt no lesions. Add lesions to stages.")
        edit = Edit.of(study.model, {**self.edit_options, "kind": "insert", "painter": "profile"})
        lesions, held_out = study.model.manifest.lesions.labels, study.split.held_out
        ill = held_out.of(case for case in held_out.cases if set(lesions) & set(held_out.facts[case.name].labels))
        require(1, held_out_scans_with_a_lesion=ill)
        # Healthy scans may have an empty label map. Both segmenters learn from them, or the hosts alone would help.
        real = study.split.other.of(case for case in study.split.other.cases if case.label).drawn(seed=study.seed)
        real = replace(real, facts={name: replace(own, labels=real.labels) for name, own in real.facts.items()})
        count = min(self.num_scans, self.recipe.steps)
        before, after = (
            _dice(self.recipe.train(sets, like=real, title=f"segmenter {title} new lesions"), ill, lesions)
            for title, sets in {"without": [real], "with": [real, _with_lesions(real, edit, count, study.seed)]}.items()
        )
        gain = mean_of(np.subtract(after, before))
        assert gain is not None
        return Finding(
            "The Dice of all lesion labels together, on each held-out patient who has a lesion. One segmenter is "
            f"trained on the real training scans. The other has the same steps, and half of its patches are from "
            f"{count} copies of those scans with new lesions. No held-out scan has a part in either.",
            {
                "dice": Figure("Dice of the lesions", mean_of(after), mean_of(before)),
                "gain": Figure("Gain", gain, None),
            },
            columns=("With new lesions", "Real only"),
            protocol={"segmenter": self.recipe.protocol()},
            details={"conclusion": conclusion(float(np.mean(before)), float(np.mean(after)), gain)},
        )
