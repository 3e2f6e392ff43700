"""A stored segmenter on whole scans."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from monai_gen.data import Volume, read_data_list
from monai_gen.data.cases import Case
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.generation.modalities import fitting_modality
from monai_gen.metrics.fidelity import dice
from monai_gen.networks.tuning.fast import accelerate
from monai_gen.segmentation.folder import SegmenterFolder
from monai_gen.segmentation.pieces import keep_joined_pieces, keep_largest_pieces
from monai_gen.segmentation.segmenter import WindowedSegmenter
from monai_gen.utils.modalities import is_ct

# The second look at a scan, by which ``confidence`` is judged.
_SHIFT, _GAMMA = 5, 0.7
_VOXELS_AT_ONCE = 2**17


class ScanSegmenter:
    """Labels a scan in its own units, on its own grid and in its own orientation."""

    def __init__(
        self, folder: SegmenterFolder, *, device: str | torch.device | None = None, precision: str = "auto"
    ) -> None:
        self.description, self.identity = folder.description, folder.identity
        window = self.description.window
        self.windows = WindowedSegmenter(
            accelerate(folder.network()), labels=self.description.labels, window=window, blend="gaussian", overlap=0.5,
            batch_size=max(1, _VOXELS_AT_ONCE // math.prod(window)), device=device, precision=precision,
        )  # fmt: skip

    def __call__(self, scan: Volume, modality: str | None = None) -> Volume:
        """``scan`` is (C, X, Y, Z). An error's message continues a sentence that starts with the file's name."""
        working = self._working(scan, modality)
        return self._on_grid_of(scan, self._labels(torch.from_numpy(working.array)), working)

    def with_confidence(self, scan: Volume, modality: str | None = None) -> tuple[Volume, float]:
        """Also the Dice of that label map with a second one, of the scan shifted and brightened. 0 if it is empty."""
        working, dims = self._working(scan, modality), len(self.description.window)
        image, shifts = torch.from_numpy(working.array), [_SHIFT * (axis < dims) for axis in range(3)]
        changed = F.pad(image.clamp(min=0) ** _GAMMA, [x for shift in shifts[::-1] for x in (shift, 0)], "replicate")
        first, second = self._labels(image), self._labels(changed)[*(slice(shift, None) for shift in shifts)]
        agreement = dice(*(torch.from_numpy(own.astype(np.int32)) for own in (second, first)))
        return self._on_grid_of(scan, first, working), float(np.nan_to_num(agreement))

    def _working(self, scan: Volume, modality: str | None) -> Volume:
        known = self.description
        if len(scan.array) != known.num_channels:
            raise UserError(f"has {len(scan.array)} channel(s), and the segmenter reads {known.num_channels}.")
        ras, modality = scan.to_ras(), fitting_modality(modality, known.modalities) or known.modalities[0]
        return known.grid.working(Volume(known.intensity.normalize(ras.array, modality), ras.affine))

    def _labels(self, image: torch.Tensor) -> np.ndarray:
        known, probability = self.description, torch.empty(image.shape[1:])
        kind = np.uint8 if max(known.labels) < 256 else np.int16
        found = self.windows(image, probability=probability).numpy().astype(kind)
        if known.joined:
            keep_joined_pieces(found, known.one_piece, probability.numpy())
        else:
            keep_largest_pieces(found, known.one_piece)
        return found

    @staticmethod
    def _on_grid_of(scan: Volume, labels: np.ndarray, working: Volume) -> Volume:
        # A coarser grid may end just short of the scan's rim.
        padded, affine = np.pad(labels, 1, "edge")[None], working.affine.copy()
        affine[:3, 3] -= affine[:3, :3].sum(1)
        return Volume(padded, affine).resampled(scan.shape, scan.affine)


def cases_to_label(
    folder: SegmenterFolder, scans: Path | None, *, modality: str | None = None, image_pattern: str | None = None
) -> list[Case]:
    """The scans of a file, folder or data list, with the contrasts that the segmenter reads, and without labels."""
    if scans is None:
        raise UserError("Set --scans to a scan, a folder of them or a data list.")
    known, listed = folder.description, read_data_list(scans, modality=modality, image_pattern=image_pattern)
    own = [channel.name for channel in known.intensity.channels]
    if own and listed.channels and own != [channel.name for channel in listed.channels]:
        listed = read_data_list(scans, modality=modality, image_pattern=image_pattern, channels=own)
    kinds = {is_ct(name) for name in known.modalities}
    stated = [case for case in listed.cases if case.modality not in (None, "unknown")]
    foreign = [f"{case.files[0]} is {case.modality}." for case in stated if is_ct(str(case.modality)) not in kinds]
    raise_problems("The scans cannot be listed:", listed.problems)
    raise_problems(f"The segmenter knows only {brief(known.modalities)}, but:", foreign)
    return [replace(case, label=None, masks=None) for case in listed.cases]
