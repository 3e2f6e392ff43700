import numpy as np
import pytest
import torch

from monai_gen.data import Volume
from monai_gen.data.io import pictures
from monai_gen.generation.sheet import sample_sheet
from monai_gen.handlers import preview
from monai_gen.networks import Codec
from tests.support import QUICK, run_config


def test_a_crop_is_around_the_rarest_label_and_the_same_box_in_every_volume():
    latent = torch.randn(1, 2, 128, 96, 16)
    label = torch.ones(1, 1, 256, 192, 32, dtype=torch.uint8)
    label[0, 0, 250, 60, 9] = 2
    source = latent.repeat_interleave(2, 2).repeat_interleave(2, 3).repeat_interleave(2, 4)
    batch = {"image": latent, "label": label, "source": source, "code": torch.ones(1, 4, 3, 3, 3), "case": ["a"]}
    crop = preview._cropped(batch, 32 * 32 * 16, 8)
    assert torch.equal(crop["image"], latent[:, :, 96:, 14:46]) and crop["label"].shape[2:] == (64, 64, 32)
    assert torch.equal(crop["source"][..., ::2, ::2, ::2], crop["image"]) and (crop["label"] == 2).any()
    assert crop["code"] is batch["code"] and preview._cropped(batch, latent[0, 0].numel(), 8) is batch


@pytest.mark.slow
def test_previews_of_large_cases_are_bounded_say_so_and_leave_training_as_it_is(quick_run, tmp_path, monkeypatch):
    sheet, decode, captions, sizes = pictures.contact_sheet, Codec.decode, [], []
    monkeypatch.setattr(preview, "_MAX_IMAGE_VOXELS", 8**3)
    monkeypatch.setattr(Codec, "decode", lambda *a: sizes.append((image := decode(*a))[0, 0].numel()) or image)
    monkeypatch.setattr(
        pictures, "contact_sheet", lambda panels, **k: captions.append([c for c, _ in panels]) or sheet(panels, **k)
    )
    run_config(
        "pipeline", output_dir=tmp_path, stages="autoencoder,diffusion,controlnet", **QUICK | {"preview_interval": 2}
    )
    assert max(sizes) == 8**3 and captions[0] == ["input, cropped", "reconstruction, cropped"]
    assert captions[-1] == ["real, decoded, cropped", *(f"mask guidance {s}, cropped" for s in (1, 2, 4))]
    trained, before = ({path.name for path in run.glob("model/*.safetensors")} for run in (tmp_path, quick_run))
    assert trained == before and len(trained) >= 3  # Each name has its file's checksum.


def test_a_sheet_draws_the_masks_outline_and_leaves_the_image_inside_it():
    label = np.zeros((1, 16, 16, 16), np.uint8)
    label[:, 4:12, 4:12, 4:12] = 3
    volumes = {"image": Volume(np.full(label.shape, 550.0), np.eye(4)), "label": Volume(label, np.eye(4))}
    row = np.array(sample_sheet([({"name": "a", "modality": "mri"}, volumes)], {3: "kidney"}))[70, 1:143]
    coloured = np.flatnonzero(row[:, 0] != row[:, 2])
    assert coloured == pytest.approx([142 / 4, 142 * 3 / 4 - 1], abs=1) and (np.delete(row, coloured, 0) == 127).all()


def test_no_label_has_the_backgrounds_colour():
    def colour(label):
        return pictures.label_strip(np.full((8, 8, 8), label), (4, 4, 4), (1, 1, 1)).tobytes()

    assert colour(0) not in {colour(label) for label in (1, 255, 256, 510)}
