"""Files in MAISI's published layouts, from stock MONAI networks with random weights.

The arguments here are written out from MAISI's description, and do not come from the package's own tables.
"""

import dataclasses

import numpy as np
import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.data import MetaTensor
from monai.networks.nets import DiffusionModelUNet

from monai_gen.networks import Architecture
from monai_gen.networks.adaptive_unet import AdaptiveUNet
from monai_gen.weights.maisi import variants as maisi_variants
from tests.support import randomized

SCALE, MASK_SCALE = 1.25, 0.75
FILES = {
    "rflow-ct": ("autoencoder_v1.pt", "diff_unet_3d_rflow-ct.pt", "controlnet_3d_rflow-ct.pt"),
    "ddpm-ct": ("autoencoder_v1.pt", "diff_unet_3d_ddpm-ct.pt", "controlnet_3d_ddpm-ct.pt"),
    "rflow-mr": ("autoencoder_v2.pt", "diff_unet_3d_rflow-mr.pt"),
    "rflow-mr-brain": ("autoencoder_v1.pt", "diff_unet_3d_rflow-mr-brain_v1.pt"),
}
MASK_FILES = {"mask_autoencoder": "mask_generation_autoencoder.pt", "mask_unet": "mask_generation_diffusion_unet.pt"}
NARROWING = 16


def stock_networks(variant, *, masks=False, narrowing=NARROWING):
    def narrow(*widths):
        return [width // narrowing for width in widths]

    groups, flow = {"norm_num_groups": 32 // narrowing}, variant != "ddpm-ct"
    coder = {"spatial_dims": 3, "latent_channels": 4, "attention_levels": [False] * 3, "num_splits": 1, **groups}
    shared = {
        "spatial_dims": 3,
        "in_channels": 4,
        "num_res_blocks": 2,
        "attention_levels": [False, False, True, True],
        "num_head_channels": narrow(0, 0, 32, 32),
        **groups,
    }
    image = shared | {
        "num_channels": narrow(64, 128, 256, 512),
        "include_fc": flow,
        "resblock_updown": flow,
        "num_class_embeds": 128 if flow else None,
    }
    regions = {"include_top_region_index_input": not flow, "include_bottom_region_index_input": not flow}
    networks = {
        "autoencoder": AutoencoderKlMaisi(
            in_channels=1, out_channels=1, num_res_blocks=[2, 2, 2], num_channels=narrow(64, 128, 256), **coder
        ),
        "unet": DiffusionModelUNetMaisi(out_channels=4, include_spacing_input=True, **regions, **image),
    }
    if variant.endswith("ct"):
        embedding = {"conditioning_embedding_in_channels": 8, "conditioning_embedding_num_channels": [8, 32, 64]}
        networks["controlnet"] = ControlNetMaisi(**embedding, **image)
    if masks:  # 2 is the mask model's version 2.
        networks["mask_autoencoder"] = AutoencoderKlMaisi(
            in_channels=8,
            out_channels=125,
            num_res_blocks=[1, 2, 2],
            num_channels=narrow(32, 64, 128),
            use_convtranspose=True,
            **coder,
        )
        networks["mask_unet"] = DiffusionModelUNet(
            out_channels=4,
            channels=narrow(64, 128, 256, 512),
            with_conditioning=True,
            cross_attention_dim=10,
            upcast_attention=True,
            include_fc=True,
            **shared,
        )
    if masks == 2:  # MONAI has no such class. test_mask_model_v2.py holds ours to NVIDIA's.
        networks["mask_unet"] = AdaptiveUNet(
            out_channels=4,
            num_channels=narrow(64, 128, 256, 512),
            with_conditioning=True,
            cross_attention_dim=19,
            upcast_attention=True,
            include_fc=True,
            include_spacing_input=True,
            **shared,
        )
    return networks


def ct_mask(shape=(32, 32, 64)):
    mask = np.zeros(shape, np.uint8)
    mask[2:-2, 2:-2], mask[6:20, 6:20, 6:20], mask[10:14, 10:14, 10:14], mask[22:28, 8:20, 20:30] = 200, 1, 26, 28
    return mask


def write_published(folder, variant, **options):
    networks = {part: randomized(network).eval() for part, network in stock_networks(variant, **options).items()}
    *_, last_bias = networks["autoencoder"].decoder.parameters()
    last_bias.data += 0.5  # A random image around 0 would be mostly clipped.
    files = dict(zip(("autoencoder", "unet", "controlnet"), FILES[variant], strict=False)) | MASK_FILES
    second = options.get("masks") == 2
    files |= {"mask_unet": "mask_generation_diffusion_unet_v2.pt"} if second else {}
    (folder / "models").mkdir(parents=True, exist_ok=True)
    for part, network in networks.items():
        state = dict(network.state_dict())
        if variant == "ddpm-ct" and part in ("unet", "controlnet"):
            state |= {
                key.replace("to_q", "out_proj"): torch.randn_like(value)
                for key, value in state.items()
                if "to_q" in key
            }
        content = {
            "unet": {"unet_state_dict": state, "scale_factor": MetaTensor(torch.tensor([SCALE]))[0], "epoch": 3},
            "mask_unet": {"unet_state_dict": state, "scale_factor": MASK_SCALE if second else torch.tensor(MASK_SCALE)},
            "controlnet": {"controlnet_state_dict": {f"module.{key}": value for key, value in state.items()}},
        }.get(part, {"unet_state_dict": state} if variant == "rflow-mr" else state)
        torch.save(content, folder / "models" / files[part])
    return networks


def narrow_the_variants(monkeypatch):
    """Make the importer expect networks a sixteenth as wide, and masks of 32**3."""

    def narrowed(networks):
        for part, network in networks.items():
            arguments = dict(network.architecture.arguments, norm_num_groups=32 // NARROWING)
            for key in {"num_channels", "channels", "num_head_channels"} & set(arguments):
                arguments[key] = [width // NARROWING for width in arguments[key]]
            yield (
                part,
                dataclasses.replace(
                    network, architecture=Architecture(name=network.architecture.name, arguments=arguments)
                ),
            )

    for name, variant in list(maisi_variants.VARIANTS.items()):
        parts = {
            key: dict(narrowed(getattr(variant, key))) for key in ("networks", "mask_networks", "mask_networks_v2")
        }
        monkeypatch.setitem(maisi_variants.VARIANTS, name, dataclasses.replace(variant, **parts))
    monkeypatch.setattr(maisi_variants, "MASK_SHAPE", (32, 32, 32))
