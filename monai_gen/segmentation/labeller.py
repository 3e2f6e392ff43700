"""The stage that writes a label map for each scan."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.engines import Workflow

from monai_gen import distributed
from monai_gen.data import Volume
from monai_gen.data.cases import Case
from monai_gen.data.io.formats import read_image, read_label, write_volume
from monai_gen.engines.workflow import JobEngine
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.segmentation.scans import ScanSegmenter
from monai_gen.utils.files import array_checksum, content_checksum, file_checksum, read_json
from monai_gen.utils.output_folder import OutputFolder

logger = logging.getLogger(__name__)

_NAMES = "records/label_names.json"


class LabelFolder:
    """``NAME.nii.gz`` for each scan, with a record of what made it."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self._labels, self._records = OutputFolder(path), OutputFolder(path, keep_aside=True)

    def file(self, case: Case) -> Path:
        return self._labels.path / f"{case.name}.nii.gz"

    def record_file(self, case: Case) -> Path:
        return self._records.path / "records" / "labels" / f"{case.name}.json"

    def record(self, case: Case) -> dict[str, Any]:
        return read_json(path) if (path := self.record_file(case)).exists() else {}

    def check(self, cases: Sequence[Case]) -> None:
        """Refuse if these cases' files may not be replaced. Earlier releases noted a checksum of the voxels."""
        for case in (case for case in cases if self.file(case).exists() and "voxels" in self.record(case)):
            if self.record(case)["voxels"] == array_checksum(read_label(self.file(case)).array.astype("int16")):
                self._labels.adopt(self.file(case))
                self._labels.adopt(self.record_file(case))
        self._labels.check(map(self.file, cases))

    def check_names(self, names: Mapping[int, str], cases: Sequence[Case]) -> None:
        """Refuse ``names`` if they would rename the labels of other scans than ``cases``."""
        before = read_json(self.path / _NAMES) if (self.path / _NAMES).exists() else {}
        now = {str(label): name for label, name in names.items()}
        renamed = [label for label, name in before.items() if now.get(label) != name]
        others = set(self._labels.path.glob("[!.]*.nii.gz")) - set(map(self.file, cases))
        if renamed and others:
            raise UserError(
                f"{self.path} holds label maps of other scans, in which the labels {brief(renamed)} have other names "
                "than this segmenter's. Choose a new output_dir."
            )

    def write(self, case: Case, label: Volume, record: Mapping[str, Any]) -> None:
        # In this order, a kill leaves no file beside another's record.
        self._labels.check(self._labels.remove(self.file(case)))
        self._records.write_json(self.record_file(case), record)
        with self._labels.writing(self.file(case)) as partial:
            write_volume(partial, label)

    def write_names(self, names: Mapping[int, str]) -> None:
        self._records.write_json(_NAMES, names)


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
        distributed.on_main_at_length(self._check_folder)
        super().__init__(cases, is_done=self._is_current, handlers=handlers)

    def _maker(self, case: Case) -> str:
        files = [own for path in case.images for own in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        contents = [file_checksum(file) for file in files if file.is_file()]
        return content_checksum(self.segmenter.identity, contents, case.modality, case.channels, self.confidence)

    def _is_current(self, case: Case) -> bool:
        return self.folder.file(case).exists() and self.folder.record(case).get("maker") == self._maker(case)

    def _check_folder(self) -> None:
        self.folder.check([case for case in self.cases if not self._is_current(case)])
        self.folder.check_names(self.segmenter.description.label_names, self.cases)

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
        self.folder.write(case, label, {"maker": self._maker(case), "labelled_by": "model", "confidence": confidence})
        return {"case": case.name, "label": label}

    def finish(self) -> None:
        names = self.segmenter.description.label_names
        distributed.on_main(lambda: self.folder.write_names(names))
        problems = sorted(problem for share in distributed.gather(self.problems) for problem in share)
        logger.info("%d label map(s) are in %s", len(self.cases) - len(problems), self.folder.path)
        raise_problems(f"{len(problems)} scan(s) could not be labelled:", problems)
