"""The recipe on simulated GPUs, whose steps cost what MONAI's own networks store and compute."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.networks.nets import AutoencoderKL, DiffusionModelUNet
from torch.utils.flop_counter import FlopCounterMode

from monai_gen.runner import Hardware, Survey, plan_recipe
from monai_gen.runner.planning.costs import StageCost
from monai_gen.runner.planning.measuring import recipe_of, tried_recipe
from monai_gen.runner.run import Run
from monai_gen.runner.stages import STAGES

GIB, TRAINERS = 2**30, ("autoencoder", "diffusion", "controlnet")


def survey(shape, count):
    return Survey(shapes=np.array([shape] * count), spacings=np.ones((count, 3)), large=math.prod(shape) > 64**3)


CROPS, NECKS, CHESTS = survey((36, 50, 36), 180), survey((96, 64, 96), 170), survey((512, 512, 320), 300)


@cache
def counted(kind, widths, blocks):
    """The bytes that the backward pass keeps and the arithmetic of a step, for each voxel, and the weights' bytes."""
    shared = {"channels": widths, "num_res_blocks": blocks, "norm_num_groups": 1}
    shared |= {"spatial_dims": 3, "in_channels": 1, "out_channels": 1, "attention_levels": [False] * len(widths)}
    with torch.device("meta"):
        plain = {"with_encoder_nonlocal_attn": False, "with_decoder_nonlocal_attn": False}
        network = AutoencoderKL(**shared, **plain) if kind == "autoencoder" else DiffusionModelUNet(**shared)
    network, saved = network.to_empty(device="cpu").requires_grad_(False), {}
    weights = {parameter.data_ptr(): parameter.zero_().nbytes for parameter in network.parameters()}
    inputs = torch.zeros(1, 1, 16, 8, 8, requires_grad=True), *[torch.zeros(1)] * (kind != "autoencoder")

    def keep(tensor):
        return saved.setdefault(tensor.data_ptr(), tensor)

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), FlopCounterMode(display=False) as flops:
        network(*inputs)
    kept = sum(tensor.nbytes for address, tensor in saved.items() if address not in weights)
    return kept / 1024, 3 * flops.get_total_flops() / 1024, sum(weights.values())


@dataclass
class Gpu:
    memory_gb: float
    teraflops: float
    scans: Survey
    ranks: int = 1

    def step(self, recipe, stage):
        """Its seconds and bytes. A step takes 25 ms of the host, and a ControlNet adds half a U-Net."""
        size, network = recipe.autoencoder_patch_size, (recipe.autoencoder_channels, recipe.autoencoder_res_blocks)
        if stage != "autoencoder":
            latent = self.scans.shapes[0] // 2 ** (len(recipe.autoencoder_channels) - 1)
            size, network = np.minimum(recipe.latent_patch_size, latent), (recipe.unet_channels, recipe.unet_res_blocks)
        kept, flops, weights = counted("unet" if stage != "autoencoder" else stage, tuple(network[0]), network[1])
        voxels = getattr(recipe, f"{stage}_batch_size") * np.prod(size) * (1.5 if stage == "controlnet" else 1)
        return max(0.025, voxels * flops / self.teraflops / 1e12), 0.3 * GIB + 4 * weights + voxels * kept

    def meter(self, run, stages):
        costs = []
        for stage in stages:
            seconds, peak = self.step(run.shared["recipe"], stage.name)
            if any(cost.out_of_memory for cost in costs):
                costs.append(StageCost(stage.name))
            elif peak > self.memory_gb * GIB:
                costs.append(StageCost(stage.name, out_of_memory=True))
            else:
                costs.append(StageCost(stage.name, seconds=0, step_seconds=seconds, device_bytes=peak))
        return costs

    def recipe(self, preset, minutes=None, **given):
        recipe = {"_target_": plan_recipe, "survey": self.scans, "preset": preset, "backbone": "unet", **given}
        run = Run({"output_dir": Path("absent"), "preset": preset, "time_budget": minutes, "recipe": recipe})
        hardware = Hardware(memory_gb=0.8 * self.memory_gb, ranks=self.ranks, cores=16)
        stages = [STAGES[name] for name in TRAINERS]
        return tried_recipe(run.sharing(recipe=recipe_of(run)), stages, hardware, self.meter, minutes)

    def peak_share(self, recipe):
        return max(self.step(recipe, stage)[1] for stage in TRAINERS) / GIB / self.memory_gb

    def minutes(self, recipe):
        return sum(getattr(recipe, f"{stage}_steps") * self.step(recipe, stage)[0] for stage in TRAINERS) / 60


@pytest.mark.parametrize(("preset", "scans"), [("small", survey((160, 160, 160), 170)), ("medium", CHESTS)])
def test_the_batch_fills_each_gpu_and_leaves_a_margin(preset, scans):
    gpus = [Gpu(memory, 30, scans) for memory in (8, 24, 80)]
    recipes = [gpu.recipe(preset) for gpu in gpus]
    assert all(0.35 < gpu.peak_share(recipe) < 0.7 for gpu, recipe in zip(gpus, recipes, strict=True))
    batches = [recipe.diffusion_batch_size for recipe in recipes]
    assert batches == sorted(set(batches)) and all(recipe.early_share == 0.15 for recipe in recipes)
    assert Gpu(24, 3, scans).recipe(preset) == recipes[1]  # Without a budget, a clock decides nothing.


def test_a_patch_that_does_not_fit_shrinks():
    small, large = (Gpu(memory, 30, CHESTS) for memory in (3, 24))
    assert small.peak_share(large.recipe("medium")) > 1 > 0.7 > small.peak_share(recipe := small.recipe("medium"))
    assert recipe.diffusion_batch_size == 1 and max(recipe.latent_patch_size) < 70


def test_the_rate_and_the_steps_follow_the_batch_of_all_ranks():
    one, eight = (Gpu(80, 30, CROPS, ranks).recipe("small") for ranks in (1, 8))
    assert (one.diffusion_batch_size, eight.diffusion_batch_size) == (64, 8)
    assert {(recipe.diffusion_learning_rate, recipe.diffusion_steps) for recipe in (one, eight)} == {(4e-3, 1750)}
    assert (one.autoencoder_steps, one.adversarial_start, one.num_workers) == (1250, 500, 8)
    assert Gpu(80, 30, survey((36, 50, 36), 5)).recipe("small").diffusion_batch_size == 4


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "teraflops"), [(8, 3), (8, 100), (24, 15), (80, 3), (80, 100)])
def test_a_longer_budget_is_kept_and_never_gets_a_smaller_network(memory, teraflops):
    gpu, budgets = Gpu(memory, teraflops, NECKS), (1, 8, 60, 600, 6000)
    recipes = [gpu.recipe("auto", minutes) for minutes in budgets]
    for minutes, recipe in zip(budgets, recipes, strict=True):
        assert 0.65 * minutes < gpu.minutes(recipe) < 0.85 * minutes and gpu.peak_share(recipe) < 0.7
    widths = [sum(recipe.unet_channels) for recipe in recipes]
    assert widths == sorted(widths) and recipes[0].preset == "tiny" and recipes[-1].width_scale >= 2


def test_a_faster_gpu_gets_a_wider_network_and_is_not_left_waiting():
    slow, fast = (Gpu(80, teraflops, NECKS) for teraflops in (3, 100))
    narrow, recipe = slow.recipe("auto", 6), fast.recipe("auto", 6)
    assert narrow.width_scale < recipe.width_scale and 4 < slow.minutes(narrow) < 5 and 4 < fast.minutes(recipe) < 5
    larger = recipe.model_copy(update={"diffusion_batch_size": 2 * recipe.diffusion_batch_size})
    assert recipe.preset == "small" and fast.step(larger, "diffusion")[0] > 1.25 * 0.025


def test_many_passes_turn_on_augmentation_as_far_as_there_is_time_for_it():
    def chosen(scans, minutes):
        recipe = Gpu(80, 100, scans).recipe("small", minutes)
        return recipe.augmented_copies, recipe.keep_best_generator

    assert chosen(survey((36, 50, 36), 20_000), 60) == (0, False) and chosen(CROPS, 60) == (32, True)
    assert chosen(survey((256, 256, 256), 4), 2) == (0, True) and chosen(survey((256, 256, 256), 4), 30) == (8, True)


def test_what_the_user_gives_stays():
    gpu = Gpu(80, 30, CROPS)
    given = {"diffusion_batch_size": 3, "controlnet_steps": 77, "augmented_copies": 0, "width_scale": 1.5}
    recipe = gpu.recipe("auto", 600, **given)
    assert recipe.model_dump(include=set(given)) == given and recipe.diffusion_learning_rate == 1.63e-3
    assert recipe.unet_channels == [48, 96, 96] and recipe.controlnet_batch_size > 2
    for preset, own in (
        ("tiny", {}),
        ("maisi", {}),
        ("small", {"planned_recipe": False}),
        ("small", {"batch_size": 2}),
    ):
        hardware = Hardware(memory_gb=64, costs=[("diffusion", before := plan_recipe(CROPS, preset, **own), 0.1, 1)])
        after = plan_recipe(CROPS, preset, hardware=hardware, **own)
        assert all(getattr(after, key) == value for key, value in before if key.startswith("diffusion"))


def test_on_a_cpu_a_budget_chooses_the_size_and_leaves_the_batch():
    small = plan_recipe(CROPS, "small")
    cpu = Hardware(costs=[(stage, small, 0.4, 0) for stage in TRAINERS])  # 34 minutes of steps.
    short, usual, long = (plan_recipe(CROPS, "auto", hardware=cpu, time_budget=x) for x in (10, 34 / 0.75, 1500))
    assert (short.preset, usual, long.width_scale, long.diffusion_batch_size) == ("tiny", small, 2, 2)
    assert plan_recipe(CROPS, "auto", hardware=cpu) == plan_recipe(CROPS, "tiny")


def test_a_cpu_without_a_budget_guards_against_copies_too():
    def chosen(count, **values):
        recipe = plan_recipe(survey((36, 50, 36), count), "small", **values)
        return recipe.augmented_copies, recipe.keep_best_generator

    assert chosen(2000) == (0, False) and chosen(20) == (8, True)
    assert chosen(20, augmented_copies=0) == (0, True) and chosen(20, max_steps=10) == (0, False)
