"""Comparisons of stored files, read without the package."""

from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from safetensors.torch import load_file

from tests.support import ROOT, read_json, relative_error

FIXTURES = ROOT / "tests/fixtures"
# Processors round differently, and training amplifies it.
SAME_MODEL, SAME_TRAINING = 1e-5, 2e-3


def volumes(folder, kind):
    return [nib.load(path) for path in sorted(Path(folder).glob(f"{kind}Tr/*"))]


def assert_same_samples(folder, reference, tolerance=SAME_MODEL):
    assert volumes(reference, "images")
    for kind in ("images", "labels"):
        for made, expected in zip(volumes(folder, kind), volumes(reference, kind), strict=True):
            np.testing.assert_allclose(made.affine, expected.affine, atol=1e-4)
            if kind == "labels":
                np.testing.assert_array_equal(made.get_fdata(), expected.get_fdata())
            else:
                assert relative_error(made.get_fdata(), expected.get_fdata()) < tolerance


def kernels(model):
    """Each network's kernels as one vector. A bias before a normalisation learns only from rounding errors."""
    networks = read_json(Path(model, "manifest.json"))["networks"]
    stored = {part: sorted(load_file(Path(model, entry["file"])).items()) for part, entry in networks.items()}
    return {part: torch.cat([x.flatten() for _, x in items if x.ndim > 1]) for part, items in stored.items()}


def assert_same_weights(model, reference, tolerance):
    made, expected = kernels(model), kernels(reference)
    assert made.keys() == expected.keys()
    errors = {part: relative_error(made[part], expected[part]) for part in expected}
    assert max(errors.values()) <= tolerance, errors


def stamps(folder, *patterns):
    """What changes when one of these files is written again, even with the same content."""
    paths = (path for pattern in patterns for path in Path(folder).glob(pattern))
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}
