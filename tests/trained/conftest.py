"""Models that really train, for minutes each. With MONAI_GEN_TEST_RUNS naming a folder, they are kept and reused."""

import os
from pathlib import Path

import pytest

from monai_gen.data import read_data_list, write_phantoms
from tests.support import run_config


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    root = Path(os.environ.get("MONAI_GEN_TEST_RUNS") or tmp_path_factory.mktemp("trained"))

    def train(name, *configs, **settings):
        if not (root / f"{name}.done").exists():
            run_config(*configs, output_dir=root / name, **settings)
            (root / f"{name}.done").touch()
        return root / name

    return train


@pytest.fixture(scope="session")
def demo(trained):
    return trained("demo", "pipeline")


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    """20 paired phantoms that no model here trains on."""
    return read_data_list(write_phantoms(tmp_path_factory.mktemp("unseen"), count=20, seed=1, paired=True)).cases
