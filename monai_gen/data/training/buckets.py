"""A few shapes that hold all samples, since a compiled network needs a graph for each shape."""

from collections.abc import Sequence

import numpy as np

_BUCKETS = 3


def bucketed(shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """For each shape, the smallest of three that holds it. They nest, so a batch's largest is one of them too."""
    sizes = np.array(shapes)
    growing = np.maximum.accumulate(sizes[np.argsort(sizes.prod(1), kind="stable")])
    buckets = [part[-1] for part in np.array_split(growing, _BUCKETS) if len(part)]
    return [next(tuple(bucket.tolist()) for bucket in buckets if (bucket >= size).all()) for size in sizes]
