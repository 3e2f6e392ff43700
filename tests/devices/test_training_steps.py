"""What a training step costs and computes on the `sim` device."""

import itertools
import pickle
from unittest import mock

import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents

from monai_gen.errors import UserError
from monai_gen.handlers import TensorBoardCurves, progress
from monai_gen.inferers import StreamingEncoder
from monai_gen.losses.pooling import dilated, max_pooled, mean_pooled
from monai_gen.networks import Conditioner, codec
from monai_gen.networks.conditioners.volumes import ScanConditioner
from monai_gen.weights import ModelFolder
from tests import families as record
from tests.benchmarks import step_counts
from tests.devices.checks import controlnet_trainer
from tests.engines.test_trainers import make
from tests.support import QUICK, ROOT, latent_items, relative_error, run_config

DATA = {key: QUICK[key] for key in ("num_phantoms", "phantom_size", "warmup_steps", "roi_labels", "precision")}


def count_bundle_steps(base, folder, settings):
    counter = step_counts.StepCounts()
    every_step = mock.patch.object(progress, "time", mock.Mock(monotonic=itertools.count(0, 2).__next__))
    with every_step:
        options = DATA | {"max_steps": 5, "dropout::mask": 0.5, "num_previews": 0} | settings
        options["controlnet_trainer::train_handlers::2"] = TensorBoardCurves(folder / "logs", interval=2)
        run_config("controlnet", base_model=base, output_dir=folder, device="sim", train_handlers=[counter], **options)
    return counter.steps


@pytest.mark.parametrize("settings", [{}, {"batch_size": 2, "precision": "fp16", "dropout::mask": 0}])
def test_a_controlnet_step_of_the_bundle_waits_only_for_curves(on_sim, quick_run, settings, tmp_path):
    steps = on_sim(count_bundle_steps, quick_run, tmp_path, settings | {"checkpoint_seconds": 3600})
    # Curves are written at every second step here.
    assert [step["syncs"] for step in steps] == [0, 2, 0, 2], [step["sites"] for step in steps]


def test_removing_lesions_adds_no_wait(on_sim, quick_run, tmp_path):
    steps = on_sim(count_bundle_steps, quick_run, tmp_path, {"contrastive_weight": 0.01, "checkpoint_seconds": 3600})
    assert [step["syncs"] for step in steps] == [0, 2, 0, 2], [step["sites"] for step in steps]


def train_on_wide_labels(dtype, highest):
    from tests.devices import simdevice

    items = latent_items(1)
    items[0]["label"] = torch.full((1, 16, 16, 16), highest, dtype=dtype)
    trainer = make("controlnet", steps=1, items=items, device="sim", dropout={"mask": 1})
    simdevice.sync_sites.clear()
    trainer.run()
    return [site for site in simdevice.sync_sites if site.startswith(("networks", "utils/host_copies"))]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_labels_of_any_type_are_checked_and_dropped_without_a_wait(on_sim, dtype):
    assert on_sim(train_on_wide_labels, dtype, 255) == []
    with pytest.raises(UserError, match="reads 0-255"):
        on_sim(train_on_wide_labels, dtype, 256)


@pytest.mark.slow
@pytest.mark.parametrize("name", step_counts.WORK)
def test_steps_at_full_size(on_sim, name):
    step, faults = on_sim(step_counts.count, step_counts.WORK[name], 256)
    assert not faults and step["syncs"] <= (3 if name.startswith("autoencoder") else 2)


def pool_on_device(size, shape):
    from tests.devices import device_rules

    values = torch.randn(2, 3, *size, requires_grad=True)
    there, weights = values.to("sim"), torch.randn(2, 3, *shape)
    ours, stock = mean_pooled(there, shape).cpu(), torch.nn.functional.adaptive_avg_pool3d(values, shape)
    gradients = [torch.autograd.grad((x * weights).sum(), values)[0] for x in (ours, stock)]
    assert torch.allclose(ours, stock, atol=1e-6) and torch.allclose(*gradients, atol=1e-6)
    highest, marked = torch.nn.functional.adaptive_max_pool3d(values, shape), values > 2
    assert torch.equal(max_pooled(there, shape).cpu(), highest)
    assert torch.equal(max_pooled(marked.to("sim"), shape).cpu(), highest > 2)
    assert torch.equal(dilated(marked.to("sim")).cpu(), torch.nn.functional.max_pool3d(values, 3, 1, 1) > 2)
    return list(device_rules.faults)


@pytest.mark.parametrize(("size", "shape"), [((8, 12, 4), (4, 3, 4)), ((7, 13, 9), (4, 3, 2)), ((1, 3, 2), (4, 4, 4))])
def test_pooling_equals_pytorchs_adaptive_pooling(on_sim, size, shape):
    assert not on_sim(pool_on_device, size, shape)


def resume_from_a_cpu():
    from tests.devices import device_rules

    here, there = controlnet_trainer(steps=1), controlnet_trainer(steps=2, device="sim")
    here.run()
    there.load_state_dict(here.state_dict())
    there.run()
    layouts = [all(x.is_contiguous() for x in trainer.network.parameters()) for trainer in (here, there)]
    return layouts, list(device_rules.faults)


def test_kernels_and_their_moments_are_contiguous_off_the_cpu(on_sim):
    assert on_sim(resume_from_a_cpu) == ([False, True], [])


def encode_a_scan(run, whole_voxels):
    from tests.devices import simdevice
    from tests.devices.process import reset_counts

    encoder = StreamingEncoder(precision="fp32", device_memory_gb=2**-9)
    (scan,) = ModelFolder.open(run).connected([ScanConditioner("inpainting", 4)], device="sim", large_encoder=encoder)
    batch = {"source": torch.rand(1, 1, 96, 32, 32).to("sim"), "region": (torch.rand(1, 1, 96, 32, 32) > 0.9).to("sim")}
    reset_counts()
    with mock.patch.object(codec, "_WHOLE_VOXELS", whole_voxels):
        inputs = scan(batch)["concat"]
    return inputs.cpu().numpy(), simdevice.counts["peak"]


def test_a_large_scan_is_encoded_in_less_memory_with_the_same_result(on_sim, quick_run):
    (whole, most), (streamed, less) = (on_sim(encode_a_scan, quick_run, 96 * 32 * 32 - fewer) for fewer in (0, 1))
    assert relative_error(streamed, whole) < 1e-4 and less < 0.7 * most


def test_the_inpainting_bundle_streams_large_scans(tmp_path, monkeypatch):
    tracked, call = [], StreamingEncoder.__call__

    def noted(encoder, *arguments):
        tracked.append(in_step[0])
        return call(encoder, *arguments)

    class Watch:
        def attach(self, engine):
            engine.add_event_handler(Events.ITERATION_STARTED, lambda: in_step.insert(0, True))
            engine.add_event_handler(IterationEvents.MODEL_COMPLETED, lambda: in_step.insert(0, False))

    in_step = [False]
    monkeypatch.setattr(codec, "_WHOLE_VOXELS", 8**3)
    monkeypatch.setattr(StreamingEncoder, "__call__", noted)
    settings = {"stages": "autoencoder,diffusion", "max_steps": 2, "diffusion_handlers": [Watch()]}
    record.train(ROOT / "bundles", "inpainting", tmp_path, tmp_path / "run", **settings)
    assert sum(tracked) == 2


class ReadsItsColumn(Conditioner):
    name, columns = "radius", ("lesion_radius",)

    def read(self, fields):
        return {"radius": len(fields["lesion_radius"]) + 1}


@pytest.mark.parametrize("family", ["inpainting", "translation"])
def test_patches_reach_a_spawned_worker_without_their_network(family, tmp_path):
    class Keep:
        def attach(self, engine):
            kept.append(engine.data_loader.dataset)

    kept, settings = [], {"stages": "autoencoder,diffusion", "max_steps": 1}
    record.train(ROOT / "bundles", family, tmp_path, tmp_path / "run", diffusion_handlers=[Keep()], **settings)
    (patches,) = kept
    patches.conditions.reader.conditioners["radius"] = ReadsItsColumn()
    sent = pickle.loads(pickle.dumps(patches))
    there, here = sent[1, 0], patches[1, 0]
    assert sent.conditions.reader is None and there.keys() == here.keys() and "radius" in there
    assert all(torch.equal(there[key], value) for key, value in here.items() if torch.is_tensor(value))
