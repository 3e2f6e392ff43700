"""The stages of ``few_steps.yaml``, and whether its run may go on. Its data is a teacher and masks."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.runner.records import Record, data_changes, settings_behind
from monai_gen.runner.stages import Stage, register_stage

logger = logging.getLogger(__name__)

_TRAINED = ("student", "light_decoder")
_LARGE_FILE = 2**28


def check_teaching(parser: ConfigParser) -> None:
    """Refuse another teacher, other masks or other sampling before the teacher spends its time, and record these."""
    model, requests = parser.get_parsed_content("model"), parser.get_parsed_content("lesson_requests")
    masks = {request.case.name: request.digest for request in requests if request.index == 0 and request.case.label}
    # Every rank refuses, so that none is left waiting for another.
    if problem := distributed.on_main(partial(_problem, parser, model, masks)):
        raise UserError(problem)
    weights = model.teacher.path / model.teacher.stored("unet").file
    if parser["preset"] in ("tiny", "small") and weights.stat().st_size > _LARGE_FILE:
        logger.warning("The preset %s is for far smaller networks. Use --preset maisi or medium.", parser["preset"])


def _problem(parser: ConfigParser, model: Any, masks: dict[str, str]) -> str | None:
    try:
        _check_and_record(parser, model, masks)
    except UserError as error:
        return str(error)
    return None


def _check_and_record(parser: ConfigParser, model: Any, masks: dict[str, str]) -> None:
    output_dir = Path(parser.get_parsed_content("output_dir"))
    record, settings = Record(output_dir, "teacher"), settings_behind(parser.get(), "taught_cache")
    settings |= settings_behind(parser.get(), "lesson_requests")
    teacher = {part: stored.sha256[:12] for part, stored in model.base_manifest.networks.items()}
    before = record.read()
    if model.exists and not before:
        raise UserError(f"{model.path} is not from this run. Pass it as base_model, with a new output_dir.")
    if before and (model.exists or any(output_dir.glob("checkpoints/*/*.pt"))):
        if before["teacher"] != teacher:
            raise UserError(f"{output_dir} holds a student of another base_model. Choose a new output_dir.")
        if record.refuse_changes(settings, data_changes(before["masks"], masks), accept=parser["accept_changes"]):
            for stage in _TRAINED:
                Record(output_dir, stage).update(outdated=True)
    record.write(teacher=teacher, settings=settings, masks=masks)


def _why_no_light_decoder(parser: ConfigParser) -> str | None:
    return parser.get_parsed_content("model").why_no_light_decoder()


def _why_no_comparison(parser: ConfigParser) -> str | None:
    return None if parser.get_parsed_content("model").exists else "No student has been trained in this output_dir"


_ON_TAUGHT: dict[str, Any] = {"trains": True, "needs": ("teach",)}
for _stage in (
    Stage(
        name="teach",
        engine="teacher_sampler",
        help="Caches a teacher's samples",
        results="fresh",
        check=check_teaching,
    ),
    Stage(name="student", engine="student_trainer", help="Trains a few-step student on them", **_ON_TAUGHT),
    Stage(
        name="light_decoder",
        engine="light_decoder_trainer",
        help="Trains a light decoder on them",
        skip=_why_no_light_decoder,
        **_ON_TAUGHT,
    ),
    Stage(
        name="compare",
        engine="comparison",
        help="Compares the student with its teacher",
        results="fresh",
        check=check_teaching,
        skip=_why_no_comparison,
    ),
):
    register_stage(_stage)
