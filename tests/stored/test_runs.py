"""Runs that the releases stored go on from where they stopped, to the releases' own results."""

from pathlib import Path

import pytest
from ignite.engine import Events

from monai_gen import UserError
from tests.stored.commands import BASE, RELEASES, RUNS
from tests.stored.compare import SAME_TRAINING, assert_same_samples, assert_same_weights, stamps
from tests.support import run_config

pytestmark = pytest.mark.usefixtures("study")
STOPPED = [(release, name) for name, run in RUNS.items() for release in run.releases if run.stopped_in]
CACHES = [f"cache/{kind}/*/*.safetensors" for kind in ("scans", "latents", "teacher")]


class StepCounter:
    """A run that started again would reach the same weights, so only the steps show that it resumed."""

    steps = 0

    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.count)

    def count(self):
        self.steps += 1


def steps_to_finish(name, folder, **changes):
    run, counter = RUNS[name], StepCounter()
    run_config(*run.configs, output_dir=folder, train_handlers=[counter], **run.settings | changes)
    return counter.steps


@pytest.mark.parametrize(("release", "name"), STOPPED)
def test_a_stopped_run_continues_from_its_caches_to_the_same_result(name, monkeypatch):
    monkeypatch.setattr(
        "monai_gen.losses.reconstruction.opposite_means", lambda *_: 0
    )  # The releases trained without it.
    folder, finished = Path("stopped", name), Path("finished", name)
    cached = stamps(folder, *CACHES)
    assert steps_to_finish(name, folder) == RUNS[name].steps_left
    assert cached and cached.items() <= stamps(folder, *CACHES).items()
    assert len(stamps(folder, *CACHES)) == len(stamps(finished, *CACHES))
    assert_same_weights(folder / "model", finished / "model", SAME_TRAINING)
    if (finished / "samples").exists():
        assert_same_samples(folder / "samples", finished / "samples", SAME_TRAINING)


@pytest.mark.parametrize("release", RELEASES)
def test_a_finished_run_is_left_as_it_is():
    results = ("model/*.safetensors", "samples/*Tr/*", "checkpoints/*/*.pt", *CACHES)
    before = stamps(BASE, *results)
    assert steps_to_finish("masks", BASE) == 0
    assert before and stamps(BASE, *results) == before


@pytest.mark.parametrize("release", RELEASES)
def test_a_stopped_run_still_refuses_a_changed_setting():
    before = stamps("stopped/masks", "checkpoints/*/*.pt")
    with pytest.raises(UserError, match="ct_window"):
        steps_to_finish("masks", "stopped/masks", ct_window=[-500, 500])
    assert before and stamps("stopped/masks", "checkpoints/*/*.pt") == before
