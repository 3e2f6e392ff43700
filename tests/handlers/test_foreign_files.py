"""Handlers that write into a run's folder leave the user's files there alone."""

import shutil

import torch

from monai_gen.handlers import Checkpointer, TensorBoardCurves
from monai_gen.weights.run_model import RunModel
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


def test_an_edited_manifest_is_kept_when_a_run_stores_its_model_again(quick_run, tmp_path):
    model = RunModel(shutil.copytree(quick_run, tmp_path / "run"))
    model.save(sampling={"num_steps": 3})
    assert not model.history.exists()
    path = model.path / "manifest.json"
    path.write_text(edited := path.read_text().replace('"num_steps": 3', '"num_steps": 77'))
    for steps in (4, 5):
        model.save(sampling={"num_steps": steps})
    assert [kept.read_text() for kept in model.history.iterdir()] == [edited]
