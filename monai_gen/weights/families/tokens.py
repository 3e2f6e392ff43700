"""Start and save of a token model."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, Conditioner
from monai_gen.networks.token_model import SPECIAL_TOKENS, TokenModel, start_with_grid_positions
from monai_gen.weights.families.conditioning import (
    generator_sections,
    lacking_in_base,
    learned_parts,
    refuse_new_context,
    with_seeded_weights,
)
from monai_gen.weights.run_model import RunModel
from monai_gen.weights.safe_load import load_torch_file

# MONAI's transformer stores a dense causal mask in every layer.
_MAX_POSITIONS = 8192


def token_grid(data: TrainingData, factor: int) -> list[int]:
    """The smallest grid of tokens that holds every case."""
    grid = (-(-np.max([data.facts[case.name].shape for case in data.cases], axis=0) // factor)).tolist()
    if math.prod(grid) > _MAX_POSITIONS:
        raise UserError(
            f"The largest scan is {grid} tokens, over the limit of {_MAX_POSITIONS} in all. Give autoencoder_channels "
            "another level, or crop the scans."
        )
    return grid


def new_transformer(
    declared: partial, codes: int, grid: Sequence[int], *, with_context: bool, weights: Path | None, seed: int
) -> Any:
    """``weights`` is a PyTorch file with the state dictionary of such a transformer."""
    own = Architecture.of(declared)
    sizes = {"num_tokens": codes + SPECIAL_TOKENS, "max_seq_len": math.prod(grid), "with_cross_attention": with_context}
    architecture = Architecture(name=own.name, arguments=own.arguments | sizes)
    if weights is not None:
        return architecture.load(load_torch_file(weights), source=weights)
    transformer = architecture.build(seed, "transformer")
    start_with_grid_positions(transformer, grid)
    return transformer


def start_token_model(
    model: RunModel,
    declared: partial,
    data: TrainingData,
    extra: Sequence[Conditioner] = (),
    *,
    weights: Path | None = None,
    **outside: Any,
) -> TokenModel:
    codebook = model.codec().codebook
    if model.base is not None and (transformer := model.from_base("transformer")) is not None:
        refuse_new_context(lacking_in_base(model, extra))
        conditioners = model.base.conditioners(**outside)
        return TokenModel(transformer, codebook, model.base_manifest.token_grid or (), conditioners=conditioners)
    grid = token_grid(data, model.stored("autoencoder").architecture.stride)
    transformer = new_transformer(
        declared, len(codebook), grid, with_context=bool(extra), weights=weights, seed=model.seed
    )
    conditioners = model.connected(with_seeded_weights(extra, model.seed), **outside)
    return TokenModel(transformer, codebook, grid, conditioners=conditioners)


def save_token_model(run: RunModel, model: TokenModel, data: TrainingData) -> None:
    networks = {"transformer": model.transformer, **learned_parts(model.conditioners.values())}
    run.store(networks, data, token_grid=model.grid, **generator_sections(run, model, data))
