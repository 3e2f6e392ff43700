"""Stored files name no case, and survive damage and failed writes."""

import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.utils.files import atomic_path
from monai_gen.weights import ModelFolder
from monai_gen.weights.checkpoints import CheckpointFolder


def test_the_manifest_names_no_case(quick_run):
    assert "phantom" not in (quick_run / "model/manifest.json").read_text()
    assert len(ModelFolder.open(quick_run).training_cases.hashes) == 5


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:3000] + b"\1" + data[3001:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, tmp_path, log):
    folder = CheckpointFolder(tmp_path)
    for step in (1, 2, 10):
        path = folder.save(step, {"weights": torch.zeros(2000), "step": step})
    assert len(folder.files()) == 2
    path.write_bytes(damage(path.read_bytes()))
    assert folder.read(folder.newest_sound_file())["step"] == 2 and f"{path} is damaged" in log.text
    folder.files()[0].write_bytes(b"")
    with pytest.raises(UserError, match="Every checkpoint"):
        folder.newest_sound_file()


def test_a_newer_checkpoint_is_refused(tmp_path):
    torch.save({"format_version": 99}, tmp_path / "step_1.pt")
    with pytest.raises(UserError, match="Upgrade monai_gen"):
        CheckpointFolder.read(tmp_path / "step_1.pt")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError), atomic_path(tmp_path / "file") as partial:
        partial.write_text("half")
        raise OSError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
