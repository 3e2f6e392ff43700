"""What a mask model starts from, and what it stores."""

from functools import partial

from monai_gen.data.training.label_data import MaskSurvey
from monai_gen.networks import Architecture, Conditioner, Denoiser
from monai_gen.networks.conditioners.place import PositionConditioner
from monai_gen.networks.conditioners.unet_inputs import ContextConditioner
from monai_gen.weights.manifest import CaseHashes, Labels, LatentStatistics, MaskModel, Scans
from monai_gen.weights.run_model import RunModel


def mask_conditioners(spatial_dims: int) -> list[Conditioner]:
    return [PositionConditioner(spatial_dims), ContextConditioner()]


def start_mask_model(model: RunModel, declared: partial, process: object) -> Denoiser:
    """It is always new, since its code belongs to the run's own masks."""
    unet = Architecture.of(declared).build(model.seed, "mask_unet")
    return Denoiser(unet, process, conditioners=mask_conditioners(unet.spatial_dims))  # type: ignore[arg-type]


def save_mask_model(model: RunModel, denoiser: Denoiser, survey: MaskSurvey, num_steps: int) -> None:
    """It replaces any mask model that the base model has."""
    before, data, scans = model.manifest, survey.data, Scans.of(survey.data)
    description = MaskModel(
        process=denoiser.process,  # type: ignore[arg-type]
        latent=LatentStatistics(),
        channel_labels=survey.code.labels,
        shape=scans.shape,
        spacing=scans.spacing,
        num_steps=num_steps,
        size_labels=survey.size_labels,
        one_piece=survey.one_piece,
        code=survey.code,
        population=survey.population,
        norms=survey.norms,
    )
    known = model.training_cases or CaseHashes(num_unknown=before.num_training_scans)
    model.save(
        {"mask_unet": denoiser.unet},
        without=["mask_autoencoder"],
        history=model.history,
        training_cases=known.including(data.facts[case.name].scan_digest for case in survey.train),
        mask_model=description,
        labels=before.labels if before.labels.names else Labels(names=data.label_names),
    )
