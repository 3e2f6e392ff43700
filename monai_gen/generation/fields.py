"""The sentences, covariates and other columns that steer a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from monai_gen.data.io.tables import clean_keys, column_key
from monai_gen.errors import UserError, brief, suggestion
from monai_gen.generation.requests import SampleRequest
from monai_gen.utils.files import content_checksum
from monai_gen.weights import ModelFolder


def with_fields(
    requests: Sequence[SampleRequest],
    model: ModelFolder,
    *,
    text: str | None = None,
    covariates: Mapping[str, Any] | None = None,
) -> list[SampleRequest]:
    """The requests with a value for each column that the model reads: the one given, else the case's own, else none."""
    readers = [reader for item in model.manifest.all_conditioners if (reader := item.build()).columns]
    sentences = [column_key(reader.columns[0]) for reader in readers if reader.role == "text"]
    if text and not sentences:
        raise UserError("text is set, but this model was not trained on text. Train with text_column, or unset it.")
    columns = [column_key(column) for reader in readers if reader.role != "text" for column in reader.columns]
    given = clean_keys(covariates or {})
    for name in set(given) - set(columns):
        raise UserError(
            f"covariate_values has '{name}'.{suggestion(name, columns)} The model reads: {brief(columns) or 'none'}."
        )
    if not readers:
        return list(requests)
    given |= dict.fromkeys(sentences, text) if text else {}
    steered = []
    for request in requests:
        case, fields = replace(request.case, fields={**request.case.fields, **given}), dict[str, str]()
        for reader in readers:
            fields |= reader.fields_of(case)
            reader.read(reader.fields_of(case))
        digest, first = (own and content_checksum(own, fields) for own in (request.digest, request.first_digest))
        steered.append(replace(request, fields=fields, digest=digest, first_digest=first))
    return steered
