import gc
import logging
import os
from pathlib import Path

import pytest
import torch

from tests.support import QUICK, run_config

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take longest")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks the millions of objects that the imports made.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def log():
    """The package's messages. The runner stops them from reaching the root logger, where caplog listens."""

    class Collector(logging.Handler):
        text = ""

        def emit(self, record):
            self.text += record.getMessage() + "\n"

    logger, collector = logging.getLogger("monai_gen"), Collector()
    logger.setLevel(logging.INFO)
    logger.addHandler(collector)
    yield collector
    logger.removeHandler(collector)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("MONAI_GEN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set MONAI_GEN_TEST_DATA to the folder of real scans")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def quick_run(tmp_path_factory):
    """A finished pipeline of a few steps. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("quick") / "run"
    run_config("pipeline", output_dir=folder, **QUICK)
    return folder


@pytest.fixture(scope="session")
def unet_run(tmp_path_factory):
    """A model of a few steps with MONAI's U-Net and ControlNet."""
    folder = tmp_path_factory.mktemp("unet") / "run"
    run_config("pipeline", output_dir=folder, backbone="unet", stages="autoencoder,diffusion,controlnet", **QUICK)
    return folder
