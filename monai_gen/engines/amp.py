"""MONAI's ``amp`` and ``amp_kwargs`` as a ``precision``."""

from collections.abc import Mapping
from typing import Any

import torch

from monai_gen.errors import UserError
from monai_gen.utils.devices import resolve_precision

_REDUCED = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def precision_with_amp(
    precision: str, amp: bool | None, amp_kwargs: Mapping[str, Any] | None, device: torch.device
) -> str:
    """``precision`` as it is, unless ``amp`` is given too. Then the two must agree, and ``auto`` follows ``amp``."""
    dtype = (amp_kwargs or {}).get("dtype")
    if amp_kwargs and not (amp and len(amp_kwargs) == 1 and dtype in _REDUCED):
        raise UserError(
            f"amp_kwargs is {dict(amp_kwargs)}. It needs amp=True, and takes only a dtype of torch.bfloat16 or "
            "torch.float16. Or set precision in place of both."
        )
    if amp is None:
        return precision
    fitting = [_REDUCED[dtype]] if dtype else list(_REDUCED.values()) if amp else ["fp32"]
    if (own := resolve_precision(precision, device)) in fitting:
        return own
    if precision != "auto":
        raise UserError(f"precision is {precision}, but amp asks for {' or '.join(fitting)}. Give only one of them.")
    return fitting[0]
