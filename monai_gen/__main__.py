"""The ``monai-gen`` command: find the shipped bundles, see what a config can be told, and upgrade a packaged model."""

import argparse
import json
import shutil
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import yaml

from monai_gen import UserError, bundles_dir
from monai_gen.runner.flags import flag_texts
from monai_gen.runner.listing import settings_text
from monai_gen.runner.merging import config_file, overlay_file
from monai_gen.runner.resolution import flat_config, resolve


def _write_resolved(files: Sequence[Path], words: Sequence[str], destination: Path | None) -> None:
    if destination is not None and destination.exists():
        raise UserError(f"{destination} already exists. Name a new file.")
    for before, word in pairwise(words):
        if not word.startswith("--") and (not before.startswith("--") or "=" in before):
            raise UserError(f"'{word}' belongs to no flag. Name overlays before the flags.")
    config = flat_config(resolve(files, flags=flag_texts(words)))
    as_json = destination is not None and destination.suffix == ".json"
    text = json.dumps(config, indent=2, default=str) if as_json else yaml.safe_dump(config, sort_keys=False, width=1000)
    print(text) if destination is None else destination.write_text(text)


def _parser(bundles: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="monai-gen", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="print each bundle's name and folder")
    commands.add_parser("path", help="print one bundle's folder").add_argument("bundle", choices=bundles)
    copy = commands.add_parser("copy", help="copy a bundle to a new folder")
    copy.add_argument("bundle", choices=bundles)
    copy.add_argument("destination", type=Path, nargs="?", help="default: ./BUNDLE")
    settings = commands.add_parser("settings", help="list a config's settings, with the usual ones first")
    flatten = commands.add_parser(
        "resolve", help="write a config, its overlays and any --SETTING VALUE as one file", allow_abbrev=False
    )
    named = "a file, or a name such as generate or inpainting/pipeline"
    settings.add_argument("config", nargs="?", default="pipeline", help=named)
    flatten.add_argument("config", help=named)
    for command in (settings, flatten):
        command.add_argument("overlays", nargs="*", help="files, or names of shipped overlays")
    flatten.add_argument("--to", type=Path, help="a new .yaml or .json file; default: print YAML")
    upgrade = commands.add_parser("upgrade", help="make the configs of a packaged model anew, for this version")
    upgrade.add_argument("path", type=Path)
    return parser


def _run(options: argparse.Namespace, flags: Sequence[str], bundles: Sequence[str]) -> None:
    if options.command in ("settings", "resolve"):
        files = [config := config_file(options.config), *(overlay_file(name, config) for name in options.overlays)]
        if options.command == "settings":
            print(settings_text(resolve(files)))
        else:
            _write_resolved(files, flags, options.to)
    elif options.command == "upgrade":
        from monai_gen.sharing.bundle import upgrade_bundle

        upgrade_bundle(options.path)
        print(f"{options.path} is up to date.")
    elif options.command == "list":
        print("\n".join(f"{name}\t{bundles_dir() / name}" for name in bundles))
    elif options.command == "path":
        print(bundles_dir() / options.bundle)
    elif (destination := options.destination or Path(options.bundle)).exists():
        raise UserError(f"{destination} already exists. Name a new folder.")
    else:
        print(shutil.copytree(bundles_dir() / options.bundle, destination))


def main(arguments: Sequence[str] | None = None) -> None:
    bundles = sorted(folder.parent.name for folder in bundles_dir().glob("*/configs"))
    parser = _parser(bundles)
    options, flags = parser.parse_known_args(arguments)
    if flags and (options.command != "resolve" or not flags[0].startswith("--")):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    try:
        _run(options, flags, bundles)
    except (UserError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
