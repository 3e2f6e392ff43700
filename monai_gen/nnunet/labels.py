"""One table of consecutive label ids for real cases and samples."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_gen.data.labels.names import describe_labels, ids_named, ignore_label, label_ids
from monai_gen.errors import UserError, brief
from monai_gen.nnunet.cases import CaseSet
from monai_gen.nnunet.regions import Region, renumbered

logger = logging.getLogger(__name__)

_BACKGROUND, _IGNORE = "background", "ignore"


@dataclass(frozen=True)
class LabelTable:
    """``names`` is in the order of the new ids. ``real`` and ``synthetic`` take old ids to new ones."""

    names: list[str]
    real: dict[int, int]
    synthetic: dict[int, int]
    regions: Sequence[Region] = ()

    def dataset_entries(self) -> dict[str, Any]:
        """The entries of ``dataset.json``."""
        plain = {name: label for label, name in enumerate(self.names)}
        if not self.regions:
            return {"labels": plain}
        unions = {name: labels if len(labels) > 1 else labels[0] for name, labels, _ in self.regions}
        last = {_IGNORE: plain[_IGNORE]} if _IGNORE in plain else {}
        order = [region.painted for region in self.regions]
        return {"labels": {_BACKGROUND: 0, **unions, **last}, "regions_class_order": order}

    def renumber(self, array: np.ndarray, *, synthetic: bool) -> np.ndarray:
        """A label that is not in the table becomes background."""
        ids = self.synthetic if synthetic else self.real
        kind = np.uint8 if len(self.names) <= 256 else np.int16
        return np.array([ids.get(label, 0) for label in range(int(array.max()) + 1)], kind)[array]


def _stated(names: Mapping[int, str]) -> dict[int, str]:
    """Without the background, and the stand-ins that a samples' folder has for unnamed labels."""
    return {label: name for label, name in names.items() if label and name != f"label {label}"}


def _namesake(label: int, name: str, names: Mapping[int, str]) -> int | None:
    """The real label of this name. An exact name wins, and then the same id."""
    found = ids_named(name, names)
    if len(found) > 1 and label not in found:
        raise UserError(
            f"The samples' label '{name}' could be any of {describe_labels(found, names)} in the data. Tell them apart "
            "with --label_names."
        )
    return label if label in found else next(iter(found), None)


def _real_ids(real: CaseSet) -> set[int]:
    return {*_stated(real.label_names), *real.labels, *(n for region in real.regions for n in region.labels if n)}


def _counterparts(real: CaseSet, samples: CaseSet) -> tuple[dict[int, str], dict[int, int]]:
    """Names by the real cases' ids, with further ids for the samples' own labels, and that id for each sample's id."""
    names, theirs = _stated(real.label_names), _stated(samples.label_names)
    own = _real_ids(real)
    ids = {label: _namesake(label, theirs[label], names) for label in samples.labels if label in theirs}
    matched = {label: found for label, found in ids.items() if found is not None}
    by_id = []
    for label in sorted(samples.labels - set(matched)):
        if label in own and label not in matched.values() and not (label in names and label in theirs):
            matched[label] = label
            by_id += [label] * (label in names or label in theirs)
        else:
            matched[label] = max([0, *own, *matched.values()]) + 1
        names.setdefault(matched[label], theirs.get(label, f"label {label}"))
    if by_id:
        logger.warning(
            "The labels %s have a name only in the data or only in the samples, so they are matched by id. If that is "
            "wrong, name the data's with --label_names.", describe_labels(by_id, names),
        )  # fmt: skip
    return {label: names.get(label, f"label {label}") for label in sorted({*own, *names})}, matched


def _distinct(names: Mapping[int, str], order: Iterable[int]) -> list[str]:
    """nnU-Net's table is by name."""
    counts = Counter([_BACKGROUND, *names.values()])
    return [_BACKGROUND, *(names[label] + f" {label}" * (counts[names[label]] > 1) for label in order)]


def _warn_of_changes(table: LabelTable) -> None:
    for whose, ids in (("data", table.real), ("samples", table.synthetic)):
        if changes := [f"{table.names[to]} from {old} to {to}" for old, to in sorted(ids.items()) if old != to]:
            logger.warning("Labels of the %s are renumbered for nnU-Net: %s.", whose, ", ".join(changes))


def _kept_by_default(real: CaseSet, names: Mapping[int, str], matched: Mapping[int, int]) -> set[int]:
    """The data's labels. Whatever else the samples mark is background in the real cases, and must be so in both."""
    own = _real_ids(real)
    extra = {label for label in set(names) - own if names[label] != "body"}
    if extra and (unmatched := real.labels - set(matched.values()) - {ignore_label(names)}):
        raise UserError(
            f"Only the samples have the labels {brief(names[label] for label in sorted(extra))}, and only the data has "
            f"{describe_labels(unmatched, names)}. If some are the same, give the data's the samples' names with "
            "--label_names. If not, choose the labels to export with --save_labels."
        )
    return own


def match_labels(real: CaseSet, samples: CaseSet, *, keep: Sequence[int | str] | None = None) -> LabelTable:
    """The data's labels in their own order, then those that only samples have, and last nnU-Net's ``ignore``.

    Args:
        keep: the labels to export, by name or by the data's id; by default the data's. The others become background.
    """
    names, matched = _counterparts(real, samples)
    if keep is None:
        kept = _kept_by_default(real, names, matched)
    else:
        kept = set(label_ids(keep, names, setting="save_labels")) - {0}
    if unknown := kept - set(names):
        raise UserError(f"save_labels has {brief(sorted(unknown))}. The labels are: {describe_labels(names, names)}.")
    if not kept & real.labels:
        raise UserError("No real case has any label but the background. Check the label maps, and save_labels.")
    if (ignored := ignore_label(names)) is not None:
        names[ignored], kept = _IGNORE, kept | {ignored}
    if dropped := set(names) - kept:
        logger.info("These labels become background: %s.", describe_labels(dropped, names))
    order = sorted(kept, key=lambda label: (label == ignored, label))
    new = {label: index for index, label in enumerate(order, start=1)}
    own, final = {label: new[label] for label in _real_ids(real) & kept}, _distinct(names, order)
    theirs = {label: new[counterpart] for label, counterpart in matched.items() if counterpart in kept}
    table = LabelTable(final, own, theirs, renumbered(real.regions, own, final))
    _warn_of_changes(table)
    return table
