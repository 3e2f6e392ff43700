"""A child process with a time limit."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support import ROOT

NO_TIME = "out of time"


def run_for(seconds, arguments, log):
    """Run ``python -m ARGUMENTS``, adding its output to the file ``log``. Returns None, or else how it failed."""
    if seconds < 1:
        return NO_TIME
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with log.open("ab") as stream:
        command = [sys.executable, "-P", "-m", *map(str, arguments)]
        process = psutil.Popen(command, stdout=stream, stderr=subprocess.STDOUT, env=environment)
    try:
        status = process.wait(seconds)
    except psutil.TimeoutExpired:
        return NO_TIME
    finally:
        _kill_with_children(process)
    return f"failed with exit status {int(status)}" if status else None


def _kill_with_children(process):
    """Loader workers and compilers would otherwise keep the GPU from the next part."""
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
