"""The documented Slurm script and signals, with stand-ins for Slurm's commands and two nodes on this machine."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.runner.test_interruptions import progress, started, wait_for
from tests.support import QUICK, ROOT, command, environment, results, run_process

pytestmark = pytest.mark.slow

SETTINGS = QUICK | {"stages": "autoencoder", "checkpoint_interval": "null", "checkpoint_seconds": "null"}
# As Slurm's: srun turns SIGTERM into SIGKILL and passes SIGUSR1 on, and scancel signals the tasks alone.
STAND_INS = {
    "srun": """
        for _ in $(seq "$SLURM_NNODES"); do "$@" & tasks+=($!); done
        echo "${tasks[@]}" > tasks
        trap 'kill -KILL "${tasks[@]}"' TERM
        trap 'kill -USR1 "${tasks[@]}"' USR1
        for task in "${tasks[@]}"; do wait "$task" || status=$?; done
        rm tasks
        exit "${status:-0}"
    """,
    "scancel": '[ "$2" = "$SLURM_JOB_ID" ] && kill -s "${1#--signal=}" $(cat tasks)',
    "scontrol": """
        case "$*" in
            "show hostnames $SLURM_JOB_NODELIST") printf '127.0.0.1\\n127.0.0.1\\n' ;;
            "requeue $SLURM_JOB_ID") if [ -e tasks ]; then echo "while running"; else echo stopped; fi >> requeued ;;
            *) exit 1 ;;
        esac
    """,
    "torchrun": f'exec "{sys.executable}" -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
}


def free_job_id():
    """The script's port is 20000 plus this."""
    for job in range(os.getpid() % 9000, 10000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 20000 + job))
            return str(job)


@pytest.fixture
def script(tmp_path, monkeypatch):
    (text,) = re.findall(r"```bash.*\n(#!/bin/bash\n(?s:.*?))```", (ROOT / "docs/long_runs.md").read_text())
    for name, source in {**{name: f"#!/bin/bash\n{body}\n" for name, body in STAND_INS.items()}, "job": text}.items():
        (tmp_path / name).write_text(source)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "bundles").symlink_to(ROOT / "bundles")
    monkeypatch.chdir(tmp_path)
    job = {"JOB_ID": free_job_id(), "JOB_NODELIST": "node[1-2]", "NNODES": "2", "GPUS_ON_NODE": "1"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "job"


def submitted(script, **settings):
    return [str(script), *(word for key, value in (SETTINGS | settings).items() for word in (f"--{key}", str(value)))]


def warn_of_the_time_limit(script, shell):
    shell_only, name = re.search(r"--signal=(B:)?(\w+)@", script.read_text()).groups()
    for pid in [shell.pid] if shell_only else map(int, Path("tasks").read_text().split()):
        os.kill(pid, signal.Signals[f"SIG{name}"])


def still_running(processes, seconds):
    return [process for process in psutil.wait_procs(processes, seconds)[1] if process.status() != psutil.STATUS_ZOMBIE]


def test_the_job_saves_and_requeues_at_its_time_limit_and_then_finishes(script, tmp_path):
    run, steps = tmp_path / "run", 150
    with started(submitted(script, output_dir=run, max_steps=steps), tmp_path / "log") as shell:
        wait_for(lambda: (run / "logs").exists(), shell, 0.02)
        members = shell.children(recursive=True)
        warn_of_the_time_limit(script, shell)
        assert shell.wait(120) == 0 and not still_running(members, 5), (tmp_path / "log").read_text()
    saved = progress(run)
    assert 0 < saved < steps and Path("requeued").read_text() == "stopped\n"

    output = run_process(submitted(script, output_dir=run, max_steps=steps)).stdout
    assert f"Resuming at step {saved} of {steps}" in output and Path("requeued").read_text() == "stopped\n"
    run_process(command("pipeline", ranks=2, output_dir=tmp_path / "unbroken", **SETTINGS | {"max_steps": steps}))
    assert results(run) == results(tmp_path / "unbroken")


def test_a_job_that_fails_is_not_requeued(script):
    result = run_process(submitted(script, data="absent.json"), check=False)
    assert result.returncode and "absent.json, which does not exist" in result.stdout and not Path("requeued").exists()


def test_sigusr1_to_the_ranks_saves_and_to_torchrun_leaves_no_orphan(tmp_path):
    arguments = command("pipeline", ranks=2, output_dir=tmp_path, **SETTINGS | {"max_steps": 10**6})
    with started(arguments, tmp_path / "log") as launcher:
        wait_for(lambda: (tmp_path / "logs").exists(), launcher, 0.05)
        ranks = launcher.children()
        try:
            subprocess.run(["pkill", "-USR1", "-P", str(launcher.pid)], check=True, env=environment())
            wait_for(lambda: "Saved " in (tmp_path / "log").read_text(), launcher, 0.05)
            first = progress(tmp_path)
            assert first and launcher.poll() is None and len(still_running(ranks, 1)) == 2
            launcher.send_signal(signal.SIGUSR1)
            assert not still_running(ranks, 30)
        finally:
            for rank in still_running(ranks, 0):
                rank.kill()
    assert progress(tmp_path) > first and "torchrun has died" in (tmp_path / "log").read_text()
