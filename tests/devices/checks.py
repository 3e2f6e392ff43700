"""What must hold on any device. ``python -m tests.devices.checks DEVICE`` runs it all, and needs no pytest."""

import copy
import sys
import time
import traceback

import torch
from monai.networks.blocks import SABlock

from monai_gen.data import TrainingLoader
from monai_gen.diffusion.process import FlowProcess
from monai_gen.engines import ControlNetTrainer, OptimizerStep, make_optimizer
from monai_gen.inferers import StreamingDecoder
from monai_gen.networks import Denoiser
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.tuning.fast import accelerate, channels_last
from monai_gen.utils.devices import autocast
from tests.support import latent_items, relative_error, small_autoencoder, small_controlnet, small_unet


class Items(list):
    def __getitem__(self, key):
        return super().__getitem__(key[1])


def controlnet_trainer(*, steps=3, workers=0, device="cpu", recompute=False, **options):
    torch.manual_seed(1)
    one_level = {"num_channels": (8,), "attention_levels": (True,)}  # Each layer takes the compiler seconds.
    unet, controlnet = small_unet(**one_level), small_controlnet(**one_level)
    parts = {"conditioners": [*conditioners_for(unet), MaskConditioner([3])], "controlnet": controlnet}
    denoiser = channels_last(Denoiser(unet, FlowProcess(), **parts, activation_checkpointing=recompute))
    items = Items(latent_items(5))
    for item in items:  # Few lesions, since each takes SciPy a while.
        item["label"] = item["label"][:, ::4, ::4, ::4].repeat_interleave(4, 1).repeat_interleave(4, 2)
        item["label"] = item["label"].repeat_interleave(4, 3)
    return ControlNetTrainer(
        denoiser=denoiser,
        optimizer=OptimizerStep(make_optimizer("adamw", denoiser.parameters(), 1e-2), accumulation_steps=2),
        train_data_loader=TrainingLoader(items, batch_size=2, accumulation_steps=2, num_workers=workers),
        max_steps=steps,
        device=device,
        **{"precision": "fp32", "dropout": {"mask": 0.5}} | options,
    )


def _loss_and_gradients(**options):
    trainer = controlnet_trainer(steps=1, **options)
    trainer.run()
    gradients = [parameter.grad.flatten().cpu() for parameter in trainer.optimizer_step.parameters]
    return trainer.optimizer_step.loss, torch.cat(gradients)


def step_error(**options):
    """How far a training step's loss and gradients are from those of a plain float32 step on the CPU."""
    (loss, gradients), (plain_loss, plain_gradients) = _loss_and_gradients(**options), _loss_and_gradients()
    return abs(loss / plain_loss - 1) + relative_error(gradients, plain_gradients)


def attention_error(device):
    """Of gradients in the device's own precision, at a length at which cuDNN's kernel gives NaN."""
    torch.manual_seed(0)
    stock, tokens = SABlock(64, 2), torch.randn(1, 4 * 128 + 64, 64)
    ours = accelerate(copy.deepcopy(stock)).to(device)
    with autocast("auto", device):
        output = ours(tokens.to(device))
    for result in (output, stock(tokens)):
        result.float().square().sum().backward()
    return relative_error(ours.qkv.weight.grad.cpu(), stock.qkv.weight.grad)


@torch.no_grad()
def streaming_error(device, compile=False):
    torch.manual_seed(0)
    network, latent = small_autoencoder(), torch.randn(1, 2, 12, 8, 8)
    whole = network.decode(latent)
    return relative_error(StreamingDecoder(precision="fp32", compile=compile)(latent, network.to(device)).cpu(), whole)


# Each check's error on a device, and the most that it may be.
CHECKS = {
    "a float32 step": (lambda device: step_error(device=device), 4e-4),
    "a step with loader workers": (lambda device: step_error(device=device, workers=2), 4e-4),
    "a step with recomputation": (lambda device: step_error(device=device, recompute=True), 4e-4),
    "attention's gradients": (attention_error, 0.05),
    "streamed decoding": (streaming_error, 1e-4),
    "compiled decoding": (lambda device: streaming_error(device, compile=True), 1e-4),
    "a compiled step": (lambda device: step_error(device=device, compile=True), 2e-3),
}


def main(device):
    failed = []
    for name, (measure, limit) in CHECKS.items():
        start = time.monotonic()
        try:
            error = measure(device)
        except Exception:
            traceback.print_exc()
            error = float("nan")
        print(f"{name}: error {error:.1e}, limit {limit:.0e}, {time.monotonic() - start:.0f} s")
        failed += [] if error < limit else [name]
    print(f"failed: {', '.join(failed)}" if failed else f"{len(CHECKS)} passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(torch.device(sys.argv[1])))
