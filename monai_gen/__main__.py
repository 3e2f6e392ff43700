"""The ``monai-gen`` command: list the shipped bundles, copy one out to edit it, or flatten a config."""

import argparse
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import yaml
from fire.parser import DefaultParseValue

from monai_gen import UserError, bundles_dir


def _write_resolved(files: Sequence[Path], words: Sequence[str], destination: Path | None) -> None:
    # Imported here, so that the other commands start without PyTorch.
    from monai_gen.runner import flat_config, resolve
    from monai_gen.runner.workflow import flag_texts

    if destination is not None and destination.exists():
        raise UserError(f"{destination} already exists. Name a new file.")
    flags = {word[2:].partition("=")[0].replace("-", "_"): "True" for word in words if word.startswith("--")}
    flags |= flag_texts(words)
    config = flat_config(resolve(files, {name: DefaultParseValue(text) for name, text in flags.items()}, flags=flags))
    as_json = destination is not None and destination.suffix == ".json"
    text = json.dumps(config, indent=2) if as_json else yaml.safe_dump(config, sort_keys=False, width=1000)
    print(text) if destination is None else destination.write_text(text)


def main(arguments: Sequence[str] | None = None) -> None:
    names = sorted(folder.parent.name for folder in bundles_dir().glob("*/configs"))
    parser = argparse.ArgumentParser(prog="monai-gen", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="print each bundle's name and folder")
    commands.add_parser("path", help="print one bundle's folder").add_argument("bundle", choices=names)
    copy = commands.add_parser("copy", help="copy a bundle to a new folder")
    copy.add_argument("bundle", choices=names)
    copy.add_argument("destination", type=Path, nargs="?", help="default: ./BUNDLE")
    flatten = commands.add_parser(
        "resolve", help="write a config, with its overlays and flags, as one plain config", allow_abbrev=False
    )
    flatten.add_argument("files", type=Path, nargs="+", help="a config and its overlays; --SETTING VALUE may follow")
    flatten.add_argument("--to", type=Path, help="a new .yaml or .json file; default: print YAML")
    options, flags = parser.parse_known_args(arguments)
    if flags and (options.command != "resolve" or not flags[0].startswith("--")):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")

    if options.command == "resolve":
        try:
            _write_resolved(options.files, flags, options.to)
        except UserError as error:
            raise SystemExit(f"Error: {error}") from None
    elif options.command == "list":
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
