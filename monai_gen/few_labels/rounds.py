"""The pipeline several times over, each time with the last one's segmenter as its teacher."""

import logging
from pathlib import Path

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.runner.pipeline import Pipeline
from monai_gen.runner.records import Record, has_begun
from monai_gen.runner.workflow import current_run
from monai_gen.segmentation.folder import SegmenterFolder
from monai_gen.weights import ModelFolder

logger = logging.getLogger(__name__)

# They read no labels, so a later round has nothing new for them.
_ONLY_ONCE = ("autoencoder", "diffusion")


def run_rounds() -> Pipeline:
    """The ``run`` of a config. The last round is in ``output_dir``, and the others in its ``rounds/N``."""
    run = current_run()
    output_dir, rounds, stages = run.output_dir, run.value("rounds"), run.value("stages")
    distributed.on_main(lambda: _refuse_other_count(output_dir, rounds))
    for number in range(1, rounds):
        logger.info("\n== Round %d of %d", number, rounds)
        folder = output_dir / "rounds" / str(number)
        pipeline = Pipeline(run.changed(output_dir=folder)).run()
        if not SegmenterFolder(model := folder / "model").exists:
            logger.info("Round %d is in %s. It has no segmenter yet, so it is the last that ran.", number, folder)
            return pipeline
        run = run.changed(teacher_dir=model, stages=[name for name in stages if name not in _ONLY_ONCE])
        run = run.changed(base_model=model) if ModelFolder(model).exists else run
    if rounds > 1:
        logger.info("\n== Round %d of %d", rounds, rounds)
    return Pipeline(run).run()


def _refuse_other_count(output_dir: Path, rounds: int) -> None:
    """The count decides which round ``output_dir`` itself holds."""
    record = Record(output_dir, "rounds")
    if has_begun(output_dir) and (before := record.read().get("rounds", 1)) != rounds:
        raise UserError(
            f"{output_dir} holds round {before}, and rounds is {rounds}. For one more, choose a new output_dir, and "
            f"give {output_dir} as base_model and as teacher_dir."
        )
    record.write(rounds=rounds)


def rival_start(teacher: SegmenterFolder) -> SegmenterFolder:
    """An earlier round's rival if there is one, so that each of the two keeps to its own kind of training."""
    earlier = SegmenterFolder(teacher.path / "rival")
    return earlier if earlier.exists else teacher
