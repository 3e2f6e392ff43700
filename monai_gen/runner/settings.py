"""The type of every flat setting of the bundles. ``docs/settings.md`` says what each one does."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from monai_gen.data.modality import modality_name
from monai_gen.errors import UserError

# Each stage, in the order in which stages run, with the key of its engine.
ENGINES = {
    "autoencoder": "autoencoder_trainer",
    "distillation": "distillation_trainer",
    "encode": "latent_encoder",
    "diffusion": "diffusion_trainer",
    "controlnet": "controlnet_trainer",
    "transformer": "transformer_trainer",
    "generate": "sample_generator",
    "likelihood": "likelihood_mapper",
    "evaluate": "report",
}


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [word.strip(" '\"") for word in value.strip("[]()").split(",") if word.strip()]
    return value if isinstance(value, list | tuple | dict) else [value]


def _as_triple(value: Any) -> Any:
    value = _as_list(value)
    return list(value) * 3 if len(value) == 1 else value


def _ordered(pair: list[float]) -> list[float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower value should come first")
    return pair


def _list(item: Any, least: int = 0) -> Any:
    return Annotated[list[item], BeforeValidator(_as_list), Field(min_length=least)]


def _triple(item: Any) -> Any:
    return Annotated[list[item], BeforeValidator(_as_triple), Field(min_length=3, max_length=3)]


def _range(item: Any) -> Any:
    return Annotated[list[item], BeforeValidator(_as_list), Field(min_length=2, max_length=2), AfterValidator(_ordered)]


# The runner has already rewritten '#' in every string.
_PATH = Annotated[Path, AfterValidator(lambda path: Path(str(path).replace("::", "#")).expanduser())]
_SHARE = Annotated[float, Field(ge=0, lt=1)]
_LABELS = _list(NonNegativeInt | str)
_PATHS = "output_dir model_dir"
_OPTIONAL_PATHS = (
    "data data_root latents_dir label base_model masks mask_library scratch_dir perceptual_weights weights_dir "
    "autoencoder_file library_dir samples train_data segmenter scans lesion_mask adapter transformer_weights"
)
_TEXT = "device preset variant input_key"
_OPTIONAL_TEXT = "group_by extractor text text_column text_encoder target_key"
_NAMES_BY_TYPE: list[tuple[Any, str]] = [
    (_PATH, _PATHS),
    (_PATH | None, _OPTIONAL_PATHS),
    (str, _TEXT),
    (str | None, _OPTIONAL_TEXT),
    (
        bool,
        "accept_changes activation_checkpointing compile generate_masks mask_model library add_body keep_unmatched "
        "resblock_updown withhold_copies int8",
    ),
    (
        PositiveInt,
        "autoencoder_steps diffusion_steps controlnet_steps autoencoder_batch_size diffusion_batch_size "
        "controlnet_batch_size accumulation_steps latent_channels autoencoder_res_blocks autoencoder_norm_groups "
        "unet_res_blocks unet_norm_groups discriminator_channels discriminator_layers num_samples max_attempts "
        "num_phantoms keep_checkpoints max_bad_steps log_interval max_scans segmenter_steps code_channels "
        "code_grid num_codes "
        "distillation_steps distillation_batch_size transformer_steps transformer_batch_size transformer_width "
        "transformer_depth transformer_heads",
    ),
    (
        PositiveInt | None,
        "max_steps batch_size num_steps mask_steps max_masks max_validation_cases validation_interval preview_interval "
        "checkpoint_interval flow_base_voxels extractor_size top_k slice_thickness",
    ),
    (
        NonNegativeInt,
        "seed num_workers warmup_steps adversarial_start num_previews lora_rank blend_voxels context_voxels "
        "interpolation_steps",
    ),
    (NonNegativeInt | None, "fold encoder_freeze_step"),
    (Annotated[int, Field(ge=1, le=15)], "label_bits"),
    (
        PositiveFloat,
        "autoencoder_learning_rate diffusion_learning_rate controlnet_learning_rate discriminator_learning_rate "
        "condition_scale autoencoder_norm_eps diffusion_time_shift controlnet_time_shift "
        "distillation_learning_rate transformer_learning_rate temperature hidden_weight",
    ),
    (PositiveFloat | None, "learning_rate memory_limit_gb max_grad_norm checkpoint_seconds"),
    (
        NonNegativeFloat,
        "kl_weight spectral_weight adversarial_weight perceptual_weight roi_weight contrastive_weight lesion_shift_mm "
        "default_mask_guidance feature_matching_weight image_loss_weight image_loss_level added_noise "
        "teacher_weight latent_weight",
    ),
    (NonNegativeFloat | None, "modality_guidance mask_guidance scan_guidance text_guidance covariate_guidance"),
    (_SHARE, "val_fraction ema_decay modality_dropout mask_dropout condition_dropout latent_dropout false_alarms"),
    (_list(PositiveInt, 1), "autoencoder_channels unet_channels mask_embedding_channels student_channels"),
    (NonNegativeInt, "unet_attention_levels"),
    (_list(NonNegativeInt, 1) | None, "channels"),
    (_list(NonNegativeFloat, 1), "preview_guidance"),
    (_LABELS, "roi_labels anatomy edit_labels host_labels size_labels"),
    (_LABELS | None, "save_labels"),
    (_list(str), "body_region ignore_keys measures covariates"),
    (_list(Literal["spacing", "modality", "region"]), "conditions"),
    (_list(Literal[*ENGINES]), "stages"),
    (_list(PositiveInt, 1) | None, "student_encoder_channels"),
    (Annotated[_list(NonNegativeInt, 6), Field(max_length=6)], "extend_voxels"),
    (Literal[0, 1, 2], "slice_axis"),
    (Literal["insert", "remove", "extend"], "edit"),
    (Literal["npy", "c", "onnx"], "weight_format"),
    (dict[str, Any], "covariate_values"),
    (_triple(Annotated[int, Field(ge=16)]), "phantom_size"),
    (_triple(PositiveInt) | None, "autoencoder_patch_size latent_patch_size output_size"),
    (_triple(PositiveInt), "segmenter_patch_size"),
    (_triple(PositiveFloat) | None, "spacing"),
    (_range(float), "ct_window"),
    (_range(Annotated[float, Field(ge=0, le=100)]), "mr_percentiles"),
    (_range(PositiveFloat) | None, "lesion_scale lesion_radius_mm"),
    (Annotated[str, AfterValidator(modality_name)] | None, "modality source_modality"),
    (dict[Any, Any] | _PATH | None, "label_names"),
    (dict[str, int | str], "aliases"),
    (dict[str, float], "anatomy_sizes region_shares"),
    (Literal["auto", "fp32", "bf16", "fp16"], "precision"),
    (Literal["muon", "adamw"], "optimizer"),
    (Literal["l1", "l2"], "diffusion_loss controlnet_loss"),
    (Literal["euler", "multistep"] | None, "solver"),
    (Literal["reject", "warn", "skip"] | None, "quality_check"),
]
SETTING_TYPES = {name: kind for kind, names in _NAMES_BY_TYPE for name in names.split()}
_MUST_EXIST = {*_OPTIONAL_PATHS.split(), "label_names"} - {"scratch_dir", "weights_dir", "library_dir"}
_MAY_BE_COMPONENTS = ("group_by", "extractor", "segmenter")
_TAKEN_AS_TYPED = set(f"{_PATHS} {_OPTIONAL_PATHS} {_TEXT} {_OPTIONAL_TEXT}".split())


def read_setting(name: str, value: Any, typed: str | None = None) -> Any:
    """Convert a setting to its type. ``typed`` is the flag's own text, if it came from the command line."""
    if typed is not None and (typed == "None" or name in _TAKEN_AS_TYPED):
        value = typed
    if isinstance(value, str):
        if value.startswith(("$", "@")):
            return value
        value = None if value.lower() in ("null", "none", "") else value
    if name in _MAY_BE_COMPONENTS and (callable(value) or isinstance(value, dict)):
        return value
    adapter = TypeAdapter(SETTING_TYPES[name])
    try:
        converted = adapter.validate_python(value)
        if isinstance(value, bool) and not isinstance(converted, bool):
            raise UserError(f"{name} needs a value, not true or false.")
        if name in _MUST_EXIST and isinstance(converted, Path) and not converted.exists():
            raise UserError(f"{name} is {converted}, which does not exist.")
        return converted
    except ValidationError as error:
        if value is None and _accepts(adapter, []):
            return []
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise UserError(f"{name} is {value!r}. {reason}.") from None


def _accepts(adapter: TypeAdapter, value: Any) -> bool:
    try:
        adapter.validate_python(value)
    except ValidationError:
        return False
    return True
