"""Rewrites what is made from other sources: python -m scripts.refresh. A test fails while any of it is stale."""

from pathlib import Path

from scripts.join_configs import ROOT, joined_configs
from scripts.reference import api_page, settings_page


def made_files() -> dict[Path, str]:
    return joined_configs() | {ROOT / "docs/settings.md": settings_page(), ROOT / "docs/api.md": api_page()}


if __name__ == "__main__":
    for path, text in made_files().items():
        path.write_text(text)
