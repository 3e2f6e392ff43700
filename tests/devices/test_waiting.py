"""Nothing in a training step keeps a GPU waiting: no reads, few operators, one graph, and data in place."""

import dataclasses
import itertools
import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from ignite.engine import Events
from torch._dynamo.utils import counters

from monai_gen.data import LatentPatches, ScanPatches, TrainingLoader, check_data, read_data_list
from monai_gen.data.cases import Case
from monai_gen.data.training import resident
from monai_gen.data.training.augmentation import AugmentedCopies
from monai_gen.data.training.cache import LatentCache, ScanCache
from monai_gen.data.volume import crop_to
from monai_gen.engines import noise
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.taught_patches import DecodedPatches, TrajectoryPatches
from monai_gen.generation.trajectories import TrajectoryCache
from monai_gen.inferers import Sampler
from monai_gen.utils.host_copies import on_host, uploaded
from monai_gen.utils.seeding import torch_generator
from tests.benchmarks import step_overhead
from tests.devices.trainers import TRAINERS, tiny_trainer
from tests.support import QUICK, run_config, scan_pair, write_dataset

SHAPES = [(12, 10, 8), (9, 8, 7), (16, 12, 8), (20, 9, 8), (8, 16, 12), (12, 12, 16), (24, 20, 9)]


def slow_except(*quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in TRAINERS]


@pytest.mark.parametrize("name", slow_except("VQ autoencoder", "segmenter"))
def test_only_every_tenth_step_waits(on_sim, name):
    steps = on_sim(step_overhead.synchronisations, name, 11)
    # Once for the ten steps' outcomes, and once for the curves.
    assert [(number, count) for number, count, _ in steps if count] == [(10, 2)], steps


def test_loss_scaling_adds_no_wait(on_sim):
    steps = on_sim(step_overhead.synchronisations, "segmenter", 9, precision="fp16")
    assert not any(count for _, count, _ in steps), steps


@pytest.mark.parametrize("name", slow_except("light decoder"))
def test_a_compiled_trainer_has_no_breaks_and_no_later_graphs(name):
    graphs, breaks, later, compiled = step_overhead.compilations(name, 5)
    assert graphs and not breaks and not later
    plain = tiny_trainer(name, max_steps=5)
    plain.run()
    assert compiled.optimizer_step.loss == pytest.approx(plain.optimizer_step.loss, rel=1e-3)


@pytest.mark.slow
def test_the_medium_unets_optimiser_step_has_at_most_400_operators(on_sim):
    assert 100 < on_sim(step_overhead.optimizer_operators_on_sim) <= 400


def noise_of_each_batch(shapes):
    """The draws on the device, and the number of samples that were drawn, needed or not."""
    drawn, trainer = [], tiny_trainer("segmenter", device="sim", max_steps=len(shapes) // 2, accumulation_steps=2)
    trainer.state.epoch_length = 100

    def iteration(engine, _batch):
        drawn.append(engine.random_like("noise", torch.empty(2, *shapes[len(drawn)], device="sim")).cpu().numpy())

    with mock.patch.object(noise.NoiseAhead, "_start", autospec=True, side_effect=noise.NoiseAhead._start) as start:
        trainer._process_function = iteration
        trainer.run()
    return drawn, start.call_count


def test_noise_that_is_drawn_ahead_is_that_of_its_step_and_position(on_sim):
    shapes = [(3, 9)] * 4 + [(2, 20)] * 2
    drawn, starts = on_sim(noise_of_each_batch, shapes)
    for index, (shape, batch) in enumerate(zip(shapes, drawn, strict=True)):
        keys = [(0, "noise", index // 2, 2 * (index % 2) + row) for row in (0, 1)]
        assert np.array_equal(batch, [torch.randn(shape, generator=torch_generator(*key)) for key in keys])
    assert starts == len(shapes) + 2  # Only the first batch, and the first of a new shape, were not ready.


def copy_after_a_change():
    there = uploaded(torch.zeros(3), lambda x: x.to("sim"))
    return on_host(there.add_(1)).tolist()


def test_a_host_copy_is_not_used_once_the_tensor_has_changed(on_sim):
    assert on_sim(copy_after_a_change) == [1, 1, 1]


def latent_cache(folder, **options):
    data = check_data(read_data_list(write_dataset(folder / "data", len(SHAPES), SHAPES)), val_fraction=0, **options)
    factors = (2, 2, 2 if data.spatial_dims == 3 else 1)
    cache = LatentCache(folder, data, autoencoder="a", factor=2, body_label=1, augmentation=AugmentedCopies(count=1))
    for own, case in itertools.product((cache, *cache.copies), data.train):
        label = scan_pair(shape=data.facts[case.name].shape)[1][None]
        shape = (2, *label[0, :: factors[0], :: factors[1], :: factors[2]].shape)
        own.write(case, torch.randn(shape), torch.rand(shape), label)
    return cache


def batches_from_both_places(folder, spatial_dims, spare_gb):
    from tests.devices import simdevice

    cache = latent_cache(folder, spatial_dims=spatial_dims)
    options = {"patch_size": (6, 6, 6), "small_size": (2, 2, 2), "small_share": 0.4, "augmented_share": 0.5}
    cases = [dataclasses.replace(cache.data.train[0], label=None), *cache.data.train[1:]]
    patches = LatentPatches(cache, cases, stride=2, labelled=True, with_unlabelled=True, body_dropout=0.5, **options)
    here, there = (TrainingLoader(patches, batch_size=2) for _ in range(2))
    there.feed(simdevice.DEVICE)
    with mock.patch.object(resident, "default_device_memory_gb", lambda _: spare_gb):
        batches = list(itertools.islice(there, 8))
    waits = [site for site in simdevice.sync_sites if "resident" not in site]
    for expected, batch in zip(here, batches, strict=False):
        assert expected.keys() == batch.keys() and expected["case"] == batch["case"] and not waits
        assert torch.equal(on_host(batch["label"]), expected["label"])
        for key in (key for key, value in expected.items() if torch.is_tensor(value)):
            assert batch[key].dtype == expected[key].dtype and torch.equal(batch[key].cpu(), expected[key]), key
    return batches[0]["label"].device.type


@pytest.mark.parametrize(("dims", "spare_gb", "place"), [(3, 1, "sim"), (2, 1, "sim"), (3, 1e-4, "cpu")])
def test_latents_stay_on_the_device_if_they_fit_and_give_the_same_batches(on_sim, tmp_path, dims, spare_gb, place):
    assert on_sim(batches_from_both_places, tmp_path, dims, spare_gb) == place


def test_whole_volumes_come_in_three_shapes_with_their_padding_marked(tmp_path):
    cache = latent_cache(tmp_path)
    plain, few = (
        LatentPatches(cache, cache.data.train, patch_size=None, stride=2, few_shapes=x) for x in (False, True)
    )
    assert len({item["image"].shape for item in map(plain.__getitem__, range(len(SHAPES)))}) > 3
    assert len({batch["image"].shape for batch in itertools.islice(TrainingLoader(few, batch_size=2), 20)}) <= 3
    for index in range(len(SHAPES)):
        own, padded = plain[index], few[index]
        assert torch.equal(own["image"][:, own["valid"][0] > 0], padded["image"][:, padded["valid"][0] > 0])


def test_whole_scans_come_in_three_shapes(tmp_path):
    data = latent_cache(tmp_path).data
    plain, few = (
        ScanPatches(ScanCache(tmp_path, data), data.train, patch_size=None, multiple=2, few_shapes=x)
        for x in (False, True)
    )
    assert len({batch["image"].shape for batch in itertools.islice(TrainingLoader(few, batch_size=2), 20)}) <= 3
    for index in range(len(SHAPES)):
        own, padded = plain[index], few[index]
        assert torch.equal(own["image"][:, own["valid"][0] > 0], padded["image"][:, padded["valid"][0] > 0])


@pytest.mark.parametrize("kind", [TrajectoryPatches, DecodedPatches])
def test_a_teachers_samples_come_in_three_shapes(kind, tmp_path):
    requests = [SampleRequest(Case(f"mask_{index}"), 0, None) for index in range(len(SHAPES))]
    process = SimpleNamespace(guidance={}, call_timesteps=[1.0])
    cache = TrajectoryCache(tmp_path, teacher=SimpleNamespace(networks={}), inferer=Sampler(), process=process)
    for request, shape in zip(requests, SHAPES, strict=True):
        full = torch.randint(3, (1, 1, *np.multiply(shape, 2)), dtype=torch.uint8)
        cache.write(request, {"label": full, "spacing": torch.ones(1, 3)}, torch.randn(3, 2, *shape))
        cache.images._write(request, {"image": full[0].half()})
    plain, few = (kind(cache, requests, few_shapes=x) for x in (False, True))
    shapes = set()
    for index in range(len(SHAPES)):
        own, padded = plain[index], few[index]
        volumes = [key for key, value in own.items() if torch.is_tensor(value) and value.ndim == 4]
        shapes.add(tuple(padded[key].shape for key in volumes))
        assert own["valid"].sum() == padded["valid"].sum()
        assert all(torch.equal(crop_to(padded[key], own[key].shape[1:]), own[key]) for key in volumes)
        assert len({tuple(np.divide(padded[key].shape[1:], own[key].shape[1:])) for key in volumes}) == 1
    assert len(shapes) <= 3


def test_all_ranks_have_a_small_patch_in_the_same_steps(tmp_path, monkeypatch):
    cache, small = latent_cache(tmp_path), []
    options = {"patch_size": (4, 4, 4), "small_size": (2, 2, 2), "small_share": 0.5}
    patches = LatentPatches(cache, cache.data.train, stride=2, **options)
    monkeypatch.setattr("monai_gen.distributed.world_size", lambda: 3)
    for rank in range(3):
        monkeypatch.setattr("monai_gen.distributed.rank", lambda rank=rank: rank)
        small.append([batch["image"].shape[-1] == 2 for batch in itertools.islice(TrainingLoader(patches), 12)])
    assert small[0] == small[1] == small[2] and 2 < sum(small[0]) < 10


@pytest.mark.slow
def test_a_compiled_bundle_has_a_graph_for_each_of_a_few_shapes(tmp_path):
    graphs, shapes = [], set()

    class Shapes:
        def attach(self, trainer):
            trainer.add_event_handler(
                Events.ITERATION_COMPLETED, lambda: shapes.add(trainer.state.output["pred"].shape)
            )

    torch.compiler.reset()
    counters.clear()
    data = write_dataset(tmp_path / "data", len(SHAPES), SHAPES)
    settings = {key: value for key, value in QUICK.items() if "phantom" not in key and key != "roi_labels"}
    settings |= {"data": data, "output_dir": tmp_path / "run", "latent_patch_size": "null"}
    run_config("pipeline", stages="autoencoder", **settings | {"max_steps": 1})
    settings |= {"diffusion_trainer::compile_kwargs": {"backend": lambda g, _: graphs.append(g) or g.forward}}
    settings |= {"max_steps": 12, "validation_interval": 4, "preview_interval": 4, "diffusion_handlers": [Shapes()]}
    run_config("encode", data=data, output_dir=tmp_path / "run", device="cpu", precision="fp32")
    run_config("diffusion", compile=True, **settings)
    assert 1 < len(graphs) == len(shapes) <= 3 and not counters["graph_break"]


@pytest.mark.slow
def test_a_compiled_student_and_autoencoder_have_a_few_shapes(quick_run, tmp_path):
    graphs, shapes = [], [tuple(2 * size for size in shape) for shape in SHAPES]
    data, counting = write_dataset(tmp_path / "data", len(shapes), shapes), lambda g, _: graphs.append(g) or g.forward
    settings = {"compile": True, "max_steps": 12, "num_previews": 0, "device": "cpu", "precision": "fp32"}
    torch.compiler.reset()
    own = {"student_trainer::compile_kwargs": {"backend": counting}, "student_trainer::variety_weight": 0}
    own |= {"num_teacher_samples": 6, "num_compared": 2, "num_steps": 2, "num_calls": 1, "stages": "student"}
    masks = shutil.copytree(tmp_path / "data/labelsTr", tmp_path / "masks")
    run_config("few_steps", base_model=quick_run, masks=masks, output_dir=tmp_path / "student", **settings | own)
    assert 1 < len(graphs) <= 3
    graphs.clear()
    own = {"autoencoder_trainer::compile_kwargs": {"backend": counting}, "adversarial_weight": 0}
    own |= {"autoencoder_patch_size": "null", "autoencoder_channels": [4, 4]}
    run_config("autoencoder", data=data, output_dir=tmp_path / "autoencoder", **settings | own)
    assert 2 < len(graphs) <= 6  # The encoder and the decoder each have their own.
