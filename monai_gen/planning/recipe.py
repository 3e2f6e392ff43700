"""``planned_recipe``: compression, patches, depth and sampling that follow the data."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.data import TrainingData
from monai_gen.data.modality import is_ct
from monai_gen.data.slices import along_axes
from monai_gen.diffusion import FlowProcess, process_for
from monai_gen.errors import UserError
from monai_gen.networks import Architecture
from monai_gen.runner import Stage
from monai_gen.runner.records import Record
from monai_gen.runner.resolution import preset_value

logger = logging.getLogger(__name__)

# Beyond a factor of 4, an autoencoder blurs what no later stage restores.
_MOST_HALVINGS = 2
# A latent may have this many times the voxels of a patch, before it is halved again.
_MOST_PATCHES = 2
_LEAST_PATCH = 16
# The U-Net's deepest level keeps this many voxels along each axis, within these numbers of levels.
_DEEPEST, _FEWEST_LEVELS, _MOST_LEVELS = 4, 3, 4
# Scans that are this much longer than a patch leave it in doubt where it lies.
_LONGER = 1.25
# For a fine latent: a small patch's side over a whole one's, the further steps that this affords, and labels' weight.
_SMALL_SIDE, _MORE_STEPS, _LABEL_WEIGHT = 0.6, 2.5, 5
# Its layout is settled in nearly pure noise, so that is where the ControlNet must read the mask.
_CONTROLNET_SHIFT = 3.0
_EARLY_SHARE = 0.15
# Guidance overshoots contrast, and in CT the values themselves matter.
_CT_GUIDANCE = 1.4
# An autoguided flow model of small volumes keeps its Dice and feature distance at this many steps.
_FEWER_STEPS = 8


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


def plan_recipe(parser: ConfigParser, stages: Sequence[Stage]) -> dict[str, Any]:
    """The settings to replace: only such as are left to the preset. A run that has begun keeps its recorded ones."""
    output_dir, data = Path(parser.get_parsed_content("output_dir")), parser.get_parsed_content("dataset")
    record, plan, meta = Record(output_dir, "recipe"), _Plan(parser, data), parser["_meta_"]

    def settled() -> dict[str, Any] | None:
        has_begun = any(output_dir.glob("checkpoints/*/*.pt"))
        if has_begun and not record.read() and "planned_recipe" in meta["from_preset"]:
            return None
        earlier = record.read().get("settings", {}) if has_begun else {}
        plan.fill(earlier, [stage.name for stage in stages])
        record.write(settings=earlier | plan.settings, shape=plan.shape.tolist(), spacing=plan.spacing)
        return plan.settings

    if (settings := distributed.on_main(settled)) is None:
        logger.info("%s began without a planned recipe, and goes on without one.", output_dir)
        return {}
    logger.info(
        "The recipe for scans of %s voxels at %s mm:\n%s",
        plan.shape.tolist(), plan.spacing, "\n".join(f"  {key}: {value}" for key, value in settings.items()),
    )  # fmt: skip
    return settings | {"_meta_": meta | {"from_preset": settings | meta["from_preset"]}}


class _Plan:
    """The preset's latent patch is the budget: the voxels that a step can afford."""

    def __init__(self, parser: ConfigParser, data: TrainingData) -> None:
        self.parser, self.data, self.dims = parser, data, data.spatial_dims
        self.shape = np.median(data.shapes[:, : self.dims], axis=0).astype(int)
        self.spacing = np.median(data.spacings[:, : self.dims], axis=0).round(3).tolist()
        self.model, self.settings, self.earlier = parser.get_parsed_content("model"), dict[str, Any](), dict[str, Any]()
        self.side = preset_value(parser.get() | {"spatial_dims": self.dims}, "latent_patch_size")
        self.budget = self.side and self.side**self.dims
        self.open, self.restated = parser["_meta_"]["from_preset"], parser["_meta_"].get("restated", ())

    def fill(self, earlier: dict[str, Any], stages: Sequence[str]) -> None:
        self.earlier = earlier
        if "autoencoder_channels" in self.parser and "autoencoder" not in self.model.base_manifest.networks:
            factors = self._autoencoder()
        else:
            source = self.model if self.model.has("autoencoder") else self.model.base or self.model
            factors = list(along_axes(source.factor(), self.dims))
        if "latent_patch_size" in self.parser and self.budget:
            self._denoiser(np.array(factors[: self.dims]))
        self._body_label()
        self._autoguidance(keeps_unet="diffusion" not in stages and self.model.has("unet"))

    def _choose(self, key: str, value: Any, *, is_open: bool | None = None) -> Any:
        """The setting's value: the user's, or else the recorded one, or else this. None if the config lacks it."""
        if key not in self.parser:
            return None
        if not (key in self.open if is_open is None else is_open):
            return self.parser.get_parsed_content(key)
        self.settings[key] = self.earlier.get(key, value)
        return self.settings[key]

    def _autoencoder(self) -> list[int]:
        setting = self.parser.get_parsed_content
        declared = Architecture.of(setting("autoencoder_network"))
        by_axis = declared.name == "AutoencoderKL" and not setting("maisi_autoencoder")
        spacing, widths = self.spacing if by_axis else [1.0] * self.dims, list(setting("autoencoder_channels"))
        if self.budget:
            room = _MOST_PATCHES * self.budget
            fits = (n for n in range(1, _MOST_HALVINGS) if np.prod(self.shape / halved(spacing, n)) <= room)
            levels = next(fits, _MOST_HALVINGS) + 1
            widths = self._choose("autoencoder_channels", ([widths[0]] * (levels - len(widths)) + widths)[:levels])
        factors = halved(spacing, len(widths) - 1)
        is_open = not setting("compression")
        factors = (
            self._choose("compression", factors if len(set(factors)) > 1 else None, is_open=is_open)
            or [max(factors)] * self.dims
        )
        if patch := setting("autoencoder_patch_size"):
            patch = [size * 3 // 4 for size in patch] if self._is_fine(factors) else patch
            sizes = (
                max(size * own // max(factors), min(size, _LEAST_PATCH))
                for size, own in zip(patch, factors, strict=False)
            )
            self._choose("autoencoder_patch_size", list(sizes))
        return factors

    def _is_fine(self, factors: Iterable[int]) -> bool:
        """Whether large volumes are halved once, where the presets expect twice."""
        return bool(self.dims == 3 and self.data.has_large_scans and max(factors) == 2)

    def _denoiser(self, factors: np.ndarray) -> None:
        latent = (-(-self.shape // factors)).tolist()
        all_fit = (self.data.shapes[:, : self.dims] <= self.side * factors).all() and not self._is_fine(factors)
        wanted = [self.side] * self.dims if all_fit else shrunk(latent, self.budget)
        patch = np.minimum((self._choose("latent_patch_size", wanted) or latent)[: self.dims], latent)
        if self._is_fine(factors):
            self._for_a_fine_latent()
        if "unet_channels" not in self.parser or self.model.base_has_generator:
            return
        widths = list(self.parser.get_parsed_content("unet_channels"))
        if self._is_fine(factors):
            widths = [max(widths[0] // 2, self.parser.get_parsed_content("unet_norm_groups")), *widths]
            self._choose("flow_base_voxels", self.budget // 8)
            self._choose("flow_sample_method", "uniform")
        levels = int(np.clip(math.floor(math.log2(patch.min() / _DEEPEST)) + 1, _FEWEST_LEVELS, _MOST_LEVELS))
        self._choose("unet_channels", (widths + [widths[-1]] * levels)[:levels])
        long = np.percentile(self.data.shapes[:, : self.dims], 90, axis=0) / factors
        is_lost = self._is_fine(factors) or bool((long > _LONGER * patch).any())
        conditions = dict.fromkeys([*self.parser.get_parsed_content("conditions"), *["position"] * is_lost])
        self._choose("conditions", list(conditions), is_open="conditions" not in self.restated)

    def _for_a_fine_latent(self) -> None:
        """It has eight times the voxels, so one patch is a batch, and most patches are small."""
        stages = [stage for stage in ("diffusion", "controlnet") if f"{stage}_steps" in self.parser]
        sizes = [self._choose(f"{stage}_batch_size", 1) for stage in stages]
        self._choose("label_weight", _LABEL_WEIGHT)
        self._choose("controlnet_time_shift", _CONTROLNET_SHIFT)
        # A batch is padded to its largest patch, and a user's patch size may be the smaller one already.
        if (
            self.parser.get_parsed_content("batch_size") or max(sizes, default=1)
        ) > 1 or "latent_patch_size" not in self.open:
            return
        if self._choose("small_patch_size", [round(_SMALL_SIDE * self.side)] * 3):
            for key in (f"{stage}_steps" for stage in stages if f"{stage}_steps" in self.open):
                self._choose(key, round(_MORE_STEPS * self.open[key]))

    def _body_label(self) -> None:
        """A base model's ControlNet keeps to the masks that it knows."""
        base = self.model.base_manifest
        if "controlnet" not in base.networks or base.labels.body_is_optional:
            with suppress(UserError):  # No id is free.
                if self.model.added_body_label(self.data) is not None:
                    self._choose("add_body", True)

    def _autoguidance(self, *, keeps_unet: bool) -> None:
        """For a U-Net that is trained whole and reads no volume. It also guides to the mask, in place of that scale."""
        setting, stored = self.parser.get, self.model.manifest if self.model.exists else self.model.base_manifest
        has_early = "early_unet" in stored.networks
        is_plain = not setting("lora_rank") and setting("volume_conditioners") in ([], "$[]")
        if "early_share" in self.parser and not keeps_unet:
            suits = is_plain and (has_early or not self.model.base_has_generator)
            has_early = self._choose("early_share", _EARLY_SHARE if suits else 0)
            if has_early and any(map(is_ct, self.data.modalities)):
                self._choose(
                    "default_early_guidance", _CT_GUIDANCE, is_open="default_early_guidance" not in self.restated
                )
            if has_early and not self.model.base_has_generator:
                self._fewer_steps()
        if has_early:
            self._choose("default_mask_guidance", 1)

    def _fewer_steps(self) -> None:
        is_flow = isinstance(process_for(self.parser.get_parsed_content("scheduler")), FlowProcess)
        if is_flow and self.dims == 3 and not self.data.has_large_scans:
            self._choose("default_num_steps", _FEWER_STEPS, is_open="default_num_steps" not in self.restated)
