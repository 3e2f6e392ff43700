"""Requests whose digest covers more than it did in version 0.1.0, and that version's samples of them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_gen.data.io.formats import read_label
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.utils.files import content_checksum, path_inside


@dataclass(frozen=True)
class RevisedRequest(SampleRequest):
    """``released_digest`` is version 0.1.0's. Where it does not tell the mask, ``released_mask`` gives that."""

    released_digest: str = ""
    released_mask: Callable[[], Volume] | None = None


def is_released_sample(
    request: SampleRequest, record: dict[str, Any], folder: SampleFolder, save_labels: Collection[int] | None
) -> bool:
    """Whether version 0.1.0 made the sample of this ``record`` from the same mask, as far as its saved labels show."""
    if not isinstance(request, RevisedRequest):
        return False
    digest = request.released_digest
    if record["mask_digest"] != (content_checksum(digest, request.fields) if request.fields else digest):
        return False
    if request.released_mask is None or "label" not in record:
        return True
    try:
        saved = read_label(path_inside(folder.path, record["label"])).array
    except UserError:
        return True  # The folder finds it damaged, and it is made again.
    mask = request.released_mask().array
    expected = mask if save_labels is None else mask * np.isin(mask, list(save_labels))
    return np.array_equal(saved, expected)
