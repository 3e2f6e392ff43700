"""The sentences, covariates and other columns that steer a sample."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_gen.data.cases import Case
from monai_gen.data.io.tables import NESTED_SUFFIXES, TABLE_SUFFIXES, clean_keys, column_key, csv_rows, read_table
from monai_gen.errors import UserError, brief, collected, raise_problems, suggestion
from monai_gen.generation.requests import SampleRequest, check_count
from monai_gen.networks import Conditioner, CovariateConditioner
from monai_gen.utils.files import content_checksum
from monai_gen.weights.manifest import Manifest

Row = dict[str, str]
# Values by column, of which any may be a list; or rows; or a file with either.
Values = Mapping[str, Any] | Sequence[Mapping[str, Any]] | str | os.PathLike

_PROBLEMS_SHOWN = 12


class CheckedRows(list[Row]):
    """What ``Columns.rows`` returns, and takes again without reading it twice."""


class Columns:
    """The columns that a model reads, and the values that samples are given for them.

    Args:
        text: the sentence of every sample whose row has none.
    """

    def __init__(self, manifest: Manifest, text: str | None = None) -> None:
        built: Iterable[Conditioner] = (item.build() for item in manifest.all_conditioners)
        self.readers = [reader for reader in built if reader.columns]
        self.names = [column_key(column) for reader in self.readers for column in reader.columns]
        self.covariates = {own.column: own.covariate for own in self.readers if isinstance(own, CovariateConditioner)}
        self._sentences = [column_key(reader.columns[0]) for reader in self.readers if reader.role == "text"]
        if text and not self._sentences:
            raise UserError("text is set, but this model was not trained on text. Train with text_column, or unset it.")
        self.text = dict.fromkeys(self._sentences, text) if text else {}

    def rows(self, values: Values | None, *, setting: str = "covariate_values") -> CheckedRows:
        """At least one row. Lists give every combination. All that the model cannot read is refused at once."""
        if isinstance(values, CheckedRows):
            return values
        if isinstance(values, str | os.PathLike):
            setting, values = f"{setting}, in {values},", self._table(Path(values).expanduser(), setting)
        if isinstance(values, Mapping):
            values = _combinations(values, setting)
        if not isinstance(values, Sequence | None) or not all(isinstance(row, Mapping) for row in values or ()):
            raise UserError(
                f"{setting} is {values!r:.80}. Give a dictionary, a list of dictionaries, or a table's file."
            )
        rows, problems = CheckedRows(), list[str]()
        given: Sequence[Any] = values or [{}]
        for row in given:
            with collected(problems):
                rows.append(self._checked(row))
        problems = list(dict.fromkeys(problems))
        raise_problems(f"{setting} has what the model cannot read:", problems[:_PROBLEMS_SHOWN])
        return rows

    def _table(self, path: Path, setting: str) -> Any:
        if path.suffix.lower() not in TABLE_SUFFIXES:
            raise UserError(f"{setting} is {path}. Give a dictionary, or a file that ends in {brief(TABLE_SUFFIXES)}.")
        if path.suffix.lower() in NESTED_SUFFIXES:
            content = read_table(path)
        else:
            # Where no line names a known column, the first is the header, and its names are refused.
            rows = csv_rows(path, lambda cells: 3 if set(map(column_key, cells)) & {*self.names} else bool(cells), "")
            raise_problems(f"{setting} cannot be read:", [f"{row.place} {row.fault}" for row in rows if row.fault])
            content = [row.cells for row in rows]
        if not content:
            raise UserError(f"{setting} is {path}, which has no rows. Add one for each wanted sample, under a header.")
        return content

    def _checked(self, given: Mapping[str, Any]) -> Row:
        row = {key: str(_plain(value)) for key, value in clean_keys(given).items()}
        if self._sentences and "text" in row and "text" not in self.names:
            row |= dict.fromkeys(self._sentences, row.pop("text"))
        for name in (name for name in row if name not in self.names):
            known = brief(self.names) or "none"
            raise UserError(f"There is no column '{name}'.{suggestion(name, self.names)} The model reads: {known}.")
        for reader in self.readers:
            if all((fields := reader.fields_of(Case("sample", fields=row))).values()):
                reader.read(fields)
        return row

    def fields_of(self, case: Case, row: Row) -> Row:
        """A value for each column: the row's, else the case's own, else none."""
        case, fields = replace(case, fields={**case.fields, **row}), Row()
        for reader in self.readers:
            reader.read(own := reader.fields_of(case))
            fields |= own
        return fields

    def steered(self, request: SampleRequest, row: Row) -> SampleRequest:
        if not self.readers:
            return request
        fields = self.fields_of(request.case, self.text | row)
        digest, first = (own and content_checksum(own, fields) for own in (request.digest, request.first_digest))
        return replace(request, fields=fields, digest=digest, first_digest=first)

    def for_each_row(self, requests: Sequence[SampleRequest], rows: Sequence[Row]) -> list[SampleRequest]:
        """Each request once for each row, so that no mask belongs to one class. The rows take turns in the index."""
        check_count(len(requests) * len(rows))
        steered = []
        for request, (place, row) in itertools.product(requests, enumerate(rows)):
            own = request.for_row(row) if row and request.for_row else request
            steered.append(
                self.steered(replace(own, index=own.index * len(rows) + place) if len(rows) > 1 else own, row)
            )
        return steered


def _plain(value: Any) -> Any:
    """An array or a tensor as a list, or as a number."""
    return value.tolist() if hasattr(value, "tolist") else value


def _combinations(values: Mapping[str, Any], setting: str) -> list[dict[str, Any]]:
    """The last column changes fastest."""
    choices: dict[str, Sequence[Any]] = {}
    for name, value in zip(values, map(_plain, values.values()), strict=True):
        value = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        choices[name] = value if isinstance(value, list | tuple | range) else [value]
        if not choices[name]:
            raise UserError(f"{setting} has an empty list for '{name}'. Give it a value, or leave it out.")
    check_count(math.prod(map(len, choices.values())))
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]
