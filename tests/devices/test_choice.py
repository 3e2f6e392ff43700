"""Which device a run takes, and which PyTorch the scripts install. The driver and pip are stand-ins."""

import os
import subprocess
import sys

import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.utils.devices import choose_device, resolve_device
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are shell scripts")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'driver'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda script: program(tmp_path / "driver/nvidia-smi", script)


@without_gpu
def test_auto_stops_at_a_gpu_that_pytorch_cannot_use(driver, monkeypatch):
    driver("echo 'GPU 0: Tesla V100 (UUID: GPU-1)'")
    with pytest.raises(UserError, match=r"\(Tesla V100\).*pip install.*device to cpu"):
        resolve_device("auto")
    assert resolve_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_device("auto").type == "cpu"


@without_gpu
def test_a_driver_without_a_gpu_gives_the_cpu_and_the_run_says_so(driver, log):
    driver("echo 'No devices found.'")
    assert choose_device("auto", "fp32") == (torch.device("cpu"), "fp32")
    assert "Running on cpu in fp32" in log.text


@pytest.mark.parametrize(
    ("programs", "installed", "gpu", "expected"),
    [
        ("bin", "2.11.0+cu126", "echo 7.0", None),
        ("Scripts", None, "echo 7.0", "torch==2.13.0 --index-url https://download.pytorch.org/whl/cu126"),
        ("bin", "2.9.1", "echo 12.0", "torch==2.13.0 --index-url https://download.pytorch.org/whl/cu130"),
        ("bin", None, "exit 9", "torch==2.13.0"),
    ],
)
def test_the_scripts_keep_an_allowed_pytorch_and_else_fit_the_gpu(programs, installed, gpu, expected, driver, tmp_path):
    venv, calls = tmp_path / "my env", tmp_path / "calls"
    python = f'[ "$1" = -m ] && echo "$@" >>{calls} || PYTHONPATH={tmp_path} exec {sys.executable} -S "$@"'
    program(venv / programs / "python", python)
    driver(gpu)
    if installed:
        (tmp_path / "torch-0.dist-info").mkdir()
        (tmp_path / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {installed}\n")
    script = "set -euo pipefail; source scripts/environment.sh; use_environment lora; use_environment lora"
    subprocess.run(["bash", "-c", script], cwd=ROOT, env=os.environ | {"MONAI_GEN_VENV": str(venv)}, check=True)
    installs = [line.removeprefix("-m pip install --quiet ") for line in calls.read_text().splitlines()]
    assert installs == [*filter(None, [expected]), "--editable .[lora]"]
