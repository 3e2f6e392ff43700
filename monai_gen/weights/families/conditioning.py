"""What the families share in starting and saving conditioners."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError
from monai_gen.networks import Conditioner
from monai_gen.networks.conditioned import Conditioned
from monai_gen.weights.manifest import Scans
from monai_gen.weights.run_model import RunModel


def lacking_in_base(model: RunModel, wanted: Sequence[Conditioner]) -> list[Conditioner]:
    known = dict(zip(model.conditions(()), model.base_manifest.conditioners, strict=False))
    for item in wanted:
        if item.channels and known.get(item.name, item.architecture) != item.architecture:
            raise UserError(
                f"base_model reads its {item.name} as {known[item.name].arguments}, and this run would as "
                f"{item.architecture.arguments}. Use its settings, or a base_model that has no such input."
            )
    return [item for item in wanted if item.name not in known]


def refuse_new_context(added: Sequence[Conditioner]) -> None:
    if names := [conditioner.name for conditioner in added if conditioner.context_width]:
        raise UserError(
            f"base_model has no cross-attention for {', '.join(names)}, and none can be added to a trained network. "
            "Unset text_column and covariates, or start from a model that has only its autoencoder."
        )


def with_seeded_weights(conditioners: Sequence[Conditioner], seed: int) -> list[Conditioner]:
    """One that has weights is built again from the run's seed."""
    return [item.architecture.build(seed, item.name) if item.state_dict() else item for item in conditioners]


def learned_parts(conditioners: Iterable[Conditioner]) -> dict[str, nn.Module]:
    return {f"{item.name}_conditioner": item for item in conditioners if item.state_dict()}


def generator_sections(model: RunModel, network: Conditioned, data: TrainingData) -> dict[str, Any]:
    conditioners = [conditioner.architecture for conditioner in network.conditioners.values()]
    return {"conditioners": conditioners, "scans": Scans.of(data, model.base_manifest.scans)}
