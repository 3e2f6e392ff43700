"""The model folder of a run that distils a few-step student and a light decoder."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.networks.nets import AutoencoderKL
from torch import nn

from monai_gen.data.labels.names import label_ids
from monai_gen.data.slices import along_axes
from monai_gen.diffusion.student import StudentProcess
from monai_gen.errors import UserError
from monai_gen.networks import Conditioner, Denoiser
from monai_gen.networks.by_axis import FoldedAutoencoder
from monai_gen.networks.conditioned import EARLY, cannot_guide
from monai_gen.networks.tuning.fast import channels_last
from monai_gen.weights import ModelFolder
from monai_gen.weights.families.distillation import new_light_autoencoder
from monai_gen.weights.manifest import SamplingDefaults, Scans
from monai_gen.weights.run_model import RunModel

logger = logging.getLogger(__name__)

# So large that a norm does not rescale by what it sees. The decoder trains on patches and runs on whole volumes.
_DECODER_NORM_EPS = 1e4


def _check_teacher(teacher: ModelFolder) -> None:
    manifest, given = teacher.manifest, f"base_model, {teacher.path},"
    if teacher.has("transformer") and not teacher.has("unet"):
        raise UserError(f"{given} is a token model, and few_steps.yaml distils diffusion models.")
    if isinstance(teacher.process(), StudentProcess):
        raise UserError(f"{given} is a few-step student already. Set base_model to its teacher.")
    if manifest.spatial_dims == 2:
        raise UserError(f"Few-step students do not work in 2D, and {given} is 2D (spatial_dims 2). Use a 3D model.")
    if manifest.scan_task:
        raise UserError(
            f"{given} is for {manifest.scan_task} and starts from scans. few_steps.yaml distils models that start "
            "from masks or from nothing."
        )


class StudentModel(RunModel):
    """``OUTPUT_DIR/model``: the ``teacher`` with each part replaced as its student finishes."""

    def __init__(self, output_dir: Path, *, base_model: Path | None = None, seed: int = 0) -> None:
        if base_model is None:
            raise UserError("few_steps.yaml needs a teacher. Set --base_model to its model folder.")
        super().__init__(output_dir, base_model=base_model, seed=seed)
        self.teacher = ModelFolder.open(base_model)
        _check_teacher(self.teacher)

    def lesion_ids(self, labels: Sequence[int | str] = ()) -> list[int]:
        """The ids of these labels, or else of the teacher's own lesions."""
        own = getattr(self.base_manifest.with_role("mask"), "lesions", ())
        return label_ids(labels, self.base_manifest.labels.names, setting="roi_labels") or list(own)

    def baked_guidance(self, given: Mapping[str, float | None]) -> dict[str, float]:
        """Each conditioner's given scale, or else the teacher's own. Those that are off are left out."""
        conditioners = [item.build() for item in self.base_manifest.all_conditioners]
        scales = self.base_manifest.sampling.guidance_for([item.name for item in conditioners], {})
        for key, scale in given.items():
            names = [item.name for item in conditioners if key in (item.name, item.kind)]
            names += [key] if key == EARLY and self.teacher.has("early_unet") else []
            if scale not in (None, 0, 1) and not names:
                raise UserError(cannot_guide(key, scale or 1, model="base_model"))
            scales |= {} if scale is None else dict.fromkeys(names, scale)
        return {name: float(scale) for name, scale in scales.items() if scale not in (0, 1)}

    def student_process(self, num_calls: int, guidance: Mapping[str, float]) -> StudentProcess:
        """A process with the timesteps that the teacher takes in so many steps, at its default size."""
        assert self.base_manifest.scans is not None
        process: Any = self.teacher.process()
        shape = np.ceil(np.divide(self.base_manifest.scans.shape, along_axes(self.teacher.factor(), 3))).tolist()
        timesteps = tuple(process.sampling_timesteps(num_calls, shape).tolist())
        return StudentProcess(teacher=process, call_timesteps=timesteps, guidance=dict(guidance))

    def start_network(self, part: str) -> nn.Module | None:
        """A copy of the teacher's ``unet`` or ``controlnet``, or None if it has none."""
        return channels_last(self.teacher.network(part)) if self.teacher.has(part) else None

    def frozen_conditioners(self, *, control: bool, **outside: Any) -> list[Conditioner]:
        """The teacher's, for the U-Net or for the ControlNet alone. The student reads its inputs as the teacher did."""
        own = self.teacher.control_conditioners() if control else self.teacher.conditioners(**outside)
        return [item.requires_grad_(False) for item in (self.teacher.connected(own, **outside) if control else own)]

    def save_student(self, denoiser: Denoiser, samples: Sequence[Mapping[str, Any]]) -> None:
        """``samples`` has each training sample's ``modality``, ``shape`` and ``spacing``, which bound what it knows."""
        process = denoiser.process
        assert isinstance(process, StudentProcess) and self.base_manifest.scans is not None
        sampling = SamplingDefaults(num_steps=len(process.call_timesteps), solver="euler", guidance=process.guidance)
        networks = {"unet": denoiser.unet} | ({"controlnet": denoiser.controlnet} if denoiser.controlnet else {})
        scans = _scans_of_samples(self.base_manifest.scans, samples)
        self._replace(networks, without=["early_unet"], process=process, sampling=sampling, scans=scans)

    def why_no_light_decoder(self) -> str | None:
        kind = self.teacher.stored("autoencoder").architecture.network_class
        if not issubclass(kind, AutoencoderKL):
            return f"base_model's autoencoder is a {kind.__name__}, not a KL one of MONAI's"
        if issubclass(kind, FoldedAutoencoder) or self.teacher.factor() == 1:
            return "base_model's decoder has no layer at the image's resolution to spare"
        return None

    def start_light_decoder(self, channels: Sequence[int]) -> nn.Module:
        """An autoencoder with the teacher's encoder, frozen."""
        return new_light_autoencoder(
            self.teacher.network("autoencoder"), channels, None, self.seed, norm_eps=_DECODER_NORM_EPS
        )

    def save_light_decoder(self, autoencoder: nn.Module, _data: Any = None) -> None:
        self._replace({"autoencoder": autoencoder}, stands_for=self.teacher.stored("autoencoder").identity)

    def _replace(self, networks: Mapping[str, nn.Module], **sections: Any) -> None:
        self.begin()
        # The teacher's own parts need no copy in the history.
        is_teachers = all(self.stored(part) == self.teacher.stored(part) for part in networks)
        self.save(networks, history=None if is_teachers else self.history, **sections)


def _scans_of_samples(teacher: Scans, samples: Sequence[Mapping[str, Any]]) -> Scans:
    shapes, spacings = (np.array([facts[key] for facts in samples]) for key in ("shape", "spacing"))
    seen = {facts["modality"] for facts in samples}
    if left_out := [name for name in teacher.modalities if name not in seen]:
        logger.warning("No sample was %s, so the student does not know that modality.", " or ".join(left_out))

    def extremes(values: np.ndarray) -> Any:
        return values.min(0).round(4).tolist(), values.max(0).round(4).tolist()

    one_grid = (shapes == shapes[0]).all() and np.allclose(spacings, spacings[0])
    return Scans(
        modalities=[name for name in teacher.modalities if name in seen],
        shape=shapes[0].tolist() if one_grid else teacher.shape,
        spacing=spacings[0].round(4).tolist() if one_grid else teacher.spacing,
        spacing_range=extremes(spacings),
        field_of_view_range=extremes(spacings * shapes),
    )
