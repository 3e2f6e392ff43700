"""Conditioners on a data list's columns: a sentence, a number or a category.

They read ``batch["fields"]``, which has a list of strings for each column, or else the batch's entry of the column's
name. An empty string or NaN is the null value.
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
from monai_gen.errors import UserError, brief
from monai_gen.networks.architecture import register_network
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.utils.host_copies import on_host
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

    def _values(self, batch: Batch) -> list[Any]:
        if self.column not in (columns := batch.get("fields", batch)):
            fix = "Name it in text_column or covariates" if "fields" in batch else "Add it to the loader's batches"
            raise UserError(f"The model is conditioned on '{self.column}'. {fix}.")
        if not isinstance(values := columns[self.column], Tensor):
            return values
        return ["" if math.isnan(value) else value for value in on_host(values).reshape(len(values)).tolist()]

    def forward(self, batch: Batch) -> Inputs:
        # The leading 1 tells an average value from a missing one.
        tokens = [
            torch.cat([torch.ones(1), self.features(value)]) if value else torch.zeros(self.context_width)
            for value in map(str, self._values(batch))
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
    """A number or a category as one token for cross-attention. In generation, ``covariate_values`` gives it.

    The network's ``cross_attention_dim`` is the sum of its conditioners' ``context_width``.

    Args:
        column: its key in a batch. NaN or empty text there is a missing value.
        mean, deviation: of a number. The token has its z-score, with sines and cosines of that.
        categories: the values of a category, which is one-hot.

    Example::

        age = CovariateConditioner("age", mean=60, deviation=15)
        tokens = age({"age": torch.tensor([45.0, 70.0])})["tokens"]  # (2, 1, age.context_width)
    """

    def __init__(self, column: str, mean: float = 0.0, deviation: float = 1.0, categories: Sequence[str] = ()) -> None:
        super().__init__(column=column, mean=mean, deviation=deviation, categories=list(categories))
        self.column, self.categories = column, list(map(str, categories))
        self.covariate = Covariate(column, mean, deviation, self.categories)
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
        z = self.covariate.read(value)
        if self.categories:
            return _COVARIATE_GAIN * (torch.arange(len(self.categories)) == z)
        return _COVARIATE_GAIN * torch.tensor(
            [z, *(wave(z * rate) for rate in (1, 2) for wave in (math.sin, math.cos))]
        )


@register_network
class ClassConditioner(CovariateConditioner):
    """A class as the network's ``class_labels``. In generation, ``covariate_values`` gives it by name.

    Args:
        column: its key in a batch, which has each class's place in ``categories``, or its name.
        categories: the classes' names.
        null_class: one more of the network's ``num_class_embeds``, which stands for no class. Dropout, guidance and
            samples without a class need it.

    Example::

        finding = ClassConditioner("finding", ["healthy", "tumour"], null_class=2)
        finding({"finding": torch.tensor([1, 0])})["class_labels"]
    """

    def __init__(self, column: str, categories: Sequence[str], null_class: int | None = None) -> None:
        super().__init__(column, categories=categories)
        arguments = {"column": column, "categories": self.categories, "null_class": null_class}
        self.architecture = self.architecture.model_copy(update={"arguments": arguments})
        self.context_width, self.null_class = 0, null_class

    def _place(self, value: str | float) -> int:
        names = self.categories
        if value == "" and self.null_class is not None:
            return self.null_class
        if value == "":
            raise UserError(f"The model needs a class as '{self.column}'. Give covariate_values one of {brief(names)}.")
        if isinstance(value, str):
            return int(self.covariate.read(value))
        if value not in (*range(len(names)), self.null_class):
            raise UserError(f"The batch's '{self.column}' is {value}. Number the classes {brief(names)} from 0.")
        return int(value)

    def read(self, fields: Mapping[str, str]) -> Mapping[str, Any]:
        self._place(fields[self.column])
        return {}

    def forward(self, batch: Batch) -> Inputs:
        return {"class_labels": torch.tensor(list(map(self._place, self._values(batch))))}

    def null(self, inputs: Inputs) -> Inputs:
        if self.null_class is None:
            raise UserError(f"Dropout and guidance of '{self.column}' need a ClassConditioner with a null_class.")
        return {"class_labels": torch.full_like(inputs["class_labels"], self.null_class)}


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
