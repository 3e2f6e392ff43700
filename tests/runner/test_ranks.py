"""Work goes to the rank that is free."""

from datetime import timedelta

import pytest

from monai_gen import distributed
from monai_gen.engines.job_queue import JobQueue
from tests.support import QUICK, command, launcher, read_json, results, run_process

SETTINGS = QUICK | {"stages": "autoencoder,diffusion,controlnet,generate", "max_steps": 2}
SETTINGS |= {"num_phantoms": 10, "num_samples": 8}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    slow = f"[{{_target_: tests.uneven_ranks.SlowSecondRank, folder: {folder}}}]"
    previews = f"folder: {folder}, dataset: '@controlnet_patches', inferer: '@inferer', codec: '@codec'"
    (folder / "overlay.yaml").write_text(
        f"evaluator::val_handlers: {slow}\n"
        f"controlnet_handlers: [{{_target_: tests.uneven_ranks.ComparedPreviews, {previews}}}]"
    )
    run_process(command(["pipeline", folder / "overlay.yaml"], ranks=2, output_dir=folder / "run", **SETTINGS))
    return folder


@pytest.mark.slow
def test_a_slow_rank_keeps_only_the_jobs_that_it_holds(uneven):
    samples = read_json(uneven / "run/samples/dataset.json")["numTraining"]
    # A rank holds its current job and two more. In generation, the check for copies is what draws the second.
    for engine, total in (("LatentEncoder", 10), ("SampleGenerator", samples)):
        quick, slow = (list(map(int, (uneven / f"{engine}_{rank}").read_text().split())) for rank in (0, 1))
        assert quick[0] + slow[0] == slow[1] == total and 1 <= slow[0] <= 3
    assert samples >= 8  # Equal shares would then be larger.
    assert len(list(uneven.glob("run/cache/latents/*/*"))) == 10


@pytest.mark.slow
def test_ranks_divide_a_preview_and_draw_the_picture_that_one_would(uneven):
    decoded = {path.name: len(path.read_text()) for path in uneven.glob("[as]*_[01]")}
    assert decoded == {"alone_0": 8, "shared_0": 4, "shared_1": 4}
    (shared,), (alone,) = (list((uneven / name).glob("*.png")) for name in ("shared", "alone"))
    assert shared.read_bytes() == alone.read_bytes()


@pytest.mark.slow
def test_previews_on_every_rank_leave_training_as_it_is(tmp_path):
    for count in (0, 2):
        settings = SETTINGS | {"num_previews": count, "preview_interval": 1}
        run_process(command("pipeline", ranks=2, output_dir=tmp_path / str(count), **settings))
    assert results(tmp_path / "0") == results(tmp_path / "2")


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    run_process([*launcher(3), "-m", "tests.three_ranks", folder])
    seen = [read_json(folder / f"{rank}.json") for rank in range(3)]
    assert seen[0] == seen[1] == seen[2]
    return seen[0]


@pytest.mark.slow
def test_three_ranks_resume_exactly(three_ranks):
    assert [unbroken == resumed for unbroken, resumed in three_ranks["resuming"]] == [True, True]


@pytest.mark.slow
def test_all_ranks_skip_and_report_a_step_whose_loss_is_bad_on_one(three_ranks):
    assert three_ranks["bad loss"] == [2, ["Step 2 is skipped: the planted loss is not finite for the batch."]]


@pytest.mark.slow
def test_ranks_meet_only_when_a_step_ends(three_ranks):
    assert three_ranks["stop"] == [2, 6]
    # The step's outcome, a checkpoint, and a stop after the iteration and after the epoch, which is one step here.
    assert three_ranks["agreements"] == [0, 0, 4, 0, 0]


def test_every_rank_gets_a_first_job_and_the_last_ones_are_not_reserved(monkeypatch):
    counters, queues = distributed.Counters(), []
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    for rank in (0, 1):
        monkeypatch.setattr(distributed, "rank", lambda rank=rank: rank)
        queues.append(JobQueue([[0], [1], [2, 3], [4]]))
        queues[-1].restart(counters)
    first, second = map(iter, queues)
    assert next(first) == 0 and queues[0].upcoming(2) == [[2, 3]]
    assert (list(second), list(first)) == ([1, 4], [2, 3])


@pytest.mark.parametrize("alive", [True, False])
def test_a_rank_waits_as_long_as_another_gives_signs_of_life(alive, monkeypatch):
    counters, hours = distributed.Counters(), []

    class Clock:
        @staticmethod
        def monotonic():
            return timedelta(hours=len(hours)).total_seconds()

        @staticmethod
        def sleep(_):
            hours.append(counters.add("beats", alive))
            counters.add("left", len(hours) == 10)

    monkeypatch.setattr(distributed, "time", Clock)
    if alive:
        distributed._wait_for_the_others(counters)
    else:
        with pytest.raises(RuntimeError, match="no sign of life"):
            distributed._wait_for_the_others(counters)
    assert len(hours) == (10 if alive else 4)
