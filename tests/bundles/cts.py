"""Small CTs with a body and two glands, and settings that train on them in seconds."""

import json

import numpy as np

from tests.support import QUICK, save_nifti

TRAIN = "autoencoder,diffusion,controlnet,generate"
FEW = {key: x for key, x in QUICK.items() if "phantom" not in key} | {"roi_labels": [], "stages": TRAIN}


def write_cts(folder, shape=(24, 20, 8), spacing=(4, 4, 9)):
    """An elliptic body of its own size in each scan, with a gland on either side."""
    x, y = np.ogrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j]
    rows = []
    for index in range(4):
        label = np.zeros(shape, np.uint8)
        label[7:10, 8:12, 2:5], label[14:16, 8:12, 2:5] = 1, 2
        body = (np.hypot(x, y) < 0.65 + 0.05 * index)[..., None]
        image = np.where(body, 100.0 * label + np.random.default_rng(index).normal(0, 20, shape), -1000)
        rows.append({"image": f"ct{index}.nii", "label": f"mask{index}.nii"})
        for key, array in (("image", image.astype(np.float32)), ("label", label)):
            save_nifti(folder / rows[-1][key], array, np.diag([*spacing, 1]))
    content = {"modality": "CT", "labels": {"1": "left gland", "2": "right gland"}, "training": rows[:3]}
    (folder / "list.json").write_text(json.dumps(content | {"validation": rows[3:]}))
    return folder / "list.json"
