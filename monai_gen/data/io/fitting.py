"""For a folder that is not understood: which files are masks, and patterns that would fit it."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.io.columns import LABEL_WORDS, known_modality
from monai_gen.data.io.dicom.files import contour_kind
from monai_gen.data.io.formats import read_volume
from monai_gen.data.io.listing import FORMAT_ADVICE, is_volume_file, volume_stem
from monai_gen.data.io.patterns import Cells, FolderTree, Pattern, files_of
from monai_gen.errors import UserError, brief

_MASK_WORD = re.compile(
    rf"(?<![a-z])({LABEL_WORDS}|labelstr|dseg|gt|ground|(ground)?truth|annotations?)(?![a-z])", re.I
)
_COMMON_FOLDER = re.compile(
    rf"((images?|imgs?|scans?|volumes?|slices|dicoms?|dcm|nifti|nii|raw|data(set)?|anat|derivatives|all|{LABEL_WORDS}"
    r"|train(ing)?|test(ing)?|val(id|idation)?|hgg|lgg|benign|malignant|normal)(tr|ts)?[\W_]*)+"
    r"|(site|cent(er|re)|hospital|scanner|vendor|cohort|group|class|grade|subset|split|fold|batch|part|visit|timepoint)"
    r"[\W_]*\w{1,2}|(task|dataset)\d+_[a-z]+|.*(train(ing)?|test|validation)[\W_]*(input|data|set)",
    re.I,
)
_MOST_READ = 4
_MOST_READ_FOR_ADVICE = 24
_MOST_EXAMPLES = 400
_MOST_TRIED = 12


def could_be_patient(name: str) -> bool:
    """False for a folder that is named after what it holds, such as ``images``, ``train`` or ``T1``."""
    return not _COMMON_FOLDER.fullmatch(name) and not known_modality(name)


def has_mask_word(text: str) -> bool:
    return bool(_MASK_WORD.search(text))


def _holds_labels(path: Path) -> bool:
    """Whether a file has whole numbers in flat regions, which noise denies to a scan."""
    with suppress(UserError):
        array = read_volume(path).array
        if path.suffix.lower() in (".jpg", ".jpeg"):  # Compression has blurred them, but leaves black and white apart.
            is_binary = (array > 215).sum() > 0.85 * (array > 48).sum() and (array < 8).mean() > 0.1
            is_flat = (array[:, 1:] == array[:, :-1]).mean() > 0.6
            return bool(is_binary or has_mask_word(path.name) or (is_flat and has_mask_word(path.parent.name)))
        if has_mask_word(path.name) and array.min() >= 0 and array.max() <= 1:  # A mask with soft edges.
            return True
        inside = array[:, 1:] != 0
        flat = np.count_nonzero(inside & (array[:, 1:] == array[:, :-1]))
        values = np.unique(array[:, 1:][inside])
        is_whole = bool((values > 0).all() and np.allclose(values, values.round(), atol=0.01))
        return is_whole and (len(values) < 4 or (len(values) < 256 and flat > 0.6 * inside.sum()))
    return False


def _family(path: Path) -> str:
    """What files of one kind share: their name but for its numbers."""
    return re.sub(r"\d+", "0", f"{path.parent.name}/{path.name}")


def masks_among(paths: Collection[Path]) -> list[Path]:
    """Some masks among files that are named in several ways. One file is read for each of the likeliest ways."""
    examples = {_family(path): path for path in paths if path.is_file() and (is_volume_file(path) or is_bitmap(path))}
    likeliest = sorted(examples.values(), key=lambda path: (not has_mask_word(path.name), path.stat().st_size))
    return [path for path in likeliest[:_MOST_READ] if _holds_labels(path)]


def mask_among_scans(paths: Collection[Path]) -> Path | None:
    """A mask, if the files are neither all scans nor all masks."""
    if len(set(map(_family, paths))) < 2 or not (masks := masks_among(paths)):
        return None
    others = [path for path in paths if _family(path) not in set(map(_family, masks))]
    largest = max(others, key=lambda p: (p.is_dir(), not has_mask_word(p.name), p.stat().st_size), default=None)
    return masks[0] if largest and (largest.is_dir() or not _holds_labels(largest)) else None


def refusal(folder: Path, cause: str) -> UserError:
    """An error that says ``cause``, and gives patterns that have been tried on the folder."""
    tree = FolderTree(folder)
    volumes = _volumes(tree)
    if not volumes:
        suffixes = sorted({path.suffix for path in tree.paths if path.suffix and path.is_file()})
        others = f" Its files end in {brief(suffixes)}, and no such format is read. {FORMAT_ADVICE}" * bool(suffixes)
        return UserError(f"{folder} holds no scan or mask.{others}")
    flags, rows = _best_patterns(tree, volumes)
    if not rows:
        return UserError(
            f"{cause} Say where the scans and labels are with --image_pattern and --label_pattern, as in "
            f"'{{patient}}/ct.nii.gz', or name them in a data list. It has {brief(map(tree.paths.get, volumes), 6)}."
        )
    labelled = sum("label" in row for row in rows)
    advice = "Check that {patient} is" if "patient" in rows[0] else "If a patient has several, write {patient} for"
    return UserError(
        f"{cause} The settings below read it as {len(rows)} case(s), {labelled} with a label. {advice} the patient's "
        f"id.\n  {flags}"
    )


def _volumes(tree: FolderTree) -> list[Path]:
    """Volume files, DICOM series and contours. Pictures count only where there is none of those."""
    files = [path for path in tree.paths if not path.is_dir()]
    found = dict.fromkeys(tree.as_label(path) for path in files if not is_bitmap(path))
    return [path for path in found if path and path != tree.folder] or [path for path in files if is_bitmap(path)]


def _best_patterns(tree: FolderTree, volumes: Sequence[Path]) -> tuple[str, list[Cells]]:
    """Of the patterns that the names suggest, the pair that reads the most, as flags, and its rows."""
    is_mask = cache(_mask_rule(tree, volumes))
    masks, scans = ([path for path in volumes if is_mask(path) == wanted] for wanted in (True, False))
    siblings = Counter(path.parent for path in tree.paths if path.is_dir())
    images, labels = _candidates(tree, scans, siblings, "contrast"), _candidates(tree, masks, siblings, "label")
    pairs = [pair for pair in product(images or [None], [*labels, None]) if any(pair)]
    sample = _sample(tree, volumes)
    scores = {pair: _score(rows) for pair in pairs if (rows := _sound_rows(sample, *pair, is_mask))}
    for pair in sorted(scores, key=scores.__getitem__, reverse=True)[:_MOST_TRIED]:
        if rows := _sound_rows(tree, *pair, is_mask):
            flags = zip(("--image_pattern", "--label_pattern"), pair, strict=True)
            return " ".join(f"{flag} {shlex.quote(text)}" for flag, text in flags if text), rows
    return "", []


def _sample(tree: FolderTree, volumes: Sequence[Path]) -> FolderTree:
    """Of a large tree, the files that share their rarest number with one of a few, which keeps cases whole."""
    if len(volumes) <= _MOST_EXAMPLES:
        return tree
    numbers = {path: {int(own) for own in re.findall(r"\d+", tree.paths[path])} for path in tree.paths}
    counts = Counter(number for own in numbers.values() for number in own)
    kept = {min(numbers[path], key=counts.__getitem__, default=None) for path in volumes[:: len(volumes) // 12]}
    return tree.only([path for path, own in numbers.items() if not own or own & kept])


def _sound_rows(tree: FolderTree, image: str | None, label: str | None, is_mask: Callable[[Path], bool]) -> list[Cells]:
    """The rows of two patterns, or none if they would be refused or would misread the folder."""
    try:
        rows = tree.rows(Pattern(image, "image") if image else None, Pattern(label, "label") if label else None)
    except UserError:
        return []
    contrasts, organs = (
        {tuple(sorted(row[key])) for row in rows if isinstance(row.get(key), dict)} for key in ("image", "label")
    )
    faults = (
        any(map(is_mask, files_of(rows, "image"))) or not all(map(is_mask, files_of(rows, "label"))),
        len(contrasts) > 1,  # A case that lacks a contrast would be refused.
        len(rows) > 1 and len({row.get("patient", number) for number, row in enumerate(rows)}) == 1,  # No split.
        len(rows) == 1 and any(all(re.search(r"\d", name) for name in own) for own in organs),  # Several cases' masks.
        len(rows) == 1
        and any(re.search(r"\d", name) and not known_modality(name) for own in contrasts for name in own),
        # CT_mask is the label of one contrast, and no organ.
        any(known_modality(word) for name in set().union(*organs) for word in re.split(r"[\W_]+", name)),
    )
    return [] if any(faults) else rows


def _score(rows: Sequence[Cells]) -> tuple[int, int, int]:
    """The most masks, then the fewest scans without one, then the most scans."""
    masks = len(set(files_of(rows, "label")))
    return masks, -sum("label" not in row for row in rows) if masks else 0, len(files_of(rows, "image"))


def _mask_rule(tree: FolderTree, volumes: Sequence[Path]) -> Callable[[Path], bool]:
    """Words tell masks from scans if only some paths have them. Otherwise one file of each family is read."""
    worded = {path for path in volumes if has_mask_word(tree.paths[path]) or contour_kind(path)}
    examples = {_family(path): path for path in volumes}
    if len(examples) > _MOST_READ_FOR_ADVICE and 0 < len(worded) < len(volumes):
        return worded.__contains__
    if len(examples) > _MOST_READ_FOR_ADVICE:
        examples = {path.name: path for path in volumes}
    holds_labels = cache(_holds_labels)
    return lambda path: (
        bool(contour_kind(path))
        or (path.is_file() and holds_labels(examples.get(_family(path)) or examples.get(path.name, path)))
    )


def _candidates(tree: FolderTree, paths: Sequence[Path], siblings: Counter[Path], part: str) -> list[str | None]:
    """The patterns that most of these files suggest. Among equals, the more telling comes first."""
    examples = paths[:: len(paths) // _MOST_EXAMPLES + 1]
    counts = Counter(text for path in examples for text in dict.fromkeys(_patterns_of(tree, path, siblings, part)))
    return [text for text, _ in counts.most_common(_MOST_TRIED)]


def _patterns_of(tree: FolderTree, path: Path, siblings: Counter[Path], part: str) -> Iterator[str]:
    """Patterns that fit one file or series."""
    stem = volume_stem(path)
    names = [*path.relative_to(tree.folder).parts[:-1], stem]
    folders = names if path.is_dir() else names[:-1]
    # The patient's folder is the one that the file's name repeats, or else the one with the most siblings.
    ranked = [
        (name in stem and depth < len(names) - 1, siblings[tree.folder.joinpath(*names[:depth])], -depth, name)
        for depth, name in enumerate(folders)
        if could_be_patient(name)
    ]
    for patient in dict.fromkeys([max(ranked)[-1] if ranked else "", ""]):
        own = [_replaced(name, patient, "{patient}") for name in names]
        visit = next((name for name in own[:-1] if re.search(r"\d", name) and could_be_patient(name)), "")
        phase = next((name for name in own[:-1] if "{" not in name and could_be_patient(name)), "")
        for case in dict.fromkeys([visit, "", visit or phase] if patient else [""]):
            *above, last = (_replaced(name, case, "{case}") for name in own)
            spelt = [f"{{{part}}}" if part == "contrast" and known_modality(name) else name for name in above]
            starred = [name if "{" in name or has_mask_word(name) else "*" for name in spelt]
            for start, end in product(
                (spelt, starred[:-1] + spelt[-1:], starred), _names_like(last, part, "{case}" in above)
            ):
                yield "/".join([*start, end + path.name[len(stem) :]])
    if ranked and path.is_dir():  # A series whose label has only the number of its patient's folder.
        *above, last = names[: names.index(max(ranked)[-1]) + 1]
        yield "/".join([*above, re.sub(r"\d+(?=\D*$)", "{case}", last)])


def _replaced(name: str, word: str, placeholder: str) -> str:
    return re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", placeholder, name) if word else name


def _names_like(stem: str, part: str, has_case: bool) -> Iterator[str]:
    """A file's name with its contrast, organ or numbers as placeholders."""
    words = re.split(r"([\W_]+)", stem) if "{" not in stem else re.split(r"([-_. ]+)", stem)
    if part == "contrast" and (known := [n for n, word in enumerate(words) if known_modality(word)]):
        words[known[-1]] = "{contrast}"
    named = "".join(words)
    yield named
    if not has_case:
        yield (numbered := re.sub(r"\d([^{}]*\d)?", "{case}", named, count=1))
        if f"{{{part}}}" not in numbered:
            yield re.sub(r"(\{case\}[-_. ]+)[^{}]+$", rf"\1{{{part}}}", numbered)
        yield re.sub(r"\d+", "{case}", named, count=1)
        # All but the word that says what the file is.
        kind = re.search(rf"[-_. ]+(\{{contrast\}}|{_MASK_WORD.pattern})[^{{}}]*$", named, re.I)
        if "{" not in named[: kind.start() if kind else None]:
            yield "{case}" + (kind[0] if kind else "")
    yield re.sub(r"^((.*\}[-_. ]*)?)[^{}]+$", rf"\1{{{part}}}", stem)
