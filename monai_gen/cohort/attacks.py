"""Can anyone tell whose scans trained the model? Neither attack shares a feature or a threshold with the screen."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import ResizeWithPadOrCrop
from torch import Tensor

from monai_gen import distributed
from monai_gen.data import LatentPatches
from monai_gen.data.training.loaders import pad_collate
from monai_gen.engines.batches import Batch, batch_to_device
from monai_gen.evaluation.failures import failing_together
from monai_gen.evaluation.findings import Figure, Finding, require
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.evaluation.study import Study
from monai_gen.losses.masked import masked_mean
from monai_gen.metrics.intervals import Estimate, difference_of
from monai_gen.metrics.membership import area_under_curve, hit_rate, local_likeness
from monai_gen.networks import Codec, Denoiser
from monai_gen.utils.devices import resolve_device
from monai_gen.utils.seeding import torch_generator

_QUESTION = "Can anyone tell whose scans were used?"
_COLUMNS = ("The attack", "Chance")
# Several areas are tested, so the interval that decides is wider than the one that is shown.
DECIDING_CONFIDENCE = 0.99
# For slices and for volumes: the longest side of the grid, a block, and how far a block may move.
_LAYOUTS = {2: (48, (12, 12, 1), (4, 4, 1)), 3: (32, (8, 8, 8), (3, 3, 3))}


def _patients(study: Study) -> tuple[ScanSet, ScanSet]:
    """Scans that the model's records show it to have trained on, and those of patients whom it has not seen."""
    known = study.model.training_cases if study.model else None
    assert known is not None
    members = study.real.of(case for case in study.real.cases if study.real.facts[case.name].scan_digest in known)
    require(1, training_scans=members, held_out_scans=study.split.held_out)
    return members.drawn(max(study.max_scans, len(study.split.held_out)), study.seed), study.split.held_out


def _add_figures(finding: Finding, scores: Iterable[Sequence[float]], key: str, title: str) -> None:
    """A hole that withholding leaves around a patient tells as much as a copy, so both ends are tried."""
    members, others = scores
    area, opposite = area_under_curve(members, others), (np.negative(members).tolist(), np.negative(others).tolist())
    # The threshold lies at one of the held-out patients, which few of them cannot bring down to 1%.
    false_alarms = (len(others) // 100 + 1) / (len(others) + 1)
    figures = {
        "auc": ("Area under the curve", area, 0.5),
        "hit_rate": ("Hit rate at 1% false alarms", hit_rate(members, others), false_alarms),
        "hit_rate_too_far": ("The same, by the lowest scores", hit_rate(*opposite), false_alarms),
    }
    for name, (text, value, chance) in figures.items():
        finding.figures[name + key] = Figure(text + title, value, Estimate(chance, chance, chance, len(others)))
    deciding = area_under_curve(members, others, DECIDING_CONFIDENCE)
    finding.details.setdefault("deciding_intervals", {})[f"auc{key}"] = deciding.low, deciding.high
    finding.protocol |= {"training_patients": len(members), "held_out_patients": len(others)}


class CohortAttack:
    """The attacker has the cohort and a patient's scan."""

    question = _QUESTION

    def __call__(self, study: Study) -> Finding:
        require(2, samples=study.samples)
        finding = Finding(
            "With the cohort alone. The attacker holds a patient's scan, cuts it into blocks, and asks whether some "
            "synthetic case matches each block unusually well. The area is 0.5 where that says nothing. Above it, the "
            "cohort lies too near the training patients, and below it, withholding has left holes around them.",
            columns=_COLUMNS,
        )
        members, others = _patients(study)
        _add_figures(finding, _likeness(members, others, study.samples, of_masks=False), "", ", on images")
        if study.samples.labelled and members.labelled and others.labelled:
            scores = _likeness(members.labelled, others.labelled, study.samples.labelled, of_masks=True)
            _add_figures(finding, scores, "_masks", ", on masks")
        return finding


def _likeness(members: ScanSet, others: ScanSet, samples: ScanSet, *, of_masks: bool) -> list[list[float]]:
    """``local_likeness`` for each patient of the two sets, as a mean over their scans and channels."""
    dims = samples.spatial_dims
    side, block, reach = _LAYOUTS[dims]
    shape, spacing = np.median([(facts.shape, facts.spacing) for facts in samples.all_facts], axis=0)
    coarse = np.maximum(spacing, (shape * spacing)[:dims].max() / side)
    counts = np.array([*(shape * spacing / coarse)[:dims], shape[2]][:3])
    size = (np.rint(counts / block).clip(1) * block).astype(int).tolist()

    def on_grid(scan: Scan) -> Tensor:
        volume = scan.label[None] if of_masks and scan.label is not None else scan.channels
        own = np.rint(np.multiply(volume.shape[1:], scan.spacing) / coarse).clip(1).astype(int).tolist()
        volume = F.interpolate(volume[None].float(), [*own[:dims], size[2]][:3], mode="area")[0]
        return torch.as_tensor(ResizeWithPadOrCrop(size, mode="replicate")(volume)).as_subclass(Tensor)

    first, second, drawn = (
        scans.values("attack", on_grid, of_masks, size, coarse.tolist()) for scans in (members, others, samples)
    )
    real = torch.stack([*first, *second], dim=1)
    by_channel = [local_likeness(own, (x[n] for x in drawn), block, reach) for n, own in enumerate(real)]
    scores = torch.stack(by_channel).mean(0).tolist()
    return [members.by_patient(scores[: len(members)]), others.by_patient(scores[len(members) :])]


@dataclass(frozen=True)
class ModelAttack:
    """The attacker has the model folder and a patient's scan.

    Args:
        patches: ``LatentPatches`` that lack only their cases.
        codec: has the statistics by which latents are normalised.
        levels: the noise levels, each of which is tried on a patch of its own.
    """

    denoiser: Denoiser
    patches: partial
    codec: Codec
    levels: Sequence[float] = (0.2, 0.35, 0.5, 0.65)
    device: str | torch.device | None = None
    seed: int = 0
    question = _QUESTION

    def __call__(self, study: Study) -> Finding:
        sets = _patients(study)
        losses = [np.log(self._losses(self.patches(cases=scans.cases))) for scans in sets]
        finding = Finding(
            "With the model, which is no part of the cohort. The attacker adds noise to a patient's scan, and asks "
            "whether the image model removes it unusually well. If the model keeps a copy from early in its training, "
            "that one's error tells how hard the scan is in itself. Most models give their training patients away "
            "like this, so it is a reason to keep the model, and by itself no fault of the cohort.",
            columns=_COLUMNS,
            protocol={"noise_levels": list(self.levels), "early_copy": self.denoiser.early_unet is not None},
        )
        pairs = list(zip(sets, losses, strict=True))
        _add_figures(finding, (scans.by_patient(own[:, 1] - own[:, 0]) for scans, own in pairs), "", "")
        members, others = (scans.by_patient(own[:, 0]) for scans, own in pairs)
        gap, title = difference_of(others, members), "Error on held-out patients, over that on training patients"
        ratio = gap and _transformed(gap, np.exp)
        finding.figures["error_ratio"] = Figure(title, ratio, Estimate(1.0, 1.0, 1.0, len(others)))
        return finding

    def _losses(self, patches: LatentPatches) -> np.ndarray:
        """(scans, 2): the mean error of the denoiser, and that of its early copy or else 1."""
        device, own = resolve_device(self.device), {}
        with failing_together():
            for index in distributed.shard(range(len(patches))):
                batches = (batch_to_device(pad_collate([patches[n, index]]), device) for n in range(len(self.levels)))
                own[index] = np.mean(list(map(self._errors, batches, self.levels)), axis=0)
        found = {index: errors for part in distributed.gather(own) for index, errors in part.items()}
        return np.array([found[index] for index in range(len(patches))])

    @torch.no_grad()
    def _errors(self, batch: Batch, level: float) -> tuple[float, float]:
        denoiser, process, clean = self.denoiser, self.denoiser.process, self.codec.normalize(batch["image"])
        generator = torch_generator(self.seed, "attack", batch["case"][0], level)
        noise = torch.randn(clean.shape, generator=generator).to(clean.device)
        timesteps = process.timesteps(torch.tensor([level])).to(clean.device)
        noisy, target = process.add_noise(clean, noise, timesteps), process.target(clean, noise, timesteps)
        inputs = denoiser.prepare(batch)

        def error(predict: Callable[..., Tensor]) -> float:
            return float(masked_mean((predict(noisy, timesteps, inputs) - target).square(), batch.get("valid")))

        return error(denoiser), 1.0 if denoiser.early_unet is None else error(denoiser.predict_early)


def _transformed(estimate: Estimate, function: Callable[[float], float]) -> Estimate:
    low, high = (None if end is None else float(function(end)) for end in (estimate.low, estimate.high))
    return Estimate(float(function(estimate.value)), low, high, estimate.count)
