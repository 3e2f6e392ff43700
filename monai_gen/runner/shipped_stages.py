"""The stages of the shipped bundles. Nothing here imports PyTorch until a stage is checked."""

from typing import TYPE_CHECKING, Any

from monai_gen.errors import UserError, suggestion
from monai_gen.runner.stages import Stage, register_stage

if TYPE_CHECKING:
    from monai.bundle import ConfigParser


def _why_no_controlnet(parser: "ConfigParser") -> str | None:
    if parser.get("controlnet_patches::labelled") and not parser.get_parsed_content("dataset").labelled:
        return "The data has no labels"
    if "mask_input" in parser and parser.get_parsed_content("recipe").mask_input == "unused":
        return "mask_input is unused"
    roles = [item.build().role for item in parser.get_parsed_content("model").manifest.conditioners]
    reason = next((f"The denoiser itself reads a {role}" for role in roles if role in ("mask", "scan", "code")), None)
    if reason and parser.get("control_conditioners"):
        raise UserError(f"{reason}, so no ControlNet reads control_conditioners. Use unet_conditioners.")
    return reason


def _check_measures(parser: "ConfigParser") -> None:
    if isinstance(known := parser.get("all_measures"), dict) and parser.get("report::chosen") == "@measures":
        for name in (name for name in parser.get_parsed_content("measures") if name not in known):
            raise UserError(f"measures has '{name}'.{suggestion(name, known)} Use any of: {', '.join(known)}.")


def _check_validation(parser: "ConfigParser") -> None:
    wanted = any(parser.get_parsed_content(key) for key in ("keep_best", "patience") if key in parser)
    if wanted and not parser.get_parsed_content("dataset").validation:
        raise UserError("keep_best and patience need held-out cases, and there are none. Raise val_fraction.")


def _check_scans(parser: "ConfigParser") -> None:
    _check_validation(parser)
    if latents := [case.latent for case in parser.get_parsed_content("dataset").cases if not case.images]:
        raise UserError(f"{latents[0]} is a latent, and an autoencoder trains on scans. Leave that stage out.")
    if (network := parser.get("perceptual_network")) and network == parser.get("extractor"):
        raise UserError(
            f"perceptual_network and extractor are both {network}, which would flatter the report. Change one."
        )


def _check_denoising(parser: "ConfigParser") -> None:
    _check_validation(parser)
    if (model := parser.get_parsed_content("model")).base_manifest.is_student:
        from monai_gen.diffusion.student import NOT_TRAINABLE

        raise UserError(f"base_model, {model.base.path}, {NOT_TRAINABLE}")
    if parser.get("lora_rank") and parser.get_parsed_content("recipe").early_share:
        raise UserError("An adapter cannot hold an early U-Net. Unset early_share or lora_rank.")


def _check_generation(parser: "ConfigParser") -> None:
    if parser.get("output_format") == "nnunet" and "cohort_folder" not in parser:
        raise UserError("Only cohort.yaml has the output_format nnunet. Write nifti, and then run to_nnunet.yaml.")
    wanted = [key for key in ("generate_masks", "anatomy_sizes", "demographics") if parser.get(key)]
    if not wanted or not hasattr(model := parser.get_parsed_content("model"), "base_manifest"):
        return
    will_train = "mask_model" in parser.get_parsed_content("stages") and not _why_no_masks(parser)
    if not (will_train or model.base_manifest.mask_model or model.manifest.mask_model):
        fix = "Add mask_model to stages" if "mask_model_trainer" in parser else "Run mask_model.yaml and generate.yaml"
        raise UserError(f"{wanted[0]} needs a mask model. {fix} with labelled data, or unset it.")


def _why_no_masks(parser: "ConfigParser") -> str | None:
    return None if any(parser.get_parsed_content("dataset").labels) else "The data has no labels"


def _check_size_labels(parser: "ConfigParser") -> None:
    from monai_gen.data.training.label_data import chosen_size_labels

    if not _why_no_masks(parser):
        chosen_size_labels(*map(parser.get_parsed_content, ("dataset", "size_labels")))
        _check_validation(parser)


def _check_labels(parser: "ConfigParser") -> None:
    if not any(parser.get_parsed_content("dataset").labels):
        raise UserError(
            "No training case has a label. Label at least one scan, and give it a `label` in the data list."
        )
    _check_denoising(parser)


def _check_teaching(parser: "ConfigParser") -> None:
    from monai_gen.runner.teaching import check_teaching

    check_teaching(parser)


def _check_cohort(parser: "ConfigParser") -> None:
    parser.get_parsed_content("cohort_requirements")(parser)


def _why_no_lesions(parser: "ConfigParser") -> str | None:
    model = parser.get_parsed_content("model")
    is_begun = any(model.path.parent.glob("checkpoints/diffusion/*.pt"))
    if is_begun and model.manifest.lesions is None and "diffusion" in parser.get_parsed_content("stages"):
        return "This run began without learning lesions (--stages lesions adds them)"
    return None if parser.get_parsed_content("lesion_profile") else "No training scan has a lesion in healthy tissue"


def _why_no_teacher(parser: "ConfigParser") -> str | None:
    return parser.get_parsed_content("teacher_dir") and "teacher_dir gives the teacher"


def _why_no_guesses(parser: "ConfigParser") -> str | None:
    return None if parser.get_parsed_content("unlabelled_cases") else "Every training case has a label"


def _why_no_rival(parser: "ConfigParser") -> str | None:
    held_out = parser.get_parsed_content("dataset").validation
    return None if any(case.label for case in held_out) else "No labelled case is held out to compare on"


def _why_no_light_decoder(parser: "ConfigParser") -> str | None:
    return parser.get_parsed_content("model").why_no_light_decoder()


def _why_no_comparison(parser: "ConfigParser") -> str | None:
    return None if parser.get_parsed_content("model").exists else "No student has been trained in this output_dir"


def _add(name: str, engine: str, help: str, **options: Any) -> None:
    register_stage(Stage(name=name, engine=engine, help=help, **options))


def _add_trainer(name: str, help: str, **options: Any) -> None:
    _add(name, f"{name}_trainer", help, trains=True, **options)


_ON_LATENTS = {"needs": ["encode"], "check": _check_denoising}

_add_trainer("autoencoder", "Trains the autoencoder.", check=_check_scans)
_add_trainer("distillation", "Trains a faster autoencoder.", check=_check_validation)
_add("encode", "latent_encoder", "Fills the latent cache.")
_add("lesions", "lesion_export", "Learns how lesions lie and look.", results="fresh", skip=_why_no_lesions)
_add_trainer("diffusion", "Trains the U-Net.", builds_on=["autoencoder"], **_ON_LATENTS)
_add_trainer("teacher", "Trains a first segmenter on the labelled scans.", check=_check_labels, skip=_why_no_teacher)
_add("pseudo_label", "pseudo_labeller", "Labels the other scans with it.", results="fresh", skip=_why_no_guesses)
_add("encode_labels", "label_encoder", "Adds those labels to the latent cache.")
_add_trainer(
    "controlnet", "Trains the ControlNet.", builds_on=["autoencoder", "unet"], skip=_why_no_controlnet, **_ON_LATENTS
)
_add_trainer("transformer", "Trains the token model.", builds_on=["autoencoder"], **_ON_LATENTS)
_add_trainer("mask_model", "Trains a model of label maps.", check=_check_size_labels, skip=_why_no_masks)
_add("generate", "sample_generator", "Writes samples.", results="samples", check=_check_generation)
_add_trainer("segmenter", "Trains the segmenter that is stored.", check=_check_labels)
_add_trainer("rival", "Trains it again the other way, with or without pairs.", check=_check_labels, skip=_why_no_rival)
_add("score", "scorer", "Reports whether the pairs helped.", results="fresh")
_add("segment", "labeller", "Labels new scans.", results="fresh")
_add("likelihood", "likelihood_mapper", "Maps a token model's surprise.", results="fresh")
_add("evaluate", "report", "Writes the report.", results="fresh", check=_check_measures)
_add("cohort", "evidence", "Writes the evidence, and the cohort if it passes.", results="fresh", check=_check_cohort)
_add("teach", "teacher_sampler", "Caches the samples of a model to distil.", results="fresh", check=_check_teaching)
_add_trainer("student", "Trains a few-step student on them.", needs=["teach"])
_add_trainer("light_decoder", "Trains a light decoder on them.", needs=["teach"], skip=_why_no_light_decoder)
_add(
    "compare",
    "comparison",
    "Compares the student with its teacher.",
    results="fresh",
    check=_check_teaching,
    skip=_why_no_comparison,
)
