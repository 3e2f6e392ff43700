"""Sampling that extrapolates what changes slowly from earlier steps, in place of computing it again."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from monai_gen.errors import UserError
from monai_gen.internals import tensors_in, twin_of

REUSABLE = ("controlnet", "deep")


def _along_line(first: Any, second: Any, place: float) -> Any:
    if isinstance(first, Tensor):
        return torch.lerp(first, second, place)
    return type(first)(_along_line(*pair, place) for pair in zip(first, second, strict=True))


class _Remembering:
    """A module's ``forward``, which between whole steps continues the line through its last two outputs.

    Holding the last output would be a first-order error, and would undo what a second-order solver gains. Guidance
    makes several calls in a step, and each has its own memory.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward, self._step, self._whole = forward, 0, True
        self._outputs = defaultdict[tuple[int, int], list[tuple[int, Any]]](list)
        self._calls = Counter[int]()

    def begin_step(self, step: int, *, whole: bool) -> None:
        self._step, self._whole = step, whole
        self._calls.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        size = len(tensors_in([args, kwargs])[0])
        known = self._outputs[size, self._calls[size]]
        self._calls[size] += 1
        if self._whole or len(known) < 2:
            del known[:-1]
            known.append((self._step, self.forward(*args, **kwargs)))
            return known[-1][1]
        (earlier, first), (later, second) = known
        return _along_line(first, second, (self._step - earlier) / (later - earlier))


class ReusingDenoiser:
    """Stands for a denoiser during one sample. Steps 0 and 1 and each multiple of ``interval`` are computed whole.

    Args:
        reuse: what the others extrapolate from those. ``controlnet`` is the ControlNet's residuals. ``deep`` is those
            and all of the U-Net below its top level.
    """

    def __init__(self, denoiser: Any, reuse: str, interval: int) -> None:
        self.denoiser, self.interval, self._steps = twin_of(denoiser), interval, 0
        self._memories = []
        for module in _reused_modules(self.denoiser, reuse):
            self._memories.append(memory := _Remembering(module.forward))
            module.forward = memory

    def __call__(self, noisy: Tensor, timesteps: Tensor, conditions: Any = None) -> Tensor:
        for memory in self._memories:
            memory.begin_step(self._steps, whole=self._steps % self.interval == 0)
        self._steps += 1
        return self.denoiser(noisy, timesteps, conditions)


def _reused_modules(denoiser: Any, reuse: str) -> list[nn.Module]:
    controlnet, unet = getattr(denoiser, "controlnet", None), getattr(denoiser, "unet", None)
    if reuse == "controlnet":
        if controlnet is None:
            raise UserError("reuse is controlnet, but these samples use no ControlNet. Use deep, or unset it.")
        return [controlnet]
    if unet is None or len(getattr(unet, "down_blocks", ())) < 2:
        raise UserError("reuse is deep, which needs a MONAI U-Net with two levels or more. Unset it.")
    # MAISI's U-Net adds residuals to the outputs of down blocks in place. Only remembered blocks read these ones.
    return [*filter(None, [controlnet]), *unet.down_blocks[1:], unet.middle_block, *unet.up_blocks[:-1]]
