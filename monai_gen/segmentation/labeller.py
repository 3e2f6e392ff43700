"""The stage that writes a label map for each scan."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from monai.engines import Workflow

from monai_gen import distributed
from monai_gen.data import Case, Volume
from monai_gen.data.io.formats import read_image, read_label, write_volume
from monai_gen.engines.workflow import JobEngine
from monai_gen.errors import UserError, raise_problems
from monai_gen.files import array_checksum, content_checksum, file_checksum, read_json, write_json
from monai_gen.segmentation.scans import ScanSegmenter

logger = logging.getLogger(__name__)


def _voxels(label: Volume) -> str:
    return array_checksum(label.array.astype("int16"))


class LabelFolder:
    """``NAME.nii.gz`` for each scan, with a record of what made it."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    def file(self, case: Case) -> Path:
        return self.path / f"{case.name}.nii.gz"

    def record_file(self, case: Case) -> Path:
        return self.path / "records" / "labels" / f"{case.name}.json"

    def record(self, case: Case) -> dict[str, Any]:
        return read_json(path) if (path := self.record_file(case)).exists() else {}


class Labeller(JobEngine):
    """Labels the scans that ``folder`` lacks. ``state.output`` has ``case``, and ``label`` as a volume.

    A label map is made again when its scan or the segmenter has changed. A file that someone else wrote or has edited
    is never replaced. A scan that cannot be labelled is named at the end, after the others are done.

    Args:
        confidence: also record ``ScanSegmenter.with_confidence``'s figure, which doubles the work.
    """

    def __init__(
        self,
        *,
        cases: Sequence[Case],
        segmenter: ScanSegmenter,
        folder: LabelFolder,
        confidence: bool = False,
        handlers: Iterable | None = None,
    ) -> None:
        self.cases, self.segmenter, self.folder, self.confidence = cases, segmenter, folder, confidence
        self.problems: list[str] = []
        distributed.on_main_at_length(self._refuse_others_files)
        super().__init__(cases, is_done=self._is_current, handlers=handlers)

    def _maker(self, case: Case) -> str:
        files = [own for path in case.images for own in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        contents = [file_checksum(file) for file in files if file.is_file()]
        return content_checksum(self.segmenter.identity, contents, case.modality, case.channels, self.confidence)

    def _is_current(self, case: Case) -> bool:
        return self.folder.file(case).exists() and self.folder.record(case).get("maker") == self._maker(case)

    def _is_ours(self, case: Case) -> bool:
        record = self.folder.record(case)
        return bool(record) and record["voxels"] == _voxels(read_label(self.folder.file(case)))

    def _refuse_others_files(self) -> None:
        stale = [case for case in self.cases if self.folder.file(case).exists() and not self._is_current(case)]
        raise_problems(
            "These files would be replaced, and are not as a segmenter left them. Move them, or use a new output_dir:",
            [str(self.folder.file(case)) for case in stale if not self._is_ours(case)],
        )

    def _label(self, case: Case) -> tuple[Volume, float | None]:
        scan = case.read_image().oriented_like(read_image(case.images[0], case.channels))
        try:
            if self.confidence:
                return self.segmenter.with_confidence(scan, case.modality)
            return self.segmenter(scan, case.modality), None
        except UserError as error:
            raise UserError(f"{case.images[0]} {error}") from error

    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        case: Case = batchdata
        try:
            label, confidence = self._label(case)
        except UserError as error:
            self.problems.append(str(error))
            return {"case": case.name, "label": None}
        # In this order, a kill leaves no file beside another's record.
        self.folder.file(case).unlink(missing_ok=True)
        record = {"maker": self._maker(case), "voxels": _voxels(label)}
        write_json(self.folder.record_file(case), record | {"labelled_by": "model", "confidence": confidence})
        write_volume(self.folder.file(case), label)
        return {"case": case.name, "label": label}

    def finish(self) -> None:
        names = self.segmenter.description.label_names
        distributed.on_main(lambda: write_json(self.folder.path / "records" / "label_names.json", names))
        problems = sorted(problem for share in distributed.gather(self.problems) for problem in share)
        logger.info("%d label map(s) are in %s", len(self.cases) - len(problems), self.folder.path)
        raise_problems(f"{len(problems)} scan(s) could not be labelled:", problems)
