"""nnU-Net's regions: unions of labels that it trains on in place of the labels themselves."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from monai_gen.data.cases import DataList
from monai_gen.data.labels.names import ignore_label
from monai_gen.errors import brief

logger = logging.getLogger(__name__)


class Region(NamedTuple):
    """A prediction paints each region in turn, with the label ``painted``."""

    name: str
    labels: Sequence[int]
    painted: int


def regions_of(data_list: DataList) -> list[Region]:
    """In the order of ``regions_class_order``, where a label with a name of its own is a region too."""
    if not data_list.regions:
        return []
    names, unions = data_list.declared_names or {}, list(data_list.regions.items())
    single = {label: name for label, name in names.items() if name not in data_list.regions}
    single = {label: name for label, name in single.items() if label not in (0, ignore_label(names))}
    order = data_list.regions_class_order
    if len(order) != len(single) + len(unions) or sum(label in single for label in order) != len(single):
        logger.warning(
            "The data's regions_class_order does not fit its regions, so these are left out and the plain labels are "
            "exported: %s.", brief(data_list.regions),
        )  # fmt: skip
        return []
    parts = [(single[label], (label,)) if label in single else unions.pop(0) for label in order]
    return [Region(name, labels, label) for (name, labels), label in zip(parts, order, strict=True)]


def renumbered(regions: Sequence[Region], ids: Mapping[int, int], names: Sequence[str]) -> list[Region]:
    """The regions in new ``ids``, and one more for each other label of ``names``. None if a label has no new id."""
    if not regions:
        return []
    ids = {0: 0, **ids}
    if lost := [region.name for region in regions if not {*region.labels, region.painted} <= set(ids)]:
        logger.warning("The regions %s lose labels, so the plain labels are exported.", brief(lost))
        return []
    own = [Region(name, [ids[label] for label in labels], ids[painted]) for name, labels, painted in regions]
    covered = {0, ignore_label(dict(enumerate(names))), *(label for region in own for label in region.labels)}
    return own + [Region(name, [label], label) for label, name in enumerate(names) if label not in covered]
