"""A student beside its teacher, from the same masks and the same noise, with no real scan."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from monai_gen import distributed
from monai_gen.engines import SampleGenerator
from monai_gen.evaluation.failures import caught
from monai_gen.evaluation.page import Page, Section, write_report
from monai_gen.evaluation.real_scans import RealScans
from monai_gen.evaluation.scans import ScanSet
from monai_gen.generation import Synthesizer
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.generation.teacher_requests import TeacherRequests
from monai_gen.generation.trajectories import sampling_protocol
from monai_gen.handlers import ProgressBar
from monai_gen.metrics.intervals import Estimate, mean_of
from monai_gen.utils.files import content_checksum, move_aside, read_json, write_json
from monai_gen.weights import ModelFolder

logger = logging.getLogger(__name__)

TEACHER = "teacher"
# This many samples of each side are made once more, by themselves, for their time.
_TIMED = 3
# By title, a figure for each side.
Rows = dict[str, dict[str, Estimate | None]]


@dataclass(frozen=True)
class ComparedModel:
    """One way of sampling, and the model folder that its networks are from."""

    synthesizer: Synthesizer
    model: ModelFolder


@dataclass(frozen=True)
class SampleSets:
    """``sides`` have the same cases in the same order. ``reference`` is the teacher's, from the training masks.

    ``pairs`` are the positions of two samples that differ only in their noise.
    """

    sides: Mapping[str, ScanSet]
    reference: ScanSet
    pairs: Sequence[tuple[int, int]]


class Comparison:
    """Writes each side's samples under ``OUTPUT_DIR/comparison``, and ``comparison.json`` and ``.html`` beside it.

    Args:
        sides: the models to compare, by name. One must be ``teacher``.
        requests: every side samples the held-out ones.
        measures: by name, functions from ``SampleSets`` to rows. One that fails is left out, with its reason.
    """

    def __init__(
        self,
        *,
        sides: Mapping[str, ComparedModel],
        requests: TeacherRequests,
        measures: Mapping[str, Callable[[SampleSets], Rows] | None],
        output_dir: Path,
        modality: str | None = None,
        seed: int = 0,
    ) -> None:
        self.sides, self.requests, self.measures, self.output_dir = sides, requests, measures, Path(output_dir)
        self.modality, self.seed = modality, seed

    def run(self) -> None:
        held_out, teacher = self.requests.held_out, self.sides[TEACHER]
        makers = {name: self._generate(name, side, held_out) for name, side in self.sides.items()}
        self._generate("reference", teacher, self.requests.train[: len(held_out)])
        rows = distributed.on_main_at_length(lambda: self._speeds(makers))
        sets, notes = self._read(held_out)
        usable = len(sets.sides[TEACHER]) > 1 and len(sets.reference) > 1
        notes += [] if usable else ["Too few samples are left to measure. Look at the previews, and train for longer."]
        for name, measure in self.measures.items() if usable else ():
            causes: list[str] = []
            with caught(causes):
                rows |= measure(sets) if measure else {}
            notes += [f"The measure '{name}' is left out. {cause}" for cause in causes]
        if distributed.is_main():
            self._write(rows, notes, len(held_out))

    def _write(self, rows: Rows, notes: Sequence[str], count: int) -> None:
        figures = {title: {name: own and asdict(own) for name, own in row.items()} for title, row in rows.items()}
        cells = [(title, [row.get(name) or "" for name in self.sides]) for title, row in rows.items()]
        table = Section("Speed and quality", columns=[name.replace("_", " ") for name in self.sides], rows=cells)
        summary = f"Each side drew {count} samples from the same masks and noise. 95% intervals are in brackets."
        page = Page("The student beside its teacher", [], summary, [table], warnings=notes)
        write_report(self.output_dir, "comparison", {"samples": count, "rows": figures, "notes": notes}, page)
        logger.info("\n".join([*_table(rows), *notes, f"Report: {self.output_dir / 'comparison.html'}"]))

    def _folder(self, name: str) -> Path:
        return self.output_dir / "comparison" / name

    def _generate(self, name: str, side: ComparedModel, requests: Sequence[SampleRequest]) -> SampleGenerator:
        own, manifest = side.synthesizer, side.model.manifest
        settings = sampling_protocol(own.inferer, own.guidance), own.precision, self.seed, self.modality
        key = content_checksum(manifest.model_dump(mode="json"), settings, [(x.name, x.digest) for x in requests])
        distributed.on_main(lambda: _keep_if_made_with(self._folder(name), key))
        generator = SampleGenerator(
            requests=requests,
            synthesizer=own,
            manifest=manifest,
            folder=SampleFolder(self._folder(name)),
            seed=self.seed,
            modality=self.modality,
            quality_check="skip",
            handlers=[ProgressBar(name)],
        )
        generator.run()
        return generator

    def _speeds(self, makers: Mapping[str, SampleGenerator]) -> Rows:
        """From the mask to the image, without reading and writing. The sides take turns."""
        seconds: dict[str, list[float]] = {name: [] for name in makers}
        calls: dict[str, list[float]] = {name: [] for name in makers}
        for request in self.requests.held_out[:_TIMED]:
            for name, maker in makers.items():
                loaded = maker.load_request(request)
                with _batch_sizes(maker.synthesizer.denoiser) as sizes:
                    start = time.perf_counter()
                    maker.draw_image(loaded)
                    seconds[name].append(time.perf_counter() - start)
                calls[name].append(sum(sizes))
        found = {"Network calls": calls, "Seconds for a sample": seconds}
        return {title: {name: mean_of(own) for name, own in row.items()} for title, row in found.items()}

    def _read(self, requests: Sequence[SampleRequest]) -> tuple[SampleSets, list[str]]:
        """A sample that any side could not use is left out of all."""
        reader = RealScans(None, cache=self.output_dir / "cache" / "comparison", model=self.sides[TEACHER].model)
        found, notes = {}, list[str]()
        for name in (*self.sides, "reference"):
            found[name], _, problems = reader.read(self._folder(name), None, None)
            notes += [f"A sample of the {name} is left out: {problem}" for problem in problems]
        cases = {name: {case.name: case for case in found[name].cases} for name in self.sides}
        kept = [n for n, request in enumerate(requests) if all(request.name in own for own in cases.values())]
        sides = {name: found[name].of(own[requests[n].name] for n in kept) for name, own in cases.items()}
        pairs = [(place, place + 1) for place, n in enumerate(kept) if n % 2 == 0 and n + 1 in kept]
        return SampleSets(sides, found["reference"], pairs), notes


@contextmanager
def _batch_sizes(denoiser: Any) -> Iterator[list[int]]:
    """Of each call of its U-Nets within the block."""
    sizes = list[int]()
    with ExitStack() as hooks:
        for unet in filter(None, [denoiser.unet, denoiser.early_unet]):
            hooks.enter_context(unet.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))))
        yield sizes


def _keep_if_made_with(folder: Path, key: str) -> None:
    note = folder / "made_with.json"
    if note.exists() and read_json(note) != key:
        move_aside(folder, folder.parents[1] / "superseded" / "comparison" / folder.name)
    write_json(note, key)


def _table(rows: Rows) -> list[str]:
    names, width = list(dict.fromkeys(name for row in rows.values() for name in row)), max(map(len, rows), default=0)
    lines = [" " * width + "".join(f"{name:>15}" for name in names)]
    for title, row in rows.items():
        cells = (f"{own.value:.4g}" if (own := row.get(name)) else "" for name in names)
        lines.append(f"{title:{width}}" + "".join(f"{cell:>15}" for cell in cells))
    return lines
