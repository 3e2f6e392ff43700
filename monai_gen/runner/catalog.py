"""The settings of the shipped bundles. The configs' settings blocks and ``docs/settings.md`` are made from these."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, FiniteFloat, NonNegativeInt, PositiveInt

from monai_gen.errors import suggestion
from monai_gen.runner.recipe import PRESETS, Conditions, MaskInput, Positive, Share, Weight
from monai_gen.runner.settings import Setting, list_of, range_of, register_setting, size_of
from monai_gen.utils.limits import MAX_AXIS_SIZE, MAX_SAMPLE_VOXELS, MAX_SAMPLES
from monai_gen.utils.modalities import modality_name


def _preset(name: str) -> str:
    if name not in (known := ("auto", *PRESETS)):
        raise ValueError(f"Use one of: {', '.join(known)}.{suggestion(name, known)}")
    return name


def _not_too_large(size: list[int]) -> list[int]:
    if math.prod(size) > MAX_SAMPLE_VOXELS:
        raise ValueError("The limit is 1024^3 voxels in all")
    return size


def _not_empty(pair: list[float]) -> list[float]:
    if pair[0] == pair[1]:
        raise ValueError("The two values should differ")
    return pair


_COUNT, _FEW = PositiveInt, Annotated[int, Field(ge=1, le=100_000)]
_MM = Annotated[float, Field(ge=1e-6, le=1e4)]
_LABELS, _WORDS = list_of(NonNegativeInt | str), list_of(str)
_CHANNELS = list_of(Annotated[NonNegativeInt | str, Field(union_mode="left_to_right")], 1)
_MODALITY: Any = Annotated[str, AfterValidator(modality_name)]
_SPACING = Literal["median"] | list_of(_MM, 1, 3)
_WINDOW: Any = Annotated[range_of(FiniteFloat), AfterValidator(_not_empty)]
_PERCENTILES = range_of(Annotated[float, Field(ge=0, le=100)])
_SIZE: Any = Annotated[size_of(Annotated[int, Field(ge=1, le=MAX_AXIS_SIZE)]), AfterValidator(_not_too_large)]
_MARGINS = list_of(Annotated[int, Field(ge=0, le=1024)], 6, 6)
_VALUES = dict[str, Any] | list[dict[str, Any]] | Path
_EDITS = Literal["insert", "remove", "extend", "counterfactual"]
_SCALES = range_of(Annotated[float, Field(gt=0, le=10)])
_LESIONS, _TEXTURES = range_of(Annotated[int, Field(ge=1, le=200)]), range_of(Annotated[float, Field(ge=0, le=10)])

_FREE, _NOTED, _TEXT, _COMPONENT = {"change": "free"}, {"change": "noted"}, {"text": True}, {"component": True}
_INPUT = {"text": True, "must_exist": True}


def _section(title: str) -> Callable[..., None]:
    def add(name: str, kind: Any, default: Any, help: str, *traits: dict[str, Any]) -> None:
        """A setting whose default is null can be set to null."""
        options = {key: value for trait in traits for key, value in trait.items()}
        kind = kind | None if default is None else kind
        register_setting(Setting(name=name, type=kind, default=default, help=help, section=title, **options))

    return add


def _between(least: int, most: int) -> Any:
    return Annotated[int, Field(ge=least, le=most)]


add = _section("The run")
add("output_dir", Path, "output", "The folder that the results go to.", _TEXT, _FREE)
add("stages", _WORDS, [], "The stages to run.", _FREE)
add("seed", NonNegativeInt, 0, "The seed of the weights, the split, training noise and samples.")
add("accept_changes", bool, False, "Continue a run although its data or settings have changed.", _FREE)
add("device", str, "auto", "The device, such as cuda:1; auto takes CUDA, then MPS, then the CPU.", _TEXT, _NOTED)
add("precision", Literal["auto", "fp32", "bf16", "fp16"], "auto", "The precision: auto, fp32, bf16 or fp16.", _NOTED)
add("device_memory_gb", Positive, None, "GPU memory for batches and decoding; null is 80% of what is free.", _NOTED)
add("memory_limit_gb", Positive, None, "Host memory for encoding and decoding; null is half of what is free.", _NOTED)
add("scratch_dir", Path, None, "A folder for what does not fit memory; null is the temporary one.", _TEXT, _FREE)
add("gpu_memory_gb", Positive, None, "Count the memory for a GPU of this size, in place of timing this machine.")
add("gpu_precision", Literal["fp32", "bf16", "fp16"], "bf16", "The precision of the GPU whose memory is counted.")
add("compile", bool, False, "Use torch.compile: in training, or in generate.yaml for sampling.", _NOTED)

add = _section("Data")
add("data", Path, None, "A folder of scans or a data list; null is the built-in phantoms.", _INPUT, _FREE)
add("data_root", Path, None, "The folder where a list's relative paths start; null is the list's own.", _INPUT, _FREE)
add("image_pattern", str, None, "Where the scans lie under data, such as {patient}/{contrast}.nii.gz.", _TEXT, _FREE)
add("label_pattern", str, None, "Where the labels lie under data, such as {patient}/masks/{label}.nrrd.", _TEXT, _FREE)
add("latents_dir", Path, None, "The folder with MAISI's latents of the listed scans.", _INPUT, _FREE)
add("modality", _MODALITY, None, "The modality, such as ct or mri_t1; null is the data's or the model's.")
add("channels", _CHANNELS, None, "The contrasts to use, by name or counted from 0; null is all.", _TEXT)
add("spatial_dims", _between(2, 3), 3, "3 for volumes, or 2 for pictures and the slices of stacks.")
add("target_spacing", _SPACING, None, "The spacing in mm to resample to, or median; null resamples nothing.")
add("ct_window", _WINDOW, None, "The HU that become 0 and 1; null is the base model's, or -1000,1000.")
add("mr_percentiles", _PERCENTILES, None, "The percentiles that become 0 and 1; null is the base model's, or 0,99.5.")
add("val_fraction", Share, 0.15, "The share of patients that is held out of training.")
add("fold", NonNegativeInt, None, "Hold out the cases with this number in their fold column.")
add("group_by", str, None, "A column, or a regular expression on names, that tells patients apart.", _TEXT, _COMPONENT)
add("num_phantoms", _FEW, 40, "Number of built-in phantoms, which are used when there is no data.")
add("phantom_size", size_of(_between(16, 512)), [48, 48, 32], "Size of the built-in phantoms in voxels.")

add = _section("Labels and columns")
add("label_names", dict[Any, Any] | Path, None, "A table of label ids and names, or a file with one.", _INPUT)
add("aliases", dict[str, int | str], {}, "Names that are read as another label, such as {GTV_1: GTV}.", _TEXT, _FREE)
add("label_order", _WORDS, [], "Labels that win where masks overlap, the last over all others.", _TEXT)
add("drop_labels", _WORDS, [], "Names of labels to read as background.", _TEXT)
add("roi_labels", _LABELS, [], "The labels that are lesions, by id or name. They weigh more in training.", _TEXT)
add("label_bits", _between(1, 15), 8, "Number of bits of a label's id, so that 8 allows ids up to 255.")
add("text_column", str, None, "The column of the data list with a sentence to steer by.", _TEXT)
add("text_encoder", str, None, "The Hugging Face model that reads sentences; null is all-MiniLM-L6-v2.", _TEXT, _FREE)
add("covariates", _WORDS, [], "Columns with a number or a category to steer by.", _TEXT)
add("categorical", _WORDS, [], "Covariates whose numbers are only names, such as site ids.", _TEXT)

add = _section("Training")
_PRESET = "The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without."
add("preset", Annotated[str, AfterValidator(_preset)], "auto", _PRESET)
add("base_model", Path, None, "A model folder to start from.", _INPUT, _FREE)
_LATENT_SPACE = "learned, voxels, or a pretrained autoencoder's name or folder; null is the model's own, or learned."
add("latent_space", str | Path, None, f"What diffusion works on: {_LATENT_SPACE}", _TEXT, _FREE, _COMPONENT)
add("backbone", str, "auto", "The denoiser: lean, unet, dit, or a registered class; auto is the recipe's.", _TEXT)
_PRETRAINED = "A diffusers DiT's name or folder, from which the backbone dit starts."
add("pretrained_backbone", str | Path, None, _PRETRAINED, _TEXT, _COMPONENT)
add("mask_input", MaskInput, "auto", "How masks are read: concat, controlnet or unused; auto is the recipe's.")
add("time_budget", Positive, None, "Minutes for the whole run, which then decide its size and steps.", _FREE)
add("max_steps", _COUNT, None, "Number of steps of every stage; null is the recipe's.", _NOTED)
add("batch_size", _COUNT, None, "Batch size of every stage, on each rank; null is the recipe's.", _NOTED)
add("learning_rate", Positive, None, "Peak learning rate of every stage; null is the recipe's.")
add("accumulation_steps", _COUNT, 1, "Number of batches in each optimiser step.", _NOTED)
add("activation_checkpointing", bool, False, "Train in less memory and more time.", _NOTED)
add("keep_best", bool, False, "Store the weights that validated best, not the last.", _FREE)
add("patience", _COUNT, None, "Stop a stage after this many validations without a better score.", _FREE)
add("num_previews", NonNegativeInt, 2, "Number of cases in each preview picture.", _FREE)
add("conditions", Conditions, None, "What a new U-Net is told, of spacing, modality, region, position and bearings.")
add("lora_rank", NonNegativeInt, 0, "Above 0, adapt a trained denoiser with LoRA of this rank.")
add("contrastive_weight", Weight, 0, "Weight of MAISI's region-contrastive term, for which MAISI uses 0.01.")
add("perceptual_network", str, None, "A Hugging Face ResNet, which gives the autoencoder a perceptual term.", _TEXT)
add("encoder_freeze_step", NonNegativeInt, None, "The step from which only the autoencoder's decoder trains.", _NOTED)
add("input_key", str, "image", "The entry of a patch that the autoencoder encodes.", _TEXT)
add("target_key", str, None, "The entry of a patch that the autoencoder reconstructs; null is its input.", _TEXT)

add = _section("Other kinds of model")
add("num_calls", _between(1, 8), 2, "Number of network calls in which the student samples.")
add("size_labels", _LABELS, [], "The labels whose sizes a mask model can be asked for; empty is all.", _TEXT)
add("source_contrasts", _CHANNELS, None, "The contrasts that translation reads; null is all that it can.", _TEXT)
add("target_contrasts", _CHANNELS, None, "The contrasts that translation writes; null is all that it can.", _TEXT)
add("source_modality", _MODALITY, "mri", "The modality of the source columns whose names do not tell it.")
add("slice_thickness", _COUNT, None, "Learn to restore scans in which this many slices are averaged into one.")
add("added_noise", Weight, 0, "Learn to remove noise of this deviation, on the scale from 0 to 1.")
add("max_labelled", _COUNT, None, "Let only this many training cases keep their labels.")
add("rounds", _COUNT, 1, "Number of times to label, generate and train a segmenter.", _FREE)
add("teacher_dir", Path, None, "An earlier run whose segmenter labels the scans and trains further.", _INPUT, _FREE)
add("self_training", bool, True, "Let the segmenter also learn from the unlabelled scans.")
add("use_pairs", bool, False, "Store the segmenter that trained on synthetic pairs, not the one without.")
add("mask_swelling", Annotated[float, Field(ge=1)], 4, "The largest factor by which a label's volume is varied.")
add("largest_piece", bool, True, "Keep only the largest piece of a label that is one piece in all labelled scans.")

add = _section("Generation")
add("model_dir", Path, "output/model", "The model folder.", _TEXT, _FREE)
add("masks", Path, None, "The masks to generate from: a label file, a folder or a data list.", _INPUT, _FREE)
add("mask_split", Literal["held_out", "training", "all"], None, "Whose masks to use: held_out, training or all.", _FREE)
add("mask_library", Path, None, "A folder or list of masks to choose from by anatomy and region.", _INPUT, _FREE)
add("generate_masks", bool, False, "Draw new masks from the model's mask model.")
add("num_samples", _between(1, MAX_SAMPLES), 1, "Number of samples for each mask or scan, or else in all.", _FREE)
_FORMAT = "With dicom, each sample is also a series and a SEG. A cohort can also be nnunet."
add("output_format", Literal["nifti", "dicom", "nnunet"], "nifti", _FORMAT)
add("output_size", _SIZE, None, "The size in voxels, in RAS order, where no mask file gives it.")
add("spacing", size_of(_MM), None, "The spacing in mm, where no mask file gives it.")
add("num_steps", _FEW, None, "Number of sampling steps; null is the model's.")
add("solver", Literal["euler", "multistep", "tapered"], None, "The solver: euler, multistep or tapered.")
add("mask_guidance", Weight, None, "How strongly a sample follows its mask; null is the model's, and 1 is off.")
add("early_guidance", Weight, None, "How strongly sampling steers away from the early U-Net.")
add("modality_guidance", Weight, None, "How strongly a sample follows its modality.")
add("text", str, None, "A sentence to steer by; null is each case's own.", _TEXT)
add("text_guidance", Weight, None, "How strongly a sample follows its sentence.")
add("covariate_values", _VALUES, {}, "Values to steer by, such as {age: [40, 60]}, or a table of wanted rows.", _INPUT)
add("covariate_guidance", Weight, None, "How strongly a sample follows its covariates.")
add("body_region", _WORDS, [], "The regions that a mask must cover, of head, chest, abdomen and lower.")
add("anatomy", _LABELS, [], "The labels that a mask must show, by id or name.", _TEXT)
add("anatomy_sizes", dict[str, float], {}, "Organ sizes from 0 to 1 for the mask model, such as {liver: 0.6}.", _TEXT)
add("demographics", dict[str, Any], {}, "Age, sex, weight or bmi for MAISI's version 2 mask model.", _TEXT)
add("lesion_scale", _SCALES, None, "Resize each lesion of a mask within this range, such as 0.8,1.25.")
add("lesion_shift_mm", Weight, 0, "Move each lesion of a mask by up to this distance.")
add("outline_from_scans", bool, False, "Give each sample the skin of the real CT that its mask belongs to.", _FREE)
add("save_labels", _LABELS, None, "The labels to keep in the saved masks; null is all.", _TEXT)
add("quality_check", Literal["reject", "warn", "skip"], None, "What to do with implausible HU: reject, warn or skip.")
add("max_attempts", _COUNT, 3, "Number of draws of noise before a sample is rejected.", _FREE)
add("withhold_copies", bool, True, "Write no sample that is a copy of a training scan.", _FREE)
add("temperature", Positive, 1, "Below 1, a token model's samples are more typical and less varied.")
add("top_k", _COUNT, None, "Let a token model draw only among this many likeliest codes.")

add = _section("Editing real scans")
add("scans", Path, None, "The real scans to start from: a file, a folder or a data list.", _INPUT, _FREE)
add("label", Path, None, "The label map of a single scan.", _INPUT)
add("edit", _EDITS, "insert", "What to do with a scan: insert, remove, extend or counterfactual.")
add("edit_labels", _LABELS, [], "The labels to insert or remove; empty is the model's lesions.", _TEXT)
add("lesion_mask", Path, None, "A mask of the lesion to insert; null is a random one.", _INPUT)
add("host_labels", _LABELS, [], "The labels in which a new lesion may lie; empty is where real ones do.", _TEXT)
add("lesion_radius_mm", range_of(_MM), None, "The range of a new lesion's radius; null follows the real ones.")
add("lesion_count", _LESIONS, None, "The range of the number of new lesions in a scan; null follows the real ones.")
add("lesion_contrast", _SCALES, None, "The range of a new lesion's contrast, where 1 is the real lesions' mean.")
add("lesion_texture", _TEXTURES, None, "The range of the strength of its texture, where 1 is the real lesions' mean.")
add("extend_voxels", _MARGINS, [0, 0, 0, 0, 0, 8], "Voxels to add left, right, behind, in front, below and above.")
add("scan_values", dict[str, Any], {}, "A counterfactual scan's own covariates and text; empty is its row's.", _INPUT)
add("keep_mask", bool, False, "Let a counterfactual follow its scan's label map, and save that map with it.")
add("interpolation_steps", NonNegativeInt, 0, "Number of images that a diffusion autoencoder puts between two scans.")

add = _section("The report")
add("samples", Path, None, "The samples, as a folder or data list; null is those beside the model.", _INPUT, _FREE)
add("train_data", Path, None, "The training scans, if data has only the held-out ones.", _INPUT, _FREE)
add("measures", _WORDS, [], "The measures that the report has.", _FREE)
add("extractor", str, None, "The Hugging Face image model behind the feature distances.", _TEXT, _FREE, _COMPONENT)
add("segmenter", Path, None, "Your own segmenter for the report; null trains one.", _INPUT, _FREE, _COMPONENT)
add("segmenter_steps", _COUNT, 1000, "Number of optimiser steps of each segmenter.", _NOTED)
add("report_cache", Path, None, "Where reports share features and segmenters; null is OUTPUT_DIR/cache.", _TEXT, _FREE)

add = _section("Exports")
add("num_folds", _between(2, 1000), None, "Number of nnU-Net folds; null is the data's fold column, or 5.")
add("trust_untraced", bool, False, "Let nnU-Net train on samples whose source is not in the data.")
add("generator_saw_other_patients", bool, False, "Your word that the generator saw none of these patients.")
add("public_base_model", bool, False, "Your word that base_model's scans outside data are public.", _FREE)
add("bundle_dir", Path, "bundle", "The bundle to write. The last part of the path is its name.", _TEXT)
add("report_file", Path, None, "A report.json for the model card; null is the one beside the model.", _INPUT)
add("licence", str, None, "The weights' licence, such as cc-by-4.0; null is the base model's.", _TEXT)
add("licence_file", Path, None, "A file with the full text of the weights' licence.", _INPUT)
add("authors", str, None, "The authors to name in the model card.", _TEXT)
add("data_source", str, None, "Where the training scans are from, and whom to credit.", _TEXT)
add("weights_dir", Path, None, "The folder of exported weights, or of MAISI's files.", _TEXT)
add("weight_format", Literal["npy", "c", "onnx"], "npy", "The format of exported weights: npy, c or onnx.")
add("int8", bool, False, "Export npy or c weights in 8 bits, for a quarter of the storage.")
add("adapter", Path, None, "The adapter.safetensors that a LoRA run wrote.", _INPUT)

add = _section("MAISI")
add("variant", str, "rflow-ct", "The published model: rflow-ct, ddpm-ct, rflow-mr or rflow-mr-brain.", _TEXT)
add("revision", str, None, "The revision of the variant's Hugging Face repository; null is the pinned one.", _TEXT)
add("mask_model", bool, False, "Also import MAISI's networks that generate masks.")
add("library", bool, False, "Also import MAISI's library of masks.")
add("keep_unmatched", bool, False, "Give labels that the model does not know free ids, and do not drop them.")

add = _section("Your own additions")
add("train_handlers", Any, [], "Your own handlers for every trainer.", _FREE)
add("generate_handlers", Any, [], "Your own handlers for generation.", _FREE)
add("unet_conditioners", Any, [], "Your own conditioners for the U-Net.")
add("control_conditioners", Any, [], "Your own conditioners that only the ControlNet reads.")
