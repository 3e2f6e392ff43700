"""Counts the synchronisations and bytes of a training step of each trainer, at MAISI's size in bf16. It needs no GPU.

python -m tests.benchmarks.step_counts [--size 256] [--only NAME ...]

The trainers run on a simulated device whose kernels only work out shapes, with a progress bar and with curves that are
written at every step. Peaks leave out cuDNN's workspace and the allocator's slack.
"""

import argparse
import tempfile
from collections import Counter
from functools import partial
from unittest import mock

import torch
from ignite.engine import Events
from monai.networks.nets import DecoderOnlyTransformer, PatchDiscriminator, SegResNet
from torch.utils._pytree import tree_leaves, tree_map_only

from monai_gen import engines
from monai_gen.data import TrainingLoader
from monai_gen.diffusion.process import FlowProcess
from monai_gen.handlers import ProgressBar, TensorBoardCurves
from monai_gen.inferers import StreamingEncoder
from monai_gen.losses import RoiWeights
from monai_gen.networks import Architecture, Codec, Denoiser
from monai_gen.networks.codec import WholeIfSmall
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.conditioners.volumes import ScanConditioner
from monai_gen.networks.token_model import TokenModel
from monai_gen.networks.tuning.fast import accelerate
from monai_gen.segmentation import SegmenterTrainer
from monai_gen.weights.maisi.variants import VARIANTS

GIB, LESION, PATCH, TOKEN_GRID = 2**30, 26, 64, 16
ENCODER_GIB = 4
SMALL = 64


class StepCounts:
    """What the `sim` device counts from the start of each iteration to the start of the next, handlers included."""

    def __init__(self):
        self.steps, self._before = [], None

    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_STARTED, self._note)

    def _note(self):
        from tests.devices.simdevice import counts, sync_sites

        if self._before is not None:
            step = {key: counts[key] - self._before[0][key] for key in ("syncs", "to_device", "to_host")}
            self.steps.append(step | {"peak": counts["peak"], "sites": dict(sync_sites - self._before[1])})
        counts["peak"] = counts["live"]
        self._before = Counter(counts), Counter(sync_sites)


class Repeated:
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 8

    def __getitem__(self, key):
        return self.item


def maisi(part, **changes):
    published = VARIANTS["rflow-ct"].networks[part].architecture
    return Architecture(name=published.name, arguments=published.arguments | changes).skeleton().to_empty(device="sim")


def stepper(network):
    optimizer = engines.make_optimizer("adamw", network.parameters(), 1e-4)
    return engines.OptimizerStep(optimizer, max_grad_norm=1.0, ema_decay=0.999)


def scan_patch():
    return {"image": torch.zeros(1, *[PATCH] * 3), "valid": torch.ones(1, *[PATCH] * 3)}


def latent(size):
    shape = [size // 4] * 3
    return {
        "image": torch.zeros(4, *shape),
        "valid": torch.ones(1, *shape),
        "spacing": torch.ones(3),
        "modality": torch.tensor(1),
    }


def autoencoder(size):
    network, critic = maisi("autoencoder"), PatchDiscriminator(3, 32, 1, norm="INSTANCE")
    options = {"autoencoder": network, "discriminator": critic, "discriminator_optimizer": stepper(critic)}
    return partial(engines.AutoencoderTrainer, **options), network, scan_patch()


def distillation(size):
    student = maisi("autoencoder", num_channels=[32, 32, 64])
    return partial(engines.DistillationTrainer, student=student, teacher=maisi("autoencoder")), student, scan_patch()


def diffusion(size):
    denoiser = Denoiser(maisi("unet"), FlowProcess())
    return partial(engines.DiffusionTrainer, denoiser=denoiser, dropout={"modality": 1}), denoiser, latent(size)


def controlnet(size, **options):
    unet, label = maisi("unet"), torch.ones(1, *[size] * 3, dtype=torch.uint8)
    label[:, 8:16, 8:16, 8:16] = LESION
    conditioners = [*conditioners_for(unet), MaskConditioner([LESION])]
    denoiser = Denoiser(unet, FlowProcess(), conditioners=conditioners, controlnet=maisi("controlnet"))
    trainer = partial(engines.ControlNetTrainer, denoiser=denoiser, roi=RoiWeights([LESION], 100), **options)
    return trainer, denoiser, latent(size) | {"label": label}


def inpainting(size, bounded=True):
    unet, scan = maisi("unet", in_channels=9), ScanConditioner("inpainting", 4)
    encoder = WholeIfSmall(StreamingEncoder(precision="bf16", device_memory_gb=ENCODER_GIB)) if bounded else None
    scan.connect(codec=lambda: Codec(accelerate(maisi("autoencoder")), encoder=encoder))
    denoiser = Denoiser(unet, FlowProcess(), conditioners=[*conditioners_for(unet), scan])
    volumes = {"source": torch.zeros(1, *[size] * 3), "region": torch.zeros(1, *[size] * 3, dtype=torch.uint8)}
    return partial(engines.DiffusionTrainer, denoiser=denoiser), denoiser, latent(size) | volumes


def tokens(size):
    transformer = DecoderOnlyTransformer(1026, TOKEN_GRID**3, 256, 4, 8)
    model = TokenModel(transformer, torch.zeros(1024, 4), [TOKEN_GRID] * 3)
    return partial(engines.TokenTrainer, token_model=model), model, latent(4 * TOKEN_GRID)


def segmenter(size):
    network, item = accelerate(SegResNet()), scan_patch()
    return partial(SegmenterTrainer, network=network), network, item | {"label": item["valid"].long()}


WORK = {
    f"autoencoder, {PATCH}³ patch": autoencoder,
    f"distillation, {PATCH}³ patch": distillation,
    "diffusion": diffusion,
    "controlnet": controlnet,
    "controlnet, mask dropped": partial(controlnet, dropout={"mask": 1}),
    "controlnet, contrastive": partial(controlnet, contrastive_weight=0.01),
    "inpainting, encoded whole": partial(inpainting, bounded=False),
    f"inpainting, encoded in {ENCODER_GIB} GiB": inpainting,
    f"tokens, {TOKEN_GRID}³ grid": tokens,
    f"segmenter, {PATCH}³ patch": segmenter,
}


def small_results_are_one(op, *args, **kwargs):
    """``shapes_only``, but small results are 1 and are then really computed with, so that a step is found finite."""
    from tests.devices.counting import shapes_only

    if all(x.numel() <= SMALL for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)):
        return op(*args, **kwargs)
    if not hasattr(op, "_schema"):  # The device names a bitwise operator on a number without its overload.
        op = op.Scalar_out if "out" in kwargs else op.Scalar
    if not op._schema.returns:  # Such as the optimiser's, which works in place.
        return None
    if "out" in kwargs and not kwargs["out"].numel():  # The operator is to give it a size.
        on_meta = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="meta"), (args, kwargs))
        kwargs["out"].resize_(op(*on_meta[0], **on_meta[1]).shape)
    result = shapes_only(op, *args, **kwargs)
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and tensor.numel() <= SMALL:
            tensor.fill_(1)
    return result


def count(work, size):
    """The counts of the second step, which no longer makes the optimiser's state, and what MPS or CUDA would refuse."""
    from tests.devices import device_rules, simdevice
    from tests.devices.process import reset_counts

    reset_counts()
    with mock.patch.object(simdevice, "compute", small_results_are_one), tempfile.TemporaryDirectory() as logs:
        (make, network, item), counter = work(size), StepCounts()
        trainer = make(
            optimizer=stepper(network),
            train_data_loader=TrainingLoader(Repeated(item)),
            max_steps=3,
            device="sim",
            precision="bf16",
            train_handlers=[counter, ProgressBar("count"), TensorBoardCurves(logs, interval=1)],
        )
        trainer.run()
    assert trainer.optimizer_step.updates == 3
    return counter.steps[1], list(device_rules.faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=256, help="of a whole scan's side, in voxels")
    parser.add_argument("--only", nargs="+", default=[""], help="the beginnings of the rows to count")
    options = parser.parse_args()
    print("| Step | Synchronisations | MB to device | Bytes to host | Device peak GiB | Refused |\n" + "|---" * 6 + "|")
    for name, work in WORK.items():
        if name.startswith(tuple(options.only)):
            step, faults = count(work, options.size)
            figures = f"{step['syncs']} | {step['to_device'] / 1e6:.1f} | {step['to_host']} | {step['peak'] / GIB:.1f}"
            print(f"| {name} | {figures} | {'; '.join(faults) or 'nothing'} |", flush=True)


if __name__ == "__main__":
    main()
