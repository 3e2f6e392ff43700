"""The ``monai-gen`` command: list the shipped bundles, or copy one out to edit it."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

from monai_gen import bundles_dir


def main(arguments: Sequence[str] | None = None) -> None:
    names = sorted(folder.parent.name for folder in bundles_dir().glob("*/configs"))
    parser = argparse.ArgumentParser(prog="monai-gen", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="print each bundle's name and folder")
    commands.add_parser("path", help="print one bundle's folder").add_argument("bundle", choices=names)
    copy = commands.add_parser("copy", help="copy a bundle to a new folder")
    copy.add_argument("bundle", choices=names)
    copy.add_argument("destination", type=Path, nargs="?", help="default: ./BUNDLE")
    options = parser.parse_args(arguments)

    if options.command == "list":
        for name in names:
            print(f"{name}\t{bundles_dir() / name}")
    elif options.command == "path":
        print(bundles_dir() / options.bundle)
    else:
        destination = options.destination or Path(options.bundle)
        if destination.exists():
            parser.error(f"{destination} already exists. Name a new folder.")
        print(shutil.copytree(bundles_dir() / options.bundle, destination))


if __name__ == "__main__":
    main()
