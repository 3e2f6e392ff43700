"""Installed packages that add conditioners, networks, stages or settings."""

from functools import cache
from importlib.metadata import entry_points

ENTRY_POINT_GROUP = "monai_gen.extensions"


@cache
def load_extensions() -> None:
    """Import every module in the entry-point group, so that it registers what it has."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()
