import shutil

import pytest

from tests.stored.commands import RELEASES
from tests.stored.compare import FIXTURES


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for release in RELEASES:
        shutil.unpack_archive(FIXTURES / f"{release}.tar.xz", folder / release)
    return folder


@pytest.fixture
def study(release, unpacked, tmp_path, monkeypatch):
    """Work in a copy of all that the release stored."""
    monkeypatch.chdir(shutil.copytree(unpacked / release, tmp_path / "study"))
