"""The JSON file that describes a model folder."""

import re
import secrets
from collections.abc import Container, Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.labels.anatomy import Norm
from monai_gen.data.labels.mask_code import MaskCode
from monai_gen.data.labels.names import name_key
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.population import Population
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.diffusion.process import DiscreteProcess, FlowProcess
from monai_gen.diffusion.student import StudentProcess
from monai_gen.lesions.profile import LesionProfile
from monai_gen.networks import Architecture
from monai_gen.networks.conditioned import EARLY
from monai_gen.networks.conditioners.base import Role
from monai_gen.networks.conditioners.masks import ControlConditioner, MaskConditioner
from monai_gen.networks.latent_spaces import Voxels, image_dims
from monai_gen.utils.files import content_checksum
from monai_gen.weights.organ_sizes import SizeDistribution

MODEL_FORMAT_VERSION = 4
LEARNED, VOXELS = "learned", "voxels"

AnyProcess = Annotated[FlowProcess | DiscreteProcess, Field(discriminator="kind")]
ImageProcess = Annotated[FlowProcess | DiscreteProcess | StudentProcess, Field(discriminator="kind")]
Triple = tuple[float, float, float]


def _part_name(name: str) -> str:
    """Exports name files and folders after a network."""
    if not re.fullmatch(r"\w[\w +-]{0,99}", name):
        raise ValueError("a network's name may hold only letters, digits, spaces, _, + and -")
    return name


def _weights_file(name: str) -> str:
    if not re.fullmatch(r"\w[\w .+-]{0,199}\.(safetensors|pt)", name):
        raise ValueError(f"'{name}' points outside the model folder, or is not the name of a weights file")
    return name


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class StoredNetwork(_Section):
    """``trained_on`` is the checksum of the network before it in the chain, when this one was trained.

    An autoencoder that keeps an earlier one's latents has that one's checksum as ``stands_for``, and one that came
    from ``latent_space`` has a checksum that covers its arguments too. In a packaged bundle all networks share one
    PyTorch file, whose checksum is ``shared_sha256``.
    """

    architecture: Architecture
    file: Annotated[str, AfterValidator(_weights_file)]
    sha256: str
    trained_on: str | None = None
    stands_for: str | None = None
    shared_sha256: str | None = None

    @property
    def identity(self) -> str:
        """A checksum that changes when what was built on this network no longer fits it."""
        return self.stands_for or self.sha256

    @property
    def file_sha256(self) -> str:
        return self.shared_sha256 or self.sha256


class LatentStatistics(_Section):
    shift: list[float] = [0.0]
    scale: list[float] = [1.0]


class SamplingDefaults(_Section):
    """``guidance`` has a scale for each conditioner, by name, and ``early`` for an early U-Net."""

    num_steps: PositiveInt = 15
    solver: str = "multistep"
    guidance: dict[str, float] = {}

    def guidance_for(self, conditioners: Container[str], given: Mapping[str, float | None]) -> dict[str, float]:
        """The scales that are given, and the model's own for the other conditioners in use."""
        defaults = {name: scale for name, scale in self.guidance.items() if name in conditioners or name == EARLY}
        return defaults | {name: scale for name, scale in given.items() if scale is not None}


class IntensityLimit(_Section):
    """The range in which the median over these labels must lie."""

    labels: list[int]
    low: float
    high: float


class MaskModel(_Section):
    """A diffusion model of label maps, which is told a size for each of ``size_labels``. MAISI's has none of those.

    It denoises a ``code``, for a case that is drawn from ``population``. ``one_piece`` labels keep only their largest
    piece, and a mask far from ``norms`` is drawn again. MAISI's and those of formats 1 to 3 have an autoencoder in
    place of the code, whose channel ``k`` stands for ``channel_labels[k]``. The latter draw from ``sizes``.
    """

    process: AnyProcess
    latent: LatentStatistics
    channel_labels: list[int]
    shape: tuple[int, int, int]
    spacing: Triple
    num_steps: PositiveInt = 50
    size_labels: list[int] | None = None
    sizes: SizeDistribution | None = None
    one_piece: list[int] = []
    code: MaskCode | None = None
    population: Population | None = None
    norms: list[Norm] = []

    @property
    def absent(self) -> list[float]:
        """For each of ``size_labels``, the share of cases that lack it."""
        if self.population:
            return [size.absent for size in self.population.sizes]
        return self.sizes.absent if self.sizes else []

    @model_validator(mode="after")
    def _has_its_sizes(self) -> "MaskModel":
        if len(self.size_labels or ()) != len(self.absent):
            raise ValueError("sizes must describe each of size_labels")
        if (self.code is None) != (self.population is None):
            raise ValueError("code and population belong together")
        return self


class Scans(_Section):
    """What the U-Net was trained on. The first modality, ``shape`` and ``spacing`` are the defaults of generation.

    ``unplaced_spacing`` is set if a user's loader gave images that had no place in space, such as PNG files. Others of
    that kind are then taken as they are stored, with this spacing.
    """

    modalities: list[str]
    shape: tuple[int, int, int]
    spacing: Triple
    spacing_range: tuple[Triple, Triple] | None = None
    field_of_view_range: tuple[Triple, Triple] | None = None
    unplaced_spacing: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None

    @classmethod
    def of(cls, data: TrainingData, base: "Scans | None" = None) -> "Scans":
        def extremes(values: np.ndarray, earlier: Any) -> Any:
            values = np.concatenate([values, earlier]) if earlier else values
            return values.min(0).round(4).tolist(), values.max(0).round(4).tolist()

        return cls(
            modalities=list(dict.fromkeys([*data.modalities, *(base.modalities if base else [])])),
            shape=np.median(data.shapes, axis=0).astype(int).tolist(),
            spacing=np.median(data.spacings, axis=0).round(4).tolist(),
            spacing_range=extremes(data.spacings, base and base.spacing_range),
            field_of_view_range=extremes(data.spacings * data.shapes, base and base.field_of_view_range),
        )


class Labels(_Section):
    """``seen`` occurred in training. With a ``body`` label, everything outside the mask is air.

    ``body_is_optional`` says that training made that label from the CT, and also showed masks without it.
    With ``clears_air``, what lies around the body that the model draws for such a mask is air too.
    """

    names: dict[int, str] = {}
    seen: list[int] = []
    body: int | None = None
    intensity_limits: dict[str, IntensityLimit] = {}
    body_is_optional: bool = False
    clears_air: bool = False

    @classmethod
    def of(cls, data: TrainingData, base: "Labels") -> "Labels":
        names = {**data.label_names, **base.names}
        bodies = [label for label in data.labels if label and name_key(names.get(label, "")) == ("body",)]
        seen = sorted({*data.labels, *base.seen})
        own = cls(names=names, seen=seen, body=next(iter(bodies), None), intensity_limits=base.intensity_limits)
        return own.with_added_body(base.body if base.body_is_optional and not bodies else None)

    def with_added_body(self, label: int | None) -> "Labels":
        if label is None:
            return self
        names, seen = {label: "body", **self.names}, sorted({*self.seen, label})
        body = {"body": label, "body_is_optional": True, "clears_air": True}
        return self.model_copy(update={"names": names, "seen": seen, **body})


class CaseHashes(_Section):
    """Salted hashes of the training scans' voxels. A run's records hold them, and no manifest does.

    ``num_unknown`` counts the scans of a base model that came without its records.
    """

    salt: str = Field(default_factory=lambda: secrets.token_hex(16))
    hashes: list[str] = []
    num_unknown: int = 0

    def hash(self, scan_digest: str) -> str:
        return content_checksum(self.salt, scan_digest)[:24]

    def __contains__(self, scan_digest: str) -> bool:
        return self.hash(scan_digest) in self.hashes

    @property
    def num_scans(self) -> int:
        return len(self.hashes) + self.num_unknown

    def including(self, scan_digests: Iterable[str]) -> "CaseHashes":
        return self.model_copy(update={"hashes": sorted({*self.hashes, *map(self.hash, scan_digests)})})


class Origin(_Section):
    """The published variant that the model was imported from, and the checksum of each part's source file."""

    variant: str
    files: dict[str, str]


class Manifest(_Section):
    """``mask_conditioner`` gives the ControlNet's ``control``, and ``control_conditioners`` its other own inputs.

    ``unet_reads_augmentation`` says that the U-Net was trained with the codes of augmented copies. ``licence``
    names the terms that these weights and all that derives from them are under, and ``licence_text`` has their wording.
    ``pretrained_autoencoder`` is the Hugging Face name, or else the class, of an autoencoder that is never trained.
    ``lesions`` is all that inserting them needs, so a model that has it may have no network.
    """

    format_version: Literal[4] = 4
    networks: dict[Annotated[str, AfterValidator(_part_name)], StoredNetwork] = {}
    intensity: IntensityRule | None = None
    latent: LatentStatistics | None = None
    process: ImageProcess | None = None
    conditioners: list[Architecture] = []
    mask_conditioner: Architecture | None = None
    control_conditioners: list[Architecture] = []
    sampling: SamplingDefaults = SamplingDefaults()
    scans: Scans | None = None
    labels: Labels = Labels()
    mask_model: MaskModel | None = None
    num_training_scans: NonNegativeInt = 0
    origin: Origin | None = None
    licence: str | None = None
    licence_text: str | None = None
    token_grid: tuple[int, int, int] | None = None
    target_spacing: list[PositiveFloat] | None = None
    unet_reads_augmentation: bool = False
    pretrained_autoencoder: str | None = None
    lesions: LesionProfile | None = None

    @property
    def checksums(self) -> dict[str, str]:
        """Of each part that was learnt."""
        lesions = {"lesions": content_checksum(self.lesions.model_dump(mode="json"))} if self.lesions else {}
        return {part: stored.sha256 for part, stored in self.networks.items()} | lesions

    @property
    def trained_here(self) -> bool:
        """Whether this package has trained it on scans, and has not only imported it."""
        return self.num_training_scans > 0

    @property
    def is_student(self) -> bool:
        """Whether it samples in a few fixed calls."""
        return isinstance(self.process, StudentProcess)

    @property
    def spatial_dims(self) -> int:
        if (stored := self.networks.get("autoencoder")) is None:
            return self.lesions.spatial_dims if self.lesions else 3
        own = stored.architecture.encoder
        dims = own.arguments.get("spatial_dims") or getattr(own.network_class, "spatial_dims", None)
        return dims or image_dims(own.skeleton()) or 3

    @property
    def latent_space(self) -> str:
        """``learned``, ``voxels``, or the name of its pretrained autoencoder."""
        stored = self.networks.get("autoencoder")
        is_identity = stored is not None and stored.architecture.name == Voxels.__name__
        return VOXELS if is_identity else self.pretrained_autoencoder or LEARNED

    @property
    def grid(self) -> WorkingGrid:
        return WorkingGrid(self.target_spacing, self.spatial_dims)

    @property
    def all_conditioners(self) -> list[Architecture]:
        return [*self.conditioners, *self.control_conditioners, *filter(None, [self.mask_conditioner])]

    def conditioner(self, class_name: str) -> Architecture | None:
        """The U-Net's or the ControlNet's conditioner of this class."""
        return next((item for item in self.all_conditioners if item.name == class_name), None)

    def with_role(self, role: Role) -> Any:
        """The conditioner that has this role, without its trained weights, or None."""
        found = (item for item in self.all_conditioners if getattr(item.network_class, "role", None) == role)
        return next((item.build() for item in found), None)

    @property
    def follows_masks(self) -> bool:
        return self.with_role("mask") is not None

    @property
    def label_bits(self) -> int | None:
        """The bit planes of a ControlNet that reads masks as such."""
        kind = self.mask_conditioner.network_class if self.mask_conditioner else object
        if not issubclass(kind, MaskConditioner) or issubclass(kind, ControlConditioner):
            return None
        return self.networks["controlnet"].architecture.arguments["conditioning_embedding_in_channels"]

    @property
    def scan_task(self) -> str | None:
        """What the model does with a given scan, if it takes one."""
        if self.lesions and not self.networks.keys() & {"unet", "transformer"}:
            return "inpainting"
        scan = self.with_role("scan")
        return scan.task if scan else "reconstruction" if self.with_role("code") else None
