"""The published MAISI models: their files, architectures and conventions."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from monai.networks.schedulers import DDPMScheduler

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.labels import ct_labels
from monai_gen.diffusion.process import FlowProcess, process_for
from monai_gen.errors import UserError, suggestion
from monai_gen.networks import Architecture
from monai_gen.networks.adaptive_unet import AdaptiveUNet
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.utils.modalities import MODALITY_CODES, is_ct
from monai_gen.weights.licences import NVIDIA_NON_COMMERCIAL, NVIDIA_OPEN
from monai_gen.weights.manifest import (
    IntensityLimit,
    Labels,
    LatentStatistics,
    Manifest,
    MaskModel,
    SamplingDefaults,
    Scans,
)

CT_REPOSITORY = "nvidia/NV-Generate-CT"
# The commits that NVIDIA's own tools pin. None is known for rflow-mr, or for the later version 2 mask model.
CT_REVISION = "75ac080fb1083c403793563477724c038e7d430c"
_BRAIN_REVISION = "ef9759bf221265b2704569cdeeac20bbf03b62ee"
CONDITION_SCALE = 100.0
MASK_GUIDANCE_V2 = 2.0
LIBRARY_ARCHIVE = "all_masks_flexible_size_and_spacing_4000.zip"
SIZE_TABLE = "all_anatomy_size_conditions.json"
MASK_CHANNEL_LABELS = [0, 1, *range(3, 16), 17, 19, *range(22, 116), *range(118, 130), 132, 200]
MASK_SHAPE, MASK_SPACING = (256, 256, 256), (1.5, 1.5, 1.5)
DDPM_SCHEDULE: dict[str, Any] = {
    "num_train_timesteps": 1000,
    "schedule": "scaled_linear_beta",
    "beta_start": 0.0015,
    "beta_end": 0.0195,
}
UNUSED_PROJECTIONS = ("*attn.out_proj.*",)
_BRAIN_CONTRASTS = ("mri_t1", "mri_t2", "mri_flair", "mri_mra", "mri_swi")


@dataclass(frozen=True)
class PublishedNetwork:
    """``models/FILE`` in a hub repository. ``dead_keys`` match tensors in the file that were never applied."""

    repository: str
    file: str
    architecture: Architecture
    dead_keys: tuple[str, ...] = ()
    revision: str = "main"


@dataclass(frozen=True)
class Variant:
    """``sections`` are the parts of the manifest that do not come from the files.

    ``mask_networks`` are the mask model's version 1. ``mask_version`` is the one that NVIDIA pairs with the variant.
    """

    networks: dict[str, PublishedNetwork]
    sections: dict[str, Any]
    mask_networks: dict[str, PublishedNetwork] = field(default_factory=dict)
    library_index: str | None = None
    mask_networks_v2: dict[str, PublishedNetwork] = field(default_factory=dict)
    mask_version: int = 1

    def mask_networks_of(self, version: int | None) -> dict[str, PublishedNetwork]:
        return {1: self.mask_networks, 2: self.mask_networks_v2}[version] if version else {}


def _autoencoder(**changes: Any) -> Architecture:
    arguments = {
        "spatial_dims": 3, "in_channels": 1, "out_channels": 1, "latent_channels": 4, "num_channels": [64, 128, 256],
        "num_res_blocks": [2, 2, 2], "attention_levels": [False] * 3, "norm_num_groups": 32, "norm_eps": 1e-6,
        "num_splits": 1,
    }  # fmt: skip
    return Architecture(name="AutoencoderKlMaisi", arguments=arguments | changes)


def _diffusion(name: str, **own: Any) -> Architecture:
    width = "channels" if name == "DiffusionModelUNet" else "num_channels"
    arguments = {
        "spatial_dims": 3, "in_channels": 4, width: [64, 128, 256, 512], "num_res_blocks": 2,
        "attention_levels": [False, False, True, True], "num_head_channels": [0, 0, 32, 32],
    }  # fmt: skip
    return Architecture(name=name, arguments=arguments | own)


def ddpm_process() -> Any:
    return process_for(DDPMScheduler(**DDPM_SCHEDULE))


_FLOW_LAYERS = {"include_fc": True, "resblock_updown": True, "num_class_embeds": 128}
_UNET = {"out_channels": 4, "include_spacing_input": True}
_CONTROL = {"conditioning_embedding_in_channels": 8, "conditioning_embedding_num_channels": [8, 32, 64]}
_REGIONS = {"include_top_region_index_input": True, "include_bottom_region_index_input": True}
_FLOW_UNET = _diffusion("DiffusionModelUNetMaisi", **_UNET, **_FLOW_LAYERS)
_FLOW = FlowProcess(base_voxels=32**3)
_AUTOENCODER_V1 = PublishedNetwork(CT_REPOSITORY, "autoencoder_v1.pt", _autoencoder(), revision=CT_REVISION)
_MEDIAN_HU = {
    "liver": ((1,), -22, 162),
    "spleen": ((3,), -43, 184),
    "pancreas": ((4,), -57, 150),
    "kidney": ((5, 14), -131, 267),
    "lung": (ct_labels.LUNG_LOBES, -1089, -367),
    "brain": ((22,), -951, 370),
    "bone": (ct_labels.BONES, 71, 1000),
}


def mask_model(version: int, latent: LatentStatistics) -> MaskModel:
    process, num_steps = (_FLOW, 100) if version == 2 else (ddpm_process(), 50)
    grid: dict[str, Any] = {"shape": MASK_SHAPE, "spacing": MASK_SPACING}
    return MaskModel(process=process, latent=latent, channel_labels=MASK_CHANNEL_LABELS, num_steps=num_steps, **grid)


def mask_model_version(manifest: Manifest) -> int | None:
    """The version of MAISI's mask model. It is None if the model has none, or one that was trained here."""
    if manifest.mask_model is None or manifest.mask_model.size_labels is not None:
        return None
    return 2 if manifest.networks["mask_unet"].architecture.name == AdaptiveUNet.__name__ else 1


def has_published_controlnet(manifest: Manifest) -> bool:
    """Whether the model is a CT variant as it was imported, with no training since."""
    return bool(manifest.origin and "controlnet" in manifest.origin.files and not manifest.trained_here)


def drawn_label_names(manifest: Manifest) -> dict[int, str]:
    """The model's label names, and those that only its mask model knows."""
    return (ct_labels.MASK_MODEL_NAMES if mask_model_version(manifest) else {}) | manifest.labels.names


def _ct(
    name: str,
    unet: Architecture,
    controlnet: Architecture,
    masks: int,
    dead: tuple[str, ...],
    mask_version: int,
    **sections: Any,
) -> Variant:
    limits = {
        organ: IntensityLimit(labels=list(ids), low=low, high=high) for organ, (ids, low, high) in _MEDIAN_HU.items()
    }
    mask_autoencoder = _autoencoder(
        in_channels=8, out_channels=125, num_channels=[32, 64, 128], num_res_blocks=[1, 2, 2], use_convtranspose=True
    )
    context = {"with_conditioning": True, "upcast_attention": True}
    mask_unet = _diffusion("DiffusionModelUNet", out_channels=4, cross_attention_dim=10, **context)
    mask_unet_v2 = _diffusion(AdaptiveUNet.__name__, cross_attention_dim=19, include_fc=True, **_UNET, **context)
    pinned = partial(PublishedNetwork, CT_REPOSITORY, revision=CT_REVISION)
    return Variant(
        networks={
            "autoencoder": _AUTOENCODER_V1,
            "unet": pinned(f"diff_unet_3d_{name}.pt", unet, dead),
            "controlnet": pinned(f"controlnet_3d_{name}.pt", controlnet, dead),
        },
        mask_networks={
            "mask_autoencoder": pinned("mask_generation_autoencoder.pt", mask_autoencoder),
            "mask_unet": pinned("mask_generation_diffusion_unet.pt", mask_unet),
        },
        mask_networks_v2={
            "mask_autoencoder": PublishedNetwork(CT_REPOSITORY, "mask_generation_autoencoder.pt", mask_autoencoder),
            "mask_unet": PublishedNetwork(CT_REPOSITORY, "mask_generation_diffusion_unet_v2.pt", mask_unet_v2),
        },
        mask_version=mask_version,
        library_index=f"candidate_masks_flexible_size_and_spacing_{masks}.json",
        sections={
            "licence": NVIDIA_OPEN,
            "intensity": IntensityRule(),
            "mask_conditioner": MaskConditioner(ct_labels.LESION_HOSTS).architecture,
            "labels": Labels(
                names=ct_labels.LABEL_NAMES,
                seen=list(ct_labels.LABEL_NAMES),
                body=ct_labels.BODY_LABEL,
                intensity_limits=limits,
            ),
            "scans": Scans(
                modalities=[modality for modality in MODALITY_CODES if is_ct(modality)],
                shape=MASK_SHAPE,
                spacing=MASK_SPACING,
                spacing_range=((0.5, 0.5, 0.5), (3, 3, 5)),
                field_of_view_range=((256, 256, 64), (1536, 1536, 3840)),
            ),
            **sections,
        },
    )


def _mr(unet: PublishedNetwork, autoencoder: PublishedNetwork, guidance: float, licence: str, **scans: Any) -> Variant:
    """Its ``field_of_view_range`` spans the medians that NVIDIA lists by region, contrast and plane."""
    return Variant(
        networks={"autoencoder": autoencoder, "unet": unet},
        sections={
            "licence": licence,
            "intensity": IntensityRule(),
            "process": _FLOW,
            "sampling": SamplingDefaults(num_steps=30, solver="euler", guidance={"modality": guidance}),
            "scans": Scans(spacing_range=((0.4, 0.4, 0.4), (5, 5, 5)), **scans),
        },
    )


VARIANTS = {
    "rflow-ct": _ct(
        "rflow-ct",
        _FLOW_UNET,
        _diffusion("ControlNetMaisi", **_CONTROL, **_FLOW_LAYERS),
        masks=4000,
        dead=(),
        mask_version=2,
        process=_FLOW,
        sampling=SamplingDefaults(num_steps=30, solver="euler"),
    ),
    "ddpm-ct": _ct(
        "ddpm-ct",
        _diffusion("DiffusionModelUNetMaisi", **_UNET, **_REGIONS),
        _diffusion("ControlNetMaisi", **_CONTROL),
        masks=3000,
        dead=UNUSED_PROJECTIONS,
        mask_version=1,
        process=ddpm_process(),
        sampling=SamplingDefaults(num_steps=50),
    ),
    "rflow-mr": _mr(
        PublishedNetwork("nvidia/NV-Generate-MR", "diff_unet_3d_rflow-mr.pt", _FLOW_UNET),
        PublishedNetwork("nvidia/NV-Generate-MR", "autoencoder_v2.pt", _autoencoder()),
        guidance=15,
        licence=NVIDIA_NON_COMMERCIAL,
        modalities=["mri_t1", "mri", "mri_t2", "mri_flair"],
        field_of_view_range=((160, 170, 90), (380, 350, 288)),
        shape=(128, 256, 256),
        spacing=(1.25, 1, 1),
    ),
    "rflow-mr-brain": _mr(
        PublishedNetwork(
            "nvidia/NV-Generate-MR-Brain", "diff_unet_3d_rflow-mr-brain_v1.pt", _FLOW_UNET, revision=_BRAIN_REVISION
        ),
        _AUTOENCODER_V1,
        guidance=2,
        licence=NVIDIA_OPEN,
        modalities=[*_BRAIN_CONTRASTS, *(f"{name}_skull_stripped" for name in _BRAIN_CONTRASTS)],
        field_of_view_range=((140, 155, 145), (250, 250, 250)),
        shape=(256, 256, 128),
        spacing=(0.94, 0.94, 1.36),
    ),
}


def find_variant(name: str) -> Variant:
    if name not in VARIANTS:
        raise UserError(f"variant is '{name}'.{suggestion(name, VARIANTS)} Use one of: {', '.join(VARIANTS)}.")
    return VARIANTS[name]
