"""The modality of a sample, from its case's and those that the model knows."""

import logging
from collections.abc import Iterable, Sequence

from monai_gen.data.cases import Case
from monai_gen.errors import brief, raise_problems

logger = logging.getLogger(__name__)


def fitting_modality(stated: str | None, known: Sequence[str]) -> str | None:
    """The known one that is, covers or narrows the stated: ``mri`` fits ``mri_t2``, and ``mri_t1`` does not."""
    if stated is None or stated == "unknown":
        return stated if stated in known else known[0]
    related = (name for name in known if f"{name}_".startswith(f"{stated}_") or stated.startswith(f"{name}_"))
    return stated if stated in known else next(related, "unknown" if "unknown" in known else None)


def check_modalities(cases: Iterable[Case], known: Sequence[str]) -> None:
    """Refuse each row that asks for a modality which the model lacks, and warn where only its data set says so."""
    foreign = [case for case in cases if fitting_modality(case.modality, known) is None]
    raise_problems(
        f"The model knows only {brief(known)}. Correct these rows, or set --modality for all of them:",
        list(dict.fromkeys(f"{case.files[0]} is {case.modality}." for case in foreign if "modality" in case.fields)),
    )
    if foreign:
        logger.warning(
            "The data set of %s is %s, which the model does not know. The samples are %s.",
            brief(dict.fromkeys(case.name for case in foreign), 3), foreign[0].modality, known[0],
        )  # fmt: skip
