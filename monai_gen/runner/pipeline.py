"""Runs a config's stages in order, in an output folder that no other run is using."""

import gc
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.engines.workflow import flatten_handlers
from monai_gen.errors import UserError
from monai_gen.files import remove_partial_files
from monai_gen.generation import SampleFolder
from monai_gen.internals import callers
from monai_gen.runner.continuation import StageResults, begin_training, check_continuation
from monai_gen.runner.monai_names import pipeline_handlers
from monai_gen.runner.preflight import check_stages
from monai_gen.runner.records import parameter_counts, settings_behind
from monai_gen.runner.resolution import LATE_HANDLERS
from monai_gen.runner.settings import SETTINGS
from monai_gen.runner.stages import STAGES, Stage, known_stage
from monai_gen.runner.trial import try_stages
from monai_gen.runner.two_d import check_spatial_dims
from monai_gen.runner.unused import check_settings_are_used
from monai_gen.weights import RunModel

logger = logging.getLogger(__name__)

# The loader workers of a killed run hold its lock for up to five seconds more.
_LOCK_WAIT_SECONDS = 7
# Engines are reference cycles. Collecting them takes longer than building a small one.
_MANY_PARAMETERS = 10**6
_MANY_STEPS = 100


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:

        def acquire() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=_LOCK_WAIT_SECONDS))
            except Timeout:
                raise UserError(f"Another run is using {folder}. Wait for it, or choose a new output_dir.") from None
            remove_partial_files(folder)

        distributed.on_main(acquire)
        yield


class Pipeline:
    """The stages of the config that declares it. To MONAI's tools it is that config's trainer and evaluator.

    Args:
        max_epochs: MONAI requires the name. Stages count steps, so it must stay unset.
        train_handlers, val_handlers: for every trainer, and for every other engine. They are built anew from the
            config for each stage.
    """

    def __init__(
        self, stages: Sequence[str], *, max_epochs: None = None, train_handlers: Any = None, val_handlers: Any = None
    ) -> None:
        if max_epochs is not None:
            raise UserError("max_epochs is set, but stages count steps. Set max_steps, or a stage's own steps.")
        if (parser := next(callers(ConfigParser), None)) is None:
            raise RuntimeError("A Pipeline must be declared in a config. From Python, use monai_gen.train.")
        self.parser, self.named = parser, [known_stage(name) for name in stages]
        wanted = {*stages, *(other for name in stages for other in STAGES[name].needs)}
        self.stages = [stage for name, stage in STAGES.items() if name in wanted]
        if absent := [stage.name for stage in self.stages if stage.engine not in parser]:
            raise UserError(f"This config does not declare the stage '{absent[0]}'. Use pipeline.yaml.")
        check_spatial_dims(parser, self.stages)

    def run(self) -> None:
        """Check every stage's config, and then build and run each one's engine."""
        parser = self.parser
        output_dir = Path(parser.get_parsed_content("output_dir"))
        with _locked(output_dir):
            model = parser.get_parsed_content("model")
            dataset = parser.get_parsed_content("dataset") if isinstance(model, RunModel) else None
            shared = dict(parser.ref_resolver.resolved_content)
            self.follow("recipe_planner", shared)
            check_stages(parser, self.stages)
            check_settings_are_used(parser, self.stages)
            if dataset is not None and self.stages:
                if self._is_worth_a_trial(output_dir):
                    try_stages(parser, self.stages, output_dir)
                self.follow("step_planner", shared)
                anew = self.stages[0].name == "autoencoder" and not any(output_dir.glob("checkpoints/autoencoder/*.pt"))
                distributed.on_main(
                    partial(begin_training, model, dataset, output_dir, parser["accept_changes"], anew=anew)
                )
            held = 0
            for number, stage in enumerate(self.stages):
                if number:
                    # Frees the last stage's networks, and lets this one read what that one wrote.
                    parser.parse(reset=True)
                    parser.ref_resolver.resolved_content.update(shared)
                    if held > _MANY_PARAMETERS:
                        gc.collect()
                if stage.skip is None or not (reason := stage.skip(parser)):
                    held = self._run_stage(stage, output_dir)
                elif len(self.named) == 1:
                    raise UserError(f"{reason}, so the {stage.name} stage cannot run.")
                else:
                    logger.info("%s, so there is no %s stage.", reason, stage.name)
            if {"generate", "evaluate"} <= set(self.named):
                samples = SampleFolder(parser.get_parsed_content("samples_dir"))
                logger.info("Samples: %s\nContact sheet: %s", samples.path, samples.contact_sheet)

    def follow(self, key: str, shared: dict[str, Any]) -> None:
        """Let one of the config's planners replace settings. Of what is built, only the rest of ``shared`` is kept."""
        parser = self.parser
        if key in parser and (planner := parser.get_parsed_content(key)) is not None:
            parser.update(settings := planner(parser, self.stages))
            for stale in [name for name in shared if name.partition("::")[0] in settings]:
                del shared[stale]
            parser.parse(reset=True)
            parser.ref_resolver.resolved_content.update(shared)

    def _is_worth_a_trial(self, output_dir: Path) -> bool:
        """At a run's first start, if its later stages are far off. Ranks would wait for each other."""
        lengths = (f"{stage.name}_length" for stage in self.stages[:-1])
        steps = sum(self.parser.get_parsed_content(key) for key in lengths if key in self.parser)
        return steps >= _MANY_STEPS and distributed.world_size() == 1 and not (output_dir / "checkpoints").exists()

    def check(self) -> None:
        """Raise what a run would refuse, and say if ``output_dir`` holds a run that could not go on with this data."""
        parser, stages = self.parser, self.stages
        output_dir = Path(parser.get_parsed_content("output_dir"))
        with _locked(output_dir):
            model, dataset = (parser.get_parsed_content(key) for key in ("model", "dataset"))
            self.follow("recipe_planner", dict(parser.ref_resolver.resolved_content))
            if any(case.latent for case in dataset.cases):
                logger.info("These cases are latents. Train with their base_model, and without the autoencoder stage.")
                stages = [stage for stage in stages if model.base is not None and stage.name != "autoencoder"]
            check_stages(parser, stages)
            check_settings_are_used(parser, stages)
            if distributed.world_size() > 1:
                logger.info("Without torchrun, the check also tries each stage.")
            elif stages:
                try_stages(parser, stages, output_dir)
            try:
                check_continuation(model, dataset, output_dir, parser["accept_changes"])
            except UserError as error:
                logger.warning("Training in this output_dir would stop. %s", error)
        logger.info("The check found no fault.")

    def _run_stage(self, stage: Stage, output_dir: Path) -> int:
        """Returns the number of parameters that its engine held."""
        logger.info("\n== %s", stage.name)
        if stage.results == "fresh":
            self._engine(stage).run()
            return 0
        started, results = time.monotonic(), StageResults(stage, self.parser, output_dir)
        if (upstream := f"{stage.name}_builds_on") in self.parser:
            results.builds_on |= self.parser.get_parsed_content(upstream)
        distributed.on_main(results.check)
        with _locked(results.folder) if results.folder != output_dir else ExitStack():
            engine = self._engine(stage)
            wanted = distributed.on_main(lambda: results.record_start(engine))
            if (counts := parameter_counts(engine))["trainable"]:
                logger.info("Parameters: %s", ", ".join(f"{count:,} {kind}" for kind, count in counts.items()))
            if wanted:
                engine.run()
                distributed.on_main(results.record_end)
        if stage.results == "checkpoints":
            seconds = time.monotonic() - started
            logger.info("%s took %.0f s. The model is in %s", stage.name, seconds, output_dir / "model")
        return counts["total"]

    def _engine(self, stage: Stage) -> Any:
        parser, built = self.parser, self.parser.ref_resolver.resolved_content
        settings = {key: value for key, value in settings_behind(parser.get(), stage.engine).items() if key in SETTINGS}
        built |= {"current_stage": stage.name, "current_settings": settings}
        engine = built["current_trainer"] = parser.get_parsed_content(stage.engine)
        places = [f"{LATE_HANDLERS}::{stage.engine}"]
        if hasattr(engine, "add_event_handler"):
            places += pipeline_handlers(parser, for_trainer=hasattr(engine, "optimizer"))
        for handler in flatten_handlers(parser.get_parsed_content(place) for place in places if place in parser):
            handler.attach(engine)
        return engine


def check_run(stages: Sequence[str]) -> None:
    """The ``run`` of a config that checks its data and its stages in place of running them."""
    Pipeline(stages).check()


def run_stages(stages: Sequence[str]) -> None:
    """The ``run`` of a config. Encoding is added where it is needed, and a ControlNet needs labels."""
    max_epochs = next(callers(ConfigParser)).get("train::trainer::max_epochs")
    Pipeline(stages, max_epochs=max_epochs).run()
