"""From the user's own label vocabulary to a model's, by name."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen import distributed
from monai_gen.data.cases import Case, DataList
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.alignment import align_label
from monai_gen.data.io.formats import write_volume
from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.body import body_mask
from monai_gen.data.labels.label_tables import read_label_names
from monai_gen.data.labels.names import find_label, label_ids, name_key
from monai_gen.data.volume import Volume, present_labels
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.utils.output_folder import OutputFolder

logger = logging.getLogger(__name__)


class LabelMapper:
    """Renumbers masks into ``target``, matching names whatever their case, separators or word order.

    Args:
        target: names by id; by default, MAISI's CT labels.
        aliases: own names, each with the target's name or id, for those that do not match by themselves.
        keep_unmatched: give names that the target lacks its free ids, for fine-tuning. Otherwise they are dropped.
    """

    def __init__(
        self,
        target: Mapping[int, str] | None = None,
        *,
        aliases: Mapping[str, int | str] | None = None,
        keep_unmatched: bool = False,
    ) -> None:
        target = target or ct_labels.LABEL_NAMES
        self.names, self.keep_unmatched = dict(target), keep_unmatched
        self.unmatched: set[str] = set()
        self._aliases = dict(enumerate(map(str, aliases or {})))
        self._aliased = label_ids((aliases or {}).values(), target, setting="aliases")

    def _find(self, name: str) -> int | None:
        alias = find_label(name, self._aliases, owner="The masks' table")
        is_exact = alias is not None and (self._aliases[alias] == name or name not in self.names.values())
        return self._aliased[alias or 0] if is_exact else find_label(name, self.names, owner="The masks' table")

    def table(self, labels: Collection[int], names: Mapping[int, str]) -> np.ndarray:
        """The new value of each old one."""
        table = np.zeros(max(labels) + 1, np.int16)
        for label in sorted(set(labels) - {0}):
            name = names.get(label, f"label {label}")
            found = self._find(name)
            # Two names that one table tells apart stay apart, unless an alias joins them.
            if found is not None and found not in self._aliased and name != self.names[found] in names.values():
                found = None
            if found is None:
                self.unmatched.add(name)
                if self.keep_unmatched:
                    found = next(value for value in range(1, len(self.names) + 2) if value not in self.names)
                    self.names[found] = name
            table[label] = found or 0
        return table.astype(np.uint8) if table.max() < 256 else table


def _mapped(case: Case, mapper: LabelMapper, names: Mapping[int, str], body: int | None) -> Volume:
    if case.label is None:
        raise UserError(f"{case.images[0]} has no label file.")
    mask = case.read_mask()
    if not names:
        raise UserError(f"{case.label} does not name its labels. Give a JSON table with --label_names.")
    array = mapper.table(present_labels(mask.array), names)[mask.array]
    if body is not None:
        if not case.images:
            raise UserError(
                f"{case.label} has no CT to find the body in. List its image, or use --mapped::add_body false."
            )
        ct = case.read_image()
        case.normalize(ct, IntensityRule())
        ras = mask.to_ras()
        inside = Volume(body_mask(ct)[None].astype(np.uint8), ct.affine)
        inside = mask.from_ras(align_label(inside, ras.shape, ras.affine, paths=(case.images[0], case.label)).array)
        array[(array == 0) & (inside.array > 0)] = body
    return Volume(array, mask.affine)


def map_masks(
    data_list: DataList,
    mapper: LabelMapper,
    output_dir: Path,
    *,
    label_names: Mapping[Any, Any] | Path | None = None,
    add_body: bool = True,
) -> None:
    """Write the renumbered masks, and a ``dataset.json`` that serves as ``masks``, ``mask_library`` or ``data``."""
    if not distributed.is_main():
        return
    data_list = data_list.with_label_names(read_label_names(label_names))
    names = data_list.label_names
    body = next((label for label, name in mapper.names.items() if add_body and name_key(name) == ("body",)), None)
    entries, problems = [], list(data_list.problems)
    folder = OutputFolder(output_dir)
    folder.check(["dataset.json"])
    for case in data_list.cases:
        path = Path("labelsTr", f"{case.name}.nii.gz")
        try:
            mask = _mapped(case, mapper, names, body)
            with folder.writing(path) as partial:
                write_volume(partial, mask)
        except UserError as error:
            problems.append(str(error))
        image = (
            {"image": [str(file) for file in case.images] if len(case.images) > 1 else str(case.images[0])}
            if case.images
            else {}
        )
        entries.append({**case.fields, **image, "label": f"./labelsTr/{path.name}", "modality": case.modality})
    raise_problems(f"{len(problems)} mask(s) cannot be mapped:", problems)
    unmatched = sorted(mapper.unmatched)
    folder.write_json("dataset.json", {"labels": mapper.names, "unmatched": unmatched, "training": entries})
    if unmatched:
        fate = "were given free ids" if mapper.keep_unmatched else "were dropped; see aliases and keep_unmatched"
        logger.warning("These labels did not map and %s: %s", fate, brief(unmatched, limit=200))
    logger.info("%d mapped mask(s) are listed in %s", len(entries), output_dir / "dataset.json")
