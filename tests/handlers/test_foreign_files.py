"""Handlers that write into a run's folder leave the user's files there alone."""

import shutil

import torch

from monai_gen.handlers import Checkpointer, TensorBoardCurves
from tests.engines.test_trainers import make


def train(folder, steps):
    handlers = [TensorBoardCurves(folder, interval=1), Checkpointer(folder, every_steps=1, keep=1)]
    make("diffusion", steps=steps, train_handlers=handlers).run()


def test_pruning_and_resuming_spare_foreign_and_edited_files(tmp_path):
    train(tmp_path, 1)
    edited = tmp_path / "step_000000001.pt"
    for name in ("step_best.pt", "step_000000000.pt"):
        shutil.copy(edited, tmp_path / name)
    torch.save(torch.load(edited) | {"note": "mine"}, edited)
    (tmp_path / "events.out.tfevents.1.mine").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    train(tmp_path, 3)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert [path.name for path in tmp_path.glob("*.pt") if path not in before] == ["step_000000003.pt"]
