"""Runs a config's stages in order, in an output folder that no other run is using."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from filelock import FileLock, Timeout
from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.data.training.split import write_split
from monai_gen.engines.workflow import flatten_handlers
from monai_gen.errors import UserError
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.runner.continuation import StageResults, begin_training, check_continuation
from monai_gen.runner.denoiser_choice import needs_no_controlnet
from monai_gen.runner.planning.measuring import recipe_of, with_measured_recipe
from monai_gen.runner.preflight import check_stages
from monai_gen.runner.recipe import BACKBONES, DECIDING, RECIPE_VALUES
from monai_gen.runner.records import has_begun, parameter_counts, recorded_settings
from monai_gen.runner.references import HANDLER_ARGUMENTS, dependencies, recipe_reads, references
from monai_gen.runner.resolution import setting_named
from monai_gen.runner.run import Run
from monai_gen.runner.stages import STAGES, Stage, known_stage
from monai_gen.runner.stored_recipe import show_recipe, store_recipe
from monai_gen.runner.tracking import tracking_handlers
from monai_gen.runner.trial import try_stages
from monai_gen.runner.two_d import check_spatial_dims
from monai_gen.runner.unused import check_settings_are_used
from monai_gen.runner.workflow import current_run
from monai_gen.utils.files import remove_partial_files
from monai_gen.weights.run_model import RunModel

logger = logging.getLogger(__name__)

# The loader workers of a killed run hold its lock for up to five seconds more.
_LOCK_WAIT_SECONDS = 7
# Engines are reference cycles. Collecting them takes longer than building a small one.
_MANY_PARAMETERS = 10**6
_MANY_STEPS = 100


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder, and clear what a killed one left."""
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
    """The stages of the config that calls it. To MONAI's tools it is that config's trainer and evaluator.

    Encoding is added to ``stages`` where it is needed, and a stage that the data does not allow is left out.

    Args:
        run: by default, that of the config that MONAI is evaluating.
        max_epochs: MONAI requires the name. Stages count steps, so it must stay unset.
        train_handlers, val_handlers: where ``--tracking`` puts its handlers. They are built anew for each stage.

    Attributes:
        parser: that of the last stage that ran, which holds its engine.

    Example::

        run: [$monai_gen.runner.Pipeline().run()]
    """

    def __init__(
        self, run: Run | None = None, *, max_epochs: None = None, train_handlers: Any = None, val_handlers: Any = None
    ) -> None:
        self._run = run = run or current_run()
        self.parser, self._parameters_held = run.parser(), 0
        if max_epochs is not None or self.parser.get("train::trainer::max_epochs") is not None:
            raise UserError("max_epochs is set, but stages count steps. Set max_steps, or a stage's own steps.")
        self.named = [known_stage(name) for name in run.value("stages")]
        wanted = {*self.named, *(other for name in self.named for other in STAGES[name].needs)}
        self.stages = [stage for name, stage in STAGES.items() if name in wanted]
        if absent := [stage.name for stage in self.stages if stage.engine not in run.config]:
            raise UserError(f"This config does not declare the stage '{absent[0]}'. Use pipeline.yaml.")
        check_spatial_dims(run, self.stages)

    @property
    def output_dir(self) -> Path:
        return self._run.output_dir

    def prepared(self) -> Run:
        """The run with its data checked, its recipe planned, and every stage's config read for faults."""
        run = self._run
        check_stages(run, self.stages)
        run = run.sharing("model")
        if isinstance(run.value("model"), RunModel):
            run = run.sharing("dataset")
            self._leave_out_a_frozen_autoencoder(run)
        if isinstance(run.config.get("recipe"), dict):
            run = run.sharing(recipe=recipe_of(run))
            if needs_no_controlnet(run, self.named):
                logger.warning("The denoiser has learnt to follow masks itself, so there is no ControlNet to train.")
                self.stages = [stage for stage in self.stages if stage.name != "controlnet"]
        check_settings_are_used(run, self.stages)
        return run

    def _leave_out_a_frozen_autoencoder(self, run: Run) -> None:
        others = [stage for stage in self.stages if stage.name != "autoencoder"]
        if (data := run.value("dataset")) is None or not run.value("model").frozen_autoencoder(data):
            return
        if self.stages and not others:
            raise UserError("This latent_space has no autoencoder to train. Run diffusion.yaml with it instead.")
        if others != self.stages:
            logger.info("The latent space is not learned, so there is no autoencoder stage.")
        self.stages = others

    def run(self) -> "Pipeline":
        """Check every stage, and then build and run each one's engine."""
        with locked(output_dir := self.output_dir):
            run = self.prepared()
            _check_each(run, self.stages)
            dataset = run.shared.get("dataset")
            if dataset is not None and self._is_worth_a_trial(run):
                try_stages(run, self.stages)
            run = with_measured_recipe(run, self.stages)
            if dataset is not None and self.stages:
                anew = self.stages[0].name == "autoencoder" and not any(output_dir.glob("checkpoints/autoencoder/*.pt"))
                begin = partial(begin_training, run.value("model"), dataset, output_dir, run.value("accept_changes"))
                distributed.on_main(partial(begin, anew=anew))
            self.show_recipe(run)
            self._store_recipe(run)
            self.parser = run.parser()
            for stage in self.stages:
                if stage.skip is None or not (reason := stage.skip(run.parser())):
                    self._run_stage(run, stage)
                elif len(self.named) == 1:
                    raise UserError(f"{reason}, so the {stage.name} stage cannot run.")
                else:
                    logger.info("%s, so there is no %s stage.", reason, stage.name)
            self._store_recipe(run, accepted=any(stage.trains for stage in self.stages))
            if {"generate", "evaluate"} <= set(self.named):
                samples = SampleFolder(run.value("samples_dir"))
                logger.info("Samples: %s\nContact sheet: %s", samples.path, samples.contact_sheet)
        return self

    def check(self) -> "Pipeline":
        """Raise what a run would refuse, and say if ``output_dir`` holds a run that could not go on with this data."""
        with locked(output_dir := self.output_dir):
            run, stages = self.prepared(), self.stages
            model, dataset = run.value("model"), run.value("dataset")
            if any(case.latent for case in dataset.cases):
                logger.info("These cases are latents. Train with their base_model, and without the autoencoder stage.")
                stages = [stage for stage in stages if model.base is not None and stage.name != "autoencoder"]
            _check_each(run, stages)
            try_stages(run, stages)
            try:
                check_continuation(model, dataset, output_dir, run.value("accept_changes"))
            except UserError as error:
                logger.warning("Training in this output_dir would stop. %s", error)
            else:
                if not distributed.on_main(partial(has_begun, output_dir)):
                    distributed.on_main(partial(write_split, dataset, output_dir))
                    self._store_recipe(run)
            self.show_recipe(run)
            self.parser = run.parser()
        logger.info("The check found no fault.")
        return self

    def _recipe_values(self, run: Run) -> dict[str, Any]:
        """Those that these stages read."""
        used = dependencies(run.config, [stage.engine for stage in self.stages])
        read = {*DECIDING, *recipe_reads([run.config[key] for key in used])}
        return {name: getattr(run.shared["recipe"], name) for name in RECIPE_VALUES if name in read}

    def show_recipe(self, run: Run) -> None:
        if "recipe" in run.shared:
            show_recipe(run.shared["recipe"].preset, self._recipe_values(run))

    def _store_recipe(self, run: Run, *, accepted: bool = False) -> None:
        if "recipe" in run.shared:
            values, recipe = self._recipe_values(run), run.shared["recipe"]
            distributed.on_main(
                lambda: store_recipe(run.output_dir, recipe.preset, values, recipe.given, accepted=accepted)
            )

    def _is_worth_a_trial(self, run: Run) -> bool:
        """At a run's first start, if its later stages are far off, or if its backbone may not take what they give."""
        steps = sum(run.value(f"{stage.name}_length") or 0 for stage in self.stages[:-1])
        is_other = (
            "unet_network" in run.config and "recipe" in run.shared and run.shared["recipe"].backbone not in BACKBONES
        )
        is_worth = steps >= _MANY_STEPS or is_other
        return is_worth and not distributed.on_main(partial(has_begun, run.output_dir))

    def _run_stage(self, run: Run, stage: Stage) -> None:
        logger.info("\n== %s", stage.name)
        self.parser = _stage_parser(run, stage)
        if self._parameters_held > _MANY_PARAMETERS:
            gc.collect()
        if stage.results == "fresh":
            self._engine(stage).run()
            return
        started, results = time.monotonic(), StageResults(stage, self.parser, run.config)
        distributed.on_main(results.check)
        with locked(results.folder) if results.folder != run.output_dir else ExitStack():
            engine = self._engine(stage)
            wanted = distributed.on_main(lambda: results.record_start(engine))
            if (counts := parameter_counts(engine))["trainable"]:
                logger.info("Parameters: %s", ", ".join(f"{count:,} {kind}" for kind, count in counts.items()))
            if wanted:
                engine.run()
                distributed.on_main(results.record_end)
        self._parameters_held = counts["total"]
        if stage.results == "checkpoints":
            seconds = time.monotonic() - started
            logger.info("%s took %.0f s. The model is in %s", stage.name, seconds, run.output_dir / "model")

    def _engine(self, stage: Stage) -> Any:
        engine = self.parser.get_parsed_content(stage.engine)
        keys = ["late_handlers"]
        if hasattr(engine, "add_event_handler"):
            keys.append("trainer_tracking" if hasattr(engine, "optimizer") else "evaluator_tracking")
        for handler in flatten_handlers(map(self.parser.get_parsed_content, keys)):
            handler.attach(engine)
        return engine


def _check_each(run: Run, stages: list[Stage]) -> None:
    parser = run.parser()
    for check in dict.fromkeys(stage.check for stage in stages if stage.check is not None):
        check(parser)


def _stage_parser(run: Run, stage: Stage) -> ConfigParser:
    """Handlers that refer to their own engine cannot be built before it, so they are set apart to attach after."""
    engine, late = run.config[stage.engine], []
    for argument in (name for name in HANDLER_ARGUMENTS if isinstance(engine, dict) and name in engine):
        if {stage.engine, "current_trainer"} & set(dependencies(run.config, references(engine[argument]))):
            late.append(engine[argument])
            engine = engine | {argument: None}
    recorded = recorded_settings({**run.config, **run.shared}, stage.engine)
    return run.parser(
        **{stage.engine: engine},
        late_handlers=late,
        trainer_tracking=tracking_handlers(run.config, for_trainer=True),
        evaluator_tracking=tracking_handlers(run.config, for_trainer=False),
        current_stage=stage.name,
        current_trainer=f"@{stage.engine}",
        # MONAI leaves alone what is no plain dictionary.
        current_settings=MappingProxyType({key: value for key, value in recorded.items() if setting_named(key)}),
    )
