"""``torch.compile`` for sampling and decoding."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from monai_gen.utils.internals import with_unrelated_sizes

# After 8 graphs of one function PyTorch runs it plainly, and a sample's rounding would depend on those before it.
_MOST_GRAPHS = 256


@cache
def compiled(function: Callable, *, dynamic: bool = False) -> Callable:
    """The function with a graph for each shape of its inputs, or with ``dynamic`` a few graphs for all shapes."""
    graphs = torch.compile(function, dynamic=dynamic)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS), with_unrelated_sizes():  # type: ignore[attr-defined]
            return graphs(*args, **kwargs)

    return call
