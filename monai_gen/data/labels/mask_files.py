"""One file of labels: the segments that its header names, and their voxels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from monai_gen.data.io.dicom.files import CONTOUR_MODALITIES, dicom_modality, is_dicom_file
from monai_gen.data.io.formats import read_label, read_volume, whole_labels
from monai_gen.data.io.listing import is_volume_file
from monai_gen.data.io.nrrd_files import NRRD_SUFFIXES, read_nrrd_header
from monai_gen.data.io.stored import damage_named, formats_extra
from monai_gen.data.labels.dicom_seg import decoded_segments, segment_names
from monai_gen.data.labels.label_tables import embedded_label_names
from monai_gen.data.labels.rtstruct import drawn_structures, structure_names
from monai_gen.data.volume import Volume, present_labels
from monai_gen.errors import UserError, brief

Kind = Literal["plain", "named", "organ", "layers", "SEG", "RTSTRUCT"]


@dataclass(frozen=True)
class Segment:
    """A named part of a file.

    Attributes:
        number: its value or number in the file. A file that is one organ has none.
        label: the id that it is read as. With None, the table in use has no place for it.
        rank: where segments overlap, the higher wins.
        dropped: it is read as background, because the user said so.
        written: the name that the file or its table gives it, where an alias has replaced that.
    """

    name: str
    number: int | None = None
    label: int | None = None
    layer: int = 0
    rank: int = 0
    dropped: bool = False
    written: str = ""


@dataclass(frozen=True)
class MaskFile:
    """``plain`` and ``named`` are label maps, whose names come from a data list or from the file itself."""

    path: Path
    kind: Kind = "plain"
    segments: tuple[Segment, ...] = ()

    @property
    def is_dicom(self) -> bool:
        return self.kind in CONTOUR_MODALITIES

    def pieces(self, scans: Sequence[Path]) -> Iterator[tuple[Segment, Volume]]:
        """Each segment's voxels as a boolean volume, one at a time."""
        numbers = [segment.number or 0 for segment in self.segments]
        if self.is_dicom:
            is_drawn = self.kind == "RTSTRUCT"
            volumes = drawn_structures(self.path, numbers, scans) if is_drawn else decoded_segments(self.path, numbers)
            yield from zip(self.segments, volumes, strict=True)
        elif self.kind == "organ":
            mask = read_label(self.path)
            if len(values := set(present_labels(mask.array)) - {0}) > 1:
                raise UserError(
                    f"{self.path} is taken as the mask of '{self.segments[0].name}', but has the values "
                    f"{brief(sorted(values), 5)}. Give a label map by itself, and not in a list or folder of masks."
                )
            yield self.segments[0], Volume(mask.array > 0, mask.affine)
        else:
            volume = read_volume(self.path)
            layers = whole_labels(self.path, volume.array)
            for segment in self.segments:
                if not 0 <= segment.layer < len(layers):
                    raise UserError(f"{self.path} lacks the layer of its segment '{segment.name}'. Save it again.")
                yield segment, Volume(layers[None, segment.layer] == segment.number, volume.affine)


def segments_of(names: Mapping[int, str]) -> tuple[Segment, ...]:
    return tuple(Segment(name, number, number) for number, name in names.items() if number and name)


def contour_kind(path: Path) -> Literal["SEG", "RTSTRUCT"] | None:
    """None for any other file, and for a damaged one, which its reader will name."""
    if is_volume_file(path) or not is_dicom_file(path):
        return None
    # Most files are slices, and their first few tags say so.
    pydicom = formats_extra("pydicom", path)
    with suppress(UserError), damage_named(path, pydicom.errors.InvalidDicomError, AttributeError):
        if re.match(
            "(CT|MR|Positron Emission Tomography) Image",
            pydicom.filereader.read_file_meta_info(path).MediaStorageSOPClassUID.name,
        ):
            return None
    with suppress(UserError):
        modality = dicom_modality(path)
        return "SEG" if modality == "SEG" else "RTSTRUCT" if modality == "RTSTRUCT" else None
    return None


def described(path: Path, name: str | None = None) -> MaskFile:
    """From the header alone. With a ``name``, a file is that one organ, unless it names several segments itself."""
    if kind := contour_kind(path):
        names = segment_names(path) if kind == "SEG" else structure_names(path)
        if not names:
            raise UserError(f"has {path} as a label, which holds no contour or segment. Remove it.")
        return MaskFile(path, kind, tuple(Segment(own, number, number) for number, own in names.items()))
    with suppress(UserError), damage_named(path, Exception):  # Reading the voxels will say what is wrong.
        if path.suffix.lower() in NRRD_SUFFIXES and (found := _slicer_file(path)):
            return found
        if name is None and (segments := segments_of(embedded_label_names(path))):
            return MaskFile(path, "named", segments)
    return MaskFile(path) if name is None else MaskFile(path, "organ", (Segment(name),))


def _slicer_file(path: Path) -> MaskFile | None:
    header = read_nrrd_header(path)
    indices = sorted({int(match[1]) for key in header if (match := re.match(r"Segment(\d+)_", key))})
    segments = []
    for index in indices:
        own = {key: header.get(f"Segment{index}_{key}") for key in ("Name", "ID", "LabelValue", "Layer")}
        # Before Slicer 4.11, each segment had a layer of its own, with the value 1.
        layer = int(own["Layer"] or (index if header["dimension"] > 3 else 0))
        value = int(own["LabelValue"] or 1)
        segments.append(Segment((own["Name"] or own["ID"] or f"Segment {index}").strip(), value, value, layer))
    return MaskFile(path, "layers" if header["dimension"] > 3 else "named", tuple(segments)) if segments else None
