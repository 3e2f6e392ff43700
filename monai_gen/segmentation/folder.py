"""A stored segmenter: ``segmenter.json`` and its weights. It may share a folder with a generator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.networks import nets
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError
from safetensors.torch import load_file
from torch import nn

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, register_network
from monai_gen.networks.architecture import load_exactly
from monai_gen.segmentation.pieces import are_joined, one_piece_labels
from monai_gen.utils.files import check_format_version, content_checksum, file_checksum, path_inside, read_json
from monai_gen.utils.output_folder import OutputFolder
from monai_gen.weights.model_folder import serialized

SEGMENTER_FORMAT_VERSION = 1

_DESCRIPTION = "segmenter.json"

for _class in (
    nets.UNet, nets.BasicUNet, nets.DynUNet, nets.AttentionUnet, nets.VNet, nets.HighResNet, nets.SegResNet,
    nets.SegResNetDS, nets.MedNeXt, nets.UNETR, nets.SwinUNETR,
):  # fmt: skip
    register_network(_class)


class SegmenterDescription(BaseModel):
    """``labels`` has the label of each class. Those in ``one_piece`` keep only one piece.

    It is the largest, unless they are ``joined``: together one piece too.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = SEGMENTER_FORMAT_VERSION
    architecture: Architecture
    file: str
    sha256: str
    labels: list[int]
    label_names: dict[int, str]
    one_piece: list[int]
    joined: bool = False
    window: list[PositiveInt]
    modalities: list[str]
    num_channels: PositiveInt
    intensity: IntensityRule
    target_spacing: list[PositiveFloat] | None

    @property
    def grid(self) -> WorkingGrid:
        return WorkingGrid(self.target_spacing, len(self.window))


class SegmenterFolder:
    """Reads and writes a segmenter."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    @classmethod
    def open(cls, path: Path | str) -> "SegmenterFolder":
        """A folder that must already hold a segmenter. A run's ``output_dir`` stands for its model."""
        for folder in (cls(path), cls(Path(path) / "model")):
            if folder.exists:
                return folder
        raise UserError(
            f"{path} holds no segmenter: it has no {_DESCRIPTION}. The few_labels bundle's pipeline.yaml writes one to "
            "OUTPUT_DIR/model, once its stages have run."
        )

    @property
    def exists(self) -> bool:
        return (self.path / _DESCRIPTION).is_file()

    @property
    def description(self) -> SegmenterDescription:
        path = self.open(self.path).path / _DESCRIPTION
        content = read_json(path)
        version = content.get("format_version") if isinstance(content, dict) else None
        check_format_version(path, version, SEGMENTER_FORMAT_VERSION)
        try:
            return SegmenterDescription.model_validate(content)
        except ValidationError as error:
            raise UserError(f"{path} is not valid. Copy the model folder again. {error}") from error

    @property
    def identity(self) -> str:
        """Changes with anything that changes its label maps."""
        return content_checksum(self.description.model_dump(mode="json"))

    def network(self) -> Any:
        """A stock MONAI network on the CPU, with the stored weights."""
        description = self.description
        path = path_inside(self.path, description.file)
        if not path.is_file() or file_checksum(path) != description.sha256:
            raise UserError(f"{path} is missing, or does not match its checksum. Copy the model folder again.")
        return load_exactly(description.architecture.build(), load_file(path), source=path)

    def save(
        self, network: nn.Module, data: TrainingData, *, window: Sequence[int], largest_piece: bool = True
    ) -> None:
        """Store a network that an ``Architecture`` built, whose classes are ``class_labels(data)``, all or nothing."""
        (content, checksum), before = serialized(network), self.description if self.exists else None
        one_piece = one_piece_labels(data) if largest_piece else []
        description = SegmenterDescription(
            architecture=network.architecture,  # type: ignore[arg-type]
            file=f"segmenter-{checksum[:12]}.safetensors",
            sha256=checksum,
            labels=class_labels(data),
            label_names={label: name for label, name in data.label_names.items() if label in data.labels},
            one_piece=one_piece,
            joined=are_joined(data, one_piece),
            window=list(window),
            modalities=data.modalities,
            num_channels=data.num_channels,
            intensity=data.intensity,
            target_spacing=data.grid.spacing and list(data.grid.spacing),  # type: ignore[arg-type]
        )
        output = OutputFolder(self.path, keep_aside=True)
        output.write_bytes(description.file, content)
        output.write_json(_DESCRIPTION, description.model_dump(mode="json"))
        if before is not None and before.file != description.file:
            output.remove(before.file)


def class_labels(data: TrainingData) -> list[int]:
    """The label of each class, with the background first."""
    return sorted({0, *data.labels})
