"""A column of the data list as numbers or as categories, and how often training shows a rare category."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from monai_gen.data.patients import is_patient_column
from monai_gen.errors import UserError, brief, suggestion

_MAX_CATEGORIES = 64
# With this many cases, a column that differs for every one of them names them.
_FEWEST_IDS = 5
# A number with so few values, such as 0 and 1 or a grade, names classes.
MOST_NUMBERED_CLASSES = 8
# Repeats of fewer patients would teach those patients, and not their class.
_FEWEST_REPEATED = 5
_MISSING = {"na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "missing", "unknown", "-", "?", "."}


def _number(value: str) -> float | None:
    try:
        number = float(re.sub(r"^([+-]?\d+),(\d{1,2})$", r"\1.\2", value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


@dataclass(frozen=True)
class Covariate:
    """With ``categories`` it is one of them, whatever its letter case. Without, it is a number."""

    column: str
    mean: float = 0.0
    deviation: float = 1.0
    categories: Sequence[str] = ()

    @classmethod
    def fit(cls, column: str, values: Sequence[str], *, categorical: bool = False) -> "Covariate":
        """To the training cases that have a value."""
        numbers = [] if categorical else [number for value in values if (number := _number(value)) is not None]
        if len(numbers) == len(values):
            return cls(column, float(np.mean(numbers)), float(np.std(numbers)) or 1.0)
        words = [] if categorical else sorted({value.casefold() for value in values if _number(value) is None})
        if grouped := [word for word in words if re.fullmatch(r"[+-]?\d{1,3}([.,'\s]\d{3})+([.,]\d+)?", word)]:
            raise UserError(f"The covariate '{column}' has {brief(grouped, 3)}. Write numbers without thousands marks.")
        if len(numbers) > len(values) / 2 or (numbers and set(words) <= _MISSING):
            raise UserError(
                f"The covariate '{column}' mixes numbers with {brief(words)}. Leave a missing value empty, or name "
                "the column in the setting categorical."
            )
        categories = sorted({value.casefold() for value in values})
        if len(categories) > _MAX_CATEGORIES:
            raise UserError(
                f"The covariate '{column}' has {len(categories)} categories. Group them into {_MAX_CATEGORIES} or "
                "fewer."
            )
        if is_patient_column(column) or len(categories) == len(values) >= _FEWEST_IDS:
            raise UserError(
                f"The covariate '{column}' tells patients apart, and the model would carry its values. Leave it out of "
                "covariates, or group its values into categories that several patients share."
            )
        return cls(column, categories=categories)

    def as_target(self, value: str) -> float:
        """For a classifier: the category's place or else -1, or the number itself or else NaN."""
        if self.categories:
            return self.read(value) if value else -1
        return math.nan if (number := _number(value)) is None else number

    def read(self, value: str) -> float:
        """The category's place, or the number's z-score."""
        number = _number(value)
        if not self.categories:
            if number is None:
                raise UserError(f"The covariate '{self.column}' is '{value}', and the model expects a number.")
            return (number - self.mean) / self.deviation
        # A flag or a spreadsheet may write the site 01 as 1.
        equal = [name for name in self.categories if name.casefold() == value.casefold()] or [
            name for name in self.categories if number is not None and _number(name) == number
        ]
        if len(equal) != 1:
            raise UserError(
                f"The covariate '{self.column}' is '{value}'.{suggestion(value, self.categories)} "
                f"The model knows: {brief(self.categories, _MAX_CATEGORIES)}."
            )
        return self.categories.index(equal[0])


def rare_class_repeats(
    values: Mapping[str, str], patients: Mapping[str, str], *, max_repeats: int, categorical: bool = False
) -> dict[str, int]:
    """How many more times an epoch shows each case of a rare class.

    A class that is 16 times as rare as the commonest is shown 4 times. Evening them out would teach copies.

    Args:
        values: each case's text in one column, by the case's name.
        patients: each case's patient, if that is not the case itself.
        max_repeats: the most times that an epoch shows a case.
    """
    classes = defaultdict[float | str, list[str]](list)
    for name, value in values.items():
        if value:
            classes[value.casefold() if (number := _number(value)) is None else number].append(name)
    is_numeric = not categorical and all(isinstance(key, float) for key in classes)
    if is_numeric and len(classes) > MOST_NUMBERED_CLASSES:
        return {}
    commonest = max(map(len, classes.values()), default=0)
    return {
        name: min(round(math.sqrt(commonest / len(names))), max_repeats) - 1
        for names in classes.values()
        if len({patients.get(name, name) for name in names}) >= _FEWEST_REPEATED
        for name in names
    }
