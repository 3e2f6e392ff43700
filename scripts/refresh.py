"""Rewrites what is made from other sources: python -m scripts.refresh. A test fails while any of it is stale.

With --equivalent it also declares that today's shipped components compute what the earlier versions' did.
"""

import json
import sys
from pathlib import Path

from monai_gen.runner.earlier_runs import digests
from monai_gen.runner.resolution import shipped_values
from monai_gen.runner.settings import SETTINGS
from scripts.placeholders import with_placeholders
from scripts.reference import api_page, settings_page

ROOT = Path(__file__).parents[1]
EARLIER_RUNS = ROOT / "monai_gen/runner/earlier_runs.json"


def made_files() -> dict[Path, str]:
    configs = {path: with_placeholders(path) for path in sorted(ROOT.glob("bundles/*/configs/*.yaml"))}
    return configs | {ROOT / "docs/settings.md": settings_page(), ROOT / "docs/api.md": api_page()}


def shipped_digests() -> set[str]:
    components = {key: values for key, values in shipped_values().items() if key not in (*SETTINGS, "presets")}
    return {digest for key, values in components.items() for value in values for digest in digests(key, value)}


def declare_equivalent(new: set[str]) -> None:
    content = json.loads(EARLIER_RUNS.read_text())
    content["equivalent_definitions"] = " ".join(sorted({*content["equivalent_definitions"].split(), *new}))
    EARLIER_RUNS.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(x)}' for key, x in content.items()) + "\n}\n")


if __name__ == "__main__":
    for path, text in made_files().items():
        path.write_text(text)
    if "--equivalent" in sys.argv:
        declare_equivalent(shipped_digests())
