"""Joins the parts in ``config_sources/`` into the complete configs under ``bundles/``, with their comments.

``config_sources/BUNDLE/NAME.yaml`` becomes ``bundles/BUNDLE/configs/NAME.yaml``. A source is YAML with four rules:

- ``#: use FILE WORD=text`` stands for that file of ``config_sources/``, with each word replaced. A file is used once.
- A key that comes again replaces the earlier one in its place, and ``key::argument`` replaces or adds one argument.
- ``#: drop KEY ...`` removes keys. Whatever nothing refers to any more goes by itself.
- The settings in a source's first paragraph are its usual ones. Every other setting that the config refers to is
  added with its default. The catalog gives each its comment.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from monai_gen.runner.references import dependencies, references
from monai_gen.runner.resolution import READ_BY_NAME, RUN_SETTINGS
from monai_gen.runner.settings import SETTINGS
from monai_gen.runner.stages import STAGES

ROOT = Path(__file__).parents[1]
SOURCES = ROOT / "config_sources"
_WIDTH, _COMMENT_COLUMN = 120, 28
_LAST = ("finalize", "run")


@dataclass
class _Block:
    """A top-level key with the comment above it. A heading has no key."""

    key: str | None
    lines: list[str]
    comment: list[str] = field(default_factory=list)
    starts_paragraph: bool = False

    def set_argument(self, name: str, lines: list[str]) -> None:
        own = [f"  {line}" for line in (lines[0].partition("::")[2], *lines[1:])]
        start = next((n for n, line in enumerate(self.lines) if line.startswith(f"  {name}:")), len(self.lines))
        end = next((n for n in range(start + 1, len(self.lines)) if self.lines[n][2] != " "), len(self.lines))
        self.lines[start:end] = own


def _blocks(source: Path, words: dict[str, str], used: set[str]) -> Iterator[_Block]:
    text = source.read_text()
    for word, replacement in words.items():
        text = re.sub(f"{word}(?!=)", replacement, text)
    text = re.sub(r"^(?!#).*", lambda line: line[0].replace('","', '", "'), text, flags=re.MULTILINE)
    for number, paragraph in enumerate(text.strip().split("\n\n")):
        comment, first = list[str](), True
        for head, *rest in (chunk.split("\n") for chunk in re.split(r"\n(?=\S)", paragraph)):
            if head.startswith("#: use ") and head not in used:
                used.add(head)
                name, *pairs = head.split()[2:]
                yield from _blocks(SOURCES / name, dict(pair.split("=") for pair in pairs), used)
            elif head.startswith("#: drop "):
                yield from (_Block(key, []) for key in head.split()[2:])
            elif head.startswith("# ==="):
                yield _Block(None, [head], starts_paragraph=True)
            elif head.startswith("#"):
                # A file's first comment describes that file, and not a config that uses it.
                comment += [head] * (number > 0 and not head.startswith("#:"))
            else:
                yield _Block(re.split(r":(?: |$)", head)[0], [head, *rest], comment, first)
                comment, first = [], False


def _merged(blocks: Iterator[_Block]) -> list[_Block]:
    found: dict[Any, _Block] = {}
    for block in blocks:
        key, _, argument = (block.key or "").partition("::")
        if argument:
            found[key].set_argument(argument, block.lines)
        elif not block.lines:
            del found[key]
        elif key in found:
            found[key].lines, found[key].comment = block.lines, block.comment or found[key].comment
        else:
            found[key or len(found) + 0.5] = block
    return list(found.values())


def _setting_line(name: str, line: str | None) -> str:
    default = yaml.safe_dump([SETTINGS[name].default], default_flow_style=True, width=_WIDTH)[1:-2]
    line, comment = line or f"{name}: {default}", f"# {SETTINGS[name].help}"
    beside = f"{line:<{_COMMENT_COLUMN - 2}}  {comment}"
    return line if "  # " in line else beside if len(beside) <= _WIDTH else f"{comment}\n{line}"


def _drop_unused_imports(blocks: list[_Block], text: str) -> None:
    (package,) = (block for block in blocks if block.key == "package")
    always = ("package:", "monai_gen", "Path")
    names = {line: line.split()[-1] for line in package.lines}
    package.lines = [
        line for line, name in names.items() if name in always or re.search(rf"(?<![.@\w]){name}[.(]", text)
    ]


def joined(source: Path) -> str:
    blocks = _merged(_blocks(source, {}, set()))
    config = yaml.safe_load("\n".join(line for block in blocks for line in block.lines))
    roots = {*READ_BY_NAME, *RUN_SETTINGS, "package", *(stage.engine for stage in STAGES.values())}
    roots |= {key for key in config if key.endswith("_builds_on") or f"build('{key}')" in str(config["run"])}
    needed = set(dependencies(config, roots))
    needed |= set(references([config[key] for key in needed]))
    own = {block.key: block.lines[0] for block in blocks}
    head = source.read_text().partition("\n\n")[0].split("\n")
    usual = [line.partition(":")[0] for line in head if not line.startswith("#")]
    paragraphs = [
        "\n".join(line for line in head if line.startswith("#") and not line.startswith("#:")),
        "\n".join(["# === Usual settings", *(_setting_line(name, own[name]) for name in usual)]),
    ]
    sections = list(dict.fromkeys(setting.section for setting in SETTINGS.values() if setting.section))
    sections.sort(key=lambda title: title == "Your own additions")
    others = [setting for setting in SETTINGS.values() if setting.name in needed - set(usual)]
    for title, group in groupby(sorted(others, key=lambda x: sections.index(x.section)), lambda x: x.section):
        lines = (_setting_line(setting.name, own.get(setting.name)) for setting in group)
        paragraphs.append("\n".join([f"# === Further settings: {title[0].lower()}{title[1:]}", *lines]))
    _drop_unused_imports(blocks, str([config.get(key) for key in needed - {"package"}]))
    kept = [block for block in blocks if block.key is None or block.key in needed - SETTINGS.keys()]
    kept.sort(key=lambda block: _LAST.index(block.key) if block.key in _LAST else -1)
    return "\n\n".join(paragraphs) + "\n" + _components(kept)


def _components(blocks: list[_Block]) -> str:
    text, before = "", None
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        if block.key is None and (following is None or following.key is None):
            continue
        follows_heading = before is not None and before.key is None
        is_apart = block.starts_paragraph or len(block.lines) > 1 or before is None or len(before.lines) > 1
        is_apart = is_apart and block.key not in ("train", *_LAST)
        text += "\n" * (is_apart and not follows_heading) + "\n".join([*block.comment, *block.lines]) + "\n"
        before = block
    return text


def joined_configs() -> dict[Path, str]:
    sources = (path for path in sorted(SOURCES.glob("*/*.yaml")) if path.parent.name != "parts")
    return {ROOT / "bundles" / path.parent.name / "configs" / path.name: joined(path) for path in sources}
