"""What a mask model is told: sizes of organs and tumours, and for MAISI's version 2 the patient."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.names import find_label
from monai_gen.data.training.population import ABSENT
from monai_gen.errors import UserError, brief, suggestion

logger = logging.getLogger(__name__)

# The sizes in the context of MAISI's mask models, as labels: organs, then five tumours. 28 stands for both lungs.
SIZE_LABELS = (10, 1, 12, 4, 62, *ct_labels.TUMORS)
SIZE_LABELS_V2 = (1, 3, 12, 4, 62, 14, 5, 28, 10, *ct_labels.TUMORS)
_NAMES_V2 = ct_labels.LABEL_NAMES | {28: "lung"}
_MIDDLE_SIZE = 0.5


class _Measure(NamedTuple):
    unit: str
    divisor: float
    trained: tuple[float, float]


_MEASURES = {
    "age": _Measure("years", 120, (19, 87)),
    "weight": _Measure("kg", 200, (22, 144)),
    "bmi": _Measure("kg/m²", 75, (18, 63)),
}
_PATIENT = ("age", "sex", "weight", "bmi")
_SEXES = {"f": 0.0, "female": 0.0, "m": 1.0, "male": 1.0}


def given_sizes(
    sizes: Mapping[str, float], labels: Sequence[int], names: Mapping[int, str], optional: Sequence[int]
) -> dict[int, float]:
    """Each size by its place in the context. Only ``optional`` labels may be absent."""
    controlled = [names.get(label, str(label)) for label in labels]
    ids = dict(enumerate(map(str, labels)))
    short = {index: "colon cancer" for index, name in enumerate(controlled) if name == "colon cancer primaries"}
    given = {}
    for name, size in sizes.items():
        found = (find_label(str(name), own, owner="anatomy_sizes") for own in (dict(enumerate(controlled)), ids, short))
        if (position := next((index for index in found if index is not None), None)) is None:
            raise UserError(
                f"anatomy_sizes has '{name}'.{suggestion(name, controlled)} It controls: {', '.join(controlled)}."
            )
        if position in given:
            raise UserError(f"anatomy_sizes names {controlled[position]} twice. Keep one.")
        if not (0 <= size <= 1 or (size == ABSENT and labels[position] in optional)):
            raise UserError(
                f"anatomy_sizes gives {name} the size {size}. Use 0-1, or -1 for none of a label that may be absent."
            )
        given[position] = float(size)
    return given


def _tumours_in(anatomy: Collection[int], labels: Sequence[int]) -> dict[int, float]:
    return {labels.index(label): _MIDDLE_SIZE for label in ct_labels.TUMORS if label in anatomy}


def size_vector(
    sizes: Mapping[str, float], *, anatomy: Sequence[int] = (), examples: Sequence[Sequence[float]] = ()
) -> list[float]:
    """The context of MAISI's version 1. Sizes that are left out come from the nearest of ``examples``.

    Without examples they are 0.5 for organs and for tumours in ``anatomy``, and -1 for other tumours.
    """
    vector = [ABSENT if label in ct_labels.TUMORS else _MIDDLE_SIZE for label in SIZE_LABELS]
    given = _tumours_in(anatomy, SIZE_LABELS) | given_sizes(sizes, SIZE_LABELS, ct_labels.LABEL_NAMES, ct_labels.TUMORS)
    if examples:
        target = given or dict(enumerate(vector))
        vector = list(min(examples, key=lambda row: sum(abs(row[index] - size) for index, size in target.items())))
    return [given.get(index, size) for index, size in enumerate(vector)]


def context_v2(
    sizes: Mapping[str, float], *, anatomy: Sequence[int] = (), demographics: Mapping[str, Any] | None = None
) -> list[float]:
    """The context of MAISI's version 2: 14 sizes, age, sex, weight, BMI and an unused height. -1 is not given."""
    given = _tumours_in(anatomy, SIZE_LABELS_V2) | given_sizes(sizes, SIZE_LABELS_V2, _NAMES_V2, SIZE_LABELS_V2)
    if len(chosen := [_NAMES_V2[SIZE_LABELS_V2[index]] for index, size in given.items() if size != ABSENT]) > 1:
        logger.warning(
            "The mask model was trained on one size at a time, and is given %s. It may follow them poorly. "
            "Version 1 takes several.", brief(chosen),
        )  # fmt: skip
    patient = _patient(demographics or {})
    context = [given.get(index, ABSENT) for index in range(len(SIZE_LABELS_V2))]
    return [*context, *(patient.get(name, ABSENT) for name in _PATIENT), ABSENT]


def _patient(demographics: Mapping[str, Any]) -> dict[str, float]:
    scaled = {}
    for key, value in demographics.items():
        if (name := key.strip().casefold()) not in _PATIENT:
            raise UserError(f"demographics has '{key}'. The mask model was trained on: {brief(_PATIENT)}.")
        if name in scaled:
            raise UserError(f"demographics names {name} twice. Keep one.")
        scaled[name] = _sex(value) if name == "sex" else _measured(name, value)
    if {"weight", "bmi"} <= set(scaled):
        raise UserError("demographics has weight and bmi, which the mask model hardly saw together. Keep one.")
    return scaled


def _sex(value: Any) -> float:
    if (word := str(value).strip().casefold()) not in _SEXES:
        raise UserError(f"demographics gives the sex '{value}'. Use F or M.")
    return _SEXES[word]


def _measured(name: str, value: Any) -> float:
    unit, divisor, (low, high) = _MEASURES[name]
    try:
        number = float(str(value))
    except ValueError:
        number = -1
    if not 0 <= number <= divisor:
        raise UserError(f"demographics gives the {name} '{value}'. Use a number from 0 to {divisor}, in {unit}.")
    if not low <= number <= high:
        logger.warning("The %s is %g %s, and the mask model was trained on %g to %g.", name, number, unit, low, high)
    return number / divisor


def tumours_of(context: Sequence[float], labels: Sequence[int]) -> list[int]:
    """The tumours that have a size in a context of one of MAISI's mask models."""
    return [label for label in ct_labels.TUMORS if context[labels.index(label)] != ABSENT]
