"""The last stage: whether the pairs helped, on held-out scans."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.engines import Workflow

from monai_gen import distributed
from monai_gen.data.cases import Case
from monai_gen.data.training.dataset import TrainingData
from monai_gen.engines.workflow import JobEngine
from monai_gen.evaluation.page import Page, Section, write_report, written
from monai_gen.metrics.fidelity import dice
from monai_gen.metrics.intervals import Estimate, mean_of
from monai_gen.segmentation.folder import SegmenterFolder
from monai_gen.segmentation.scans import ScanSegmenter

logger = logging.getLogger(__name__)

COMPARISON_FORMAT_VERSION = 1
_TITLES = {"teacher": "The teacher", "without_pairs": "Without the pairs", "with_pairs": "With the pairs"}
_SUMMARY = (
    "Training had {labelled} labelled and {unlabelled} unlabelled scans, and {pairs} synthetic pairs. {held_out} "
    "labelled scans were held out. The segmenter in model/ was trained {shipped}."
)
_METHOD = (
    "These are means over the held-out scans, each on its own grid, with 95% intervals over patients. The two "
    "segmenters took the same steps from the same seed. The intervals do not cover another training run."
)
_NOTICE = "This page names no scan, but report.json beside it has a row for each real held-out scan."

# By case, segmenter and label. A label that the case lacks has none.
Scores = Mapping[str, Mapping[str, Mapping[int, float]]]


def verdict(gain: Estimate | None) -> str:
    """One or two plain sentences, from the paired difference in Dice."""
    if gain is None:
        return "Whether the synthetic pairs helped is not known: no labelled scan was held out to compare on."
    if gain.low is None or gain.high is None:
        return (
            f"One held-out patient cannot tell whether the synthetic pairs helped. Dice changed by {gain.value:+.3f}."
        )
    change = f"Dice changed by {gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})."
    if gain.low > 0:
        return f"The synthetic pairs helped. {change}"
    return f"The synthetic pairs {'did harm' if gain.high < 0 else 'made no clear difference'}. {change}"


class Comparison(JobEngine):
    """Scores each segmenter on each labelled held-out scan, on its own grid, into ``report.json`` and ``report.html``.

    ``state.output`` has ``case``, and ``dice`` by segmenter and label.

    Args:
        teacher, with_pairs, without_pairs: one that has not been trained is left out.
        shipped: ``with_pairs`` or ``without_pairs``: which of them is in ``model/``.
        pairs: how many there were to train on.
    """

    def __init__(
        self,
        *,
        data: TrainingData,
        teacher: SegmenterFolder,
        with_pairs: SegmenterFolder,
        without_pairs: SegmenterFolder,
        shipped: str,
        pairs: int,
        output_dir: Path,
        device: str | torch.device | None = None,
        precision: str = "auto",
        handlers: Iterable | None = None,
    ) -> None:
        self.data, self.shipped, self.pairs, self.output_dir = data, shipped, pairs, Path(output_dir)
        folders = {"teacher": teacher, "without_pairs": without_pairs, "with_pairs": with_pairs}
        self.segmenters = {
            name: ScanSegmenter(own, device=device, precision=precision) for name, own in folders.items() if own.exists
        }
        self.scores: dict[str, dict[str, dict[int, float]]] = {}
        cases = [case for case in data.validation if any(data.facts[case.name].labels)]
        super().__init__(cases, is_done=lambda case: False, handlers=handlers)

    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        case: Case = batchdata
        scan = case.read_image()
        label = case.read_label(scan.shape, scan.affine)
        assert label is not None
        true, scores = torch.from_numpy(label.array[0].astype(np.int32)), {}
        for name, segmenter in self.segmenters.items():
            found = torch.from_numpy(segmenter(scan, case.modality).array[0].astype(np.int32))
            scores[name] = {own: dice(found, true, [own]) for own in self.data.facts[case.name].labels if own}
        self.scores[case.name] = scores
        return {"case": case.name, "dice": scores}

    def finish(self) -> None:
        scores = dict(sorted(item for share in distributed.gather(self.scores) for item in share.items()))
        distributed.on_main(lambda: self._write(scores))

    def _by_patient(self, scores: Scores, name: str, labels: Sequence[int]) -> np.ndarray:
        """Each patient's mean, since one patient's scans are not independent."""
        values = defaultdict(list)
        for case in (case for case in self.data.validation if case.name in scores):
            if found := [value for label, value in scores[case.name][name].items() if label in labels]:
                values[self.data.patients[case.name]].append(np.mean(found))
        return np.array([np.mean(own) for own in values.values()])

    def _row(self, scores: Scores, labels: Sequence[int]) -> dict[str, Estimate | None]:
        values = {name: self._by_patient(scores, name, labels) for name in self.segmenters}
        both = {"with_pairs", "without_pairs"} <= values.keys()
        gain = mean_of(values["with_pairs"] - values["without_pairs"]) if both else None
        return {name: mean_of(own) for name, own in values.items()} | {"gain": gain}

    def _counts(self, scores: Scores) -> dict[str, int]:
        labelled = sum(case.label is not None for case in self.data.train)
        return {
            "labelled": labelled,
            "unlabelled": len(self.data.train) - labelled,
            "pairs": self.pairs,
            "held_out": len(scores),
        }

    def _write(self, scores: Scores) -> None:
        labels = sorted({label for by_name in scores.values() for own in by_name.values() for label in own})
        rows = {"mean": self._row(scores, labels)} | {f"label_{own}": self._row(scores, [own]) for own in labels}
        names = {f"label_{own}": self.data.label_names.get(own, f"label {own}") for own in labels}
        said = verdict(rows["mean"]["gain"])
        if scores and rows["mean"]["gain"] is None:
            said = "Whether the synthetic pairs helped is not known yet. Run the segmenter and rival stages."
        elif not self.pairs:
            said = "No synthetic pair was fit to train on, so none helped. Train the generator for longer."
        content = {
            "format_version": COMPARISON_FORMAT_VERSION,
            "verdict": said,
            "shipped": self.shipped,
            "counts": self._counts(scores),
            "dice": {key: {name: own and asdict(own) for name, own in row.items()} for key, row in rows.items()},
            "label_names": names,
            "cases": scores,
            "segmenters": {name: own.description.sha256[:12] for name, own in self.segmenters.items()},
        }
        titles = {name: _TITLES[name] for name in self.segmenters}
        cells = [(names.get(key, "All labels"), list(row.values())) for key, row in rows.items()]
        tables = [Section("Dice", _METHOD, [*titles.values(), "Gain from the pairs"], cells)] if scores else []
        summary = _SUMMARY.format(**self._counts(scores), shipped=self.shipped.replace("_", " the "))
        page = Page("Did the synthetic pairs help?", [said], summary, tables, _NOTICE)
        write_report(self.output_dir, "report", content, page)
        for name, title in titles.items() if scores else ():
            logger.info("%s: a Dice of %s", title, written(rows["mean"][name]))
        logger.info("%s\nReport: %s", said, self.output_dir / "report.html")
