"""What to generate: a request for each sample, with the mask that it should follow."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from monai_gen.data.cases import Case
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.volume import Volume, centred_affine, present_labels
from monai_gen.errors import UserError, raise_problems
from monai_gen.generation.provenance import listed_in
from monai_gen.generation.starting_scan import GivenScan
from monai_gen.utils.files import array_checksum, content_checksum
from monai_gen.utils.limits import MAX_SAMPLES

# Unpacking and hashing a mask leave the interpreter free. With tiny files, threads only wait for each other.
_READERS = 4
_TINY_BYTES = 4096


@dataclass(frozen=True)
class SampleRequest:
    """One volume to make. Its noise depends only on the seed, the case's name and ``index``.

    Args:
        load: returns the mask, whose grid the sample takes. Without ``has_mask`` it is only that grid.
        labels: those in the mask, where they are known before it is loaded.
        digest: changes when the mask does.
        load_scan: returns the real scan that the sample starts from, with its mask.
        fields: the sentence and covariates, by column.
        noise_index: stands for ``index`` in the noise, so that samples can share theirs.
        shape: the size in RAS of the volume to sample, if it is known before loading. Small ones can then be batched.
        prefetch: loading may run in another thread, beside sampling. It must then run no network, and draw on no
            global random generator.
        outlined: gives the mask as the networks should read it. The sample is saved with the mask as it was.
        from_patient: what the mask holds of a real patient: ``nothing``, a ``mask`` or the body's ``outline``.
        for_row: gives the request whose mask is drawn to suit these covariates.
        first_digest, first_mask: what version 0.1.0 had as ``digest`` and ``load``, where those have changed since.
            The samples that it stored are known by them.
    """

    case: Case
    index: int
    load: Callable[[], Volume]
    has_mask: bool = True
    labels: Sequence[int] = ()
    digest: str = ""
    notes: dict[str, Any] = field(default_factory=dict)
    load_scan: Callable[[], GivenScan] | None = None
    fields: dict[str, str] = field(default_factory=dict)
    noise_index: int | None = None
    shape: Sequence[int] | None = None
    prefetch: bool = False
    outlined: Callable[[Volume], Volume] | None = field(default=None, kw_only=True)
    from_patient: str = field(default="mask", kw_only=True)
    for_row: Callable[[Mapping[str, str]], "SampleRequest"] | None = field(default=None, kw_only=True)
    first_digest: str = field(default="", kw_only=True)
    first_mask: Callable[[], Volume] | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        return f"{self.case.name}_{self.index:03d}"

    @property
    def taken_from_patient(self) -> str:
        """What the sample takes from a real patient: ``nothing``, a ``mask``, an ``outline`` or the ``scan``."""
        if self.load_scan:
            return "scan"
        if self.outlined:
            return "outline"
        return self.from_patient if self.has_mask else "nothing"


def mask_checksum(mask: Volume) -> str:
    return content_checksum(array_checksum(mask.array), mask.affine.round(4).tolist())


def check_count(count: int) -> None:
    if count > MAX_SAMPLES:
        raise UserError(f"That is {count:,} samples, and a run makes up to {MAX_SAMPLES:,}. Lower num_samples.")


def mask_cases(masks: Path | str | Sequence[Case], **layout: Any) -> list[Case]:
    """The cases of a label file, a folder or a data list. ``layout`` has arguments of ``read_data_list``."""
    if not isinstance(masks, Path | str):
        return [case for case in masks if case.label]
    data_list = read_data_list(masks, masks_only=True, **layout)
    raise_problems("The masks cannot be listed:", data_list.problems)
    return listed_in(data_list.cases, masks)


def _examined(case: Case) -> dict[str, Any] | UserError:
    """What a request knows of its mask before loading it, or why the mask cannot be read."""
    try:
        mask = case.read_mask()
    except UserError as error:
        return error
    labels, shape = present_labels(mask.array), mask.ras_shape
    return {"labels": labels, "digest": mask_checksum(mask), "shape": shape, "prefetch": True}


def _is_tiny(case: Case) -> bool:
    return bool(case.label and case.label.is_file() and case.label.stat().st_size < _TINY_BYTES)


def requests_from_masks(cases: Sequence[Case], num_samples: int, first_index: int = 0) -> list[SampleRequest]:
    """``num_samples`` requests for each mask. Every mask is read first, so that all faults are named at once."""
    check_count(len(cases) * num_samples)
    requests, problems = list[SampleRequest](), list[str]()
    with ThreadPoolExecutor(_READERS) as readers:
        some = cases[:: len(cases) // 100 + 1]
        examined = map(_examined, cases) if all(map(_is_tiny, some)) else readers.map(_examined, cases)
        found = tqdm(examined, "reading masks", len(cases), unit="mask", delay=2)
        for case, facts in zip(cases, found, strict=True):
            if isinstance(facts, UserError):
                problems.append(str(facts))
            else:
                requests += [SampleRequest(case, n, case.read_mask, **facts) for n in range(first_index, num_samples)]
    raise_problems(f"{len(problems)} mask(s) cannot be used:", problems)
    return requests


def requests_without_masks(
    num_samples: int, shape: Sequence[int], spacing: Sequence[float], first_index: int = 0
) -> list[SampleRequest]:
    check_count(num_samples)

    def grid() -> Volume:
        return Volume(np.zeros((1, *shape), np.uint8), centred_affine(shape, spacing))

    digest = content_checksum(list(shape), list(spacing))
    facts: dict[str, Any] = {"has_mask": False, "digest": digest, "shape": tuple(shape), "prefetch": True}
    return [SampleRequest(Case("sample"), index, grid, **facts) for index in range(first_index, num_samples)]
