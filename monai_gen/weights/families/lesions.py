"""Learning a run's lesions, and adding them to its model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen import __version__, distributed
from monai_gen.data.labels.names import describe_labels
from monai_gen.data.training.dataset import TrainingData
from monai_gen.lesions.hosts import Site
from monai_gen.lesions.learning import learn_profile
from monai_gen.lesions.profile import LesionProfile
from monai_gen.utils.files import content_checksum, write_json
from monai_gen.utils.seeding import derive_seed
from monai_gen.weights.manifest import CaseHashes, Labels, Scans
from monai_gen.weights.run_model import RunModel
from monai_gen.weights.safe_load import read_document, validated

logger = logging.getLogger(__name__)


def fit_lesions(data: TrainingData, labels: Sequence[int], cache: Path, max_scans: int = 100) -> LesionProfile | None:
    """From up to ``max_scans`` of the training scans that have these labels. None if there is nothing to learn."""
    ill = [case for case in data.train if case.images and set(labels) & set(data.facts[case.name].labels)]
    ill = sorted(ill, key=lambda case: derive_seed("lesions", case.name))[:max_scans]
    patients = [data.patients.get(case.name, case.name) for case in ill]
    contents = [[data.facts[case.name].digest, case.modality] for case in ill]
    key = content_checksum(__version__, contents, patients, list(labels), data.spatial_dims)
    path = Path(cache, f"{key[:24]}.json")

    def sites() -> Iterator[tuple[str, Site]]:
        for patient, case in zip(patients, ill, strict=True):
            yield patient, Site.of(case, case.read_image(), data.intensity, labels, data.spatial_dims)

    def fit() -> LesionProfile | None:
        if not path.exists():
            profile = learn_profile(sites, len(ill), data.spatial_dims)
            write_json(path, {"profile": profile and profile.model_dump(mode="json")})
        return validated(dict[str, LesionProfile | None], read_document(path), source=path).get("profile")

    return distributed.on_main_at_length(fit) if ill else None


@dataclass(frozen=True)
class LesionExport:
    """Stores the profile, with all that a model needs to insert lesions before it has any network."""

    model: RunModel
    data: TrainingData
    profile: LesionProfile

    def run(self) -> None:
        distributed.on_main(self._save)
        for kind in self.profile.kinds:
            names, volume = self.data.label_names, kind.shape.largest
            logger.info(
                "Learnt %s: it lies in %s, and a scan's largest has %.3g to %.3g ml.",
                describe_labels(kind.labels, names), describe_labels(kind.hosts, names) or "unlabelled tissue",
                *np.exp([volume.at(-2), volume.at(2)]) / 1000,
            )  # fmt: skip

    def _save(self) -> None:
        model, data, before = self.model, self.data, self.model.manifest
        known = model.training_cases or CaseHashes(num_unknown=before.num_training_scans)
        cases = known.including(data.facts[case.name].scan_digest for case in data.train)
        sections: dict[str, Any] = {"lesions": self.profile, "num_training_scans": cases.num_scans}
        if not model.has("unet"):
            sections |= {"scans": Scans.of(data), "labels": Labels.of(data, model.base_manifest.labels)}
        if not model.has("autoencoder"):
            sections["intensity"] = data.intensity
        if any(value != getattr(before, name) for name, value in sections.items()):
            model.save(training_cases=cases, **sections)
