"""The pipeline several times over, each time with the last one's segmenter as its teacher."""

import logging
from collections.abc import Sequence
from pathlib import Path

from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.internals import callers
from monai_gen.runner import run_stages
from monai_gen.runner.records import Record
from monai_gen.segmentation import SegmenterFolder
from monai_gen.weights import ModelFolder

logger = logging.getLogger(__name__)

# They read no labels, so a later round has nothing new for them.
_ONLY_ONCE = ("autoencoder", "diffusion")


def run_rounds(stages: Sequence[str], rounds: int) -> None:
    """The ``run`` of a config. The last round is in ``output_dir``, and the others in its ``rounds/N``."""
    parser = next(callers(ConfigParser))
    output_dir = Path(parser.get_parsed_content("output_dir"))
    distributed.on_main(lambda: _refuse_other_count(output_dir, rounds))
    if rounds == 1:
        run_stages(stages)
        return
    for number in range(1, rounds + 1):
        logger.info("\n== Round %d of %d", number, rounds)
        folder = output_dir if number == rounds else output_dir / "rounds" / str(number)
        parser.update({"output_dir": folder})
        parser.parse(reset=True)
        run_stages([name for name in stages if number == 1 or name not in _ONLY_ONCE])
        if not SegmenterFolder(model := folder / "model").exists:
            logger.info("Round %d is in %s. It has no segmenter yet, so it is the last that ran.", number, folder)
            return
        parser.update({"teacher_dir": model} | ({"base_model": model} if ModelFolder(model).exists else {}))


def _refuse_other_count(output_dir: Path, rounds: int) -> None:
    """The count decides which round ``output_dir`` itself holds."""
    record = Record(output_dir, "rounds")
    if any(output_dir.glob("checkpoints/*/*.pt")) and (before := record.read().get("rounds", 1)) != rounds:
        raise UserError(
            f"{output_dir} holds round {before}, and rounds is {rounds}. For one more, choose a new output_dir, and "
            f"give {output_dir} as base_model and as teacher_dir."
        )
    record.write(rounds=rounds)


def rival_start(teacher: SegmenterFolder) -> SegmenterFolder:
    """An earlier round's rival if there is one, so that each of the two keeps to its own kind of training."""
    earlier = SegmenterFolder(teacher.path / "rival")
    return earlier if earlier.exists else teacher
