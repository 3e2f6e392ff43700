import pytest
import torch

from monai_gen.weights.maisi.importing import import_maisi
from tests.weights.published import narrow_the_variants, write_published


@pytest.fixture
def narrow(monkeypatch):
    narrow_the_variants(monkeypatch)


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """By the mask model's version: a narrow rflow-ct, beside its ``hub``, and its networks. Change neither."""
    made = {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        narrow_the_variants(monkeypatch)
        for version in (1, 2):
            torch.manual_seed(version)
            folder = tmp_path_factory.mktemp("maisi")
            networks = write_published(folder / "hub", "rflow-ct", masks=version)
            model = import_maisi("rflow-ct", folder / "model", weights_dir=folder / "hub", mask_model=True).model
            made[version] = model, networks
    return made
