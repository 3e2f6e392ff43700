"""Real processes that are killed, signalled, and run on two ranks."""

import contextlib
import random
import signal
import subprocess
import time

import nibabel as nib
import psutil
import pytest
import torch

from monai_gen.weights import ModelFolder
from tests.support import QUICK, command, environment, read_json, relative_error, results, run_config, run_process

STEPS, CASES, SAMPLES = 12, 6, 8
LONGER = QUICK | {
    "max_steps": STEPS,
    "num_samples": SAMPLES,
    "checkpoint_interval": 1,
    "num_workers": 1,
    "accumulation_steps": 2,
    "measures": "intensity",
}


def progress(folder):
    """Steps, latents and samples that are finished."""
    steps = (
        max((int(path.stem[5:]) for path in stage.glob("step_*.pt")), default=0)
        for stage in folder.glob("checkpoints/*")
    )
    return sum(steps) + len([*folder.glob("cache/latents/*/[!.]*"), *folder.glob("samples/records/samples/[!.]*")])


def is_writing(folder):
    return any(
        any(folder.glob(f"{place}/.partial-*")) for place in ("checkpoints/*", "model", "cache/latents/*", "samples/*")
    )


@contextlib.contextmanager
def started(arguments, log_file):
    with log_file.open("w") as stream:
        process = psutil.Popen(
            arguments, stdout=stream, stderr=subprocess.STDOUT, env=environment(), start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def wait_for(condition, process, pause=0.002):
    deadline = time.monotonic() + 300
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(pause)


@pytest.mark.parametrize(
    ("ranks", "kills"), [(1, 1), *(pytest.param(ranks, 20, marks=pytest.mark.slow) for ranks in (1, 2))]
)
def test_kill_9_changes_no_bit(ranks, kills, tmp_path):
    def finish(folder):
        # In this process it is quicker, but the bits are the same only with as many threads.
        if kills > 1 or torch.get_num_threads() > 1:
            run_process(command("pipeline", ranks=ranks, output_dir=folder, **LONGER))
        else:
            run_config("pipeline", output_dir=folder, **LONGER)

    finish(tmp_path / "unbroken")
    folder, rng, killed_at, mid_write = tmp_path / "broken", random.Random(ranks), [], 0
    arguments = command("pipeline", ranks=ranks, output_dir=folder, **LONGER)
    total = 3 * STEPS + CASES + SAMPLES - 4
    for index in range(kills):
        target = int((index + rng.random()) * total / kills)
        with started(arguments, tmp_path / "log") as process:
            wait_for(
                lambda target=target: progress(folder) >= target and "Data:" in (tmp_path / "log").read_text(),
                process,
                0.01,
            )
            members = process.children(recursive=True)
            if index % 2:
                wait_for(lambda: is_writing(folder), process, 0)
            else:
                time.sleep(rng.uniform(0, 0.05))
            for member in [*members, process] if ranks > 1 else [process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            assert process.wait() == -signal.SIGKILL, (tmp_path / "log").read_text()
        killed_at.append(progress(folder))
        mid_write += is_writing(folder)
    finish(folder)
    print(f"killed at {killed_at} of {progress(folder)}; {mid_write} left a partial file")
    assert results(folder) == results(tmp_path / "unbroken")
    assert not list(folder.rglob(".partial-*"))


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_signals_to_the_whole_group_take_a_checkpoint(stop, tmp_path):
    settings = {
        "max_steps": 10**6,
        "num_phantoms": 2,
        "phantom_size": 16,
        "num_workers": 1,
        "checkpoint_interval": "null",
        "checkpoint_seconds": "null",
    }
    with started(command("autoencoder", output_dir=tmp_path, **settings), tmp_path / "log") as process:

        def send(number):
            for member in [process, *process.children()]:
                member.send_signal(number)

        wait_for(lambda: (tmp_path / "logs").exists(), process, 0.05)
        send(signal.SIGUSR1)
        wait_for(lambda: progress(tmp_path), process)
        first = progress(tmp_path)
        time.sleep(0.5)
        send(stop)
        assert process.wait(60) == 128 + stop, (tmp_path / "log").read_text()
    assert progress(tmp_path) > first > 0 and "Run the same command" in (tmp_path / "log").read_text()


def flat_weights(folder, part):
    return torch.cat([tensor.flatten() for tensor in ModelFolder.open(folder).tensors(part).values()])


def test_two_ranks_match_one_and_a_run_resumes_on_fewer(tmp_path):
    # Plain gradient descent: Adam and Muon would turn the rounding in a zero gradient into a full step.
    overlay = tmp_path / "sgd.yaml"
    networks = {
        "autoencoder": "autoencoder",
        "discriminator": "discriminator",
        "diffusion": "unet",
        "controlnet": "controlnet",
    }
    overlay.write_text(
        "\n".join(
            f"{stage}_optimizer::optimizer: $torch.optim.SGD(@{name}.parameters(), 0.05)"
            for stage, name in networks.items()
        )
    )
    settings, one, two = QUICK | {"num_samples": 3, "measures": "intensity,copies"}, tmp_path / "one", tmp_path / "two"
    output = run_process(command(["pipeline", overlay], ranks=2, output_dir=two, batch_size=1, **settings)).stdout
    run_config("pipeline", overlay, output_dir=one, batch_size=2, **settings)
    assert [output.count(text) for text in ("sample(s) are in", "Report:", "Validation at step 4")] == [1, 1, 3]
    errors = [
        relative_error(flat_weights(two, part), flat_weights(one, part))
        for part in ("autoencoder", "unet", "controlnet")
    ]
    names = [[record["image"] for record in read_json(run / "samples/dataset.json")["training"]] for run in (one, two)]
    assert names[0] == names[1] and len(names[0]) == 3
    errors += [
        relative_error(*(nib.load(run / "samples" / name).get_fdata() for run in (two, one))) for name in names[0]
    ]
    for run in (one, two):
        run_config(
            "pipeline", overlay, output_dir=run, batch_size=2, **settings | {"stages": "controlnet", "max_steps": 7}
        )
    errors.append(relative_error(flat_weights(two, "controlnet"), flat_weights(one, "controlnet")))
    print(errors)
    assert max(errors) < 1e-4


@pytest.mark.slow
def test_a_fault_on_one_rank_ends_both(tmp_path):
    overlay = tmp_path / "fault.yaml"
    overlay.write_text("augmentation: '$lambda item: 1 / 0 if monai_gen.distributed.rank() else item'")
    arguments = command(["autoencoder", overlay], ranks=2, output_dir=tmp_path / "run", num_phantoms=3, phantom_size=16)
    result = run_process(arguments, check=False, timeout=200)
    assert result.returncode != 0 and "ZeroDivisionError" in result.stdout
