"""From what steps cost on a device, and the time budget, to a recipe's size, batches, rates and steps.

Costs are measured on the config's own networks. Only the way from one size to another is assumed here: memory grows
with voxels times width, and time with voxels times width squared. The rules' constants are estimates.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from monai_gen.runner.recipe import Recipe

if TYPE_CHECKING:
    from monai_gen.runner.fitting import Survey


class Size(NamedTuple):
    preset: str
    width_scale: float = 1
    patch_scale: float = 1


# What `auto` chooses from, above `tiny` and `small`.
_WIDER = (Size("small", 1.5, 1.2), Size("small", 2, 1.6), Size("small", 3, 2), Size("small", 4, 2))
_SMALLER_PATCHES = (0.75, 0.6, 0.5, 0.4)
# Beyond the last, a global batch is expected to teach little more in a step.
_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Of the memory that a run may plan with. The rest is for validation, the ranks' buffers and cached latents.
_MEMORY_SHARE = 0.85
# Of a budget, until the other work has been timed.
_STEPPING_SHARE = 0.75
# A size must afford this share of its preset's steps, and no stage may get fewer than this number.
_LEAST_SHARE, FEWEST_STEPS = 0.25, 10
# A larger batch counts as free while it slows a step by no more than this.
_FREE_SLOWDOWN = 1.25
_MOST_BOOST = 2
_MOST_WORKERS = 8
# The one measured run whose samples were flagged as copies passed over its scans more often, and the others less.
_MANY_PASSES, _PASSES_A_COPY, _COPIES = 200, 25, (2, 4, 8, 16, 32)
# Making the copies may take this share of a budget, or else these seconds, at this rate.
_COPYING_SHARE, _COPYING_SECONDS, _COPIED_VOXELS_A_SECOND = 0.2, 900, 2e6
_DENOISERS = ("diffusion", "controlnet")


class StepCost(NamedTuple):
    """What one optimiser step of a stage took under a recipe, with its loading. Out of memory is infinite."""

    stage: str
    recipe: Recipe
    seconds: float
    memory_gb: float


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What is known of the devices that a run trains on. A pipeline measures it at its first start.

    Args:
        memory_gb: the GPU memory that each rank may plan with. It is None for a CPU, whose batches stay as they are.
        cores: the host's cores for each rank.
        costs: for each step that was tried, its stage, the recipe, its seconds and its peak memory in GiB.

    Example::

        survey = Survey(shapes=np.array([[36, 50, 36]] * 100), spacings=np.ones((100, 3)))
        tried = [("diffusion", plan_recipe(survey, "small"), 0.03, 0.2)]
        plan_recipe(survey, "auto", hardware=Hardware(memory_gb=19, costs=tried), time_budget=60).unet_channels
    """

    memory_gb: float | None = None
    ranks: int = 1
    cores: int = 1
    costs: Sequence[tuple[str, Recipe, float, float]] = ()

    def holds(self, memory_gb: float) -> bool:
        return memory_gb < (math.inf if self.memory_gb is None else _MEMORY_SHARE * self.memory_gb)


def follows_the_gpu(recipe: Recipe) -> bool:
    """``tiny`` is for trying things, and ``maisi`` is a published recipe, so both keep their batches."""
    return recipe.preset in ("small", "medium") and (recipe.planned_recipe or "planned_recipe" not in recipe.given)


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """Fits recipes to the hardware. ``fitted`` gives a size's recipe for the scans, and ``fixed`` values stay."""

    fitted: Callable[[Size], Recipe]
    survey: "Survey"
    hardware: Hardware
    fixed: Collection[str]
    minutes: float | None
    batch_size: int | None
    max_steps: int | None
    accumulation_steps: int

    def recipe(self, size: Size, *, may_resize: bool) -> Recipe:
        if may_resize and self.minutes and self._stages:
            size = self._afforded_size()
        recipe = self._within_memory(size)
        if self._fills(recipe):
            recipe = self._with_batches(recipe, self._batches(recipe, self._slowdown(recipe)))
            recipe = self._chosen(recipe, num_workers=min(self.hardware.cores - 1, _MOST_WORKERS))
        if self.minutes:
            recipe = self._within_budget(recipe)
        return self.against_copies(recipe, self._stages)

    @property
    def _stages(self) -> list[str]:
        return list(dict.fromkeys(cost[0] for cost in self.hardware.costs))

    def _fills(self, recipe: Recipe) -> bool:
        return bool(self._stages) and self.hardware.memory_gb is not None and follows_the_gpu(recipe)

    def _chosen(self, recipe: Recipe, **values: Any) -> Recipe:
        return recipe.model_copy(update={name: value for name, value in values.items() if name not in self.fixed})

    def _batch(self, recipe: Recipe, stage: str) -> int:
        return self.batch_size or getattr(recipe, f"{stage}_batch_size")

    def _steps(self, recipe: Recipe, stage: str) -> int:
        return self.max_steps or getattr(recipe, f"{stage}_steps")

    @property
    def _batches_a_step(self) -> int:
        return self.hardware.ranks * self.accumulation_steps

    def _patch(self, recipe: Recipe, stage: str) -> tuple[float, float]:
        """The voxels of what the stage's network reads in a patch, and in the median scan."""
        whole, patch = self.survey.median_shape, recipe.autoencoder_patch_size
        if stage in _DENOISERS:
            factor = self.survey.factor or recipe.compression or [2 ** (len(recipe.autoencoder_channels) - 1)] * 3
            whole, patch = np.ceil(whole / factor[: len(whole)]), recipe.latent_patch_size
        return float(np.minimum(whole, (patch or whole)[: len(whole)]).prod()), float(whole.prod())

    def _load(self, recipe: Recipe, stage: str, power: int, batch: int | None = None) -> float:
        """In proportion to a step's memory at ``power`` 1, and to its arithmetic at 2."""
        widths = recipe.unet_channels if stage in _DENOISERS else recipe.autoencoder_channels
        a_voxel = sum(width**power / 2 ** (self.survey.dims * level) for level, width in enumerate(widths))
        return (batch or self._batch(recipe, stage)) * self._patch(recipe, stage)[0] * a_voxel

    def _tried(self, stage: str, power: int) -> list[tuple[float, StepCost]]:
        costs = (StepCost(*cost) for cost in self.hardware.costs if cost[0] == stage)
        return sorted(((self._load(cost.recipe, stage, power), cost) for cost in costs), key=lambda pair: pair[0])

    def _fits(self, recipe: Recipe, stage: str, batch: int | None = None) -> bool:
        """Scaled up from a lighter step, the estimate errs on the safe side, since the weights do not grow."""
        load, tried = self._load(recipe, stage, 1, batch), self._tried(stage, 1)
        near_load, near = next((pair for pair in reversed(tried) if pair[0] <= load), tried[0])
        if math.isinf(near.memory_gb):
            return 2 * load <= near_load
        return self.hardware.holds(near.memory_gb * load / near_load)

    def _seconds(self, recipe: Recipe, stage: str, batch: int | None = None) -> float:
        """A step runs at the rate of the next heavier one that was tried. On a GPU, a light one waits for the host."""
        load = self._load(recipe, stage, 2, batch)
        if not (tried := [(own, cost.seconds) for own, cost in self._tried(stage, 2) if cost.seconds]):
            return 0.0
        near_load, near_seconds = next((pair for pair in tried if pair[0] >= load), tried[-1])
        waiting = 0 if self.hardware.memory_gb is None else min(seconds for _, seconds in tried)
        return max(near_seconds * load / near_load, waiting)

    def _within_memory(self, size: Size) -> Recipe:
        """The size's recipe, with smaller patches if even one does not fit."""
        for share in (1, *_SMALLER_PATCHES):
            recipe = self.fitted(Size(size.preset, size.width_scale, share * size.patch_scale))
            denoisers = (stage for stage in self._stages if stage in _DENOISERS)
            if not self._fills(recipe) or all(self._fits(recipe, stage, 1) for stage in denoisers):
                break
        return recipe

    def _batches(self, recipe: Recipe, slowdown: float) -> dict[str, int]:
        """For each stage, the largest batch that fits, and whose step takes at most so many times as long."""
        batches = {stage: self._batch(recipe, stage) for stage in self._stages}
        for stage, own in batches.items():
            if self._fills(recipe) and not self.batch_size and f"{stage}_batch_size" not in self.fixed:
                most = max(min(len(self.survey.shapes), _BATCHES[-1]), own) / self._batches_a_step
                fitting = [batch for batch in _BATCHES if batch <= most and self._fits(recipe, stage, batch)]
                slower = {batch: self._seconds(recipe, stage, batch) / slowdown for batch in fitting}
                usual = self._seconds(recipe, stage)
                batches[stage] = max((batch for batch in fitting if slower[batch] <= usual), default=1)
        return batches

    def _growth(self, recipe: Recipe, stage: str, batch: int) -> float:
        """The global batch over the one that the preset's steps and rate are meant for."""
        return batch * self._batches_a_step / getattr(recipe, f"{stage}_batch_size")

    def _with_batches(self, recipe: Recipe, batches: Mapping[str, int]) -> Recipe:
        """The rate follows the root of the global batch, up to a limit, and the steps fall by as much."""
        for stage, batch in batches.items():
            if self.batch_size or f"{stage}_batch_size" in self.fixed:
                continue
            boost = min(math.sqrt(self._growth(recipe, stage, batch)), _MOST_BOOST)
            rates = [f"{stage}_learning_rate", *["discriminator_learning_rate"] * (stage == "autoencoder")]
            values: dict[str, Any] = {name: float(f"{getattr(recipe, name) * boost:.3g}") for name in rates}
            values |= {name: round(getattr(recipe, name) / boost) for name in counts_of(recipe, [stage])}
            recipe = self._chosen(recipe, **values, **{f"{stage}_batch_size": batch})
        return recipe

    def _afforded_share(self, recipe: Recipe, batches: Mapping[str, int]) -> float:
        """The factor on the open step counts that would fill the budget."""
        seconds = {
            stage: self._steps(recipe, stage) * self._seconds(recipe, stage, batches[stage]) for stage in batches
        }
        spent = sum(own for stage, own in seconds.items() if f"{stage}_steps" in recipe.given)
        to_scale = sum(seconds.values()) - spent
        return (_STEPPING_SHARE * 60 * (self.minutes or 0) - spent) / to_scale if to_scale > 0 else 1.0

    def _surplus(self, recipe: Recipe) -> tuple[float, float]:
        """At the batches that are free: the share of its steps that a recipe affords, and of the training it needs.

        A network needs training in proportion to its parameters, and a step is worth the root of its batch.
        """
        batches = self._batches(recipe, _FREE_SLOWDOWN)
        share, growth = self._afforded_share(recipe, batches), 1.0
        if "diffusion" in batches:
            growth = self._growth(recipe, "diffusion", batches["diffusion"])
        return share, share * math.sqrt(growth) / recipe.width_scale**2

    def _slowdown(self, recipe: Recipe) -> float:
        """What a budget leaves over goes to larger batches and more steps alike."""
        return max(math.sqrt(max(min(self._surplus(recipe)), 0)), _FREE_SLOWDOWN) if self.minutes else math.inf

    def _afforded_size(self) -> Size:
        """The largest that fits in memory, and that the budget trains as fully as ``small`` is trained."""
        size = Size("small")
        if self._surplus(self._within_memory(size))[0] < _LEAST_SHARE:
            return Size("tiny")
        for wider in _WIDER if "diffusion" in self._stages and not self.survey.keeps_generator else ():
            share, trained = self._surplus(recipe := self.fitted(wider))
            batches = self._batches(recipe, _FREE_SLOWDOWN)
            if share < _LEAST_SHARE or trained < 1 or not all(self._fits(recipe, *item) for item in batches.items()):
                break
            size = wider
        return size

    def _within_budget(self, recipe: Recipe) -> Recipe:
        share = self._afforded_share(recipe, {stage: self._batch(recipe, stage) for stage in self._stages})
        counts = {name: getattr(recipe, name) for name in counts_of(recipe, self._stages)}
        # Whether a budget is too short is known only once the other work has been timed.
        share = max([share, *(FEWEST_STEPS / count for name, count in counts.items() if name.endswith("_steps"))])
        return self._chosen(recipe, **{name: round(share * count) for name, count in counts.items()})

    def _passes(self, recipe: Recipe, stage: str) -> float:
        """How often training sees each part of each scan."""
        patch, whole = self._patch(recipe, stage)
        samples = self._steps(recipe, stage) * self._batch(recipe, stage) * self._batches_a_step
        return samples * patch / whole / len(self.survey.shapes)

    def against_copies(self, recipe: Recipe, stages: Sequence[str]) -> Recipe:
        """Augmentation loses in a short run, but a long one over few scans would learn them by heart."""
        passes = max((self._passes(recipe, stage) for stage in stages if stage in _DENOISERS), default=0)
        if passes < _MANY_PASSES:
            return recipe
        recipe = self._chosen(recipe, keep_best_generator=True)
        if "diffusion" not in stages or self.survey.keeps_generator:
            return recipe
        seconds = _COPYING_SHARE * 60 * self.minutes if self.minutes else _COPYING_SECONDS
        voxels = self.survey.shapes.prod(axis=1).sum() * self.survey.slices
        most = min(passes / _PASSES_A_COPY, seconds * _COPIED_VOXELS_A_SECOND / voxels)
        return self._chosen(recipe, augmented_copies=max((count for count in _COPIES if count <= most), default=0))


def counts_of(recipe: Recipe, stages: Sequence[str]) -> list[str]:
    """The names of these stages' step counts that the user has left open, and of those that scale with them."""
    names = [f"{stage}_steps" for stage in stages if f"{stage}_steps" not in recipe.given]
    return names + ["adversarial_start"] * ("autoencoder_steps" in names and "adversarial_start" not in recipe.given)
