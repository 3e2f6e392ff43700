"""Conditioners on a data list's columns, through cross-attention: a sentence, a number or a category.

They read ``batch["fields"]``, which has a list of strings for each column. An empty string is the null value.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gen.data.training.covariates import Covariate
from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError
from monai_gen.networks.architecture import register_network
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.utils.pretrained import load_pretrained

DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_PROBE = "No acute finding."
# About the length of a sentence's token. With a length near 1, a short run hardly learns to use a covariate.
_COVARIATE_GAIN = 10.0


class TextEncoder:
    """A sentence as the unit-length mean of a frozen Hugging Face encoder's tokens. It loads on first use."""

    def __init__(self, name: str | Path | None = None) -> None:
        self.name = name or DEFAULT_TEXT_ENCODER
        self.embed = lru_cache(2**16)(self._embed)

    @cached_property
    def _parts(self) -> list[Any]:
        return [
            load_pretrained(self.name, setting="text_encoder", kind=kind) for kind in ("AutoTokenizer", "AutoModel")
        ]

    @torch.no_grad()
    def _embed(self, sentence: str) -> Tensor:
        tokenizer, network = self._parts
        with torch.autocast("cpu", enabled=False):
            tokens = network(**tokenizer(sentence, return_tensors="pt", truncation=True)).last_hidden_state[0]
        return torch.nn.functional.normalize(tokens.float().mean(0), dim=0)

    def signature(self) -> list[float]:
        """A few numbers that tell this encoder from another, wherever it is loaded from."""
        return [round(value, 4) for value in self.embed(_PROBE)[:8].tolist()]


class _FieldConditioner(Conditioner):
    column: str

    @property
    def columns(self) -> Sequence[str]:  # type: ignore[override]
        return (self.column,)

    def features(self, value: str) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Inputs:
        columns: Any = self._take(batch, "fields")
        if self.column not in columns:
            raise UserError(f"The model is conditioned on '{self.column}'. Name it in text_column or covariates.")
        # The leading 1 tells an average value from a missing one.
        tokens = [
            torch.cat([torch.ones(1), self.features(value)]) if value else torch.zeros(self.context_width)
            for value in columns[self.column]
        ]
        return {"tokens": torch.stack(tokens)[:, None]}


@register_network
class TextConditioner(_FieldConditioner):
    """One token for a sentence: its embedding, less ``centre``, times ``scale``.

    Reports differ in a few words, so their embeddings lie close together until they are centred and scaled.
    """

    name = "text"
    role = "text"

    def __init__(self, column: str, centre: Sequence[float], scale: float, signature: Sequence[float]) -> None:
        super().__init__(column=column, centre=list(centre), scale=scale, signature=list(signature))
        self.column, self.centre, self.scale, self.signature = column, np.float32(centre), scale, signature  # type: ignore[arg-type]
        self.context_width, self.encoder = len(centre) + 1, TextEncoder()

    @classmethod
    def fit(cls, column: str, sentences: Sequence[str], encoder: TextEncoder) -> "TextConditioner":
        vectors = torch.stack([encoder.embed(sentence) for sentence in sentences])
        spread = float((vectors - vectors.mean(0)).square().mean().sqrt())
        centre = [round(value, 5) for value in vectors.mean(0).tolist()]
        return cls(column, centre, round(1 / max(spread, 1e-3), 2), encoder.signature())

    def connect(self, *, text_encoder: TextEncoder | None = None, **_: Any) -> None:
        self.encoder = text_encoder or self.encoder
        if not np.allclose(self.encoder.signature(), self.signature, atol=2e-3):
            raise UserError(
                f"The model was not trained with the text encoder '{self.encoder.name}'. Set text_encoder to its own."
            )

    def features(self, value: str) -> Tensor:
        return (self.encoder.embed(value) - torch.from_numpy(self.centre)) * self.scale


@register_network
class CovariateConditioner(_FieldConditioner):
    """One token for a column: one-hot over ``categories``, or else a number's z-score with its sines and cosines."""

    def __init__(self, column: str, mean: float = 0.0, deviation: float = 1.0, categories: Sequence[str] = ()) -> None:
        super().__init__(column=column, mean=mean, deviation=deviation, categories=list(categories))
        self.column, self.mean, self.deviation, self.categories = column, mean, deviation, list(categories)
        self.name, self.context_width = "covariate_" + column.replace(".", "_"), 1 + (len(categories) or 5)

    @property
    def kind(self) -> str:
        return "covariate"

    def read(self, fields: Mapping[str, str]) -> Mapping[str, Any]:
        if fields[self.column]:
            self.features(fields[self.column])
        return {}

    @classmethod
    def fit(cls, column: str, values: Sequence[str], *, categorical: bool = False) -> "CovariateConditioner":
        return cls(**asdict(Covariate.fit(column, values, categorical=categorical)))

    def features(self, value: str) -> Tensor:
        z = Covariate(self.column, self.mean, self.deviation, self.categories).read(value)
        if self.categories:
            return _COVARIATE_GAIN * (torch.arange(len(self.categories)) == z)
        return _COVARIATE_GAIN * torch.tensor(
            [z, *(wave(z * rate) for rate in (1, 2) for wave in (math.sin, math.cos))]
        )


def conditioners_for_fields(data: TrainingData, text_encoder: TextEncoder | None = None) -> list[Conditioner]:
    """Conditioners for the data's text and covariates, fitted to the training cases that have a value."""

    def values(column: str) -> list[str]:
        return [value for case in data.train if (value := data.fields(case)[column])]

    text = [
        TextConditioner.fit(name, values(name), text_encoder or TextEncoder()) for name in [data.text_column] if name
    ]
    return [
        *text,
        *(
            CovariateConditioner.fit(column, values(column), categorical=column in data.categorical)
            for column in data.covariate_columns
        ),
    ]
