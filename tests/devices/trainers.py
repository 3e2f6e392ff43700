"""Every kind of trainer with the smallest networks, since the compiler takes seconds for each layer."""

from functools import partial

import torch
from monai.networks.nets import VQVAE, AutoencoderKL, DecoderOnlyTransformer, PatchDiscriminator, UNet
from monai.networks.schedulers import DDPMScheduler

from monai_gen import engines
from monai_gen.data import TrainingLoader
from monai_gen.diffusion.process import FlowProcess, process_for
from monai_gen.diffusion.student import StudentProcess
from monai_gen.losses import RoiWeights
from monai_gen.losses.image_space import ImageSpaceLoss
from monai_gen.networks import Codec, Denoiser
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.conditioners.volumes import ScanConditioner
from monai_gen.networks.token_model import TokenModel
from monai_gen.networks.tuning.fast import accelerate
from monai_gen.segmentation import SegmenterTrainer
from monai_gen.segmentation.self_training import SelfTrainingTrainer
from monai_gen.utils.seeding import torch_generator
from tests.support import small_controlnet, small_unet

ONE_LEVEL = {"num_channels": (8,), "attention_levels": (False,), "resblock_updown": False}
LATENT, SCAN = (2, 4, 4, 4), (1, 8, 8, 8)


class Items:
    """Random volumes of the given shapes, with a label map that has a lesion in some."""

    def __init__(self, label_type=torch.uint8, **shapes):
        self.label_type, self.shapes = label_type, shapes

    def __len__(self):
        return 6

    def __getitem__(self, key):
        generator = torch_generator(*key)
        item = {name: torch.rand(shape, generator=generator) for name, shape in self.shapes.items()}
        label = torch.ones(SCAN, dtype=self.label_type)
        label[:, :2, :2, :2] = key[1] % 3
        valid = torch.ones_like(item["image"][:1])
        return item | {"label": label, "valid": valid, "spacing": torch.ones(3), "modality": torch.tensor(1)}


def stepper(network, accumulation_steps=1):
    optimizer = engines.make_optimizer("muon", network.parameters(), 1e-3)
    return engines.OptimizerStep(
        optimizer,
        schedule=engines.WarmupDecay(50, 5),
        accumulation_steps=accumulation_steps,
        max_grad_norm=1.0,
        ema_decay=0.99,
    )


def kl_autoencoder():
    attention = {"with_encoder_nonlocal_attn": False, "with_decoder_nonlocal_attn": False}
    return AutoencoderKL(3, 1, 1, (0, 1), (4, 4), (False, False), 2, 2, **attention)


def autoencoder(device):
    network, critic = kl_autoencoder(), PatchDiscriminator(3, 4, 1, num_layers_d=1, kernel_size=3, norm="instance")
    options = {"discriminator": critic, "discriminator_optimizer": stepper(critic), "feature_matching_weight": 0.1}
    trainer = partial(engines.AutoencoderTrainer, autoencoder=network, latent_dropout=0.1, **options)
    return trainer, network, Items(image=SCAN)


def vq_autoencoder(device):
    network = VQVAE(3, 1, 1, (4,), 0, (4,), ((2, 4, 1, 1),), ((2, 4, 1, 1, 0),), 8, 2)
    return partial(engines.AutoencoderTrainer, autoencoder=network), network, Items(image=SCAN)


def distillation(device):
    student = kl_autoencoder()
    return partial(engines.DistillationTrainer, student=student, teacher=kl_autoencoder()), student, Items(image=SCAN)


def light_decoder(device):
    student = kl_autoencoder().requires_grad_(False)
    student.decoder.requires_grad_(True)
    trainer = partial(engines.DistillationTrainer, student=student, codec=Codec(scale=2.0))
    return trainer, student, Items(image=SCAN, latent=LATENT)


def diffusion(device):
    denoiser = Denoiser(small_unet(**ONE_LEVEL), DDPMScheduler(), unet_reads_augmentation=True)
    image_loss = ImageSpaceLoss(Codec(accelerate(kl_autoencoder().to(device))).decode, max_level=0.5)
    trainer = partial(engines.DiffusionTrainer, denoiser=denoiser, dropout={"modality": 0.5}, image_loss=image_loss)
    return trainer, denoiser, Items(image=LATENT, augmentation=(5,))


def controlled(process, **options):
    unet, controlnet = (
        small_unet(**ONE_LEVEL),
        small_controlnet(**ONE_LEVEL, conditioning_embedding_num_channels=(4, 4)),
    )
    conditioners = [*conditioners_for(unet), MaskConditioner([2])]
    return Denoiser(unet, process, conditioners=conditioners, controlnet=controlnet, **options)


def controlnet(device):
    denoiser, options = controlled(FlowProcess()), {"contrastive_weight": 0.01, "roi": RoiWeights([2], 10)}
    trainer = partial(engines.ControlNetTrainer, denoiser=denoiser, dropout={"mask": 0.5}, **options)
    return trainer, denoiser, Items(torch.int16, image=LATENT)


def given_scan(task, device):
    unet, scan = small_unet(**ONE_LEVEL, in_channels=5), ScanConditioner(task, 2)
    scan.connect(codec=lambda: Codec(accelerate(kl_autoencoder().to(device))))
    denoiser = Denoiser(unet, FlowProcess(), conditioners=[*conditioners_for(unet), scan])
    trainer = partial(engines.DiffusionTrainer, denoiser=denoiser, dropout={"scan": 0.5}, hidden_weight=5)
    return trainer, denoiser, Items(image=LATENT, source=SCAN, region=SCAN)


def tokens(device):
    model = TokenModel(DecoderOnlyTransformer(10, 64, 12, 1, 2), torch.rand(8, 2), LATENT[1:])
    return partial(engines.TokenTrainer, token_model=model), model, Items(image=LATENT)


def student(device):
    process = StudentProcess(teacher=process_for(DDPMScheduler()), call_timesteps=(999, 400))
    denoiser = controlled(process, train_unet=True)
    trainer = partial(engines.StudentTrainer, denoiser=denoiser, variety_weight=1)
    return trainer, denoiser, Items(image=LATENT, positions=(4, *LATENT[1:]))


def segmenter(kind, device):
    network = accelerate(UNet(3, 1, 3, (4, 8), (2,)))
    return (
        partial(kind, network=network),
        network,
        Items(torch.float32, image=SCAN, unlabelled=SCAN, unlabelled_plain=SCAN),
    )


TRAINERS = {
    "autoencoder with discriminator": autoencoder,
    "VQ autoencoder": vq_autoencoder,
    "distillation": distillation,
    "light decoder": light_decoder,
    "diffusion": diffusion,
    "ControlNet": controlnet,
    "inpainting": partial(given_scan, "inpainting"),
    "translation": partial(given_scan, "translation"),
    "tokens": tokens,
    "student": student,
    "segmenter": partial(segmenter, SegmenterTrainer),
    "self-training segmenter": partial(segmenter, SelfTrainingTrainer),
}


def tiny_trainer(name, *, device="cpu", precision="fp32", accumulation_steps=1, **options):
    torch.manual_seed(1)
    make, network, items = TRAINERS[name](device)
    loader = TrainingLoader(items, batch_size=2, accumulation_steps=accumulation_steps)
    return make(
        optimizer=stepper(network, accumulation_steps),
        train_data_loader=loader,
        device=device,
        precision=precision,
        **options,
    )
