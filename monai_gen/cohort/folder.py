"""``OUTPUT_DIR/cohort``, which holds the cases and nothing else. It has a ``dataset.json`` only while it is whole."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_gen.cohort.candidates import Selection
from monai_gen.data.intensity import Channel, IntensityRule
from monai_gen.data.io.dicom.writing import write_dicom
from monai_gen.data.io.formats import read_volume
from monai_gen.data.io.sources import read_data_list
from monai_gen.generation.sample_folder import write_sample_volume
from monai_gen.generation.sample_index import Record, sample_index
from monai_gen.nnunet.cases import examine_samples
from monai_gen.nnunet.export import samples_alone
from monai_gen.utils.files import move_aside, path_inside, remove_partial_files
from monai_gen.utils.output_folder import OutputFolder

logger = logging.getLogger(__name__)

# Nothing else of a record is shared. A case's number among the draws would show where others were withheld.
_SHARED = ("modality", "channels", "labels", "fields", "from_patient", "copy_check")


class CohortFolder:
    """The run's folder keeps the list of what was written, so that not even that lies in the cohort."""

    def __init__(self, output_dir: Path, *, output_format: str = "nifti") -> None:
        self._output, self.output_format = OutputFolder(output_dir), output_format
        self.path = self._output.path / "cohort"

    def check(self) -> None:
        """Refuse any file that is not an earlier cohort's, since it would be handed over with this one."""
        remove_partial_files(self.path)
        self._output.check([self.path])

    def withdraw(self) -> None:
        """Move an earlier cohort out of the way of evidence that is not about it."""
        if self.path.exists():
            history = self._output.path / "superseded" / "cohort"
            logger.warning("The cohort that was in %s moves to %s", self.path, history)
            move_aside(self.path, history)

    def write(self, selection: Selection, label_names: Mapping[int, str]) -> None:
        """Number the cases anew, so that no gap shows where one was withheld."""
        assert all(record["from_patient"] == "nothing" for record in selection.kept)
        digits = max(len(str(selection.wanted - 1)), 3)
        names = [f"sample_{number:0{digits}d}" for number in range(selection.wanted)]
        with self._output.turn():
            self.check()
            self._output.remove(self.path / "dataset.json")
            self._output.remove(self.path)
            if self.output_format == "nnunet":
                samples = examine_samples(read_data_list(selection.folder / "selection.json"))
                index, volumes = samples_alone(samples, names)
                for file, volume in volumes:
                    write_sample_volume(self._output, self.path / file, volume, "nothing")
            else:
                pairs = zip(names, selection.kept, strict=True)
                index = sample_index([self._case(*pair, selection.folder, label_names) for pair in pairs], label_names)
            self._output.write_json(self.path / "dataset.json", index)

    def _case(self, name: str, record: Record, source: Path, label_names: Mapping[int, str]) -> dict[str, Any]:
        """Write one case, and return its row."""
        volumes = {key: read_volume(path_inside(source, record[key])) for key in ("image", "label") if key in record}
        files = {key: f"./{key}sTr/{name}.nii.gz" for key in volumes}
        if self.output_format == "dicom":
            files["dicom"], stated = f"./dicom/{name}", [Channel(**own) for own in record.get("channels", ())]
            channels = stated or IntensityRule().channels_of(record["modality"], len(volumes["image"].array))
            folder, image, label = self.path / files["dicom"], volumes["image"], volumes.get("label")
            volumes["image"] = write_dicom(
                folder, image, label, channels=channels, label_names=label_names, output=self._output
            )
        for key, volume in volumes.items():
            write_sample_volume(self._output, self.path / files[key], volume, "nothing")
        return {**files, "name": name, **{key: record[key] for key in _SHARED if key in record}}
