"""A model folder from networks that were trained in Python, with all that generation must know about their data."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from monai.networks.nets import VQVAE, AutoencoderKL
from torch import nn

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.training.loader_facts import LoaderFacts
from monai_gen.errors import UserError, collected, raise_problems
from monai_gen.networks import Codec, Conditioner, Denoiser
from monai_gen.networks.adapters import merged
from monai_gen.networks.conditioners.masks import ControlConditioner, MaskConditioner
from monai_gen.networks.history import (
    NO_STATISTICS,
    UNTRAINED,
    faults_of_conditions,
    history_of,
    keep_to_training,
    why_not_storable,
)
from monai_gen.networks.latent_spaces import Voxels
from monai_gen.networks.rescaled import RescaledAutoencoder
from monai_gen.utils.modalities import is_ct, modality_name
from monai_gen.weights.families.conditioning import learned_parts
from monai_gen.weights.manifest import Labels, LatentStatistics, Scans
from monai_gen.weights.model_folder import ModelFolder

Range = tuple[float, float]

_HEADING = "These networks cannot be made into a model:"
_SPACING_TOLERANCE = 1.05
# Images that reach below this are in HU, since no scaling gives such values.
_BELOW_ANY_SCALING = -100


def store_networks(
    path: Path,
    denoiser: Denoiser,
    codec: Codec | None,
    facts: LoaderFacts | None,
    *,
    modality: str | Sequence[str] | None,
    spacing: float | Sequence[float] | None,
    intensity_range: Sequence[float] | None,
    scaled_range: Sequence[float] | None,
    label_names: Mapping[int, str] | None,
) -> None:
    """Write a new model folder, or name all that is missing. ``Model.from_networks`` explains the arguments."""
    codec = Codec() if codec is None else copy.copy(codec)
    problems = _faults_of_networks(denoiser, codec)
    with collected(problems):
        keep_to_training(denoiser, codec)
        if not (codec.is_identity or codec.has_statistics):
            raise UserError(NO_STATISTICS)
    with collected(problems):
        modalities = _modalities(modality)
    with collected(problems):
        facts = facts or _facts_from_training(denoiser, codec)
    raise_problems(_HEADING, problems)
    assert facts is not None
    with collected(problems):
        scans = _scans(facts, modalities, spacing)
    with collected(problems):
        intensity, scaled = _intensity(facts, modalities, intensity_range, scaled_range)
    with collected(problems):
        facts.check_orientation()
    if denoiser.follows_masks and not any(facts.labels):
        problems.append("The denoiser follows masks, and the loader has no labels. Give batches with a 'label'.")
    raise_problems(_HEADING, problems + faults_of_conditions(denoiser, facts, modalities))

    dims = facts.shapes.shape[1]
    autoencoder = Voxels(dims, facts.channels) if codec.is_identity else codec.autoencoder
    autoencoder = autoencoder if scaled == (0, 1) else RescaledAutoencoder.of(autoencoder, *scaled)
    can_train_on = isinstance(autoencoder, AutoencoderKL | VQVAE | Voxels)
    unet = merged(denoiser.unet) if hasattr(denoiser.unet, "lora_rank") else denoiser.unet
    parts = {"autoencoder": autoencoder, "unet": unet, "controlnet": denoiser.controlnet}
    parts |= {"early_unet": denoiser.early_unet, **learned_parts(denoiser.conditioners.values())}
    ModelFolder(path).save(
        {name: part for name, part in parts.items() if part is not None},
        intensity=intensity,
        latent=LatentStatistics(shift=codec.shift.flatten().tolist(), scale=codec.scale.flatten().tolist()),
        process=denoiser.process,
        scans=scans,
        labels=Labels(names=dict(label_names or {}), seen=facts.labels),
        # A network that is not told the spacing knows only its own, so masks are resampled to that.
        target_spacing=None if "spacing" in denoiser.conditioners else list(scans.spacing[:dims]),
        num_training_scans=facts.num_items,
        unet_reads_augmentation=denoiser.unet_reads_augmentation,
        pretrained_autoencoder=None if can_train_on else type(autoencoder).__name__,
        **_conditioner_sections(denoiser, facts),
    )


def _faults_of_networks(denoiser: Denoiser, codec: Codec) -> list[str]:
    parts = codec.autoencoder, denoiser.unet, denoiser.controlnet, denoiser.early_unet
    faults = [why_not_storable(part) for part in parts if part is not None]
    # A ControlNet that has only been given its U-Net's weights is no longer as it was made.
    last: nn.Module | None = getattr(denoiser.controlnet, "controlnet_mid_block", None)
    if last is not None and not any(value.any() for value in last.parameters()):
        faults.append(UNTRAINED.format(name=type(denoiser.controlnet).__name__))
    return list(dict.fromkeys(filter(None, faults)))


def _modalities(given: str | Sequence[str] | None) -> list[str]:
    if not given:
        raise UserError("modality is missing. Give that of the images, such as 'ct', 'mri' or 'unknown'.")
    return [modality_name(name) for name in ([given] if isinstance(given, str) else given)]


def _facts_from_training(denoiser: Denoiser, codec: Codec) -> LoaderFacts:
    """Those of the last network, since only a ControlNet's loader need have labels."""
    history = history_of(denoiser.unet if denoiser.controlnet is None else denoiser.controlnet)
    if history and history.data and history.latents and (history.latents.encoder is None) == codec.is_identity:
        return history.data
    raise UserError(
        "The images' size, intensity range and labels are not known, since no trainer has shown these networks any. "
        "Give data=loader, with the images as the networks were trained on them."
    )


def _scans(facts: LoaderFacts, modalities: list[str], given: float | Sequence[float] | None) -> Scans:
    shapes, seen = facts.shapes, facts.spacings
    dims = shapes.shape[1]
    if given is None and not len(seen):
        raise UserError("spacing is missing, and the images have no affine. Give the size of their voxels in mm.")
    spacing = np.median(seen, axis=0) if given is None else _numbers("spacing", given, (1, dims, 3))
    if (spacing <= 0).any():
        raise UserError(f"spacing is {given}. Give the size of the images' voxels in mm, above zero.")
    spacing = np.append(np.resize(spacing, max(len(spacing), dims)), spacing.max())[:3]
    # A picture has 1 mm pixels to MONAI, from which transforms such as Resize derive the spacing.
    of_pictures = [1.0] * 3 if any(batch.is_from_pictures for batch in facts.batches) else None
    unplaced: Any = of_pictures if len(seen) else spacing.round(4).tolist()
    seen = seen if len(seen) else spacing[None, :dims]
    low, high = seen.min(0), seen.max(0)
    if (spacing[:dims] * _SPACING_TOLERANCE < low).any() or (spacing[:dims] > high * _SPACING_TOLERANCE).any():
        raise UserError(
            f"spacing is {given}, and by their affines the images have about "
            f"{np.median(seen, axis=0).round(2).tolist()}. Give that, or leave spacing out."
        )
    ranges = {"spacing_range": [low, high], "field_of_view_range": [low * shapes.min(0), high * shapes.max(0)]}
    return Scans(
        modalities=modalities,
        shape=np.append(np.median(shapes, axis=0), 1)[:3].astype(int).tolist(),
        spacing=spacing.round(4).tolist(),
        unplaced_spacing=unplaced,
        # A 2D model takes stacks of any length and slices of any thickness.
        **{name: np.round(ends, 4).tolist() for name, ends in ranges.items() if dims == 3},
    )


def _numbers(name: str, given: Any, counts: Sequence[int]) -> np.ndarray:
    with suppress(TypeError, ValueError):
        values = np.asarray(given, dtype=float).reshape(-1)
        if len(values) in counts and np.isfinite(values).all():
            return values
    raise UserError(f"{name} is {given!r}. Give {counts[len(counts) // 2]} numbers.")


def _range(name: str, given: Sequence[float]) -> Range:
    low, high = _numbers(name, given, [2]).tolist()
    if low >= high:
        raise UserError(f"{name} is {given}. Give the lower end first.")
    return low, high


def _intensity(
    facts: LoaderFacts, modalities: list[str], own: Sequence[float] | None, scaled: Sequence[float] | None
) -> tuple[IntensityRule, Range]:
    """The model's rule, and the values of the networks' images that its 0 and 1 stand for."""
    has_ct, (lowest, highest) = any(map(is_ct, modalities)), facts.extremes
    if has_ct and own is None and lowest < _BELOW_ANY_SCALING:
        own = scaled = lowest, highest
    if has_ct and own is None:
        raise UserError(
            "intensity_range is missing, so samples could not be in HU. Give the HU that were scaled for the networks, "
            "as in intensity_range=(-1000, 1000). For samples without units, give modality='unknown'."
        )
    if own is not None and scaled is None and facts.usual_range != (0, 1):
        raise UserError(
            f"scaled_range is missing, and the images run from {lowest:.3g} to {highest:.3g}, which is not 0-1. "
            "Give the values that intensity_range was scaled to, as in scaled_range=(-1, 1)."
        )
    scaled = _range("scaled_range", facts.usual_range if scaled is None else scaled)
    if own is None:
        return IntensityRule(), scaled
    if has_ct:
        return IntensityRule(ct_window=_range("intensity_range", own)), scaled
    window, channels = _range("intensity_range", own), IntensityRule().channels_of(modalities[0], facts.channels)
    return IntensityRule(channels=tuple(item.model_copy(update={"window": window}) for item in channels)), scaled


def _conditioner_sections(denoiser: Denoiser, facts: LoaderFacts) -> dict[str, Any]:
    conditioners: list[Conditioner] = list(denoiser.conditioners.values())
    if denoiser.controlnet is None:
        return {"conditioners": [item.architecture for item in conditioners]}
    control = next((item for item in conditioners if isinstance(item, MaskConditioner)), conditioners[-1])
    others = [item for item in conditioners if item is not control]
    if isinstance(control, ControlConditioner) and facts.channel_labels:
        control = ControlConditioner(control.in_channels, facts.channel_labels)
    elif isinstance(control, ControlConditioner) and control.in_channels > 1:
        control = MaskConditioner()
    return {
        "conditioners": [item.architecture for item in others if item.name not in denoiser.control_names],
        "control_conditioners": [item.architecture for item in others if item.name in denoiser.control_names],
        "mask_conditioner": control.architecture,
    }
