"""Runs a little of each stage, on a few cases and in a scratch folder, and scales it up to the whole run."""

import gc
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events

from monai_gen.data.cases import Case
from monai_gen.data.training.dataset import TrainingData
from monai_gen.engines import BaseTrainer
from monai_gen.runner.messages import causes
from monai_gen.runner.planning.costs import StageCost, now, recording_peaks, size_of, timed
from monai_gen.runner.references import dependencies
from monai_gen.runner.run import Run
from monai_gen.runner.stages import Stage
from monai_gen.utils.device_memory import is_out_of_memory
from monai_gen.utils.devices import reusing_freed_memory
from monai_gen.weights.checkpoints import CheckpointFolder

_WARM_STEPS, _FEWEST_STEPS, _MOST_STEPS = 2, 3, 200
_STEP_SECONDS, _BRIEF_STEP_SECONDS = 3.0, 1.0
_SAMPLES = 3
# ReconstructionFidelity's limit for each real set.
_RECONSTRUCTED = 32


def _voxels(data: TrainingData, cases: Sequence[Case]) -> int:
    return sum(math.prod(data.facts[case.name].shape) for case in cases)


def few_cases(data: TrainingData) -> TrainingData:
    """Three middling training cases and the largest, which keep the median, and two middling held-out ones."""

    def by_size(cases: Sequence[Case]) -> list[Case]:
        return sorted([case for case in cases if case.label] or cases, key=lambda case: _voxels(data, [case]))

    def middling(cases: Sequence[Case], count: int) -> list[Case]:
        return by_size(cases)[max((len(by_size(cases)) - count) // 2, 0) :][:count]

    train = {case.name: case for case in (*middling(data.train, 3), by_size(data.train)[-1])}
    few = replace(data, train=list(train.values()), validation=middling(data.validation, 2))
    vars(few)["labels"] = data.labels  # They decide some networks' sizes.
    return few


def rehearsed_costs(run: Run, stages: Sequence[Stage], *, only_steps: bool = False) -> list[StageCost]:
    """The config's own engines do the work. No handler of the user's runs, and nothing is left behind.

    ``only_steps`` is quicker, and leaves out the trainers' validation, previews and checkpoints.
    """
    found: list[StageCost] = []
    with run.in_scratch(stages, quality_check="skip") as scratch:
        if stages and stages[0].name != "autoencoder" and (model := run.value("model")).exists:
            model.copy_to(scratch.value("model").path)
        rehearsal = _Rehearsal(run, scratch, only_steps=only_steps)
        for stage in stages:
            if any(cost.out_of_memory for cost in found):
                found.append(StageCost(stage.name, "not reached"))
            elif (cost := rehearsal.cost_of(stage)) is not None:
                found.append(cost)
    return found


class _Rehearsal:
    def __init__(self, real: Run, scratch: Run, *, only_steps: bool) -> None:
        self.real, self.data, self.only_steps = real, real.value("dataset"), only_steps
        self.few, self.device = few_cases(self.data), torch.device(real.value("device"))
        self.run, self.scratch = scratch.sharing(dataset=self.few), scratch.output_dir
        self.samples, self.building = 0, 0.0

    def cost_of(self, stage: Stage) -> StageCost | None:
        """None for a stage that the run would leave out."""
        start = time.perf_counter()
        self.parser = self.run.parser()
        self.parser.get_parsed_content("model").begin(self.data)
        gc.collect()
        if stage.skip is not None and stage.skip(self.parser):
            return None
        self.building = time.perf_counter() - start
        self._rehearse(stage, cost := StageCost(stage.name))
        if cost.seconds is not None:
            cost.add_setup(self.building)
        return cost

    def _rehearse(self, stage: Stage, cost: StageCost) -> None:
        own = {"encode": self._encoding, "generate": self._generation, "evaluate": self._report, "cohort": self._report}
        own["lesions"] = self._once
        rehearse: Callable[[Stage, StageCost], None] = self._training if stage.trains else own.get(stage.name, _unknown)
        try:
            with recording_peaks(cost, self.device):
                rehearse(stage, cost)
        except (RuntimeError, MemoryError) as error:
            if not any(map(is_out_of_memory, causes(error))):
                raise
            cost.out_of_memory, cost.work = True, "out of memory"

    def _built(self, key: str) -> Any:
        start = time.perf_counter()
        built = self.parser.get_parsed_content(key) if key in self.run.config else self.run.value(key)
        self.building += time.perf_counter() - start
        return built

    @property
    def _scale(self) -> float:
        return _voxels(self.data, self.data.cases) / _voxels(self.few, self.few.cases)

    def _training(self, stage: Stage, cost: StageCost) -> None:
        trainer: BaseTrainer = self._built(stage.engine)
        steps, start = trainer.max_steps, getattr(trainer, "adversarial_start", 0)
        cost.work, cost.seconds, cost.disk_bytes = f"{steps:,} steps", 0.0, 0
        if (
            "scan_cache" in dependencies(self.run.config, [stage.engine])
            and not (self.scratch / "cache/scans").exists()
        ):
            cache = self._built("scan_cache")
            cost.add_setup(self._scale * timed(lambda: list(map(cache.prepare, self.few.cases)), self.device))
            cost.disk_bytes = round(self._scale * size_of(cache.folder))
        # A step costs more once the discriminator trains.
        for count, from_step in ((min(start, steps), math.inf), (max(steps - start, 0), 0)):
            if count:
                vars(trainer).update({"adversarial_start": from_step} if start else {})
                seconds, warm_up = _step_and_warm_up(trainer, _BRIEF_STEP_SECONDS if self.only_steps else _STEP_SECONDS)
                cost.step_seconds += seconds * count / steps
                cost.add_setup(warm_up)
        cost.seconds += steps * cost.step_seconds
        export = self._built(f"{stage.name}_export")
        if self.only_steps:
            if export:
                export(trainer)
            return
        if early := self._built(f"{stage.name}_snapshot"):  # Sampling then calls a second network.
            early.weights = trainer.averaged_weights()
        with reusing_freed_memory(self.device):
            for interval, seconds in self._handler_seconds(stage.name, trainer):
                cost.seconds += self._times(interval, steps) * seconds
                cost.add_setup(seconds)
        checkpoints = CheckpointFolder(self.scratch / "checkpoints" / stage.name)
        saving = timed(partial(checkpoints.save, 0, trainer.state_dict()), self.device)
        saves = max(
            self._times("checkpoint_interval", steps), cost.seconds / (self._built("checkpoint_seconds") or math.inf)
        )
        before = size_of(self.scratch / "model")
        cost.seconds += saves * saving
        cost.add_setup(saving + (timed(partial(export, trainer), self.device) if export else 0))
        kept = min(self._built("keep_checkpoints"), max(math.ceil(saves), 1))
        cost.disk_bytes += kept * size_of(checkpoints.path) + size_of(self.scratch / "model") - before

    def _times(self, interval: str, steps: int) -> float:
        """How often a handler runs before the last step, at which it always does. It is in proportion to the steps."""
        return steps / (self._built(interval) or math.inf)

    def _handler_seconds(self, name: str, trainer: BaseTrainer) -> Iterator[tuple[str, float]]:
        """For validation and for previews, the name of the interval and the time of one run."""
        limit = self._built("max_validation_cases")
        if self.few.validation and (evaluator := self._built(f"{name}_evaluator")) is not None:
            share = len(self.data.validation[:limit]) / len(self.few.validation[:limit])
            yield "validation_interval", share * timed(evaluator.run, self.device, repeat=True)
        if getattr(preview := self._built(f"{name}_preview"), "count", 0):
            share = min(self._built("num_previews"), len(self.data.validation or self.data.train)) / preview.count
            yield "preview_interval", share * timed(partial(preview, trainer), self.device)

    def _encoding(self, stage: Stage, cost: StageCost) -> None:
        copies = len(getattr(self._built("latent_cache"), "copies", ()))
        whole, few = (_voxels(data, data.cases) + copies * _voxels(data, data.train) for data in (self.data, self.few))
        cost.work = f"{len(self.data.cases) + copies * len(self.data.train):,} scans"
        cost.seconds = whole / few * timed(self._built(stage.engine).run, self.device)
        cost.disk_bytes = round(whole / few * size_of(self.scratch / "cache/latents"))

    def _once(self, stage: Stage, cost: StageCost) -> None:
        cost.work, cost.seconds = "learnt already", timed(self._built(stage.engine).run, self.device)

    def _generation(self, stage: Stage, cost: StageCost) -> None:
        requests, held_out = self._built("requests"), self._built("held_out_cases") or ()
        self.samples = len(requests)
        if requests[0].case.name in {case.name for case in held_out}:
            self.samples = self.samples * len(self.real.value("held_out_cases")) // len(held_out)
        self.parser = self.run.parser(requests=(tried := tuple(requests[:_SAMPLES])))
        cost.work, share = f"{self.samples:,} samples", self.samples / len(tried)
        engine = self._built(stage.engine)
        cost.seconds = share * timed(engine.run, self.device)
        cost.disk_bytes = round(share * size_of(*Path(self._built("samples_dir")).glob("*Tr")))
        if self.real.value("withhold_copies") and not all(request.load_scan for request in tried):
            cost.seconds += self._copy_check_seconds(engine.state.output)

    def _copy_check_seconds(self, sample: dict[str, Any]) -> float:
        """It is timed apart from generation, which would stop if it withheld the few samples that are tried."""
        if (guard := self.run.changed(withhold_copies=True).value("copy_guard")) is None:
            return 0.0
        check = partial(guard, sample["image"], sample["record"]["modality"], sample["label"])
        return self._scale * timed(guard.ready, self.device) + self.samples * timed(check, self.device)

    def _report(self, stage: Stage, cost: StageCost) -> None:
        recipe = self._built("segmenter_recipe")
        self.parser = self.run.parser(segmenter_recipe=replace(recipe, steps=1))
        report = self._built(stage.engine)
        study, cost.work, cost.seconds = report.study, f"{len(report.chosen)} measures", 0.0
        sizes = np.array([[len(data.train), len(data.validation)] for data in (self.data, self.few)])
        sizes = np.minimum(np.column_stack([sizes, [self.samples, len(study.samples)]]), study.max_scans)
        scans = {"autoencoder": np.minimum(sizes[:, :2], _RECONSTRUCTED).sum(1), "masks": sizes[:, 1:].sum(1)}
        for name in report.chosen:
            run = partial(report.measure, name)
            if name == "features":  # Importing its library is no cost of a scan.
                run()
                shutil.rmtree(self.scratch / "cache/report")
            # The second run finds each scan's values in the cache, which leaves what does not grow with the scans.
            first, fixed = timed(run, self.device), timed(run, self.device)
            whole, few = scans.get(name, sizes.sum(1))
            cost.seconds += fixed + max(first - fixed, 0) * whole / few
        cost.disk_bytes = round(self._scale * size_of(self.scratch / "cache/report") + size_of(recipe.folder))
        if trainings := len(list(recipe.folder.glob("*"))):
            short, long = (
                timed(partial(replace(recipe, steps=steps).train, [study.real], like=study.real), self.device)
                for steps in (2, 14)
            )
            cost.seconds += trainings * recipe.steps * max(long - short, 0) / 12


def _unknown(stage: Stage, cost: StageCost) -> None:
    cost.work = "not timed"


def _step_and_warm_up(trainer: BaseTrainer, seconds: float) -> tuple[float, float]:
    """The mean over so many seconds of steps, with their loading, and what starting and the first steps add to that.

    The device is waited for only at both ends, since in training it works while the host prepares the next step.
    """
    ends: list[float] = []  # Of the last step that warmed up, and of each since.
    shapes: set[torch.Size | None] = set()
    device, first, steps = trainer.state.device, trainer.state.step, trainer.max_steps

    def note() -> None:
        shape = trainer.state.output["image"].shape if trainer.compile else None
        has_compiled = trainer.compile and shape not in shapes and not trainer.finished
        shapes.add(shape)
        if has_compiled or (trainer.between_steps and trainer.state.step - first <= _WARM_STEPS):
            ends[:] = [now(device)]
        elif trainer.between_steps:
            ends.append(time.perf_counter())
            if trainer.finished or (len(ends) > _FEWEST_STEPS and ends[-1] - ends[0] > seconds):
                ends[-1] = now(device)
                trainer.terminate()

    trainer.max_steps = first + _WARM_STEPS + min(steps, _MOST_STEPS)
    with trainer.add_event_handler(Events.ITERATION_COMPLETED, note):
        whole = timed(trainer.run, device)
    trainer.max_steps = steps
    mean = float(np.mean(np.diff(ends)))
    return mean, max(whole - (trainer.state.step - first) * mean, 0)
