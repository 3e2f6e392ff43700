"""What an export must know of each real case and sample before it writes anything."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage
from tqdm import tqdm

from monai_gen import distributed
from monai_gen.data.cases import Case, DataList
from monai_gen.data.intensity import Channel
from monai_gen.data.io.formats import read_volume
from monai_gen.data.io.listing import volume_stem
from monai_gen.data.labels.label_tables import read_label_names
from monai_gen.data.volume import Volume, present_labels
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.nnunet.regions import Region, regions_of
from monai_gen.utils.files import array_checksum, content_checksum

logger = logging.getLogger(__name__)

_CHANNEL_NUMBER = re.compile(r"_\d{4}$")


@dataclass(frozen=True)
class Examined:
    """A readable case. ``name`` is its name in the data set.

    Args:
        masks: checksums by which its mask is recognised: of its outline, and as earlier releases' samples recorded it.
        affine: of its first file, whose order of axes it keeps.
        occupied: the share of its grid that is left when zeros are cropped.
        flat: one of its channels is constant.
    """

    name: str
    case: Case
    num_channels: int = 1
    labels: Sequence[int] = ()
    scan_digest: str = ""
    masks: frozenset[str] = frozenset()
    affine: np.ndarray = field(default_factory=lambda: np.eye(4))
    occupied: float = 1.0
    flat: bool = False


@dataclass(frozen=True)
class CaseSet:
    """The real cases, or the samples. ``left_out`` has the reason for each that cannot be used."""

    cases: list[Examined] = field(default_factory=list)
    label_names: Mapping[int, str] = field(default_factory=dict)
    channels: Sequence[Channel] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    regions: Sequence[Region] = ()

    @property
    def labelled(self) -> list[Examined]:
        return [item for item in self.cases if item.case.label]

    @property
    def labels(self) -> set[int]:
        """Those that occur, without the background."""
        return {label for item in self.cases for label in item.labels if label}


def _read_sample(case: Case) -> Volume:
    """Unlike a scan, it may be constant: a briefly trained model's often is, and must still go through."""
    image = read_volume(case.images[0]).to_ras()
    channels = list(case.channels or range(len(image.array)))
    if len(case.images) > 1 or max(channels) >= len(image.array) or not np.isfinite(image.array).all():
        return case.read_image()
    return Volume(image.array[channels].astype(np.float32, copy=False), image.affine)


def read_case(case: Case, *, real: bool) -> tuple[Volume, Volume | None]:
    """The scan and its label map, on one RAS grid."""
    image = case.read_image() if real else _read_sample(case)
    return image, case.read_label(image.shape, image.affine)


def _occupied_share(array: np.ndarray) -> float:
    (box,) = ndimage.find_objects(array.any(axis=0).view(np.uint8))
    return float(np.prod([side.stop - side.start for side in box]) / array[0].size)


def _examine(case: Case, *, real: bool) -> Examined:
    if not case.images:
        raise UserError(f"{case.latent} is a latent. List the scan itself.")
    image, label = read_case(case, real=real)
    masks = {array_checksum(label.array > 0)} if label else set()
    if real and label:
        own = case.read_mask()
        masks.add(array_checksum(own.to_ras().array > 0))
        masks.add(content_checksum(array_checksum(own.array), own.affine.round(4).tolist()))
    elif "mask_digest" in case.fields:
        masks.add(str(case.fields["mask_digest"]))
    return Examined(
        name=case.name,
        case=case,
        num_channels=len(image.array),
        labels=present_labels(label.array) if label else [],
        scan_digest=array_checksum(image.array),
        masks=frozenset(masks),
        affine=read_volume(case.images[0]).affine,
        occupied=_occupied_share(image.array) if real else 1.0,
        flat=any(channel.min() == channel.max() for channel in image.array),
    )


def _examine_all(cases: Sequence[Case], *, real: bool) -> tuple[list[Examined], dict[str, str]]:
    """The sound cases, and the others' faults. Ranks share the work."""
    mine: dict[str, Examined | str] = {}
    for case in tqdm(distributed.shard(cases), desc="reading", unit="case", delay=2, disable=not distributed.is_main()):
        try:
            mine[case.name] = _examine(case, real=real)
        except UserError as error:
            mine[case.name] = str(error)
    found = dict(sorted(item for part in distributed.gather(mine) for item in part.items()))
    faults = {name: item for name, item in found.items() if isinstance(item, str)}
    return [item for item in found.values() if isinstance(item, Examined)], faults


def _unequal_channels(cases: Sequence[Examined]) -> list[str]:
    counts = {item.num_channels: item.name for item in cases}
    problem = f"{brief(counts.values())} have {brief(counts)} channels. nnU-Net needs the same in all."
    return [problem] if len(counts) > 1 else []


def _without_channel_numbers(cases: list[Examined]) -> list[Examined]:
    """In an nnU-Net folder, ``NAME_0000`` beside the label ``NAME`` is the case ``NAME``."""
    pairs = [(item.case.images[0], item.case.label) for item in cases if item.case.label]
    numbered = all(_CHANNEL_NUMBER.split(volume_stem(image)) == [volume_stem(label), ""] for image, label in pairs)
    renamed = [replace(item, name=_CHANNEL_NUMBER.sub("", item.name)) for item in cases]
    return renamed if numbered and len({item.name.lower() for item in renamed}) == len(cases) else cases


def examine_real_cases(data_list: DataList, *, label_names: Mapping[Any, Any] | Path | None = None) -> CaseSet:
    """Read every real case, and raise one error that lists every fault. ``label_names`` adds to the data's own."""
    regions, data_list = regions_of(data_list), data_list.with_label_names(read_label_names(label_names))
    cases, faults = _examine_all(data_list.cases, real=True)
    problems = [*data_list.problems, *faults.values(), *_unequal_channels(cases)]
    problems += [f"{item.case.files[0]} is a sample. Give those as --samples." for item in cases if _is_sample(item)]
    raise_problems(f"The data has {len(problems)} problem(s):", problems)
    if not any(item.case.label for item in cases):
        raise UserError("No real case has a label map, so nnU-Net would have nothing to validate on. Add labels.")
    return CaseSet(_without_channel_numbers(cases), data_list.label_names, data_list.channels, regions=regions)


def _is_sample(item: Examined) -> bool:
    return {"case", "solver"} <= set(item.case.fields)


def examine_samples(sample_list: DataList | None) -> CaseSet:
    """Read every sample. Those that are unreadable or have no label map are named and left out."""
    if sample_list is None:
        return CaseSet()
    cases, faults = _examine_all([case for case in sample_list.cases if case.label], real=False)
    faults |= {case.name: f"{case.files[0]} has no label map." for case in sample_list.cases if not case.label}
    raise_problems("The samples cannot be listed:", [*sample_list.problems, *_unequal_channels(cases)])
    if not cases:
        raise_problems("No sample can be used. nnU-Net needs samples that were made from masks:", [*faults.values()])
    for name, fault in faults.items():
        logger.warning("The sample %s is left out: %s", name, fault)
    if poor := [item.name for item in cases if item.flat or item.case.fields.get("quality") == "failed"]:
        logger.warning("These samples are exported, but are constant or failed their check: %s.", brief(poor))
    return CaseSet(cases, sample_list.label_names, sample_list.channels, faults)
