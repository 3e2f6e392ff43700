"""Guidance and small volumes as batches on the `sim` device, by count of network calls and against the CPU."""

import logging
from unittest import mock

import numpy as np
import pytest
import torch
from ignite.engine import Events
from torch.utils.data import default_collate

from monai_gen.data import Volume
from monai_gen.data.cases import Case
from monai_gen.engines import SampleGenerator
from monai_gen.generation import Synthesizer
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.inferers import Sampler
from monai_gen.networks import Codec, Guided
from monai_gen.networks.conditioned import Conditions
from monai_gen.weights import ModelFolder
from tests.support import latent_items, relative_error, small_autoencoder, small_denoiser

STEPS = 2


def counted(denoiser, most_rows=None):
    """The batch size of each finished call of the U-Net, which runs out of memory above ``most_rows``."""
    rows = []

    def note(module, arguments):
        if most_rows and len(arguments[0]) > most_rows:
            raise torch.OutOfMemoryError("sim is out of memory")
        rows.append(len(arguments[0]))

    denoiser.unet.register_forward_pre_hook(note)
    return rows


def guided(device, *, most_rows=None, tune=True):
    denoiser = Guided(small_denoiser(control=True, tune=tune).to(device).eval())
    rows, batch = counted(denoiser, most_rows), default_collate(latent_items(2))
    batch = {key: value.to(device) for key, value in batch.items() if key != "case"}
    with torch.no_grad(), mock.patch.object(logging.Logger, "warning") as warning:
        conditions = denoiser.prepare(batch, {"modality": 2, "mask": 3})
        for _ in range(2):
            result = denoiser(batch["image"], torch.tensor([300.0, 700.0]).to(device), conditions)
    return result.cpu().numpy(), rows, warning.call_count


@pytest.mark.parametrize(
    ("options", "calls", "notices"), [({}, [6] * 2, 0), ({"tune": False}, [6] * 2, 0), ({"most_rows": 2}, [2] * 6, 1)]
)
def test_guidance_is_one_call_on_an_accelerator_while_memory_lasts(options, calls, notices, on_sim):
    expected, on_cpu, _ = guided("cpu", **options)
    result, rows, warnings = on_sim(guided, "sim", **options)
    assert (on_cpu, rows, warnings) == ([2] * 6, calls, notices) and relative_error(result, expected) < 1e-4


def rows_of_stub(size, key):
    denoiser, rows = Guided(small_denoiser()), []
    denoiser.unet.forward = lambda x, timesteps, **_: rows.append(len(x)) or x
    inputs = {key: torch.ones(1, device="sim")}
    denoiser(torch.zeros(1, 2, *size, device="sim"), torch.ones(1, device="sim"), Conditions(inputs, [(2, inputs)]))
    return rows


def test_large_latents_and_unknown_inputs_keep_separate_calls(on_sim):
    assert on_sim(rows_of_stub, (64, 64, 64), "class_labels") == [2]
    assert on_sim(rows_of_stub, (64, 64, 66), "class_labels") == [1, 1]
    assert on_sim(rows_of_stub, (4, 4, 4), "own_table") == [1, 1]


def request_for(index, shape):
    mask = np.random.default_rng(index).integers(0, 3, (1, *shape), np.uint8)
    mask[0, :3, :3, :3] = 3 * (index != 2)  # One has no lesion, and so no guide.
    return SampleRequest(Case("m"), index, lambda: Volume(mask, np.diag([1 + index, 1, 1, 1.0])), shape=shape)


def generated(device, model, folder, *, most_rows=None, inferer="stock", stop_after=None):
    denoiser = small_denoiser(control=True, lesions={3: [1]}).to(device).eval()
    codec, rows, images = Codec(small_autoencoder().to(device)), counted(denoiser, most_rows), {}
    sampler = Sampler(num_steps=STEPS, callback=(lambda *_: None) if inferer == "callback" else None)
    synthesizer = Synthesizer(
        denoiser=denoiser,
        codec=codec,
        inferer=(lambda *arguments: sampler(*arguments)) if inferer == "own" else sampler,
        guidance={"mask": 2},
        precision="fp32",
    )
    shapes = [(8, 8, 8), (8, 8, 16), (8, 8, 8), (7, 8, 6), (8, 8, 8)]
    engine = SampleGenerator(
        requests=[request_for(*pair) for pair in enumerate(shapes)],
        synthesizer=synthesizer,
        manifest=ModelFolder(model).manifest,
        folder=SampleFolder(folder),
    )

    @engine.on(Events.ITERATION_COMPLETED)
    def keep():
        images[engine.state.batch.index] = engine.state.output["image"].array
        if len(images) == stop_after:
            engine.terminate()

    engine.run()
    return images, rows


@pytest.fixture(scope="module")
def on_cpu(quick_run, tmp_path_factory):
    images, rows = generated("cpu", quick_run / "model", tmp_path_factory.mktemp("cpu"))
    assert rows == [1] * 9 * STEPS
    return images


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, [6, 1, 2]),
        ({"most_rows": 2}, [2, 1, 2, 2, 2]),
        ({"inferer": "own"}, [2, 2, 1, 2, 2]),
        ({"inferer": "callback"}, [2, 2, 1, 2, 2]),
    ],
)
def test_small_volumes_of_one_latent_shape_are_a_batch(options, calls, on_cpu, on_sim, quick_run, tmp_path):
    images, rows = on_sim(generated, "sim", quick_run / "model", tmp_path, **options)
    assert rows == [size for size in calls for _ in range(STEPS)] and images.keys() == on_cpu.keys()
    assert max(relative_error(images[index], on_cpu[index]) for index in images) < 1e-3


@pytest.mark.slow
def test_a_resumed_run_samples_the_same_batches(on_sim, quick_run, tmp_path):
    whole, calls = on_sim(generated, "sim", quick_run / "model", tmp_path / "whole")
    first, _ = on_sim(generated, "sim", quick_run / "model", tmp_path / "broken", stop_after=1)
    rest, rows = on_sim(generated, "sim", quick_run / "model", tmp_path / "broken")
    assert (list(first), sorted(rest), rows) == ([0], [1, 2, 3, 4], calls)
    assert all(np.array_equal(image, whole[index]) for index, image in (first | rest).items())
