"""From a survey of the scans, a preset, the hardware and the user's values to the recipe."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from monai_gen.data.slices import along_axes
from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError, suggestion
from monai_gen.networks.backbones import backbone_name
from monai_gen.runner.recipe import FAMILIES, RECIPE_VALUES, Recipe, preset_values
from monai_gen.runner.sizing import Hardware, Size, Sizing
from monai_gen.utils.modalities import is_ct
from monai_gen.weights.families.model_in_training import ModelInTraining

# Beyond a factor of 4, an autoencoder blurs what no later stage restores.
_MOST_HALVINGS = 2
# A latent may have this many times the voxels of a patch, before it is halved again.
_MOST_PATCHES = 2
_LEAST_PATCH = 16
# For scans of several contrasts, these values of the autoencoder are doubled.
_FOR_CONTRASTS = ("latent_channels", "autoencoder_steps", "adversarial_start")
# The U-Net's deepest level keeps this many voxels along each axis, within these numbers of levels.
_DEEPEST, _FEWEST_LEVELS, _MOST_LEVELS = 4, 3, 4
# Scans that are this much longer than a patch leave it in doubt where it lies.
_LONGER = 1.25
# For a fine latent: a small patch's side over a whole one's, the further steps that this affords, and labels' weight.
_SMALL_SIDE, _MORE_STEPS, _LABEL_WEIGHT = 0.6, 2.5, 5
# With bearings: the patches in a batch, the side of the smaller ones, and a shift that makes up for their size.
_SEVERAL, _SMALLER_SIDE, _SHIFT_OF_SEVERAL = 3, 0.4, 2.2
# Its layout is settled in nearly pure noise, so that is where the ControlNet must read the mask.
_CONTROLNET_SHIFT = 3.0
_EARLY_SHARE = 0.15
# An early U-Net is not measured to help these families, whose U-Net reads a scan or a code.
_READ_A_VOLUME = ("inpainting", "translation", "contrasts", "diffusion_autoencoder")
# With MONAI's U-Net, guidance overshoots contrast, and in CT the values themselves matter.
_CT_GUIDANCE = 1.4
# An autoguided flow model of small volumes keeps its Dice and feature distance at this many steps.
_FEWER_STEPS = 8
# A mask model sees each mask at most this often, so that it does not learn a few by heart, but takes these steps.
_MASK_PASSES, _FEWEST_MASK_STEPS = 100, 200
# The side of MAISI's whole latents. A volume that is compressed less trains on patches of it.
_MAISI_SIDE = 128
# The settings that are also values of the recipe, each with what leaves it to the recipe.
_UNSET = {"conditions": None, "backbone": "auto", "mask_input": "auto"}


def halved(spacing: Sequence[float], times: int) -> list[int]:
    """The factor of each axis after so many rounds, which each halve the axes under twice the finest's spacing."""
    factors = np.ones(len(spacing), int)
    for _ in range(times):
        sizes = factors * np.asarray(spacing)
        factors[sizes < 2 * sizes.min()] *= 2
    return factors.tolist()


def shrunk(shape: Sequence[int], voxels: int) -> list[int]:
    """The box of at most so many voxels that is left after cutting from the longest axis."""
    size = list(shape)
    while math.prod(size) > voxels:
        size[size.index(max(size))] -= 1
    return size


@dataclass(frozen=True, kw_only=True)
class Survey:
    """All that a recipe depends on: the training scans, and the networks that are trained already.

    Args:
        shapes, spacings: a row for each training scan, and a column for each of its two or three axes.
        slices: in 2D, the mean number of slices in a scan.
        channels: the number of contrasts in a scan.
        large: whether the median scan has over 64**3 voxels, or in 2D over 96**2 pixels.
        has_labels: whether any training scan has a label.
        has_fields: whether the model is steered by text or covariates.
        wants_body: whether there is labelled CT whose masks can be given a body label.
        factor: the compression of an autoencoder that is trained already.
        is_frozen: whether that is the identity or a pretrained one, which no preset is made for.
        keeps_generator: whether a base model's U-Net decides the architecture.
        backbone: that of a trained U-Net which the run builds on. The recipe's rows are then this one's.
        has_early_unet: whether the trained U-Net, if there is one, has an early copy.
        trains_unet: whether this run trains the U-Net.

    Example::

        Survey(shapes=np.array([[36, 50, 36]]), spacings=np.array([[1.0, 1.0, 1.0]]))
    """

    shapes: np.ndarray
    spacings: np.ndarray
    slices: float = 1
    channels: int = 1
    large: bool = False
    has_ct: bool = False
    has_labels: bool = False
    has_fields: bool = False
    wants_body: bool = False
    factor: Sequence[int] | None = None
    is_frozen: bool = False
    keeps_generator: bool = False
    backbone: str | None = None
    has_early_unet: bool = False
    trains_unet: bool = True

    @classmethod
    def of(cls, data: TrainingData, model: ModelInTraining, stages: Sequence[str]) -> "Survey":
        dims, base = data.spatial_dims, model.base_manifest
        trained = model if model.exists else model.base or model
        is_fixed = "autoencoder" in base.networks or ("autoencoder" not in stages and trained.has("autoencoder"))
        frozen = model.frozen_autoencoder(data)
        factor = frozen.factor if frozen else trained.factor() if is_fixed else None
        wants_body = False
        trains_unet = "diffusion" in stages or not model.has("unet")
        unet = (base if trains_unet else model.manifest).networks.get("unet")
        # A base model keeps to the masks that it knows.
        if not base.follows_masks or base.labels.body_is_optional:
            with suppress(UserError):  # No id is free.
                wants_body = model.added_body_label(data) is not None
        return cls(
            shapes=data.shapes[:, :dims],
            spacings=data.spacings[:, :dims],
            slices=float(data.shapes[:, dims:].prod(axis=1).mean()),
            channels=data.num_channels,
            large=data.has_large_scans,
            has_ct=any(map(is_ct, data.modalities)),
            has_labels=any(data.labels),
            has_fields=bool(data.text_column or data.covariate_columns),
            wants_body=wants_body,
            factor=along_axes(factor, dims) if factor else None,
            is_frozen=frozen is not None,
            keeps_generator=model.base_has_generator,
            backbone=backbone_name(unet.architecture.name) if unet else None,
            has_early_unet=trained.has("early_unet"),
            trains_unet=trains_unet,
        )

    @property
    def dims(self) -> int:
        return self.shapes.shape[1]

    @cached_property
    def median_shape(self) -> np.ndarray:
        return np.median(self.shapes, axis=0).astype(int)


def plan_recipe(
    survey: Survey | None,
    preset: str,
    *,
    family: str = "latent_diffusion",
    hardware: Hardware | None = None,
    time_budget: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    accumulation_steps: int = 1,
    lora_rank: int = 0,
    kept: Mapping[str, Any] | None = None,
    **values: Any,
) -> Recipe:
    """The recipe for these scans. It reads no file, and the same arguments give the same recipe.

    Args:
        survey: None for a run without scans.
        preset: ``auto`` is ``tiny`` without a ``time_budget``, and with one the largest size that it affords.
        family: the kind of model, such as ``inpainting``. Each has a few rows of the table of its own.
        hardware: the devices' memory and what steps cost there. Without it, the recipe follows the scans alone.
        time_budget, max_steps, batch_size, accumulation_steps, lora_rank: the settings of these names.
        kept: the values that a run began with, or that its other settings imply. They win over the preset.
        values: the user's own, which win over all. What depends on them follows.

    Example::

        survey = Survey(shapes=np.array([[128, 128, 80]]), spacings=np.array([[1, 1, 3.3]]), large=True)
        plan_recipe(survey, "small").compression  # [4, 4, 2]
    """
    if family not in FAMILIES:
        raise UserError(f"The recipe's family is '{family}'. Use one of: {', '.join(FAMILIES)}.")
    for name in values.keys() - RECIPE_VALUES.keys():
        raise UserError(f"A recipe has no value '{name}'.{suggestion(name, RECIPE_VALUES)}")
    given = {name: value for name, value in values.items() if name not in _UNSET or value != _UNSET[name]}
    fixed = {name: RECIPE_VALUES[name].read(value) for name, value in {**(kept or {}), **given}.items()}
    if survey and survey.backbone:
        fixed["backbone"] = survey.backbone
    kind = {"flat": survey.dims == 2, "large": survey.large, "steered": survey.has_fields} if survey else {}
    # Small patches save arithmetic, where a GPU gains more from a batch of equal ones.
    on_gpu = hardware is not None and hardware.memory_gb is not None
    small_patches = "latent_patch_size" not in given and (batch_size or 1) == 1 and not on_gpu

    def fitted(size: Size) -> Recipe:
        scales = {"width_scale": size.width_scale, "patch_scale": size.patch_scale}
        fit = _Fit(preset_values(size.preset, family, backbone=fixed.get("backbone"), **kind) | scales, fixed)
        if survey and survey.is_frozen and survey.dims == 3 and "latent_patch_size" not in FAMILIES[family]:
            fit.side = fit.side or _MAISI_SIDE
        if survey and (fit.values["planned_recipe"] or (survey.is_frozen and "planned_recipe" not in given)):
            factors = np.array(survey.factor or fit.autoencoder(survey))[: survey.dims]
            fit.denoiser(survey, factors, small_patches=small_patches)
        if survey and fit.values["planned_recipe"]:
            fit.choose("add_body", survey.wants_body)
            most = _MASK_PASSES * len(survey.shapes) // (batch_size or fit.values["mask_model_batch_size"])
            fit.choose("mask_model_steps", min(fit.preset["mask_model_steps"], max(most, _FEWEST_MASK_STEPS)))
            fit.autoguidance(survey, allowed=not lora_rank and family not in _READ_A_VOLUME)
        return Recipe(given=frozenset(given), preset=size.preset, **fit.values)

    size = Size(preset if preset != "auto" else "small" if time_budget else "tiny")
    if survey is None:
        return fitted(size)
    settings: dict[str, Any] = {"batch_size": batch_size, "accumulation_steps": accumulation_steps}
    settings |= {"minutes": time_budget, "max_steps": max_steps}
    # Only latent diffusion's networks are told how a scan was augmented.
    settled = {*fixed, *["augmented_copies"] * (family != "latent_diffusion")}
    sizing = Sizing(fitted=fitted, survey=survey, hardware=hardware or Hardware(), fixed=settled, **settings)
    if hardware is not None:
        return sizing.recipe(size, may_resize=preset == "auto")
    recipe = fitted(size)
    return sizing.against_copies(recipe, ["diffusion"]) if recipe.planned_recipe and survey.trains_unet else recipe


def _scaled(preset: Mapping[str, Any]) -> dict[str, Any]:
    """The preset with its widths and its latent patch scaled."""
    scaled, width, patch = dict(preset), preset["width_scale"], preset["latent_patch_size"]
    # MONAI's U-Net needs whole groups, also in the level of half the width that a fine latent adds.
    unet_multiple = 8 if preset["backbone"] == "lean" else 2 * preset["unet_norm_groups"]
    scaled["latent_patch_size"] = patch and [round(preset["patch_scale"] * side) for side in patch]
    for name, factor, multiple in (
        ("unet_channels", width, unet_multiple),
        ("autoencoder_channels", math.sqrt(width), max(preset["autoencoder_norm_groups"], 8)),
    ):
        if width != 1:
            scaled[name] = [max(round(factor * own / multiple) * multiple, min(own, multiple)) for own in preset[name]]
    for stage, factor in (("autoencoder", math.sqrt(width)), ("diffusion", width), ("controlnet", width)):
        # At one rate, a wider layer's output would change more in a step.
        scaled[f"{stage}_learning_rate"] = float(f"{preset[f'{stage}_learning_rate'] / math.sqrt(factor):.3g}")
    return scaled


def _is_fine(survey: Survey, factors: Sequence[int] | np.ndarray) -> bool:
    """Whether volumes are not compressed, or large ones are halved once, where the presets expect twice."""
    return bool(survey.dims == 3 and (max(factors) == 1 or (survey.large and max(factors) == 2)))


class _Fit:
    """Fits a preset to the scans. The preset's latent patch is the budget: the voxels that a step can afford."""

    def __init__(self, preset: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        preset = _scaled({**preset, **{name: fixed[name] for name in ("width_scale", "patch_scale") if name in fixed}})
        self.preset, self.fixed, self.values = preset, fixed, {**preset, **fixed}
        self.side = preset["latent_patch_size"] and preset["latent_patch_size"][0]

    def choose(self, name: str, value: Any) -> Any:
        """Set the value unless it is fixed, and return the one that holds."""
        self.values[name] = self.fixed.get(name, value)
        return self.values[name]

    def autoencoder(self, survey: Survey) -> list[int]:
        """Returns its factor for each axis."""
        spacing = np.median(survey.spacings, axis=0).round(3).tolist()
        spacing = [1.0] * survey.dims if self.values["maisi_autoencoder"] else spacing
        widths = self.values["autoencoder_channels"]
        for name in _FOR_CONTRASTS if survey.channels > 1 else ():
            self.choose(name, 2 * self.preset[name])
        if self.side:
            room, shape = _MOST_PATCHES * self.side**survey.dims, survey.median_shape
            fits = (times for times in range(1, _MOST_HALVINGS) if np.prod(shape / halved(spacing, times)) <= room)
            levels = next(fits, _MOST_HALVINGS) + 1
            widths = self.choose("autoencoder_channels", ([widths[0]] * (levels - len(widths)) + widths)[:levels])
        factors = halved(spacing, len(widths) - 1)
        unequal = self.choose("compression", factors if len(set(factors)) > 1 else None)
        factors = unequal or [max(factors)] * survey.dims
        if patch := self.preset["autoencoder_patch_size"]:
            side = patch[0] * 3 // 4 if _is_fine(survey, factors) else patch[0]
            sizes = [max(side * factor // max(factors), min(side, _LEAST_PATCH)) for factor in factors]
            self.choose("autoencoder_patch_size", sizes)
        return factors

    def denoiser(self, survey: Survey, factors: np.ndarray, *, small_patches: bool) -> None:
        if not self.side:
            return
        budget, is_fine = self.side**survey.dims, _is_fine(survey, factors)
        latent = (-(-survey.median_shape // factors)).tolist()
        all_fit = (survey.shapes <= self.side * factors).all() and not is_fine
        is_lean = self.values["backbone"] == "lean"
        reads_masks = survey.has_labels and self.values["mask_input"] == "concat" and not survey.keeps_generator
        reads_bearings = is_fine and is_lean and reads_masks
        size = [self.side] * survey.dims if all_fit else shrunk(latent, budget)
        if is_fine and self._for_a_fine_latent(small_patches, several=reads_bearings):
            size = np.minimum(round(_SMALL_SIDE * self.side), latent).tolist()
        patch = np.minimum((self.choose("latent_patch_size", size) or latent)[: survey.dims], latent)
        if survey.keeps_generator:
            return
        widths = self.preset["unet_channels"]
        if is_fine and not is_lean:
            widths = [max(widths[0] // 2, self.values["unet_norm_groups"]), *widths]
        if is_fine:
            self.choose("flow_base_voxels", budget // 8)
            self.choose("flow_sample_method", "uniform")
        levels = int(np.clip(math.floor(math.log2(patch.min() / _DEEPEST)) + 1, _FEWEST_LEVELS, _MOST_LEVELS))
        widths = self.choose("unet_channels", (widths + [widths[-1]] * levels)[:levels])
        if is_lean:
            spacing = (np.median(survey.spacings, axis=0).round(3) * factors).tolist()
            reached = np.array([halved(spacing, depth) for depth in range(len(widths))])
            self.choose("unet_strides", (reached[1:] // reached[:-1]).tolist())
        if is_fine or (np.percentile(survey.shapes, 90, axis=0) / factors > _LONGER * patch).any():
            self.choose("conditions", [*self.preset["conditions"], "position", *["bearings"] * reads_bearings])

    def _for_a_fine_latent(self, small_patches: bool, *, several: bool) -> bool:
        """It has eight times the voxels, so one patch is a batch, and most patches are small.

        Patches that know their place in the anatomy can be smaller still, and ``several``. Returns whether they are.
        """
        several = several and small_patches
        batch_size = self.choose("diffusion_batch_size", _SEVERAL if several else 1)
        batch_size = max(1 if several else batch_size, self.choose("controlnet_batch_size", 1))
        self.choose("label_weight", _LABEL_WEIGHT)
        self.choose("controlnet_time_shift", _CONTROLNET_SHIFT)
        side = round((_SMALLER_SIDE if several else _SMALL_SIDE) * self.side)
        if small_patches and batch_size == 1 and self.choose("small_patch_size", [side] * 3):
            for name in ("diffusion_steps", "controlnet_steps"):
                self.choose(name, round(_MORE_STEPS * self.preset[name]))
        if several:
            self.choose("diffusion_time_shift", _SHIFT_OF_SEVERAL)
        return several

    def autoguidance(self, survey: Survey, *, allowed: bool) -> None:
        """An early U-Net also guides towards the mask, in place of the mask's own scale."""
        has_early = survey.has_early_unet
        if survey.trains_unet:
            suits = allowed and (has_early or not survey.keeps_generator)
            has_early = self.choose("early_share", _EARLY_SHARE if suits else 0)
            if has_early and survey.has_ct and self.values["backbone"] != "lean":
                self.choose("default_early_guidance", _CT_GUIDANCE)
            if has_early and not survey.keeps_generator and survey.dims == 3 and not survey.large:
                self.choose("default_num_steps", _FEWER_STEPS)
        if has_early:
            self.choose("default_mask_guidance", 1)
