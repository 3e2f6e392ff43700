"""Which labels become which in a mirror."""

import re
from collections.abc import Mapping

from monai_gen.data.labels.names import name_key

_SIDES = {"left": "left", "l": "left", "lt": "left", "right": "right", "r": "right", "rt": "right"}
# The heart's chambers are named by side, but one is no mirror image of the other. The brain's ventricles are.
_CHAMBERS, _OF_THE_BRAIN = {"ventricle", "ventricular", "atrium", "atrial"}, {"lateral", "lat"}


def mirror_pairs(names: Mapping[int, str]) -> list[tuple[int, int]]:
    """The (left, right) labels whose names differ only in that, as ``Parotid_L`` or ``LeftParotid`` do from theirs."""
    by_side: dict[str, dict[tuple[str, ...], int]] = {"left": {}, "right": {}}
    for label, name in names.items():
        words = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
        sides = [_SIDES[word] for word in words if word in _SIDES]
        if len(sides) == 1 and (_OF_THE_BRAIN & set(words) or not _CHAMBERS & set(words)):
            by_side[sides[0]][tuple(word for word in words if word not in _SIDES)] = label
    return sorted((label, by_side["right"][key]) for key, label in by_side["left"].items() if key in by_side["right"])
