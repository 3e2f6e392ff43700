"""What is meant to be shared holds no id, column, path, header or checksum of a patient's."""

import gzip
import io
import re
import zipfile

import numpy as np
import pytest
from PIL import Image

from monai_gen.data import read_data_list
from monai_gen.utils.files import array_checksum, file_checksum
from tests.safety.cohort import MARKER, NAME, NUMBERS
from tests.safety.commands import COMMANDS
from tests.support import ROOT, read_json

# These list the samples, and so hold their names.
LISTS_OF_SAMPLES = ("dataset.json", "records/samples/*.json", ".monai_gen/written.jsonl")


def unpacked(content):
    """The bytes, with those of whatever is compressed in them."""
    if content.startswith(b"\x1f\x8b"):
        return content + unpacked(gzip.decompress(content))
    if content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return content + b"".join(unpacked(archive.read(name)) for name in archive.namelist())
    if content.startswith(b"\x89PNG"):
        return content + str(Image.open(io.BytesIO(content)).text).encode()
    return content


def traces(place, secrets):
    """For each file at or under ``place``, hidden ones included, the secrets in its name or its bytes."""
    files = [path for path in (place, *place.rglob("*")) if path.is_file()]
    assert files, f"{place} is empty"
    pattern, found = re.compile("|".join([MARKER + "[a-z]*", *map(re.escape, secrets)]).encode()), {}
    for path in files:
        name, content = path.relative_to(place).as_posix(), unpacked(path.read_bytes()).lower()
        if any(map(path.match, LISTS_OF_SAMPLES)):
            content = content.replace(NAME.encode(), b"")
        # Without its zeros, text in UTF-16 or UTF-32 reads as ASCII.
        if words := set(pattern.findall(name.replace(NAME, "").encode() + b"/" + content.replace(b"\0", b""))):
            found[name] = words
    return found


@pytest.fixture(scope="module")
def secrets(site):
    """Beside the marker: dates, UIDs, and the starts of every checksum by which a scan can be recognised."""
    cases, run = read_data_list(site.cohort.table, modality="ct").cases, site.output("pipeline")
    scans = [volume.array for case in cases for volume in (case.read_image(), case.read_image().to_ras())]
    checksums = [*map(array_checksum, scans), *(file_checksum(f) for c in cases for f in c.images if f.is_file())]
    noted = b"".join(path.read_bytes() for path in (run / "records/data.json", *run.glob("records/training_cases/*")))
    checksums += re.findall(r'"([0-9a-f]{12,})"', noted.decode())
    return [*NUMBERS.values(), *(checksum[:12] for checksum in checksums)]


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if command.shared])
def test_what_is_shared_holds_no_trace_of_the_cohort(name, site, secrets):
    for part in COMMANDS[name].shared:
        assert not traces(site.output(name) / part, secrets)


def test_the_search_finds_what_the_cohort_and_a_runs_own_records_hold(site, secrets, tmp_path):
    in_cohort = set().union(*traces(site.cohort.table.parent, secrets).values())
    assert {f"{MARKER}{place}".encode() for place in ("header", "extension", "tag", "patient", "note")} <= in_cohort
    assert {number.encode() for number in NUMBERS.values()} <= in_cohort
    assert traces(site.cohort.mask, secrets) and traces(site.output("pipeline") / "records/training_cases", secrets)
    np.savez_compressed(tmp_path / ".hidden.npz", note=np.array(MARKER.upper()))
    assert traces(tmp_path, secrets)


def test_a_card_takes_figures_from_the_report_and_no_names(site):
    report = (site.output("pipeline") / "report.json").read_text()
    assert NAME in report and read_json(site.output("package") / "configs/metadata.json")["eval_metrics"]
    assert MARKER not in (site.output("package") / "README.md").read_text()


@pytest.mark.parametrize("name", ["pipeline", "evaluate", "few_labels"])
def test_a_report_names_cases_but_holds_no_id_or_path(name, site, secrets):
    for file in ("report.json", "report.html"):
        assert set().union(*traces(site.output(name) / file, secrets).values()) <= {NAME.encode()}


def test_every_config_is_run_here_or_accounted_for():
    configs = {f"{path.parts[-3]}:{path.stem}" for path in ROOT.glob("bundles/*/configs/*.yaml")}
    firsts = [command.configs[0] for command in COMMANDS.values() if not callable(command.configs)]
    stages = {"autoencoder", "encode", "diffusion", "controlnet", "autoregressive:transformer"}
    same_writers = {"autoregressive:generate", "maisi:generate"}
    need_a_published_model = {"maisi:import", "maisi:map_masks"}
    known = {*firsts, *stages, *same_writers, *need_a_published_model}
    assert configs == {name if ":" in name else f"latent_diffusion:{name}" for name in known}
