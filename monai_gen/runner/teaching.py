"""Whether a run of ``few_steps.yaml`` may go on. Its data is a teacher and masks."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.runner.continuation import earlier_record
from monai_gen.runner.records import Record, data_changes, recorded_settings

logger = logging.getLogger(__name__)

_TRAINED = ("student", "light_decoder")
_LARGE_FILE = 2**28


def check_teaching(parser: ConfigParser) -> None:
    """Refuse another teacher, other masks or other sampling before the teacher spends its time, and record these."""
    model, requests = parser.get_parsed_content("model"), parser.get_parsed_content("teacher_requests")
    masks = {request.case.name: request.digest for request in requests if request.index == 0 and request.case.label}
    distributed.on_main(partial(_check_and_record, parser, model, masks))
    weights = model.teacher.path / model.teacher.stored("unet").file
    if parser["preset"] in ("auto", "tiny", "small") and weights.stat().st_size > _LARGE_FILE:
        logger.warning("The preset %s is for far smaller networks. Use --preset maisi or medium.", parser["preset"])


def _check_and_record(parser: ConfigParser, model: Any, masks: dict[str, str]) -> None:
    output_dir = Path(parser.get_parsed_content("output_dir"))
    record, settings = Record(output_dir, "teacher"), recorded_settings(parser.get(), "trajectory_cache")
    settings |= recorded_settings(parser.get(), "teacher_requests")
    teacher = {part: stored.sha256[:12] for part, stored in model.base_manifest.networks.items()}
    if before := earlier_record(model, record):
        if before["teacher"] != teacher:
            raise UserError(f"{output_dir} holds a student of another base_model. Choose a new output_dir.")
        if record.refuse_changes(settings, data_changes(before["masks"], masks), accept=parser["accept_changes"]):
            for stage in _TRAINED:
                Record(output_dir, stage).update(outdated=True)
    record.write(teacher=teacher, settings=settings, masks=masks)
