"""Which cases are held out of training."""

import logging
import re
from collections.abc import Callable, Sequence

from monai_gen.data.cases import Case
from monai_gen.data.io.tables import column_key
from monai_gen.errors import UserError, brief
from monai_gen.seeding import derive_seed

logger = logging.getLogger(__name__)

GroupRule = str | Callable[[Case], object] | None


def held_out_names(
    cases: Sequence[Case], *, fraction: float, fold: int | None = None, group_by: GroupRule = None, seed: int = 0
) -> set[str]:
    """The cases of ``fold``, else the list's own ``validation`` cases, else a share of the groups drawn by seed.

    ``group_by`` is a column of the data list, a regular expression on the case's name, or a function of the case.
    """
    groups = {case.name: group_of(case, group_by) for case in cases}
    listed = {case.name for case in cases if case.fields.get("held_out") is True}
    if fold is not None:
        folds = {case.name: _fold(case) for case in cases}
        held_out = {name for name, value in folds.items() if value == str(fold)}
        if not held_out:
            raise UserError(
                f"fold is {fold}, but no case is in it. The data's folds: {brief(sorted({*folds.values()}))}."
            )
        if listed - held_out:
            logger.warning("fold is set, so these validation cases train: %s.", brief(sorted(listed - held_out)))
    else:
        held_out = listed
    if not held_out:
        order = sorted(set(groups.values()), key=lambda group: derive_seed(seed, "split", group))
        count = min(max(round(fraction * len(order)), 1 if fraction else 0), len(order) - 1)
        chosen = set(order[:count])
        return {name for name, group in groups.items() if group in chosen}
    if len(held_out) == len(cases):
        raise UserError("Every case is held out, which leaves none to train on. Choose another fold, or add cases.")
    divided = {groups[name] for name in held_out} & {group for name, group in groups.items() if name not in held_out}
    if divided:
        raise UserError(
            f"The data's own split divides the groups {brief(sorted(divided))}. Mend it, or unset group_by."
        )
    return held_out


def _fold(case: Case) -> str:
    """The same text for 1, "01" and a spreadsheet's "1,0"."""
    text = str(case.fields.get("fold"))
    try:
        return f"{float(text.replace(',', '.')):g}"
    except ValueError:
        return text


def group_of(case: Case, group_by: GroupRule) -> str:
    if group_by is None:
        return case.name
    if callable(group_by):
        return str(group_by(case))
    column = column_key(group_by)
    if column in case.fields:
        return str(case.fields[column])
    try:
        match = re.search(group_by, case.name) if re.search(r"[\\(\[.^]", group_by) else None
    except re.error as error:
        raise UserError(f"group_by is '{group_by}', which is not a valid regular expression: {error}.") from error
    if match is None:
        raise UserError(
            f"group_by is '{group_by}', but the case {case.name} has no such column, and its name does not match it "
            f"as a regular expression. Its columns: {brief(case.fields) or 'none'}."
        )
    return match[1] if match.groups() else match[0]
