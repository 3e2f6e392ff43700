import copy
import logging

import pytest
import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint, DiskSaver, TerminateOnNan
from ignite.metrics import RunningAverage
from monai.engines import IterationEvents, PrepareBatchExtraInput
from monai.handlers import (
    CheckpointLoader,
    CheckpointSaver,
    MeanAbsoluteError,
    StatsHandler,
    ValidationHandler,
    from_engine,
)
from monai.networks.nets import PatchDiscriminator
from torch.utils.data import DataLoader, default_collate

from monai_gen.engines import (
    AutoencoderTrainer,
    ControlNetTrainer,
    DiffusionEvaluator,
    DiffusionTrainer,
    OptimizerStep,
    WarmupDecay,
    make_optimizer,
)
from monai_gen.engines.muon import Muon
from monai_gen.errors import UserError
from monai_gen.losses import RoiWeights
from tests.support import latent_items, relative_error, small_autoencoder, small_denoiser

KINDS = ["autoencoder", "diffusion", "controlnet"]


def make(kind, *, steps=4, batch_size=1, accumulation=1, items=None, sgd=False, **options):
    def step(network):
        optimizer = torch.optim.SGD(network.parameters(), 0.1) if sgd else Muon(network.parameters(), 1e-2)
        return OptimizerStep(
            optimizer, schedule=WarmupDecay(5, 2), accumulation_steps=accumulation, max_grad_norm=5, ema_decay=0.9
        )

    items = items or latent_items(5)
    options = {"max_steps": steps, "precision": "fp32", "device": "cpu"} | options
    if kind == "autoencoder":
        items = [{"image": item["label"] / 3.0, "case": item["case"]} for item in items]
        torch.manual_seed(1)
        network, critic = small_autoencoder(), PatchDiscriminator(3, 4, 1, num_layers_d=2, norm="instance")
        return AutoencoderTrainer(
            autoencoder=network,
            optimizer=step(network),
            discriminator=critic,
            discriminator_optimizer=step(critic),
            train_data_loader=DataLoader(items, batch_size),
            **options,
        )
    denoiser = small_denoiser(control=kind == "controlnet", lesions=[3])
    trainer = ControlNetTrainer if kind == "controlnet" else DiffusionTrainer
    options.setdefault("dropout", {"modality": 0.3, "mask": 0.3})
    return trainer(
        denoiser=denoiser, optimizer=step(denoiser), train_data_loader=DataLoader(items, batch_size), **options
    )


def weights(trainer):
    tensors = [tensor for step in trainer.optimizer_steps for tensor in (*step.parameters, *step.average)]
    last = trainer.state_dict()["network"]  # After a run the network has the averaged ones.
    tensors += [last[name] for name, value in trainer.network.named_parameters() if value.requires_grad]
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("library", ["ignite", "monai"])
def test_stock_savers_resume_exactly_within_an_epoch_and_a_step(kind, library, tmp_path):
    unbroken = make(kind, steps=5, accumulation=2)
    if library == "ignite":
        unbroken.add_event_handler(
            Events.ITERATION_COMPLETED(once=3), Checkpoint({"trainer": unbroken}, DiskSaver(tmp_path))
        )
    else:
        CheckpointSaver(tmp_path, {"trainer": unbroken}, save_interval=3, epoch_level=False).attach(unbroken)
    start = weights(unbroken)
    unbroken.run()
    resumed, path = make(kind, steps=5, accumulation=2), min(tmp_path.iterdir())
    if library == "ignite":
        Checkpoint.load_objects({"trainer": resumed}, torch.load(path, weights_only=True))
    else:
        CheckpointLoader(path, {"trainer": resumed}).attach(resumed)
    iterations = []
    resumed.add_event_handler(Events.ITERATION_COMPLETED, lambda: iterations.append(resumed.state.iteration))
    resumed.run()
    assert iterations == [4, 5, 6, 7, 8, 9]
    assert torch.equal(weights(resumed), weights(unbroken)) and not torch.equal(weights(resumed), start)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("batch_size", "accumulation"), [(1, 4), (2, 2)])
def test_accumulation_equals_a_large_batch_with_a_short_last_group(kind, batch_size, accumulation):
    changes = []
    for options in ({"batch_size": 4}, {"batch_size": batch_size, "accumulation": accumulation}):
        trainer = make(kind, steps=2, sgd=True, items=latent_items(7), **options)
        start = weights(trainer)
        trainer.run()
        assert (trainer.optimizer_step.updates, trainer.state.samples_seen) == (2, 7)
        changes.append(weights(trainer) - start)
    assert relative_error(*changes) < 1e-4


def test_a_finished_trainer_does_not_start_again():
    trainer = make("diffusion", steps=2)
    trainer.run()
    finished = weights(trainer)
    trainer.run()
    assert torch.equal(weights(trainer), finished)


def test_a_planted_fp16_overflow_skips_the_update_and_lowers_the_scale():
    trainer, seen = make("diffusion", steps=3, precision="fp16"), []
    step = trainer.optimizer_step
    step.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    trainer.add_event_handler(
        IterationEvents.BACKWARD_COMPLETED,
        lambda: trainer.state.iteration == 2 and step.parameters[0].grad.fill_(torch.inf),
    )
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: seen.append((weights(trainer), step.scaler.get_scale(), step.updates))
    )
    trainer.run()
    assert [entry[1:] for entry in seen] == [(64, 1), (32, 1), (32, 2)]
    assert torch.equal(seen[0][0], seen[1][0]) and not torch.equal(seen[1][0], seen[2][0])
    restored = make("diffusion", precision="fp16")
    restored.load_state_dict(trainer.state_dict())
    assert restored.optimizer_step.scaler.get_scale() == 32


def test_a_nan_names_its_case_and_term_and_never_reaches_the_weights(log):
    items = latent_items(4)
    items[3]["image"][0, 0, 0, 0] = torch.nan
    trainer = make("diffusion", steps=4, batch_size=2, items=items)
    trainer.run()
    assert weights(trainer).isfinite().all() and trainer.optimizer_step.updates == 2
    assert "the denoising loss is not finite for case3." in log.text
    with pytest.raises(UserError, match="3 steps in a row.*case3"):
        make("diffusion", steps=9, items=items[3:], max_bad_steps=3).run()


def test_clipping_schedule_and_ema_by_hand():
    weight = torch.nn.Parameter(torch.zeros(1))
    step = OptimizerStep(
        torch.optim.SGD([weight], 1.0), schedule=[0.5, 2.0].__getitem__, max_grad_norm=2, ema_decay=0.15
    )
    step.bind(torch.device("cpu"), loss_scaling=False)
    for gradient in (10.0, 1.0):
        step.backward(gradient * weight.sum(), 1)
        step.step()
    with step.averaged():
        assert weight.item() == pytest.approx(0.15 * (0.9 * -1) + 0.85 * -3)
    assert weight.item() == pytest.approx(-3)
    assert [WarmupDecay(10, 2, 0.5)(update) for update in (0, 1, 5, 9)] == pytest.approx([0.5, 1, 1, 0.2])


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_muon_follows_pytorchs_on_matrices(shape):
    ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(2))
    optimizers = (
        Muon([ours], 0.1),
        torch.optim.Muon([theirs], 0.1, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert relative_error(ours, theirs) < 0.05  # PyTorch's iterates in bf16.
    fresh = torch.nn.Parameter(torch.zeros(shape))
    fresh.grad = torch.randn(shape[0], 1) @ torch.randn(1, shape[1])
    Muon([fresh], 1 / (0.2 * max(shape) ** 0.5)).step()
    assert 0.6 < torch.linalg.svdvals(fresh).max() < 1.3


def test_muon_updates_kernels_together_as_pytorchs_does_each_as_a_matrix():
    shapes = [(8, 4, 3, 3, 3), (8, 20), (8, 4, 3, 3, 3), (12, 8, 1, 1, 1), (8, 4, 3, 3, 3), (6, 2, 3, 3), (9, 16)]
    values = [torch.zeros(shape) for shape in shapes]
    values[0], values[-1] = values[0].contiguous(memory_format=torch.channels_last_3d), torch.zeros(16, 9).T
    ours, theirs = ([torch.nn.Parameter(x) for x in own] for own in (values, [x.flatten(1).clone() for x in values]))
    reference = torch.optim.Muon(theirs, 0.1, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizers = Muon(ours, 0.1), reference
    for _ in range(3):
        for index, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            own.grad = torch.randn_like(own) * 10.0**-index
            other.grad = own.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert max(relative_error(own.flatten(1), other) for own, other in zip(ours, theirs, strict=True)) < 0.05


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_weight_decay_takes_its_share_of_the_rate_from_a_matrix(name):
    start, gradient, ends = torch.randn(6, 5), torch.randn(6, 5), []
    for decay in (0, 0.5):
        ends.append(weight := torch.nn.Parameter(start.clone()))
        weight.grad = gradient
        make_optimizer(name, [weight], 0.1, decay).step()
    torch.testing.assert_close(ends[0] - ends[1], 0.05 * start)


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_a_step_that_the_device_skips_leaves_no_trace_in_the_rate_the_moments_or_the_average(name):
    gradients, results = torch.randn(14, 6, 5), []
    for faults in ([], [0, 3, 4, 9]):
        weight, bias = torch.nn.Parameter(torch.ones(6, 5)), torch.nn.Parameter(torch.ones(5))
        optimizer = make_optimizer(name, [weight, bias], 0.1)
        step = OptimizerStep(optimizer, schedule=WarmupDecay(14, 5), max_grad_norm=9, ema_decay=0.9)
        step.bind(torch.device("cpu"), loss_scaling=False)
        for index, gradient in enumerate(gradients):
            for factor in [torch.nan] * (index in faults) + [1.0]:
                step.backward(((weight + bias) * gradient * factor).sum(), 1)
                step.step()
        assert step.updates == 14 and optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 8.4)
        results.append(torch.cat([x.flatten() for x in (weight, bias, *step.average)]))
    assert torch.equal(*results)


def test_the_device_and_the_host_make_the_same_update():
    results = []
    for fused in (True, False):
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.AdamW([weight], 0.1, fused=fused)
        step = OptimizerStep(optimizer, schedule=WarmupDecay(13, 4), max_grad_norm=3, ema_decay=0.5)
        step.bind(torch.device("cpu"), loss_scaling=False)
        for index in range(13):
            step.backward((weight * torch.arange(4.0)).square().sum() / (index % 5 != 2), 1)
            step.step()
        results.append([*weight.tolist(), *step.average[0].tolist(), step.updates, step.grad_norm])
    assert results[0] == pytest.approx(results[1], rel=1e-4) and results[0][-2] == 10


def test_a_run_of_bad_steps_ends_at_its_limit_across_a_checkpoint(log):
    items = latent_items(9)
    for item in items[2:]:
        item["image"][0, 0, 0, 0] = torch.nan
    first, resumed = (make("diffusion", steps=9, items=items, max_bad_steps=5) for _ in range(2))
    first.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: resumed.load_state_dict(first.state_dict()))
    first.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: first.terminate())
    first.run()
    assert "Step 4 is skipped: the denoising loss is not finite for case3." in log.text
    with pytest.raises(UserError, match="at step 7, after 5 steps in a row.*case6"):
        resumed.run()


def test_the_roi_loss_matches_a_computation_by_hand():
    items = latent_items(1)
    items[0]["label"].zero_()[0, 5, 2, 15] = 3
    items[0]["valid"] = torch.ones(1, 4, 4, 4)
    items[0]["valid"][0, 3] = 0
    trainer = make("controlnet", steps=1, items=items, roi=RoiWeights([3], 10))
    trainer.run()
    error = (trainer.state.output["pred"] - trainer.state.output["target"]).abs()[0]
    assert float(trainer.state.output["loss"]) == pytest.approx(
        float(error[:, :3].sum() + 9 * error[:, 1, 0, 3].sum()) / 96
    )


def test_the_hidden_regions_weight_matches_a_computation_by_hand():
    items = latent_items(1)
    items[0]["region"] = torch.zeros(1, 16, 16, 16, dtype=torch.bool)
    items[0]["region"][0, 5, 2, 15] = True
    trainer = make("diffusion", steps=1, items=items, hidden_weight=30)
    trainer.run()
    error = (trainer.state.output["pred"] - trainer.state.output["target"]).square()[0].mean(0)
    assert float(trainer.state.output["loss"]) == pytest.approx(float(error.sum() + 29 * error[1, 0, 3]) / (63 + 30))


def test_the_contrastive_pass_sees_the_mask_without_its_lesions_and_the_unet_stays_frozen():
    items = latent_items(1)
    items[0]["label"].fill_(1)[0, 4:8, 4:8, 4:8] = 3
    trainer = make("controlnet", steps=1, items=items, contrastive_weight=0.01, dropout={})
    before, batch = copy.deepcopy(trainer.denoiser), default_collate(items)
    trainer.run()
    output = trainer.state.output
    noisy = output["image"] - output["timesteps"] / 1000 * output["target"]
    healthy = before.inputs(batch | {"label": torch.ones_like(batch["label"])})
    assert relative_error(output["pred_without_roi"], before(noisy, output["timesteps"], healthy)) < 1e-5
    assert output["loss"] == output["denoising_loss"] + output["contrastive_loss"] != output["denoising_loss"]
    assert all(map(torch.equal, before.unet.parameters(), trainer.denoiser.unet.parameters()))
    assert not trainer.denoiser.unet.training


def test_padding_is_left_out_of_the_autoencoders_losses():
    trainer, image, valid = make("autoencoder"), torch.rand(1, 1, 16, 16, 16), torch.ones(1, 1, 16, 16, 16)
    valid[:, :, 12:] = 0
    output = trainer.forward({"image": image})
    output["pred"].retain_grad()
    terms = trainer.losses({"image": image, "valid": valid}, output)
    sum(terms.values()).backward()
    assert set(terms) == {"l1", "kl", "spectral", "adversarial"}
    assert not output["pred"].grad[:, :, 12:].any() and output["pred"].grad[:, :, :12].all()


@pytest.mark.filterwarnings("ignore:ignoring non-scalar output")
@pytest.mark.parametrize("kind", KINDS)
def test_stock_handlers_and_metrics_work_and_events_come_in_order(kind):
    lines, events = [], []
    handlers = [
        StatsHandler(name=f"{kind}1"),
        StatsHandler(name=f"{kind}2", output_transform=from_engine(["loss"], first=True)),
    ]
    for handler in handlers:
        handler.logger = logging.Logger("test", logging.INFO)
        handler.logger.info = lines.append
    metric = MeanAbsoluteError(output_transform=from_engine(["pred", "image"]))
    trainer = make(kind, steps=2, batch_size=2, train_handlers=[handlers, None], additional_metrics={"mae": metric})
    trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    RunningAverage(output_transform=lambda output: output["loss"]).attach(trainer, "running")
    for event in list(IterationEvents)[:4]:
        trainer.add_event_handler(event, lambda _, name=event.name: events.append(name.split("_")[0]))
    trainer.run()
    assert events == ["FORWARD", "LOSS", "BACKWARD", "MODEL"] * 2
    assert sum(f"oss: {float(trainer.state.output['loss']):.4f}" in line for line in lines) == 2
    assert trainer.state.metrics["mae"] > 0 and trainer.state.metrics["running"] > 0


def test_monais_ways_of_overriding_work():
    def halve(batchdata, device, non_blocking):
        image, label, args, kwargs = PrepareBatchExtraInput({"spacing": "spacing"})(batchdata, device, non_blocking)
        return image / 2, label, args, kwargs

    trainer = make("diffusion", steps=1, prepare_batch=halve)
    trainer.run()
    assert torch.equal(trainer.state.output["image"][0], latent_items(1)[0]["image"] / 2)
    custom = make("diffusion", steps=7, iteration_update=lambda engine, batch: {"loss": engine.state.iteration})
    custom.run()
    assert custom.state.output == {"loss": 7}


def test_a_run_that_is_made_longer_goes_on_from_the_last_weights():
    unbroken, longer = make("diffusion", steps=4), make("diffusion", steps=2)
    unbroken.run()
    longer.run()
    assert all(map(torch.equal, longer.optimizer_step.parameters, longer.optimizer_step.average))
    longer.max_steps = 4
    longer.run()
    assert torch.equal(weights(longer), weights(unbroken))


def test_validation_has_fixed_noise_and_uses_the_ema():
    trainer = make("diffusion", steps=5)

    def evaluator(batch_size, **options):
        loader = DataLoader(latent_items(3), batch_size)
        return DiffusionEvaluator(
            denoiser=trainer.denoiser, val_data_loader=loader, precision="fp32", device="cpu", **options
        )

    averaged = evaluator(1, weights=trainer.optimizer_step)
    ValidationHandler(1, averaged).attach(trainer)
    trainer.run()
    again, raw = evaluator(2), evaluator(1)
    again.run()
    trainer.load_state_dict(trainer.state_dict())
    raw.run()
    assert averaged.state.metrics["loss"] == pytest.approx(again.state.metrics["loss"], rel=1e-5)
    assert averaged.state.metrics["loss"] != pytest.approx(raw.state.metrics["loss"], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_computes_the_cpus_loss(kind, precision):
    trainers = make(kind, steps=1), make(kind, steps=1, device="cuda", precision=precision)
    for trainer in trainers:
        trainer.run()
    assert float(trainers[1].state.output["loss"]) == pytest.approx(float(trainers[0].state.output["loss"]), rel=0.05)
