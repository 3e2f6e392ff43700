"""The settings and stages of the ``few_labels`` bundle."""

from pathlib import Path
from typing import Annotated, Any

from monai.bundle import ConfigParser
from pydantic import Field, NonNegativeInt, PositiveInt

from monai_gen.errors import UserError
from monai_gen.runner.settings import SETTINGS, Setting, list_of, patch_size_of, register_setting
from monai_gen.runner.stages import STAGES, Stage, register_stage

_SHARE = Annotated[float, Field(ge=0, le=1)]
_INPUT = {"text": True, "literal": True, "must_exist": True, "change": "free"}


def _check_labels(parser: ConfigParser) -> None:
    data = parser.get_parsed_content("dataset")
    if not any(data.labels):
        raise UserError(
            "No training case has a label. Label at least one scan, and give it a `label` in the data list."
        )
    if (check := STAGES["controlnet"].check) is not None:
        check(parser)


def _why_no_teacher(parser: ConfigParser) -> str | None:
    return parser.get_parsed_content("teacher_dir") and "teacher_dir gives the teacher"


def _why_no_guesses(parser: ConfigParser) -> str | None:
    return None if parser.get_parsed_content("unlabelled_cases") else "Every training case has a label"


def _why_no_rival(parser: ConfigParser) -> str | None:
    held_out = parser.get_parsed_content("dataset").validation
    return None if any(case.label for case in held_out) else "No labelled case is held out to compare on"


def _trainer(name: str, text: str, **options: Any) -> Stage:
    return Stage(name=name, engine=f"{name}_trainer", help=text, trains=True, check=_check_labels, **options)


# The report has the same setting, and its own section for it.
_segmenter_steps = SETTINGS["segmenter_steps"]
for _stage in (
    _trainer("teacher", "Trains the first segmenter", after="diffusion", skip=_why_no_teacher),
    Stage(
        name="pseudo_label",
        engine="pseudo_labeller",
        help="Has it label the unlabelled training scans",
        after="teacher",
        results="fresh",
        skip=_why_no_guesses,
    ),
    Stage(name="encode_labels", engine="label_encoder", help="Caches those labels", after="pseudo_label"),
    _trainer("segmenter", "Trains the segmenter for `model/`", after="generate"),
    _trainer("rival", "Trains the same one the other way: without the pairs", after="segmenter", skip=_why_no_rival),
    Stage(name="score", engine="scorer", help="Reports whether the pairs helped", after="rival", results="fresh"),
    Stage(name="segment", engine="labeller", help="Labels new scans", after="score", results="fresh"),
):
    register_stage(_stage)
register_setting(_segmenter_steps.model_copy(update={"change": "noted"}))

for _name, _type, _help, _traits in (
    ("max_labelled", PositiveInt | None, "Of the training cases, only this many keep their labels", {}),
    ("rounds", PositiveInt, "How often to [label, generate and train](few_labels.md#rounds)", {"change": "free"}),
    ("teacher_dir", Path | None, "An earlier run, whose segmenter labels the scans and trains further", _INPUT),
    ("self_training", bool, "Also learn from the unlabelled scans, with labels that the segmenter guesses", {}),
    ("use_pairs", bool, "Whether the segmenter in `model/` is the one that trains on the pairs", {}),
    ("synthetic_share", _SHARE, "Of the labelled patches", {}),
    (
        "confident_share",
        _SHARE,
        "Of the model-labelled scans, the surest, which teach the ControlNet and give masks",
        {},
    ),
    ("controlnet_patch_size", SETTINGS["latent_patch_size"].type, "In latent voxels; unset, `latent_patch_size`", {}),
    ("mask_deformation", _SHARE, "How far each mask is bent, as a share of its labels' extent", {}),
    ("mask_swelling", Annotated[float, Field(ge=1)], "The largest factor on each label's volume in a mask", {}),
    ("mask_filling", _SHARE, "Of the masks, those in which an enclosed label gives way to the one around it", {}),
    (
        "least_agreement",
        _SHARE,
        "The Dice that the teacher must find in a pair. Others are drawn again or dropped.",
        {},
    ),
    ("largest_piece", bool, "Keep only the largest piece of a label that is one piece in all labelled scans", {}),
    ("segmenter_channels", list_of(PositiveInt, 2), "Of each level of the segmenter", {}),
    ("segmenter_window", patch_size_of(PositiveInt), "Its patches, in voxels: one value, or one for each axis", {}),
    ("segmenter_seed", NonNegativeInt, "Of the segmenters alone, to repeat them with one generator", {}),
    ("segment_handlers", Any, "Your own, for `segment.yaml`", {"change": "free"}),
):
    register_setting(Setting(name=_name, type=_type, help=_help, section="The `few_labels` bundle", **_traits))
