import pytest

from tests.devices.process import sim_process


@pytest.fixture(scope="session")
def on_sim():
    """``on_sim(function, *args)`` runs a top-level function beside the `sim` device, in one process for all tests."""
    with sim_process() as call:
        yield call
