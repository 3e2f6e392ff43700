"""The streaming encoder and decoder."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from monai.inferers import Inferer
from monai.utils import convert_to_tensor
from torch import Tensor

from monai_gen.devices import (
    autocast,
    compute_dtype,
    free_memory_gb,
    release_freed_memory,
    resident_bytes,
    reusing_freed_memory,
)
from monai_gen.errors import UserError
from monai_gen.inferers.streaming.activations import Activation, SpilledActivation
from monai_gen.inferers.streaming.layers import Layer, NotStreamableError, decoder_layers, encoder_layers
from monai_gen.inferers.streaming.memory_plan import Step, plan_steps, scratch_bytes
from monai_gen.inferers.streaming.slabs import SlabPass

logger = logging.getLogger(__name__)

_GIB = 2**30


class _StreamingInferer(Inferer):
    """Runs a layer at a time over slabs with a halo, with each GroupNorm's statistics from the whole volume.

    Only slabs are on the network's device. Results are float32, on the input's device.

    Args:
        precision: of the inner layers. Statistics and the output layer are float32.
        memory_limit_gb: GiB for slabs and activations, not counting weights, input and output. Activations that do not
            fit go to disk. By default, half of the memory that is free.
        scratch_dir: where they go; by default, the system's temporary folder.
    """

    def __init__(
        self, *, precision: str = "auto", memory_limit_gb: float | None = None, scratch_dir: Path | str | None = None
    ) -> None:
        if memory_limit_gb is not None and memory_limit_gb <= 0:
            raise UserError(f"memory_limit_gb is {memory_limit_gb}. Give a positive number.")
        self.precision = precision
        self.memory_limit_gb = free_memory_gb() / 2 if memory_limit_gb is None else memory_limit_gb
        self.scratch_dir = Path(scratch_dir or tempfile.gettempdir())

    def _stream(
        self,
        inputs: Tensor,
        network: Any,
        flatten: Callable[[Any], list[Layer]],
        finish: Callable[[Tensor], Tensor] = lambda slab: slab,
    ) -> Tensor | None:
        """The layers' output, with ``finish`` applied to each slab; None if the network cannot be streamed."""
        try:
            layers = flatten(network)
        except NotStreamableError as reason:
            logger.warning("The autoencoder runs whole, outside memory_limit_gb: %s cannot be streamed.", reason)
            return None
        if inputs.ndim != 5 or inputs.shape[1] != layers[0].conv.in_channels:
            raise UserError(f"Expected (batch, {layers[0].conv.in_channels}, X, Y, Z), not {tuple(inputs.shape)}.")
        device = layers[0].conv.weight.device
        dtype = compute_dtype(self.precision, device)
        steps = plan_steps(layers, inputs.shape[2:], device, dtype, self.memory_limit_gb * _GIB)
        self._check_disk(scratch_bytes(steps))
        with torch.autocast(device.type, enabled=False), reusing_freed_memory(device):
            volumes = [self._run(steps, item, device, dtype, finish) for item in convert_to_tensor(inputs)]
        return (volumes[0][None] if len(volumes) == 1 else torch.stack(volumes)).movedim(-1, 1).to(inputs.device)

    def _check_disk(self, needed: int) -> None:
        if needed:
            self.scratch_dir.mkdir(parents=True, exist_ok=True)
            if needed > (free := shutil.disk_usage(self.scratch_dir).free):
                raise UserError(
                    f"This volume needs {needed / _GIB:.1f} GiB of scratch space, and {self.scratch_dir} has "
                    f"{free / _GIB:.1f} free. Set scratch_dir to a larger disk, or raise memory_limit_gb."
                )

    def _run(
        self,
        steps: Sequence[Step],
        volume: Tensor,
        device: torch.device,
        dtype: torch.dtype,
        finish: Callable[[Tensor], Tensor],
    ) -> Tensor:
        values = volume.movedim(0, -1).float().contiguous()
        source, skip = Activation(values.shape, values.dtype, values), None
        output: Activation
        # Freed slabs fragment the heap, which would otherwise grow far past what is live.
        ceiling = resident_bytes() + 0.8 * self.memory_limit_gb * _GIB
        with ExitStack() as cleanup:
            # They have no names, so the system removes them even if the process is killed.
            numbers = {step.file for step in steps} - {None}
            files = {number: cleanup.enter_context(tempfile.TemporaryFile(dir=self.scratch_dir)) for number in numbers}
            for step, following in zip(steps[:-1], steps[1:], strict=True):
                if step.file is not None:
                    output = SpilledActivation(step.shape, dtype, files[step.file])
                else:
                    output = skip.reused() if step.in_place and skip is not None else Activation(step.shape, dtype)
                # The first layer has few channels, and reduced precision would round the input itself.
                layer_dtype = torch.float32 if step is steps[0] else dtype
                for start, slab in SlabPass(step.layer, source, skip, device, layer_dtype).slabs(step.thickness):
                    if following.layer.norm is not None:
                        output.measure(slab)
                    output.write(start, slab)
                    del slab
                    release_freed_memory(above=ceiling)
                source, skip = output, source if following.layer.shortcut is not None else None
            result = None
            for start, slab in SlabPass(steps[-1].layer, source, skip, device, torch.float32).slabs(
                steps[-1].thickness
            ):
                slab = finish(slab)
                if result is None:
                    result = torch.empty((steps[-1].shape[0], *slab.shape[1:]), dtype=slab.dtype)
                result[start : start + len(slab)] = slab
                release_freed_memory(above=ceiling + result.nbytes)
        assert result is not None
        return result

    def _whole(self, method: Callable[[Tensor], Any], inputs: Tensor, network: Any) -> Any:
        device = next(network.parameters()).device
        with autocast(self.precision, device):
            return method(inputs.to(device))


class StreamingDecoder(_StreamingInferer):
    """``decoder(latent, autoencoder)`` equals ``autoencoder.decode(latent)``.

    With ``argmax=True`` it returns the winning channel, (B, 1, X, Y, Z) in int16, and never holds all the channels.
    """

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any, *, argmax: bool = False) -> Tensor:
        def finish(values: Tensor) -> Tensor:
            return values.argmax(-1, keepdim=True).short() if argmax else values.float()

        image = self._stream(inputs, network, decoder_layers, finish)
        if image is None:
            image = finish(self._whole(network.decode, inputs, network).movedim(1, -1)).movedim(-1, 1)
        return image.to(inputs.device)


class StreamingEncoder(_StreamingInferer):
    """``encoder(image, autoencoder)`` equals ``autoencoder.encode(image)``: the posterior's mean and deviation."""

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any) -> tuple[Tensor, Tensor]:
        features = self._stream(inputs, network, encoder_layers)
        if features is None:
            mean, deviation = self._whole(network.encode, inputs, network)
        else:
            features = features.to(next(network.parameters()).device)
            with torch.autocast(features.device.type, enabled=False):
                mean = network.quant_conv_mu(features)
                deviation = (network.quant_conv_log_sigma(features).clamp(-30, 20) / 2).exp()
        return mean.float().to(inputs.device), deviation.float().to(inputs.device)
