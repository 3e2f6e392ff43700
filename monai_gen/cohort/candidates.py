"""The cases that are drawn for a cohort. They stay in the run's cache, since those that are withheld may be copies."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen import distributed
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.volume import Volume
from monai_gen.engines import SampleGenerator
from monai_gen.evaluation.copying import CopyGuard
from monai_gen.generation.maker import LoadedRequest, Verdict
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.generation.sample_index import Record, sample_index, shared_part
from monai_gen.metrics.intervals import Estimate, share_of
from monai_gen.utils.files import write_json

logger = logging.getLogger(__name__)

# The screen flags a few innocent cases by design. A model that loses more than this share has learnt to copy.
MOST_WITHHELD = 0.5
# Further draws, so that a small cohort does not fall short by chance.
_SPARE = 10
_SAME_ROW, _SAME_MASK = "its covariates are those of one patient", "its mask is a copy of a training mask"


def shared_spacing(data: TrainingData) -> list[float]:
    """The median spacing. It is rounded unless three patients have it, since it could be that of one patient's scan."""
    median = np.median(data.spacings, axis=0)
    alike = [case for case, own in zip(data.train, data.spacings, strict=True) if np.allclose(own, median, rtol=1e-4)]
    digits = 5 if len({data.patients[case.name] for case in alike}) >= 3 else 2
    return [float(f"{size:.{digits}g}") for size in median]


def _row(values: Iterable[Any]) -> tuple[Any, ...]:
    """The same for 61, "61.0" and " 61"."""

    def plain(value: Any) -> Any:
        try:
            return f"{float(value):g}"
        except ValueError:
            return str(value).strip().casefold()

    return tuple(map(plain, values))


@dataclass(frozen=True)
class Selection:
    """The records of the cases that were ``drawn``, in order, to find ``wanted`` that may be shared."""

    folder: Path
    wanted: int
    drawn: Sequence[Record] = ()

    @classmethod
    def of(cls, folder: SampleFolder, wanted: int) -> "Selection":
        """Records beyond those that it takes to fill the cohort, or to give up, do not count."""
        records, found = sorted(folder.records(), key=lambda record: record["index"]), cls(folder.path, wanted)
        while found.to_draw and len(found.drawn) < len(records):
            found = cls(folder.path, wanted, records[: len(found.drawn) + found.to_draw])
        return found

    @property
    def kept(self) -> list[Record]:
        return [record for record in self.drawn if _why_withheld(record) is None]

    @property
    def reasons(self) -> Counter[str]:
        return Counter(filter(None, map(_why_withheld, self.drawn)))

    @property
    def withheld(self) -> Estimate:
        return share_of(_why_withheld(record) is not None for record in self.drawn)

    @property
    def to_draw(self) -> int:
        """How many more are worth drawing."""
        if self.drawn and (self.withheld.low or 0) > MOST_WITHHELD:
            return 0
        return min(self.wanted - len(self.kept), round(self.wanted / (1 - MOST_WITHHELD)) + _SPARE - len(self.drawn))

    @property
    def is_full(self) -> bool:
        return len(self.kept) == self.wanted

    def listed(self, label_names: Mapping[int, str]) -> Path:
        """A data list of the cohort. If that fell short, it has all that was drawn, to show what the model makes."""
        records, path = self.kept if self.is_full else self.drawn, self.folder / "selection.json"
        index = sample_index(list(map(shared_part, records)), label_names)
        distributed.on_main(lambda: write_json(path, index))
        return path


def _why_withheld(record: Record) -> str | None:
    faults = record["quality_faults"]
    if _SAME_ROW in faults:
        return "same_covariates"
    if record["copy_check"] == "copy":
        return "copied_mask" if _SAME_MASK in faults else "copied_image"
    return "implausible" if record["quality"] == "failed" else None


class CandidateGenerator(SampleGenerator):
    """Draws each case once, saves it with its verdict, and draws further ones in the place of those that are withheld.

    Args:
        plan: gives more requests, from ``num_samples`` and ``first_index``.
        data: its rows that only one patient has may be no case's.
        options: see ``SampleGenerator``.
    """

    def __init__(self, *, plan: Callable[..., Sequence[SampleRequest]], data: TrainingData, **options: Any) -> None:
        self._plan, self._data, self._arguments = plan, data, options
        self._guard: CopyGuard | None = options.get("copy_guard")
        rows = {(_row(data.fields(case).values()), data.patients[case.name]) for case in data.cases}
        counts = Counter(row for row, _ in rows)
        self._own_rows = {row for row, count in counts.items() if count == 1 and any(row)}
        super().__init__(**options)
        if self._guard and (labelled := [case for case in data.train if case.label]):
            # It reads the training masks at its first call, which must not be beside the sampling.
            self._guard.check_mask(labelled[0].read_mask())

    def check_image(self, loaded: LoadedRequest, image: Volume) -> Verdict:
        verdict, fields = super().check_image(loaded, image), loaded.request.fields
        row = _row(fields.get(column, "") for column in self._data.fields(self._data.train[0]))
        faults = [*(verdict.faults or []), _SAME_ROW] if row in self._own_rows else verdict.faults
        of_mask = self._guard.check_mask(loaded.mask) if self._guard and loaded.request.has_mask else []
        copies = [*(verdict.copies or []), *[_SAME_MASK] * bool(of_mask)]
        return Verdict(faults, False, copies or (None if None in (verdict.copies, of_mask) else []))

    def run(self) -> None:  # type: ignore[override]
        super().run()
        wanted, count = len(self.requests), len(self.requests)
        while more := distributed.on_main(partial(self._to_draw, wanted, count)):
            logger.info("Drawing %d more, in the place of those that are withheld.", more)
            options = self._arguments | {"requests": self._plan(num_samples=count + more, first_index=count)}
            SampleGenerator.run(CandidateGenerator(plan=self._plan, data=self._data, **options))
            count += more

    def _to_draw(self, wanted: int, count: int) -> int:
        drawn = [record for record in self.folder.records() if record["index"] < count]
        return Selection(self.folder.path, wanted, drawn).to_draw

    def finish(self) -> None:
        """The folder gets no index, so that nobody takes it for a data set."""
