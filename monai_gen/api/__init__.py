"""``monai_gen.load`` and ``monai_gen.train``. They run the bundles' own configs, so the results are the same."""

from monai_gen.api.dataset import SyntheticDataset
from monai_gen.api.entry import load, train
from monai_gen.api.model import Model
from monai_gen.api.sample import Sample
from monai_gen.networks.recording import network

__all__ = ["Model", "Sample", "SyntheticDataset", "load", "network", "train"]
