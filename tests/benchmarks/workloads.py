"""The work that is timed: MAISI-size networks with the same random weights, driven as MAISI does or by us.

Each function prepares its side and returns the call to time, which returns a tensor to compare.
"""

import numpy as np
import torch
import torch.nn.functional as F
from monai.inferers import SlidingWindowInferer
from monai.networks.schedulers import RFlowScheduler

from monai_gen.data import Volume
from monai_gen.diffusion.process import FlowProcess
from monai_gen.diffusion.student import StudentProcess
from monai_gen.engines import ControlNetTrainer, make_optimizer
from monai_gen.generation.synthesis import Synthesizer
from monai_gen.inferers import Sampler, StreamingDecoder
from monai_gen.losses import RoiWeights
from monai_gen.networks import Architecture, Codec, Denoiser, Guided
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.tuning.fast import cast_weights, channels_last, freeze
from monai_gen.runner import resolve
from monai_gen.utils import devices
from monai_gen.utils.devices import autocast, compute_dtype, reusing_freed_memory
from monai_gen.weights.families.distillation import new_light_autoencoder
from monai_gen.weights.maisi.variants import VARIANTS
from tests.support import config_path, randomized

TIME, ROI_LABEL, ROI_WEIGHT = 600.0, 26, 100
FLOW = FlowProcess(base_voxels=32**3)


def network(part, device, **changes):
    published = VARIANTS["rflow-ct"].networks[part].architecture
    torch.manual_seed(0)
    return randomized(Architecture(name=published.name, arguments=published.arguments | changes).build()).to(device)


def laid_out(module, layout):
    """With its kernels in this memory format. None leaves the choice to the package."""
    for parameter in module.parameters():
        if layout is not None and parameter.ndim == 5:
            parameter.data = parameter.data.clone(memory_format=layout)
    return module


def inputs(shape, device):
    generator = torch.Generator().manual_seed(1)
    blocks = torch.randint(0, 120, (1, 1, *[size // 2 for size in shape]), generator=generator, dtype=torch.uint8)
    batch = {
        "image": torch.randn(1, 4, *shape, generator=generator),
        "noise": torch.randn(1, 4, *shape, generator=generator),
        "label": F.interpolate(blocks, scale_factor=8),
        "spacing": torch.full((1, 3), 1.5),
        "modality": torch.tensor([1]),
    }
    return {key: value.to(device) for key, value in batch.items()}


def stock_autocast(device, precision):
    """As shipped, MAISI's mixed precision is fp16, and on CUDA only."""
    return autocast(("fp16" if device.type == "cuda" else "fp32") if precision == "auto" else precision, device)


def stock_predictor(batch, device):
    options = {"use_flash_attention": device.type == "cuda"}
    unet, controlnet = (
        network("unet", device, **options).requires_grad_(False),
        network("controlnet", device, **options),
    )
    planes = torch.cat([batch["label"] // 2**bit % 2 for bit in range(8)], dim=1).float()

    def predict(noisy, time):
        times, classes = torch.full((1,), float(time), device=device), batch["modality"]
        down, middle = controlnet(noisy, times, planes, class_labels=classes)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return unet(noisy, times, class_labels=classes, spacing_tensor=100 * batch["spacing"], **residuals)

    return predict, controlnet


def our_denoiser(device, layout=None, process=FLOW, **options):
    unet, controlnet = network("unet", device), network("controlnet", device)
    conditioners = [*conditioners_for(unet, scale=100), MaskConditioner()]
    return laid_out(Denoiser(unet, process, conditioners=conditioners, controlnet=controlnet, **options), layout)


def loaded_denoiser(device, layout=None, process=FLOW):
    """Laid out and frozen, as ``ModelFolder.denoiser`` gives it."""
    denoiser = laid_out(channels_last(our_denoiser(device, process=process)), layout)
    freeze(denoiser)
    return denoiser


def stock_decoder(shape, device, precision, windows=True):
    half = device.type == "cuda" and precision == "auto"
    # In a smaller latent, MAISI's splits would be thinner than its kernels.
    splits = 4 if windows and min(shape) >= 16 else 1
    autoencoder = network("autoencoder", device, num_splits=splits, dim_split=1, norm_float16=half).eval()
    # MAISI's setting for 16 GB; at half scale for a 32**3 latent.
    size, overlap = (24, 24, 32) if max(shape) <= 32 else (48, 48, 64), 0.6666
    if max(shape) > 64:
        size, overlap = (64, 64, 48), 0.4  # The 36 windows of its 512-cube in 24 GB.
    size = tuple(map(min, size, shape))  # MONAI would pad a smaller latent to the window.
    inferer = SlidingWindowInferer(size, overlap=overlap, mode="gaussian", sw_device=device, device="cpu")

    @torch.no_grad()
    def decode(latent):
        with stock_autocast(device, precision):
            return inferer(latent, autoencoder.decode) if windows else autoencoder.decode(latent)

    return decode


def stock_decode(shape, device, precision, windows=True):
    decode, latent = stock_decoder(shape, device, precision, windows), inputs(shape, device)["image"]
    return lambda: decode(latent)


def our_decode(shape, device, precision, limit=None, layout=None, compile=False):
    autoencoder, latent = laid_out(network("autoencoder", device), layout), inputs(shape, "cpu")["image"]
    return lambda: StreamingDecoder(precision=precision, memory_limit_gb=limit, compile=compile)(latent, autoencoder)


def stock_step(shape, device, precision):
    batch = inputs(shape, device)
    predict, _ = stock_predictor(batch, device)

    @torch.no_grad()
    def step():
        with stock_autocast(device, precision):
            return predict(batch["image"], TIME)

    return step


def our_step(shape, device, precision, layout=None, compile=False):
    batch = inputs(shape, device)
    denoiser = cast_weights(loaded_denoiser(device, layout), compute_dtype(precision, device))
    guided = Guided(denoiser, compile=compile)
    with autocast(precision, device):
        conditions = guided.prepare(batch)

    @torch.no_grad()
    def step():
        with autocast(precision, device):
            return guided(batch["image"], torch.full((1,), TIME, device=device), conditions)

    return step


def stock_training(shape, device, precision, keep_gradients=False):
    batch = inputs(shape, device)
    predict, controlnet = stock_predictor(batch, device)
    optimizer = torch.optim.AdamW(controlnet.parameters(), 1e-5)
    scaler = torch.amp.GradScaler(device.type, enabled=device.type == "cuda" and precision == "auto")

    def step():
        optimizer.zero_grad(set_to_none=not keep_gradients)
        with stock_autocast(device, precision):
            prediction = predict(torch.lerp(batch["image"], batch["noise"], TIME / 1000), TIME)
            weights = torch.where(F.interpolate(batch["label"].float(), shape) == ROI_LABEL, ROI_WEIGHT, 1)
            loss = (weights * (prediction.float() - (batch["image"] - batch["noise"])).abs()).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return prediction.detach()

    return step


def our_training(shape, device, precision, keep_gradients=False, checkpointing=False, layout=None, compile=False):
    batch, denoiser = inputs(shape, device), our_denoiser(device, layout, activation_checkpointing=checkpointing)

    class FixedDraws(ControlNetTrainer):
        def sample_noise(self, latent):
            return batch["noise"]

        def sample_timesteps(self, latent):
            return torch.full((1,), TIME)

    trainer = FixedDraws(
        denoiser=denoiser,
        optimizer=make_optimizer("adamw", denoiser.parameters(), 1e-5),
        roi=RoiWeights([ROI_LABEL], ROI_WEIGHT),
        train_data_loader=[batch],
        max_steps=0,
        device=device,
        precision=precision,
        compile=compile,
    )
    trainer.optimizer_step.set_to_none = not keep_gradients

    def step():
        trainer.max_steps += 1
        trainer.run()
        return trainer.state.output["pred"]

    # One long run keeps freed memory from step to step. These runs are a step each, so that is held open around them.
    step.memory = None if keep_gradients else reusing_freed_memory(device)
    if step.memory:
        step.memory.__enter__()
    else:
        devices._reusing = True  # Leaves the allocator as speed.py set it for measuring memory.
    return step


def stock_volume(shape, device, precision, windows=True):
    batch = inputs(shape, device)
    (predict, _), decode = stock_predictor(batch, device), stock_decoder(shape, device, precision, windows)
    scheduler = RFlowScheduler(use_discrete_timesteps=False, use_timestep_transform=True)
    scheduler.set_timesteps(30, input_img_size_numel=np.prod(shape))

    @torch.no_grad()
    def generate():
        latent, times = batch["noise"], scheduler.timesteps.tolist()
        with stock_autocast(device, precision):
            for time, following in zip(times, [*times[1:], 0], strict=True):
                latent, _ = scheduler.step(predict(latent, time), time, latent, following)
        decode(latent).cpu()
        return latent  # Windows change the image, so the latents are what can agree.

    return generate


def synthesis(shape, precision, denoiser, autoencoder, sampler, *, image=False, compile=False):
    """The call gives the latent, or else the image."""
    batch, latents = inputs(shape, "cpu"), []

    def inferer(*arguments):
        latents.append(sampler(*arguments))
        return latents[-1]

    codec = Codec(autoencoder, decoder=StreamingDecoder(precision=precision, compile=compile))
    synthesizer = Synthesizer(
        denoiser=denoiser.eval(), codec=codec, inferer=inferer, precision=precision, compile=compile
    )
    mask = Volume(batch["label"][0].numpy(), np.diag([1.5, 1.5, 1.5, 1]))

    def generate():
        volume, latent = synthesizer(mask, modality="ct", noise=batch["noise"]), latents.pop()
        return torch.from_numpy(volume.array) if image else latent

    return generate


def our_volume(shape, device, precision, image=False, layout=None, compile=False, **sampling):
    sampler = Sampler(**{"num_steps": 30, "solver": "euler"} | sampling)
    networks = loaded_denoiser(device, layout), laid_out(network("autoencoder", device), layout)
    return synthesis(shape, precision, *networks, sampler, image=image, compile=compile)


def student_volume(shape, device, precision, calls=2):
    """With the light decoder of few_steps.yaml's maisi preset."""
    process = StudentProcess(teacher=FLOW, call_timesteps=FLOW.sampling_timesteps(calls, shape).tolist())
    channels = resolve(config_path("few_steps"), {"preset": "maisi"})["student_channels"]
    light = new_light_autoencoder(network("autoencoder", "cpu"), channels, None, 0).to(device)
    sampler = Sampler(num_steps=calls, solver="euler")
    return synthesis(shape, precision, loaded_denoiser(device, process=process), light, sampler)
