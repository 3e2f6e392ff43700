"""What a translation has to beat."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def linear_map(sources, targets, masks=None, side=5, points=20_000):
    """The least-squares filter of ``side``**3 taps and a bias, from (X, Y, Z) sources to their targets."""

    def windows(source):
        return sliding_window_view(np.pad(source, side // 2, mode="edge"), (side,) * 3)

    rng, rows, values = np.random.default_rng(0), [], []
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        among = np.arange(source.size) if masks is None else np.flatnonzero(masks[index])
        chosen = np.unravel_index(rng.choice(among, points * 10 // len(sources)), source.shape)
        rows.append(windows(source)[chosen].reshape(-1, side**3))
        values.append(target[chosen])
    rows = np.concatenate(rows)
    weights = np.linalg.lstsq(np.c_[rows, np.ones(len(rows))], np.concatenate(values))[0]
    return lambda source: np.einsum("xyzabc,abc->xyz", windows(source), weights[:-1].reshape((side,) * 3)) + weights[-1]
