"""One file of labels: the segments that its header names, and their voxels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from monai_gen.data.io.dicom.files import CONTOUR_MODALITIES, contour_kind
from monai_gen.data.io.formats import read_label, read_volume, whole_labels
from monai_gen.data.io.nrrd_files import NRRD_SUFFIXES, read_nrrd_header, slicer_segments
from monai_gen.data.io.stored import damage_named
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


def describe_mask_file(path: Path, name: str | None = None) -> MaskFile:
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
    segments = tuple(Segment(name, value, value, layer) for name, value, layer in slicer_segments(header))
    return MaskFile(path, "layers" if header["dimension"] > 3 else "named", segments) if segments else None
