"""A training set seen as label maps alone, for a model that generates masks."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage, stats
from tqdm import tqdm

from monai_gen.data.cases import Case
from monai_gen.data.labels.anatomy import FEWEST_SHARING, MaskFacts, mask_facts, norms_of
from monai_gen.data.labels.mask_code import MaskCode, coarsened, nearest_places
from monai_gen.data.labels.names import describe_labels, ignore_label, label_ids
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.keyed_cache import KeyedCache, open_tensors
from monai_gen.data.training.population import ABSENT, Population, Traits
from monai_gen.errors import UserError
from monai_gen.utils.seeding import torch_generator

logger = logging.getLogger(__name__)

# A cached box has at most this many voxels for each of the code's.
_FINER = 12
_NEARLY_ALL = 0.9
# So many masks are coded and decoded at the start, and each label should keep this share of its voxels.
_TRIED, _LEAST_KEPT = 5, 0.5
# Exact sizes would tell the denoiser which patient it sees.
_CONTEXT_NOISE = 0.1


class _BoxCache(KeyedCache[Case]):
    """For each case, the box around its labels, with the ends of that box and the facts of the whole mask."""

    _version = 1

    def __init__(self, folder: Path, data: TrainingData, voxels: int) -> None:
        super().__init__(folder, voxels, ignore_label(data.label_names))
        self.data, self.voxels = data, voxels

    def _stem(self, key: Case) -> str:
        return f"{key.name}-{self.data.facts[key.name].digest[:12]}"

    def described(self, case: Case) -> tuple[np.ndarray, MaskFacts]:
        """The box's first voxel and its size, as two rows, and the facts. An empty mask's box is the whole scan."""
        if not self.has(case):
            mask = self.data.network_label(case)
            assert mask is not None
            label = np.where(mask.array[0] == ignore_label(self.data.label_names), 0, mask.array[0])
            box = next(iter(ndimage.find_objects((label > 0).view(np.uint8))), tuple(map(slice, [0] * 3, label.shape)))
            size = label[box].shape
            kept = label[box][np.ix_(*map(nearest_places, coarsened(size, mask.spacing, self.voxels), size))]
            tensors = {"label": torch.from_numpy(kept), "box": torch.tensor([[axis.start for axis in box], size])}
            self._write(case, tensors, facts=json.dumps(list(mask_facts(label, mask.spacing).items())))
        with open_tensors(self.path(case)) as file:
            return file.read("box").numpy(), {tuple(key): value for key, value in json.loads(file.metadata["facts"])}


class MaskSurvey:
    """All that a mask model takes from the training masks, beside what its denoiser learns.

    Args:
        size_labels: those whose sizes can be asked for; by default all.
        side: the code has about the voxels of a cube of this side.
        levels: of the denoiser.

    Attributes:
        traits: by case. A size is the share of training cases in which that label is smaller.
        norms: the usual pieces and neighbours.
        one_piece: the labels that are one connected piece in nine training cases of ten.
    """

    def __init__(
        self, data: TrainingData, cache: Path, *, size_labels: Sequence[int | str] = (), side: int, levels: int
    ) -> None:
        self.data, self.cache = data, _BoxCache(cache, data, _FINER * side**3)
        self.train, self.validation = ([case for case in own if case.label] for own in (data.train, data.validation))
        self.size_labels = chosen_size_labels(data, size_labels)
        reading = tqdm([*self.train, *self.validation], "reading masks", unit="mask", delay=2)
        described = {case.name: self.cache.described(case) for case in reading}
        boxes, facts = zip(*(described[case.name] for case in self.train), strict=True)
        norms, labels = norms_of(facts), _foreground(data)
        self.norms = [norm for norm in norms if norm.kind != "size" and norm.num_masks >= FEWEST_SHARING]
        whole = {label: np.mean([own.get(("pieces", label, 0), 1) == 1 for own in facts]) for label in labels}
        self.one_piece = [label for label in labels if whole[label] >= _NEARLY_ALL]
        seen = [[own[key] for own in facts if (key := ("size", label, 0)) in own] for label in self.size_labels]
        self.traits = {case.name: self._traits(case, *described[case.name], seen) for case in reading.iterable}
        patients = [data.patients.get(case.name, case.name) for case in self.train]
        self.population = Population.fit([self.traits[case.name] for case in self.train], patients, data.categorical)
        shapes = [box[1] for box, own in zip(boxes, facts, strict=True) if own]
        usual = np.median(shapes, axis=0).round().astype(int).tolist()
        spacing = np.median(data.spacings, axis=0).tolist()
        self.code = MaskCode.fit([0, *labels], norms, usual, spacing, voxels=side**3, multiple=2 ** (levels - 1))
        self._name_lost_labels()

    def _name_lost_labels(self) -> None:
        had, kept = np.zeros((2, max(self.code.labels) + 1))
        for case in (tried := self.train[:: len(self.train) // _TRIED + 1]):
            box = self.cache.read(case, "label")
            label, decoded = box.numpy(), self.code.decode(self.code.encode(box), box.shape)
            had += np.bincount(label.ravel(), minlength=len(had))
            kept += np.bincount(label[label == decoded], minlength=len(had))
        shown = {label for case in tried for label in self.data.facts[case.name].labels} & {*self.code.labels[1:]}
        if lost := [label for label in shown if kept[label] <= _LEAST_KEPT * had[label]]:
            logger.warning(
                "These labels are too small for the mask model's grid of %s, so its masks will have too little of "
                "them: %s. Raise mask_model_size.", list(self.code.size), describe_labels(lost, self.data.label_names),
            )  # fmt: skip

    def _traits(self, case: Case, box: np.ndarray, facts: MaskFacts, seen: Sequence[Sequence[float]]) -> Traits:
        own, (start, size) = self.data.facts[case.name], box
        sizes = [
            ABSENT if volume is None else round(stats.percentileofscore(others, volume, kind="mean") / 100, 3)
            for volume, others in zip((facts.get(("size", label, 0)) for label in self.size_labels), seen, strict=True)
        ]
        fields, room = self.data.fields(case), own.shape - size
        return Traits(
            sizes,
            {column: fields[column] for column in self.data.covariate_columns},
            box=(size * own.spacing).tolist() if facts else [None] * 3,
            field=np.multiply(own.shape, own.spacing).tolist(),
            place=np.where(room, start / np.maximum(room, 1), 0.5).tolist() if facts else [None] * 3,
        )

    @property
    def context_width(self) -> int:
        return len(self.population.context(self.traits[self.train[0].name])) + 1


def _foreground(data: TrainingData) -> list[int]:
    return [label for label in data.labels if label and label != ignore_label(data.label_names)]


def chosen_size_labels(data: TrainingData, size_labels: Sequence[int | str]) -> list[int]:
    if not (foreground := _foreground(data)):
        raise UserError("A mask model needs training cases with labels.")
    chosen = label_ids(size_labels, data.label_names, setting="size_labels") if size_labels else foreground
    if absent := set(chosen) - set(foreground):
        raise UserError(
            f"size_labels has {describe_labels(absent, data.label_names)}, which no training case contains."
        )
    return chosen


class CodedMasks:
    """The codes of these cases' masks, as ``image``. Indexed by (epoch, position), each is warped anew.

    The last number of ``context`` is the warp's strength, so that a mask which is drawn with 0 there is not bent.
    """

    def __init__(self, survey: MaskSurvey, cases: Sequence[Case], *, seed: int = 0) -> None:
        self.survey, self.data, self.cases, self.seed = survey, survey.data, cases, seed
        self._positions, self._contexts = survey.code.positions(), dict[str, list[float]]()

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, key: int | tuple[int, int]) -> dict[str, Any]:
        case = self.cases[key if isinstance(key, int) else key[1]]
        if case.name not in self._contexts:
            self._contexts[case.name] = self.survey.population.context(self.survey.traits[case.name])
        context, warp, generator = torch.tensor(self._contexts[case.name]), 0.0, None
        if not isinstance(key, int):
            generator = torch_generator(self.seed, "mask warp", key[0], case.name)
            warp = float(torch.rand((), generator=generator))
            context += _CONTEXT_NOISE * torch.randn(len(context), generator=generator)
        return {
            "case": case.name,
            "image": self.survey.code.encode(self.survey.cache.read(case, "label"), warp, generator),
            "position": self._positions,
            "context": torch.tensor([[*context, warp]]),
        }

    def label_map(self, index: int, code: np.ndarray) -> np.ndarray:
        """A code's labels, in the box of this case."""
        size = self.survey.cache.read(self.cases[index], "box")[1].tolist()
        return self.survey.code.decode(torch.from_numpy(code), size)
