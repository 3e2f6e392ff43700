"""``aliases``: label names, each with the name or id of the label that it is read as."""

from collections.abc import Collection, Mapping, Sequence

from monai_gen.data.labels.masks import Masks
from monai_gen.data.labels.names import find_label, ids_named
from monai_gen.errors import UserError, brief, suggestion

Aliases = Mapping[str, int | str]

BACKGROUND = "background"


def _written_names(all_masks: Sequence[Masks], names: Mapping[int, str]) -> dict[str, int | None]:
    """Every name before any alias, with its id. The table's come first."""
    found: dict[str, int | None] = {name: label for label, name in names.items()}
    for segment in (segment for masks in all_masks for file in masks.files for segment in file.segments):
        found.setdefault(segment.written or segment.name, segment.number)
    return found


def _named(name: object, written: Collection[str]) -> list[str]:
    table = dict(enumerate(written))
    return [table[index] for index in ids_named(str(name), table)]


def _target(target: int | str, written: Mapping[str, int | None]) -> str | None:
    """A name as the data spells it. None for an id that has no name."""
    text = str(target).strip()
    if text.isdecimal() and text not in written:
        return next((name for name, label in written.items() if label == int(text)), None) if int(text) else BACKGROUND
    table = dict(enumerate(written))
    found = find_label(text, table, owner="aliases")
    return text if found is None else BACKGROUND if written[table[found]] == 0 else table[found]


def new_names(all_masks: Sequence[Masks], names: Mapping[int, str], aliases: Aliases) -> dict[str, str]:
    """The name that each aliased name is read as."""
    written = _written_names(all_masks, names) if aliases else {}
    targets = {own: _target(target, written) for name, target in aliases.items() for own in _named(name, written)}
    return {name: target for name, target in targets.items() if target}


def check_aliases(all_masks: Sequence[Masks], names: Mapping[int, str], aliases: Aliases) -> None:
    """Refuse an alias that does nothing, since a slip of the pen would leave two labels apart."""
    written = _written_names(all_masks, names) if aliases else {}
    for name, target in aliases.items():
        if not _named(name, written):
            raise UserError(
                f"aliases has '{name}', which is no label's name.{suggestion(str(name), written)} "
                f"Known names: {brief(written) or 'none; set label_names'}."
            )
        if _target(target, written) is None:
            raise UserError(f"aliases reads '{name}' as {target}, which is no named label's id. Give a name.")


def merged_table(names: Mapping[int, str], renamed: Mapping[str, str]) -> dict[int, str]:
    """The table with one id for names that have become one: that of the name that stays, or else the lowest."""
    table = {label: name for label, name in names.items() if renamed.get(name, name) == name}
    for label, name in sorted(names.items()):
        if label not in table and renamed[name] not in (*table.values(), BACKGROUND):
            table[label] = renamed[name]
    return dict(sorted(table.items()))
