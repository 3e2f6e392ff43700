"""No command loses a file that is the user's, or that the user has changed, or writes outside its folder."""

import gzip
import re
import shutil
import zipfile

import pytest

from monai_gen.errors import UserError
from tests.safety.commands import COMMANDS

# What the package keeps for itself and can make again.
SCRATCH = {"cache", ".monai_gen"}
# These train again for each test, and write through the same code as the pipeline.
LIKE_THE_PIPELINE = {"inpainting", "translation", "diffusion_autoencoder", "tokens", "distillation", "plan"}
LIKE_THE_PIPELINE |= {"contrasts", "check_contrasts", "covariates", "cohort"}
every_writer = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LIKE_THE_PIPELINE)) for name in COMMANDS]
)


def results_in(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != ".lock")
    return [path for path in files if not SCRATCH & set(path.relative_to(folder).parts)]


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"The user's own {path}")
    return path


def plant_beside(files):
    """In each of their folders, a note, and a file of each type whose name starts as one of theirs does."""
    examples = {(path.parent, path.suffix): path for path in files}.values()
    names = {path.with_name(re.sub(r"\.|$", "_mine\\g<0>", path.name, count=1)) for path in examples}
    return [plant(path) for path in {*names, *(path.with_name("notes.txt") for path in files)}]


def edit(path, number):
    """Give the file bytes of its own, and leave it readable."""
    content = path.read_bytes()
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(gzip.decompress(content), mtime=number + 1))
    elif path.suffix == ".pt":
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = b"edit %d" % number
    elif path.suffix == ".dcm":
        path.write_bytes(b"edit %11d" % number + content[16:])
    else:
        path.write_bytes(content + b"\n" + b" " * number)
    return path


def run_and_lose_nothing(site, name, folder, mine, log, **changes):
    """Run as a user would, who removes the files that a refusal names and tries again. Says if it got through."""
    contents = {path: path.read_bytes() for path in mine}
    while True:
        refusal = None
        try:
            site.run(name, folder, **changes)
        except UserError as error:
            refusal = str(error)
        moved = [path for path, own in contents.items() if not (path.is_file() and path.read_bytes() == own)]
        kept = {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        assert not [str(path.relative_to(folder)) for path in moved if contents[path] not in kept], "lost"
        assert not moved or "superseded" in log.text, f"{moved} moved without a word"
        named = [path for path in contents if refusal and str(path) in refusal and path not in moved]
        if not named:
            return refusal is None
        for path in named:
            path.unlink()
        contents = {path: own for path, own in contents.items() if path not in {*named, *moved}}


@pytest.fixture
def folder(name, site, tmp_path):
    return tmp_path / site.folder(name).name


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_writes_only_in_its_folder_and_in_the_cache_of_its_models_run(name, site):
    assert results_in(site.output(name))
    assert not [path for path in site.strays[name] if not path.is_relative_to(site.folder("pipeline") / "cache")]


@every_writer
def test_foreign_files_at_the_very_names_of_the_results_survive(name, site, folder, log):
    names = [path.relative_to(site.output(name)) for path in results_in(site.output(name))]
    run_and_lose_nothing(site, name, folder, [plant(folder / own) for own in names], log)


@every_writer
@pytest.mark.parametrize("settings", ["changed", pytest.param("same", marks=pytest.mark.slow)])
def test_edited_results_and_files_beside_them_survive(name, settings, site, folder, log):
    shutil.copytree(site.output(name), folder)
    results = results_in(folder)
    # Weights are named after their checksum, so an edited file is refused before anything is written.
    edited = [edit(path, number) for number, path in enumerate(results) if path.suffix != ".safetensors"]
    mine = edited + plant_beside([path for path in folder.rglob("*") if path.is_file()])
    changes = COMMANDS[name].changed if settings == "changed" else {}
    finished = run_and_lose_nothing(site, name, folder, mine, log, **changes)
    assert finished or COMMANDS[name].output != "output_dir"
