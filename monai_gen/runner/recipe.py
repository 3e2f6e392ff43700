"""The recipe: the sizes, steps and rates of a run, with each preset's value for them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from monai_gen.runner.settings import Change, Setting, list_of, size_of

PRESETS = ("tiny", "small", "medium", "maisi")
# The values that no component reads, since they only decide others.
DECIDING = ("planned_recipe", "width_scale", "patch_scale")
# The values that only this one of the two backbones reads.
ONLY_FOR = {"lean": {"unet_strides"}, "unet": {"unet_norm_groups", "resblock_updown"}}

Share = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Scale = Annotated[float, Field(ge=0.1, le=16)]
Loss = Literal["l1", "l2"]
Name = Annotated[str, Field(pattern=r"^[\w. -]+$")]
MaskInput = Literal["auto", "controlnet", "concat", "unused"]
Widths: Any = list_of(PositiveInt, 1)
Size: Any = size_of(PositiveInt, 2)
Strides = list[list[PositiveInt]]
Conditions: Any = list_of(Literal["spacing", "modality", "region", "position", "bearings"])


def _row(*values: Any, **columns: Any) -> dict[str, Any]:
    """One value for all presets, or one for each. ``columns`` such as ``small_2d`` are exceptions."""
    return dict(zip(PRESETS, values * len(PRESETS) if len(values) == 1 else values, strict=True)) | columns


def _field(help: str, row: dict[str, Any], change: Change = "refused") -> Any:
    return Field(description=help, json_schema_extra={"change": change, "presets": row})


def _value(help: str, *values: Any, change: Change = "refused", **columns: Any) -> Any:
    return _field(help, _row(*values, **columns), change)


def _steps(network: str, *values: int, **columns: int) -> Any:
    return _value(f"Number of optimiser steps of the {network}.", *values, change="noted", **columns)


def _batch_size(network: str, *values: int, **columns: int) -> Any:
    return _value(f"Batch size of the {network}, on each rank.", *values, change="noted", **columns)


def _learning_rate(network: str, *values: float) -> Any:
    return _value(f"Peak learning rate of the {network}.", *values)


_BATCHES_IN_2D = {"tiny_2d": 4, "small_2d": 4, "medium_2d": 16}


class Recipe(BaseModel):
    """What ``plan_recipe`` returns, and configs read as ``$@recipe.NAME``.

    Example::

        plan_recipe(survey, "small", diffusion_steps=5000).unet_channels
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    # The names of the values that the user gave.
    given: frozenset[str] = frozenset()
    # The preset that was named, or that `auto` chose.
    preset: str = "tiny"

    planned_recipe: bool = _value(
        "Whether the preset is fitted to the scans and the GPU.", False, True, True, False, change="free"
    )
    width_scale: Scale = _value("A factor on the preset's widths; the autoencoder's take its root.", 1, change="free")
    patch_scale: Scale = _value("A factor on the side of the preset's latent patch.", 1, change="free")
    optimizer: Literal["muon", "adamw"] = _value("The optimiser: muon or adamw.", "muon", "muon", "muon", "adamw")
    warmup_steps: NonNegativeInt = _value("Steps over which the learning rate rises.", 30, 30, 200, 500)
    max_grad_norm: Positive | None = _value("The norm at which gradients are clipped.", 1.0)
    ema_decay: Share = _value("Decay of the averaged weights, which are the ones stored.", 0.98, 0.995, 0.999, 0.999)
    num_workers: NonNegativeInt = _value("Number of loader processes.", 0, 0, 4, 4, change="free")
    validation_interval: PositiveInt | None = _value("Steps between validations.", 250, 1000, 2000, 2000, change="free")
    max_validation_cases: PositiveInt | None = _value("Number of cases in a validation.", 6, 8, 8, 16, change="free")
    preview_interval: PositiveInt | None = _value("Steps between previews.", 500, 2000, 5000, 5000, change="free")
    checkpoint_interval: PositiveInt | None = _value("Steps between checkpoints.", 250, 1000, 2000, 2000, change="free")
    checkpoint_seconds: Positive | None = _value("Most seconds between checkpoints.", 5, 60, 600, 900, change="free")
    keep_checkpoints: PositiveInt = _value("Number of checkpoints that each stage keeps.", 2, change="free")
    max_masks: PositiveInt | None = _value("Most cases that a pipeline generates from.", 8, 32, 16, 16, change="free")
    augmented_copies: Annotated[int, Field(ge=0, le=256)] = _value(
        "Number of turned and mirrored copies of each training scan.", 0
    )
    keep_best_generator: bool = _value(
        "Store the U-Net and the ControlNet as they validated best, against memorising.", False, change="free"
    )

    autoencoder_steps: PositiveInt = _steps(
        "autoencoder", 500, 1200, 30_000, 200_000, small_large=2000, tiny_2d=800, small_2d=3000
    )
    autoencoder_batch_size: PositiveInt = _batch_size("autoencoder", 1, 1, 2, 1, **_BATCHES_IN_2D)
    autoencoder_learning_rate: Positive = _learning_rate("autoencoder", 3e-3, 3e-3, 1e-3, 1e-4)
    autoencoder_patch_size: Size | None = _field(
        "The autoencoder's training patch in voxels; null trains on whole scans.",
        _row(24, 24, 64, 64, tiny_large=32, small_large=32, tiny_2d=32, small_2d=64, medium_2d=128),
    )
    autoencoder_channels: Widths = _field(
        "Width of each level of the autoencoder. Each level after the first halves the size.",
        _row(
            [16, 16],
            [16, 16],
            [32, 64, 128],
            [64, 128, 256],
            tiny_large=[16, 16, 32],
            small_large=[16, 16, 32],
            small_2d=[32, 32],
            small_2d_large=[16, 32, 32],
        ),
    )
    compression: Size | None = _value("The autoencoder's factor for each axis; null is the same for all.", None)
    autoencoder_res_blocks: PositiveInt = _value("Residual blocks in each level of the autoencoder.", 1, 1, 2, 2)
    autoencoder_norm_groups: PositiveInt = _value("Groups of the autoencoder's GroupNorm.", 1, 1, 8, 32)
    autoencoder_norm_eps: Positive = _field(
        "Epsilon of the autoencoder's GroupNorm. A large one makes it depend less on the patch.",
        _row(1.0, 1.0, 1.0, 1e-6, tiny_large=1e4, small_large=1e4),
    )
    maisi_autoencoder: bool = _value(
        "Whether the autoencoder is of the class that NVIDIA's configs load.", False, False, False, True, maisi_2d=False
    )
    latent_channels: PositiveInt = _value("Number of channels of the latent.", 4)
    kl_weight: Weight = _value("Weight of the autoencoder's KL term, beside 1 for L1.", 1e-5, 1e-5, 1e-5, 1e-4)
    spectral_weight: Weight = _value("Weight of a decoder's loss on the spectrum.", 1, 20, 20, 1)
    adversarial_weight: Weight = _value("Weight of the discriminator's term; 0 trains none.", 0.002, 0.02, 0.02, 0.02)
    adversarial_start: NonNegativeInt = _field(
        "The step from which the discriminator trains.",
        _row(430, 500, 5000, 10_000, small_large=700, tiny_2d=700, small_2d=1000),
    )
    discriminator_channels: PositiveInt = _value("Width of the discriminator's first layer.", 8, 8, 32, 32, small_2d=16)
    discriminator_layers: PositiveInt = _value("Number of downsampling layers in the discriminator.", 2, 2, 3, 3)
    discriminator_learning_rate: Positive = _learning_rate("discriminator", 5e-4, 5e-4, 2e-4, 1e-4)

    backbone: Name = _field(
        "The denoiser's class.",
        _row("lean", "lean", "lean", "unet", tiny_steered="unet", small_2d="unet", medium_2d="unet"),
    )
    mask_input: MaskInput = _value("How it reads masks.", "controlnet", "concat", "concat", "controlnet")
    diffusion_steps: PositiveInt = _steps(
        "U-Net", 700, 2400, 60_000, 300_000, small_large=6400, tiny_2d=800, small_2d=13_000
    )
    diffusion_batch_size: PositiveInt = _batch_size("U-Net", 1, 2, 1, 1, **_BATCHES_IN_2D)
    diffusion_learning_rate: Positive = _learning_rate("U-Net", 1e-2, 6e-3, 2e-3, 1e-4)
    diffusion_weight_decay: Weight = _value("Weight decay of the U-Net.", 0, 0.1, 0, 0)
    diffusion_loss: Loss = _value("The U-Net's loss: l1 or l2.", "l2", "l2", "l2", "l1")
    diffusion_time_shift: Positive = _field(
        "Above 1, the U-Net trains more at high noise.",
        _row(2, 1.2, 1, 1, tiny_large=1.5, small_large=1.5, tiny_2d=1, small_2d=1),
    )
    latent_patch_size: Size | None = _value(
        "The training patch in latent voxels; null trains on whole volumes.", 40, 40, 80, None, tiny_2d=32, small_2d=48
    )
    small_patch_size: Size | None = _value("A cheaper patch that nine samples in ten have instead.", None)
    flow_base_voxels: PositiveInt | None = _field(
        "Latents with more voxels than this train and sample more at high noise.",
        _row(None, None, 4096, 32_768, tiny_large=512, small_large=512, tiny_2d=1024, small_2d=1024, medium_2d=1024),
    )
    flow_sample_method: Literal["logit-normal", "uniform"] = _value(
        "How noise levels are drawn: logit-normal, or uniform to train on nearly pure noise too.", "logit-normal"
    )
    conditions: Conditions = _value("What a new U-Net is told about each scan.", ["spacing", "modality"])
    condition_scale: Positive = _value("The factor on spacings and regions at the U-Net's input.", 1, 1, 1, 100)
    unet_channels: Widths = _field(
        "Width of each level of the U-Net and the ControlNet.",
        _row(
            [16, 48, 64],
            [48, 64, 96],
            [64, 128, 256, 384],
            [64, 192, 384, 512],
            small_large=[32, 96, 128],
            small_2d=[48, 96, 128, 160],
        ),
    )
    unet_strides: Strides | None = _value("The lean backbone's factors from each level to the next, by axis.", None)
    unet_res_blocks: PositiveInt = _value("Residual blocks in each level of the U-Net.", 1, 2, 2, 3)
    unet_norm_groups: PositiveInt = _value("Groups of the GroupNorm in MONAI's U-Net.", 4, 8, 32, 32)
    unet_attention_levels: NonNegativeInt = _value("How many of the U-Net's deepest levels have attention.", 1, 1, 1, 2)
    resblock_updown: bool = _value("Whether MONAI's U-Net changes levels in residual blocks.", False, False, True, True)
    early_share: Share = _value("Also store the U-Net after this share of its steps, to guide sampling.", 0)
    default_early_guidance: Weight = _value("The scale of that guidance, which is stored in the model.", 2)
    default_num_steps: PositiveInt | None = _value("Sampling steps to store in the model; null keeps its own.", None)

    controlnet_steps: PositiveInt = _steps("ControlNet", 400, 1500, 20_000, 100_000, tiny_2d=500, small_2d=4000)
    controlnet_batch_size: PositiveInt = _batch_size("ControlNet", 1, 2, 1, 1, **_BATCHES_IN_2D)
    controlnet_learning_rate: Positive = _learning_rate("ControlNet", 3e-3, 2e-3, 5e-4, 1e-5)
    controlnet_loss: Loss = _value("The ControlNet's loss: l1 or l2.", "l1", "l2", "l2", "l1", tiny_2d="l2")
    controlnet_time_shift: Positive = _field(
        "Above 1, the ControlNet trains more at high noise, where the mask matters most.",
        _row(3, 3, 1, 1, tiny_large=1, small_large=1, tiny_2d=1.5, small_2d=1.5),
    )
    label_weight: Weight = _value("Weight of labelled voxels in the loss that teaches masks.", 1, tiny_2d=5, small_2d=5)
    mask_embedding_channels: Widths = _value(
        "Width of each level of the mask's embedding.", [8, 16, 16], [8, 16, 32], [8, 32, 64], [8, 32, 64]
    )
    add_body: bool = _value("Whether the masks of CT get a body label that is made from the scan.", False)
    default_mask_guidance: Weight = _value("The mask's guidance scale to store in the model.", 1.25, 1.5, 1.25, 1)

    mask_model_steps: PositiveInt = _steps("mask model", 400, 1200, 10_000, 20_000, small_2d=3000)
    mask_model_batch_size: PositiveInt = _batch_size("mask model", 4, 4, 8, 8)
    mask_model_learning_rate: Positive = _learning_rate("mask model", 1e-2, 1e-2, 4e-3, 5e-4)
    mask_model_size: Annotated[int, Field(ge=4, le=128)] = _field(
        "The mask model draws on about the voxels of a cube of this side. Small structures need more.",
        _row(12, 16, 48, 64, tiny_large=16, small_large=24, small_2d=19, medium_2d=32),
    )
    mask_model_channels: Widths = _value(
        "Width of each level of the mask model.", [16, 48, 64], [16, 48, 64], [32, 64, 128, 192], [32, 96, 192, 256]
    )

    student_channels: Widths = _value(
        "Widths of a distilled decoder, from the latent's level up.", [16], [16], [64, 32], [128, 64]
    )
    distillation_steps: PositiveInt = _steps("distilled autoencoder", 500, 3000, 20_000, 100_000)
    distillation_batch_size: PositiveInt = _batch_size("distilled autoencoder", 1, 1, 2, 1)
    distillation_learning_rate: Positive = _learning_rate("distilled autoencoder", 3e-3, 3e-3, 1e-3, 2e-4)

    num_teacher_samples: PositiveInt = _value("Samples that a student trains on.", 96, 800, 1500, 4000, change="noted")
    student_steps: PositiveInt = _steps("few-step student", 400, 1500, 10_000, 20_000)
    student_learning_rate: Positive = _learning_rate("few-step student", 1e-3, 7e-4, 2e-4, 2e-5)
    num_decoded_samples: PositiveInt = _value(
        "Samples that the light decoder trains on.", 32, 96, 200, 400, change="noted"
    )
    light_decoder_steps: PositiveInt = _steps("light decoder", 500, 6000, 20_000, 100_000)
    light_decoder_learning_rate: Positive = _learning_rate("light decoder", 3e-3, 3e-3, 1e-3, 2e-4)
    num_compared: Annotated[int, Field(ge=2)] = _value(
        "Held-out samples on which a student is compared with its teacher.", 16, 32, 32, 32, change="free"
    )

    transformer_steps: PositiveInt = _steps("transformer", 1200, 6000, 50_000, 200_000)
    transformer_batch_size: PositiveInt = _batch_size("transformer", 1, 2, 2, 4)
    transformer_learning_rate: Positive = _learning_rate("transformer", 3e-3, 2e-3, 1e-3, 3e-4)
    transformer_width: PositiveInt = _value("Width of the transformer.", 96, 128, 256, 512)
    transformer_depth: PositiveInt = _value("Number of layers of the transformer.", 3, 4, 8, 16)
    transformer_heads: PositiveInt = _value("Number of attention heads of the transformer.", 3, 4, 8, 8)

    teacher_steps: PositiveInt = _steps("first segmenter", 200, 2000, 20_000, 20_000, small_2d=1600)
    segmenter_steps: PositiveInt = _steps("segmenter", 150, 600, 3000, 5000)
    segmenter_batch_size: PositiveInt = _batch_size("segmenter", 1, 1, 2, 2, tiny_2d=4, small_2d=4, medium_2d=12)
    segmenter_learning_rate: Positive = _learning_rate("segmenter", 5e-3, 3e-3, 1e-3, 1e-3)
    segmenter_patch_size: Size = _value(
        "The patch of the report's segmenter, in voxels.", 32, 32, 64, 64, small_2d=64, change="free"
    )
    segmenter_window: Size = _value(
        "The patch of the few_labels segmenter, in voxels.", 24, 64, 128, 128, tiny_2d=48, small_2d=96, medium_2d=256
    )
    segmenter_channels: Widths = _field(
        "Width of each level of the few_labels segmenter.",
        _row(
            [8, 16, 32],
            [16, 32, 64, 64],
            [32, 64, 128, 256, 320],
            [32, 64, 128, 256, 320],
            small_2d=[24, 48, 64, 96, 96],
        ),
    )
    controlnet_patch_size: Size | None = _value(
        "The few_labels ControlNet's patch, if it has its own.", None, small_2d=32
    )
    least_agreement: Annotated[float, Field(ge=0, le=1)] = _value(
        "The Dice that the first segmenter must find in a synthetic pair to keep it.", 0, 0.3, 0.3, 0.3, small_2d=0
    )

    def num_steps_for(self, scheduler: Any) -> int | None:
        """``default_num_steps``. One that was fitted to the scans is measured to hold only for a rectified flow."""
        from monai_gen.diffusion.process import FlowProcess, process_for

        holds = "default_num_steps" in self.given or isinstance(process_for(scheduler), FlowProcess)
        return self.default_num_steps if holds else None


_FIELDS: dict[str, Any] = {name: field for name, field in Recipe.model_fields.items() if field.json_schema_extra}

RECIPE_VALUES = {
    name: Setting(
        name=name,
        type=Annotated[field.annotation, *field.metadata, None],
        help=field.description,
        change=field.json_schema_extra["change"],
    )
    for name, field in _FIELDS.items()
}

_UNFITTED = {"planned_recipe": _row(False)}
# For the families on which the lean backbone has not been measured.
_ON_UNET = {"backbone": _row("unet")}
_ROWS = {name: field.json_schema_extra["presets"] for name, field in _FIELDS.items()}
_TRANSLATION = (
    _UNFITTED | _ON_UNET | {"diffusion_steps": _row(1000, 3500, 60_000, 300_000), "max_masks": _row(4, 32, 16, 16)}
)

# The rows in which a family of models differs from latent diffusion.
FAMILIES: dict[str, dict[str, dict[str, Any]]] = {
    "latent_diffusion": {},
    "inpainting": _UNFITTED | _ON_UNET | {"diffusion_steps": _row(1000, 3500, 60_000, 300_000, small_2d=10_000)},
    "translation": _TRANSLATION,
    # Its default image is one step from pure noise, so that is where it trains most.
    "contrasts": _TRANSLATION | {"diffusion_loss": _row("l1"), "diffusion_time_shift": _row(3)},
    "diffusion_autoencoder": _UNFITTED | _ON_UNET | {"latent_patch_size": _row(None)},
    "distillation": _UNFITTED,
    "few_steps": _UNFITTED | {"student_channels": _row([16], [32], [64, 32], [128, 64]), "spectral_weight": _row(30)},
    "few_labels": {
        **_ON_UNET,
        "mask_input": _row("auto"),  # Only the ControlNet's stage comes after the other scans are labelled.
        "diffusion_steps": _row(700, 3500, 60_000, 300_000, tiny_2d=800, small_2d=6500),
        "controlnet_steps": _ROWS["controlnet_steps"] | {"small_2d": 2000},
        "segmenter_steps": _row(120, 1500, 20_000, 20_000, small_2d=2000),
    },
    # A transformer's work grows with the square of its tokens, so scans are compressed more than for diffusion.
    "autoregressive": {
        **_UNFITTED,
        "autoencoder_channels": _row([1, 16, 32], [1, 32, 64], [1, 32, 64, 128, 128], [1, 64, 128, 256, 256]),
        "autoencoder_patch_size": _row(32, 32, 96, 128),
        "autoencoder_steps": _row(1500, 6000, 30_000, 200_000),
        "adversarial_weight": _row(0, 0, 0.02, 0.02),
        "latent_channels": _row(8, 8, 16, 16),
        "preview_interval": _row(600, 2000, 5000, 5000),
    },
}

# The rows in which a backbone differs from the lean one. A family's rows win over these.
BACKBONES: dict[str, dict[str, dict[str, Any]]] = {
    "lean": {},
    "unet": {
        "autoencoder_steps": _row(500, 2500, 30_000, 200_000, tiny_2d=800, small_2d=5000),
        "adversarial_start": _row(430, 1000, 5000, 10_000, tiny_2d=700, small_2d=2000),
        "mask_input": _row("controlnet"),
        "diffusion_steps": _row(700, 3500, 60_000, 300_000, tiny_2d=800, small_2d=13_000),
        "diffusion_weight_decay": _row(0),
        "diffusion_time_shift": _ROWS["diffusion_time_shift"] | {"small": 2},
        "unet_channels": _row(
            [16, 32, 32], [32, 64, 64], [64, 128, 192, 256], [64, 128, 256, 512], small_2d=[32, 48, 64, 96]
        ),
        "unet_res_blocks": _row(1, 1, 1, 2),
        "unet_attention_levels": _row(0, 0, 1, 2),
        "diffusion_learning_rate": _row(3e-3, 2e-3, 1e-3, 1e-4),
    },
}
# Any other class is sized like MONAI's U-Net, and what it accepts decides how it reads masks.
_OTHER_BACKBONE = BACKBONES["unet"] | {"mask_input": _row("auto")}


def preset_values(
    preset: str,
    family: str,
    *,
    backbone: str | None = None,
    flat: bool = False,
    large: bool = False,
    steered: bool = False,
) -> dict[str, Any]:
    """A preset's column of the table, for scans that may be ``flat`` (2D), ``large``, or ``steered`` by their fields.

    The ``backbone`` is by default the table's own.
    """
    exceptions = {"_2d_large": flat and large, "_2d": flat, "_large": large, "_steered": steered, "": True}
    columns = [preset + suffix for suffix, applies in exceptions.items() if applies]

    def entry(row: dict[str, Any]) -> Any:
        return next(row[key] for key in columns if key in row)

    backbone = backbone or entry((_ROWS | FAMILIES[family])["backbone"])
    rows = _ROWS | BACKBONES.get(backbone, _OTHER_BACKBONE) | FAMILIES[family]
    chosen = {name: entry(row) for name, row in rows.items()} | {"backbone": backbone}
    return {name: RECIPE_VALUES[name].read(value, literal=True) for name, value in chosen.items()}
