"""A token model scores scans on the grid that it was trained on."""

import nibabel as nib
import numpy as np
import pytest

from monai_gen.data.cases import Case
from monai_gen.engines.tokens import LikelihoodMapper
from monai_gen.errors import UserError
from tests.support import run_config, write_dataset


@pytest.mark.slow
def test_a_map_is_made_at_target_spacing_and_saved_on_the_scans_grid(tmp_path):
    data = write_dataset(tmp_path / "data", shapes=[(32, 32, 32)] * 4)
    options = {"data": data, "max_steps": 2, "autoencoder_channels": [1, 4, 4], "num_previews": 0}
    options |= {"autoencoder_network::num_embeddings": 8}
    stages = ["autoencoder", "transformer", "likelihood"]
    run_config("autoregressive:pipeline", output_dir=tmp_path, target_spacing=2, stages=stages, **options)
    written = next(tmp_path.glob("likelihood/*.nii.gz"))
    surprise, scan = nib.load(written), nib.load(data / "imagesTr" / written.name)
    # On its own grid the scan has too many tokens for this model.
    assert surprise.shape == scan.shape and np.allclose(surprise.affine, scan.affine)


def test_a_map_never_replaces_a_scan_of_the_same_name(tmp_path):
    (tmp_path / "scan.nii.gz").write_text("mine")
    with pytest.raises(UserError, match="scan.nii.gz"):
        LikelihoodMapper(cases=[Case("scan")], token_model=None, codec=None, intensity=None, folder=tmp_path)
    assert (tmp_path / "scan.nii.gz").read_text() == "mine"
