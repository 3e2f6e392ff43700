"""The tensors in MAISI's files, under the names that today's MONAI networks have."""

import fnmatch
import logging
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import MetaTensor
from monai.utils import MetaKeys, SpaceKeys, TraceKeys
from torch import Tensor, nn

from monai_gen.errors import UserError, brief
from monai_gen.networks.architecture import load_exactly
from monai_gen.weights.maisi import variants as published
from monai_gen.weights.safe_load import load_torch_file

logger = logging.getLogger(__name__)

# A scale factor can be a MetaTensor, whose header and history of transforms hold arrays of numbers. NumPy 1 and 2 keep
# the two functions that rebuild those in different modules. Arrays of objects stay refused.
_ALLOWED_CLASSES = (
    MetaTensor, MetaKeys, SpaceKeys, TraceKeys, np.ndarray, np.dtype,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"),
    *(
        (value.__reduce__()[0], f"numpy.{core}.multiarray.{name}")
        for name, value in (("_reconstruct", np.zeros(1)), ("scalar", np.float64()))
        for core in ("core", "_core")
    ),
)  # fmt: skip
_STATE_KEYS = ("unet_state_dict", "controlnet_state_dict")
# Names from the monai-generative package, and what MONAI calls the same tensors.
_RENAMES = (
    (r"\.(to_[qkv])\.", r".attn.\1."),
    (r"\.proj_attn\.", ".attn.out_proj."),
    (r"\.to_out\.0\.", ".out_proj."),
    (r"\.upsampler\.conv\.", ".upsampler.postconv."),
)


def read_published(
    path: Path, network: published.PublishedNetwork, ignore_keys: Sequence[str] = ()
) -> tuple[nn.Module, float | None]:
    """The network in one of MAISI's files, loaded strictly, and the file's latent scale if it has one."""
    content = load_torch_file(path, allowed=_ALLOWED_CLASSES)
    state = (
        next((content[key] for key in _STATE_KEYS if key in content), content) if isinstance(content, Mapping) else None
    )
    if not isinstance(state, Mapping):
        raise UserError(f"{path} holds no state dictionary. Is it {network.file}?")
    tensors = _renamed(state, network.architecture.skeleton().state_dict(), network.dead_keys, ignore_keys, path)
    try:
        loaded = network.architecture.load(tensors, source=path)
    except UserError as error:
        hint = "\nUnexpected tensors that are known to be unused can be named in --converted::ignore_keys."
        raise UserError(f"{error}{hint if 'unexpected' in str(error) else ''}") from None
    return loaded, float(content["scale_factor"]) if "scale_factor" in content else None


def load_published_state(network: nn.Module, state: Mapping[str, Any]) -> nn.Module:
    """``load_state_dict`` for the model zoo's U-Net and ControlNet: strict, but for their unused projections."""
    source = "The checkpoint"
    tensors = _renamed(state, network.state_dict(), published.UNUSED_PROJECTIONS, (), source)
    return load_exactly(network, tensors, source=source)


def _renamed(
    state: Mapping[str, Any], wanted: Container[str], dead: Sequence[str], ignore_keys: Sequence[str], source: object
) -> dict[str, Tensor]:
    tensors, ignored = {}, []
    for stored_key, value in state.items():
        key = re.sub(r"^(module\.)+", "", stored_key)
        spellings = [key, *(re.sub(old, new, key) for old, new in _RENAMES)]
        name = next((name for name in spellings if name in wanted and (name == key or name not in state)), key)
        if name in wanted and not isinstance(value, Tensor):
            raise UserError(f"{source} has no tensor under {stored_key}.")
        if name in wanted or not _matches(spellings, [*dead, *ignore_keys]):
            tensors[name] = value.as_tensor() if isinstance(value, MetaTensor) else value
        elif not _matches(spellings, dead):
            ignored.append(key)
    if ignored:
        logger.warning("Ignoring in %s: %s", source, brief(ignored))
    return tensors


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch.filter(names, pattern) for pattern in patterns)
