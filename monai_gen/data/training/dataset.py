"""A checked training set: its cases, their split, and what a model should record of them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from monai_gen.data.cases import Case
from monai_gen.data.contrast_roles import ContrastRoles
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.names import describe_labels, label_ids, name_key
from monai_gen.data.training.survey import CaseFacts, number_list
from monai_gen.data.volume import Volume
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.utils.modalities import MODALITY_CODES, is_ct

REGION_KEYS = ("top_region_index", "bottom_region_index")


@dataclass(frozen=True)
class TrainingData:
    """Made by ``check_data``. Sizes and spacings are those on ``grid``, and ``patients`` has each case's patient."""

    train: list[Case]
    validation: list[Case]
    facts: dict[str, CaseFacts]
    label_names: dict[int, str]
    intensity: IntensityRule
    label_bits: int
    roi_labels: list[int]
    text_column: str | None = None
    covariate_columns: Sequence[str] = ()
    _: KW_ONLY
    categorical: Sequence[str] = ()
    grid: WorkingGrid = WorkingGrid()
    patients: Mapping[str, str] = field(default_factory=dict)
    contrast_roles: ContrastRoles | None = None

    @property
    def spatial_dims(self) -> int:
        return self.grid.spatial_dims

    @property
    def cases(self) -> list[Case]:
        return self.train + self.validation

    @property
    def labelled(self) -> bool:
        return any(case.label for case in self.train)

    @property
    def num_channels(self) -> int:
        return self.facts[self.train[0].name].num_channels

    @cached_property
    def labels(self) -> list[int]:
        """The labels that occur in training cases."""
        return sorted({label for case in self.train for label in self.facts[case.name].labels})

    @property
    def modalities(self) -> list[str]:
        """The commonest first."""
        return [name for name, _ in Counter(case.modality or "unknown" for case in self.train).most_common()]

    @property
    def shapes(self) -> np.ndarray:
        return np.array([self.facts[case.name].shape for case in self.train])

    @property
    def has_large_scans(self) -> bool:
        """Whether the median scan has over 64**3 voxels, or in 2D 96**2 pixels, which the CPU presets treat apart."""
        sizes = self.shapes[:, : self.spatial_dims].prod(axis=1)
        return bool(np.median(sizes) > (64**3 if self.spatial_dims == 3 else 96**2))

    @property
    def spacings(self) -> np.ndarray:
        return np.array([self.facts[case.name].spacing for case in self.train])

    def ids_of(self, labels: Iterable[int | str]) -> list[int]:
        return label_ids(labels, self.label_names, setting="roi_labels")

    def entries(self, case: Case) -> dict[str, Any]:
        """A case's numeric entries of the batch: its spacing, modality and body regions."""
        facts = self.facts[case.name]
        code = MODALITY_CODES[case.modality or "unknown"]
        return {"spacing": list(facts.spacing), "modality": code, **case_regions(case, facts.labels, self.label_names)}

    def fields(self, case: Case) -> dict[str, str]:
        """The case's sentence and covariates, by column. A missing one is empty."""
        return {
            column: str(case.fields.get(column, "")) for column in (self.text_column, *self.covariate_columns) if column
        }

    def network_input(self, case: Case) -> Volume:
        """What the autoencoder reads: the scan on the working grid, and about 0-1."""
        scan = case.normalize(case.read_image(), self.intensity)
        return self.grid.working(scan) if self.facts[case.name].is_regridded else scan

    def network_label(self, case: Case) -> Volume | None:
        """The label map on the same grid."""
        facts = self.facts[case.name]
        label = case.read_label(facts.own_shape or facts.shape, np.array(facts.affine))
        return self.grid.working_label(label) if label and facts.is_regridded else label

    def ct(self, case: Case) -> Volume | None:
        """The case's first CT contrast in HU, on its own RAS grid, or None if it has none."""
        channels = self.intensity.channels_of(case.modality or "unknown", self.facts[case.name].num_channels)
        index = next((index for index, channel in enumerate(channels) if is_ct(channel.modality)), None)
        if index is None or case.latent is not None:
            return None
        scan = case.read_image()
        return Volume(scan.array[index : index + 1], scan.affine)

    def fingerprint(self) -> dict[str, Any]:
        """What must stay the same, case by case, for a run to continue."""
        return {
            case.name: [role, self.facts[case.name].digest[:16], self.entries(case) | self.fields(case)]
            for role, cases in (("train", self.train), ("validation", self.validation))
            for case in cases
        }

    def summary(self) -> str:
        def span(values: np.ndarray) -> str:
            ends = zip(values.min(0), values.max(0), strict=True)
            return " x ".join(
                f"{low:.4g}" if f"{low:.4g}" == f"{high:.4g}" else f"{low:.4g}-{high:.4g}" for low, high in ends
            )

        patients = len(set(self.patients.values()))
        of_patients = f" of {patients} patient(s)" if 0 < patients < len(self.cases) else ""
        return (
            f"Data: {len(self.train)} training and {len(self.validation)} held-out cases{of_patients}, "
            f"{sum(case.label is not None for case in self.cases)} with labels; {', '.join(self.modalities)}\n"
            f"  size {span(self.shapes)} voxels; spacing {span(self.spacings)} mm\n"
            f"  labels: {describe_labels(self.labels, self.label_names) or 'none'}"
        )


def case_regions(case: Case, labels: Sequence[int], names: Mapping[int, str]) -> dict[str, list[float]]:
    """The data list's top and bottom regions, or else those that the mask shows in MAISI's labels."""
    listed = {key: vector for key in REGION_KEYS if (vector := number_list(case, key, 4))}
    if len(listed) == len(REGION_KEYS):
        return listed
    shared = [
        label for label in labels if name_key(names.get(label, "")) == name_key(ct_labels.LABEL_NAMES.get(label, "?"))
    ]
    return ct_labels.region_vectors(ct_labels.regions_present(shared))
