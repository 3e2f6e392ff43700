"""The settings of the shipped bundles. ``docs/settings.md`` is made from these, and the configs have their defaults."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, FiniteFloat, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from monai_gen.data.io.formats import MAX_AXIS_SIZE
from monai_gen.data.modality import modality_name
from monai_gen.data.volume import MAX_SAMPLE_VOXELS
from monai_gen.generation.requests import MAX_SAMPLES
from monai_gen.runner.settings import Setting, list_of, patch_size_of, range_of, register_setting, triple_of
from monai_gen.runner.stages import known_stage

_SHARE = Annotated[float, Field(ge=0, lt=1)]
_WEIGHT, _POSITIVE = (Annotated[kind, Field(allow_inf_nan=False)] for kind in (NonNegativeFloat, PositiveFloat))
_COUNT, _FEW = PositiveInt, Annotated[int, Field(ge=1, le=100_000)]
_MM, _VOXELS = Annotated[float, Field(ge=1e-6, le=1e4)], Annotated[int, Field(ge=1, le=MAX_AXIS_SIZE)]
_WIDTHS, _LABELS, _WORDS = list_of(_COUNT, 1), list_of(NonNegativeInt | str), list_of(str)
_INDEX_OR_NAME = Annotated[NonNegativeInt | str, Field(union_mode="left_to_right")]
_MODALITY: Any = Annotated[str, AfterValidator(modality_name)] | None

_FREE, _NOTED, _TEXT = {"change": "free"}, {"change": "noted"}, {"text": True}
_LITERAL = {"text": True, "literal": True}
_INPUT = _LITERAL | {"must_exist": True}


def _not_too_large(size: list[int]) -> list[int]:
    if math.prod(size) > MAX_SAMPLE_VOXELS:
        raise ValueError("The limit is 1024^3 voxels in all")
    return size


def _not_empty(pair: list[float]) -> list[float]:
    if pair[0] == pair[1]:
        raise ValueError("The two values should differ")
    return pair


def _section(title: str) -> Callable[..., None]:
    def add(name: str, kind: Any, help: str, *traits: dict[str, Any]) -> None:
        options = {key: value for trait in traits for key, value in trait.items()}
        register_setting(Setting(name=name, type=kind, help=help, section=title, **options))

    return add


add = _section("Everywhere")
add("output_dir", Path, "Where results go", _LITERAL, _FREE)
add("seed", NonNegativeInt, "Of weights, the split, training noise and samples")
add("device", str, "`auto` is CUDA, then MPS, then the CPU", _TEXT, _NOTED)
add("precision", Literal["auto", "fp32", "bf16", "fp16"], "See [precision](planning.md#precision)", _NOTED)
add("stages", list_of(Annotated[str, AfterValidator(known_stage)]), "Which [stages](#stages) run", _FREE)
add("modality", _MODALITY, "Unset, it is the data's or the model's. See [modalities](data.md#modality-and-intensity).")
add("num_steps", _FEW | None, "Of sampling; unset, the model's")
add("solver", Literal["euler", "multistep", "tapered"] | None, "`euler`, `multistep` or `tapered`; unset, the model's")
add("device_memory_gb", PositiveFloat | None, "GPU GiB for encoding and decoding; unset, 80% of what is free", _NOTED)
add("memory_limit_gb", PositiveFloat | None, "Host GiB for the same; unset, half of what is free", _NOTED)
add("scratch_dir", Path | None, "Takes what does not fit that limit; unset, the temporary folder", _LITERAL, _FREE)
add("text_encoder", str | None, "A Hugging Face name or a folder; unset, all-MiniLM-L6-v2", _TEXT, _FREE)
add("accept_changes", bool, "Continue although data or settings have changed", _FREE)

add = _section("Data")
add("data", Path | None, "A [folder or data list](data.md); unset, phantoms", _INPUT, _FREE)
add("data_root", Path | None, "Where a list's relative paths start; unset, its folder", _INPUT, _FREE)
add("latents_dir", Path | None, "Where MAISI's latents of the listed scans are", _INPUT, _FREE)
add("channels", list_of(_INDEX_OR_NAME, 1) | None, "Which contrasts to use, by name or from 0; unset, all")
add(
    "label_names",
    dict[Any, Any] | Path | None,
    "A table of ids and names, or a [file](labels.md#label-names) with one",
    _INPUT,
)
add("label_order", _WORDS, "Names that win where [masks overlap](labels.md#overlaps), the last over all", _LITERAL)
add("drop_labels", _WORDS, "Names to read as background", _LITERAL)
add("add_body", bool, "Add a [body label](realism.md#a-body-label) from the CT, in training or in `map_masks.yaml`")
add("label_bits", Annotated[int, Field(ge=1, le=15)], "Bit planes of a new ControlNet, up to 15")
add("roi_labels", _LABELS, "Lesions, by id or name", _TEXT)
add(
    "conditions",
    list_of(Literal["spacing", "modality", "region", "position"]),
    "What a new U-Net is told; also `region`, and a patch's [`position`](realism.md#position)",
)
add("text_column", str | None, "The column with a sentence to [steer by](steering.md#text-and-covariates)", _LITERAL)
add("covariates", _WORDS, "Columns with a number or a category to steer by", _TEXT)
add("categorical", _WORDS, "Covariates whose numbers are only names, such as site ids", _LITERAL)
add("spatial_dims", Annotated[int, Field(ge=2, le=3)], "3, or [2](two_d.md) for pictures and the slices of stacks")
add(
    "target_spacing",
    Literal["median"] | list_of(_MM, 1, 3) | None,
    "The [spacing that the model works at](data.md#spacing), in mm: one value, one for each axis, or `median`",
)
add("ct_window", Annotated[range_of(FiniteFloat), AfterValidator(_not_empty)], "The HU that become 0 and 1")
add("mr_percentiles", range_of(Annotated[float, Field(ge=0, le=100)]), "The percentiles that become 0 and 1")
add("val_fraction", _SHARE, "The share that is [held out](data.md#the-split)")
add("fold", NonNegativeInt | None, "Hold out this fold instead")
add("group_by", str | None, "A column or a regular expression that tells patients", _TEXT, {"component": True})
add("num_phantoms", _FEW, "Of the built-in data")
add("phantom_size", triple_of(Annotated[int, Field(ge=16, le=512)]), "In voxels")

add = _section("Training")
add("preset", str, "`tiny`, `small`, `medium` or `maisi`: see [which preset](planning.md#which-preset)", _TEXT)
add("planned_recipe", bool, "Fit the preset [to the data](realism.md#a-planned-recipe)", _FREE)
add("base_model", Path | None, "A model folder to [fine-tune](data.md#fine-tuning)", _INPUT, _FREE)
add("max_steps", _COUNT | None, "Replaces every stage's own steps", _NOTED)
add("time_budget", _POSITIVE | None, "Minutes to [divide among the stages](planning.md#a-time-budget)", _FREE)
add("batch_size", _COUNT | None, "Replaces every stage's own batch size", _NOTED)
add("learning_rate", _POSITIVE | None, "Replaces every stage's own learning rate")
add("optimizer", Literal["muon", "adamw"], "`muon` or `adamw`")
add("warmup_steps", NonNegativeInt, "Of the learning rate")
add("accumulation_steps", _COUNT, "Batches for each step", _NOTED)
add("max_grad_norm", PositiveFloat | None, "Clips the gradient")
add("ema_decay", _SHARE, "Of the averaged weights, which are validated and stored; 0 is off")
add("max_bad_steps", _COUNT, "Non-finite steps in a row that end the run", _FREE)
add("activation_checkpointing", bool, "Less memory for more time", _NOTED)
add("compile", bool, "`torch.compile` the trained network", _NOTED)
add("num_workers", NonNegativeInt, "Loader processes", _FREE)
add("validation_interval", _COUNT | None, "Steps between validations", _FREE)
add("max_validation_cases", _COUNT | None, "Cases in a validation", _FREE)
add("keep_best", bool, "Store the [best validated weights](long_runs.md#when-to-stop), not the last", _FREE)
add("patience", _COUNT | None, "Stop a stage after this many validations in a row without a better score", _FREE)
add("preview_interval", _COUNT | None, "Steps between previews", _FREE)
add("num_previews", NonNegativeInt, "Cases in a preview", _FREE)
add("preview_guidance", list_of(_WEIGHT, 1), "Its guidance scales", _FREE)
add("log_interval", _COUNT, "Steps for each point of a curve", _FREE)
add("checkpoint_interval", _COUNT | None, "Steps between checkpoints", _FREE)
add("checkpoint_seconds", PositiveFloat | None, "Or seconds, whichever comes first", _FREE)
add("keep_checkpoints", _COUNT, "How many stay", _FREE)
add("train_handlers", Any, "[Your own](own_trainer.md#handlers), for every trainer", _FREE)
add("max_masks", _COUNT | None, "Held-out cases that a pipeline generates from", _FREE)

add = _section("Autoencoder")
add("autoencoder_patch_size", patch_size_of(_COUNT) | None, "In voxels, at most the median scan; unset, whole scans")
add("autoencoder_channels", _WIDTHS, "For each level; each after the first halves the size")
add(
    "compression", patch_size_of(_COUNT) | None, "[For each axis](realism.md#a-planned-recipe); unset, the same for all"
)
add("autoencoder_res_blocks", _COUNT, "For each level")
add("autoencoder_norm_groups", _COUNT, "Of its GroupNorm")
add("autoencoder_norm_eps", PositiveFloat, "A large one makes GroupNorm depend less on the patch that it sees")
add("maisi_autoencoder", bool, "Build a declared `AutoencoderKL` as `AutoencoderKlMaisi`, which NVIDIA's configs load")
add("latent_channels", _COUNT, "Of the latent")
add("kl_weight", _WEIGHT, "Beside an L1 weight of 1. KL is a mean over latent elements.")
add("spectral_weight", _WEIGHT, "Of the loss on the spectrum")
add("adversarial_weight", _WEIGHT, "0 trains no discriminator")
add("adversarial_start", NonNegativeInt, "The step from which the discriminator trains and counts")
add("discriminator_channels", _COUNT, "Of MONAI's `PatchDiscriminator`")
add("discriminator_layers", _COUNT, "Of the same")
add("discriminator_learning_rate", PositiveFloat, "Of its AdamW")
add(
    "perceptual_network",
    str | None,
    "A Hugging Face ResNet, for a [perceptual term](realism.md#a-perceptual-term)",
    _TEXT,
)
add("perceptual_weights", Path | None, "Or a local MedicalNet ResNet-10 file", _INPUT)
add("perceptual_weight", _WEIGHT, "Of that term")
add("feature_matching_weight", _WEIGHT, "See the [options](families.md#autoencoder-options)")
add("latent_dropout", _SHARE, "The share of latent elements that are zeroed in training")
add("encoder_freeze_step", NonNegativeInt | None, "The step from which only the decoder trains", _NOTED)
add("input_key", str, "The entry of a patch that is encoded", _TEXT)
add("target_key", str | None, "The entry that is reconstructed; unset, the input", _TEXT)
add("num_codes", _COUNT, "Of a VQ autoencoder, whose first level's `autoencoder_channels` is unused")

add = _section("Distillation")
add("student_channels", _WIDTHS, "Of the decoder, from the latent's level up; the last is repeated as needed")
add("student_encoder_channels", _WIDTHS | None, "For each of the teacher's levels; unset, the teacher's encoder")
add("teacher_weight", _WEIGHT, "Of matching the teacher's images")
add("latent_weight", _WEIGHT, "Of matching its latents")

add = _section("Few steps")
add("num_calls", Annotated[int, Field(ge=1, le=8)], "In which the [student](few_steps.md) samples: usually 2, 4 or 1")
add("num_teacher_samples", _FEW, "That the student trains on", _NOTED)
add("student_loss", Literal["l1", "l2"], "`l1` or `l2`")
add("variety_weight", _WEIGHT, "Against a student's regression to the mean; 0 is off")
add("student_patch_size", triple_of(_COUNT) | None, "In latent voxels; unset, whole samples")
add("num_decoded_samples", _FEW, "Of the teacher's samples, how many the light decoder trains on", _NOTED)
add("light_decoder_patch_size", triple_of(_COUNT) | None, "In latent voxels; unset, whole samples")
add("num_compared", Annotated[int, Field(ge=2, le=100_000)], "Samples of each side, from held-out masks", _FREE)

add = _section("Diffusion and ControlNet")
add(
    "latent_patch_size", patch_size_of(_COUNT) | None, "In latent voxels, at most the median scan; unset, whole volumes"
)
add("small_patch_size", patch_size_of(_COUNT) | None, "Of [cheaper samples](realism.md#small-patches) among those")
add("small_patch_share", _SHARE, "The share of samples that have that size")
add("unet_channels", _WIDTHS, "For each level of the U-Net and the ControlNet")
add("unet_res_blocks", _COUNT, "For each level")
add("unet_norm_groups", _COUNT, "Of their GroupNorm")
add("resblock_updown", bool, "Change levels in residual blocks")
add("unet_attention_levels", NonNegativeInt, "How many of the deepest levels have attention, as the middle always has")
add("condition_scale", _POSITIVE, "Multiplies spacing and regions; MAISI's is 100")
add("diffusion_loss", Literal["l1", "l2"], "`l1` or `l2`")
add("controlnet_loss", Literal["l1", "l2"], "`l1` or `l2`")
add("diffusion_time_shift", PositiveFloat, "Above 1 trains the U-Net more at high noise")
add("controlnet_time_shift", PositiveFloat, "The same for the ControlNet")
add("flow_base_voxels", _COUNT | None, "Times shift towards noise by the cube root of the latent's voxels over this")
add("flow_sample_method", Literal["logit-normal", "uniform"], "How [noise levels](realism.md#noise-levels) are drawn")
add("early_share", _SHARE, "Store the U-Net after this share of its steps too, to [guide](realism.md#autoguidance)")
add("default_early_guidance", _WEIGHT, "Stored with it, for generation")
add("default_num_steps", _FEW | None, "Stored with a new U-Net, for generation; unset, the model's, at first 15")
add("modality_dropout", _SHARE, "The share of samples without their modality, which guidance needs")
add("mask_dropout", _SHARE, "The same for the mask")
add("condition_dropout", _SHARE, "The same for a given scan, the text and each covariate")
add("augmented_copies", Annotated[int, Field(ge=0, le=256)], "[Copies](realism.md#augmentation) of each training scan")
add("augmented_share", _SHARE, "The share of samples that are such a copy")
add("body_dropout", _SHARE, "The share of masks without the label that `add_body` makes")
add("unet_conditioners", Any, "[Your own](own_conditioner.md), for the U-Net")
add("control_conditioners", Any, "Your own, for the ControlNet alone")
add("mask_embedding_channels", _WIDTHS, "For each level of the mask's embedding; the last ones needed are used")
add("roi_weight", _WEIGHT, "Of the loss over `roi_labels`, where a network reads the mask")
add("label_weight", _WEIGHT, "Of the ControlNet's loss over all labels, if there are no `roi_labels`")
add("contrastive_weight", _WEIGHT, "Of MAISI v2's region-contrastive term; MAISI uses 0.01")
add("default_mask_guidance", _WEIGHT, "Stored with a new ControlNet, for generation")
add("lora_rank", NonNegativeInt, "Above 0, [adapts](steering.md#lora) `base_model`'s U-Net")
add("image_loss_weight", _WEIGHT, "Of the [loss on images](steering.md#a-loss-on-images)")
add("image_loss_level", _WEIGHT, "The noise level up to which it counts")
add("hidden_weight", PositiveFloat, "Inpainting: of the loss over the hidden region")
add("region_shares", dict[str, float], "Inpainting: how often each kind of region is hidden")
add("source_modality", _MODALITY, "Translation: decides how `source_image` is scaled")
add("slice_thickness", _COUNT | None, "Restoration: slices that are averaged into one")
add("slice_axis", Literal[0, 1, 2], "Their RAS axis")
add("added_noise", _WEIGHT, "Restoration: a standard deviation on the 0-1 scale")
add("size_labels", _LABELS, "A mask model's labels whose sizes can be asked for; unset, all", _TEXT)
add("code_channels", _COUNT, "Of a diffusion autoencoder's code")
add("code_grid", _COUNT, "Its size along each axis")

add = _section("Transformer")
add("transformer_width", _COUNT, "Of MONAI's `DecoderOnlyTransformer`")
add("transformer_depth", _COUNT, "Its layers")
add("transformer_heads", _COUNT, "Its attention heads")
add("transformer_weights", Path | None, "A state dictionary to start from", _INPUT, _FREE)

add = _section("Generation")
add("model_dir", Path, "The model folder", _LITERAL, _FREE)
add("masks", Path | None, "A label file, a folder or a [data list](generation.md#where-masks-come-from)", _INPUT, _FREE)
add(
    "mask_split",
    Literal["held_out", "training", "all"] | None,
    "[Whose masks](generation.md#training-or-held-out-masks) to use",
    _FREE,
)
add("output_format", Literal["nifti", "dicom"], "`dicom` adds [a series and a SEG](formats.md#writing-dicom)")
add(
    "outline_from_scans",
    bool,
    "Take the [body's outline](realism.md#a-body-label) from each mask's CT, if the model can",
)
add("mask_library", Path | None, "Masks to choose from", _INPUT, _FREE)
add("generate_masks", bool, "Draw masks from the model's mask model")
add(
    "num_samples",
    Annotated[int, Field(ge=1, le=MAX_SAMPLES)],
    "For each of `masks` or `scans`, or else in all; up to a million in all",
    _FREE,
)
add("body_region", _WORDS, "`head`, `chest`, `abdomen` or `lower`. Without masks, `ddpm-ct` takes `abdomen`.")
add("anatomy", _LABELS, "Labels that a mask must show, by id or name", _TEXT)
add("anatomy_sizes", dict[str, float], "For the mask model, from 0 to 1", _TEXT)
add("demographics", dict[str, Any], "For MAISI's version 2 mask model: `age`, `sex`, `weight` or `bmi`", _LITERAL)
add("mask_model_guidance", NonNegativeFloat | None, "Of that [mask model](maisi.md#the-mask-models); unset, 2")
add("augment_masks", bool | None, "Vary each library mask a little; unset, only for MAISI's published ControlNets")
add("mask_steps", _FEW | None, "Of the mask model's sampling; unset, its own")
add(
    "output_size",
    Annotated[triple_of(_VOXELS), AfterValidator(_not_too_large)] | None,
    "Voxels in RAS order, up to 1024³ in all; unset, the model's",
)
add("spacing", triple_of(_MM) | None, "In mm, up to 10,000; unset, the model's")
add("lesion_scale", range_of(Annotated[float, Field(gt=0, le=10)]) | None, "Resize each lesion within this range")
add("lesion_shift_mm", _WEIGHT, "Move each lesion up to this far")
for _name in ("modality", "mask", "scan", "text", "covariate", "early"):
    add(f"{_name}_guidance", _WEIGHT | None, "A [guidance](generation.md#guidance) scale; unset, the model's")
add(
    "reuse",
    Literal["controlnet", "deep"] | None,
    "What some steps [extrapolate from earlier ones](few_steps.md#faster-with-no-training); unset, nothing",
)
add("reuse_interval", _COUNT, "Every so many steps are computed whole")
add("check_reuse", bool, "Measure its error on the first sample, which takes two more", _FREE)
add("quality_check", Literal["reject", "warn", "skip"] | None, "Unset, it rejects if the model has intensity limits")
add("max_attempts", _COUNT, "Draws of noise before a sample is rejected", _FREE)
add("save_labels", _LABELS | None, "Labels to keep in the saved masks; unset, all", _TEXT)
add("withhold_copies", bool, "[Save no sample](evaluation.md#withholding-copies) that the report would flag")
add("text", str | None, "A sentence; unset, each case's own", _LITERAL)
add("covariate_values", dict[str, Any], "Columns and their values; unset, each case's own", _LITERAL)
add("temperature", _POSITIVE, "For a token model")
add("top_k", _COUNT | None, "For a token model: draw among this many codes")
add("scans", Path | None, "Real scans to start from", _INPUT, _FREE)
add("label", Path | None, "A single scan's label map", _INPUT)
add("edit", Literal["insert", "remove", "extend"], "[What to do](steering.md#inpainting) with each scan")
add("edit_labels", _LABELS, "To which labels; unset, the model's lesions", _TEXT)
add("lesion_mask", Path | None, "The lesion to insert; unset, a random one", _INPUT)
add("host_labels", _LABELS, "Where a random lesion may lie; unset, any tissue", _TEXT)
add("lesion_radius_mm", range_of(_MM) | None, "Its range of radii; unset, 3 to 5 voxels")
add(
    "extend_voxels",
    list_of(Annotated[int, Field(ge=0, le=1024)], 6, 6),
    "Left, right, posterior, anterior, inferior, superior",
)
add("blend_voxels", NonNegativeInt, "The margin around the region that may change")
add("context_voxels", NonNegativeInt, "What the model sees around that")
add("interpolation_steps", NonNegativeInt, "For a diffusion autoencoder: from each scan to the next")
add("generate_handlers", Any, "Your own", _FREE)

add = _section("The report")
add("samples", Path | None, "A folder or data list; unset, `samples` beside the model", _INPUT, _FREE)
add("train_data", Path | None, "The training scans, where `data` has the held-out ones", _INPUT, _FREE)
add("measures", _WORDS, "[Which](evaluation.md) to run", _FREE)
add("max_scans", _COUNT, "Of each set. The search for copies and the segmenters' training take all.", _FREE)
add("false_alarms", _SHARE, "The share of held-out scans that the threshold for copies may flag")
add("extractor", str | None, "The network for slices", _TEXT, _FREE, {"component": True})
add("extractor_size", _COUNT | None, "Of its slices; unset, 224, or 112 for small scans", _FREE)
add("segmenter", Path | None, "Your own; unset, one is trained on the real scans", _INPUT, _FREE, {"component": True})
add("segmenter_steps", _COUNT, "Of each segmenter's training", _FREE)
add("segmenter_patch_size", triple_of(_COUNT), "Of its patches", _FREE)
add("evaluate_handlers", Any, "Your own", _FREE)

add = _section("Planning")
add(
    "gpu_memory_gb",
    PositiveFloat | None,
    "[Count](planning.md#a-gpu-that-is-not-here) the memory for a GPU of this size",
)
add("gpu_precision", Literal["fp32", "bf16", "fp16"], "That GPU's precision")

add = _section("nnU-Net")
add("num_folds", Annotated[int, Field(ge=2)] | None, "Of [the export](nnunet.md); unset, the data's `fold` column or 5")
add("trust_untraced", bool, "Train on samples [whose source](nnunet.md#folds) is not in the data")
add("clear_background", bool | None, "Set samples to zero outside their tissue; unset, if the real scans are")

add = _section("Sharing and exchange")
add("bundle_dir", Path, "The [bundle](sharing.md) to write. Its last part is the bundle's name.", _LITERAL)
add("report_file", Path | None, "A `report.json` for the model card; unset, the one beside the model", _INPUT)
add("licence", str | None, "The weights' licence, such as `cc-by-4.0`; unset, the base model's", _LITERAL)
add("licence_file", Path | None, "Its full text", _INPUT)
add("authors", str | None, "For the card and the metadata", _LITERAL)
add("data_source", str | None, "Where the training scans are from, and whom to credit", _LITERAL)
add("weights_dir", Path | None, "Exported weights, or MAISI's files; unset, those are downloaded", _LITERAL)
add("weight_format", Literal["npy", "c", "onnx"], "See the [formats](exchange.md)")
add("int8", bool, "A quarter of the storage")
add("adapter", Path | None, "For `merge_adapter.yaml`: the file that a LoRA run wrote", _INPUT)

add = _section("The `maisi` bundle")
add("variant", str, "Which [published model](maisi.md)", _TEXT)
add("autoencoder_file", Path | None, "If the autoencoder is not under `weights_dir`", _INPUT)
add("mask_model", bool, "Also import the mask networks")
add("mask_model_version", Annotated[int, Field(ge=1, le=2)] | None, "[Which](maisi.md#the-mask-models) of them")
add("revision", str | None, "Of the variant's hub repository; unset, the pinned one", _LITERAL)
add("library", bool, "Also import the mask library")
add("library_dir", Path | None, "Where it is unpacked; unset, `MODEL_DIR_masks`", _LITERAL)
add("ignore_keys", _WORDS, "Surplus tensors to leave out; `*` matches anything")
add("aliases", dict[str, int | str], "For `map_masks.yaml`: your names, each with the model's name or id", _TEXT)
add("keep_unmatched", bool, "Give other names free ids, rather than dropping them")
