"""The streaming encoder and decoder."""

import gc
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from monai.inferers import Inferer
from monai.networks.nets import VQVAE
from monai.utils import convert_to_tensor
from torch import Tensor

from monai_gen.errors import UserError
from monai_gen.inferers.streaming.budget import GIB, StreamingCost, geometry_of, plan_within, weight_bytes
from monai_gen.inferers.streaming.cpu_run import run_on_cpu
from monai_gen.inferers.streaming.device_plan import DevicePlan
from monai_gen.inferers.streaming.device_run import run_on_device
from monai_gen.inferers.streaming.geometry import Geometry
from monai_gen.inferers.streaming.layers import Layer, NotStreamableError, decoder_layers, encoder_layers
from monai_gen.inferers.streaming.memory_plan import Step
from monai_gen.inferers.streaming.slabs import as_batch, as_slab
from monai_gen.networks.by_axis import FoldedAutoencoder
from monai_gen.networks.latent_spaces import SlicewiseAutoencoder, Voxels, beside, image_dims
from monai_gen.networks.rescaled import RescaledAutoencoder
from monai_gen.utils.device_memory import default_device_memory_gb, is_out_of_host_memory, is_out_of_memory
from monai_gen.utils.devices import autocast, compute_dtype, free_memory_gb, reusing_freed_memory
from monai_gen.utils.tf32 import without_tf32

logger = logging.getLogger(__name__)

_UNLIMITED, _NO_ROOM = 2.0**62, 2.0**10  # Bytes.


def _device_of(network: Any) -> torch.device:
    return next(network.parameters()).device


def _can_stream(inputs: Tensor, network: Any, flatten: Callable[[Any], list[Layer]]) -> bool:
    if isinstance(network, Voxels | SlicewiseAutoencoder) or image_dims(network) == 2:
        return False  # It has no layers, or they get a few slices at a time.
    try:
        channels = flatten(network)[0].conv.in_channels
    except NotStreamableError as reason:
        logger.warning("The autoencoder runs whole, outside memory_limit_gb: %s cannot be streamed.", reason)
        return False
    if inputs.ndim != 5 or inputs.shape[1] != channels:
        raise UserError(f"Expected (batch, {channels}, X, Y, Z), not {tuple(inputs.shape)}.")
    return True


class _StreamingInferer(Inferer):
    """Runs the layers over slabs with a halo, with each GroupNorm's statistics from the whole volume.

    Activations stay on the network's device as far as they fit. The rest go to host memory and then to disk, or are
    computed again where that is estimated to be quicker. Results are float32, on the input's device.
    """

    def __init__(
        self,
        *,
        precision: str = "auto",
        memory_limit_gb: float | None = None,
        scratch_dir: Path | str | None = None,
        device_memory_gb: float | None = None,
        compile: bool = False,
    ) -> None:
        for name, value in (("memory_limit_gb", memory_limit_gb), ("device_memory_gb", device_memory_gb)):
            if value is not None and not value > 0:
                raise UserError(f"{name} is {value}. Give a positive number.")
        self.precision = precision
        self.memory_limit_gb = free_memory_gb() / 2 if memory_limit_gb is None else memory_limit_gb
        self.scratch_dir = Path(scratch_dir or tempfile.gettempdir())
        self.device_memory_gb, self.compile = device_memory_gb, compile
        # Lowered when memory runs out, and kept, so that the next volume does not fail in the same way.
        self._device_ceiling = self._host_ceiling = _UNLIMITED

    def _stream(self, inputs: Tensor, network: Any, finish: Callable[[Tensor], Tensor], **task: bool) -> Tensor:
        """The layers' output, with ``finish`` applied to each slab."""
        device, weights = _device_of(network), weight_bytes(network)
        geometry = geometry_of(network, inputs.shape[2:], compute_dtype(self.precision, device), **task)
        plan, cost = self._plan(geometry, weights, device)
        while True:
            self._check_disk(cost.scratch_bytes)
            try:
                return self._run(plan, geometry, inputs, device, finish)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                on_host = device.type == "cpu" or is_out_of_host_memory(error)
                if (smaller := self._step_down(geometry, weights, device, cost, on_host)) is None:
                    raise
                plan, cost = smaller
            gc.collect()  # The failed attempt's tensors are free only now that its traceback has gone.

    def _plan(
        self, geometry: Geometry, weights: int, device: torch.device
    ) -> tuple[DevicePlan | list[Step], StreamingCost]:
        if device.type == "cpu":
            room = None
        elif self.device_memory_gb is None:
            room = min(default_device_memory_gb(device) * GIB, self._device_ceiling)  # The weights are already there.
        else:
            room = min(self.device_memory_gb * GIB - weights, self._device_ceiling)
        return plan_within(geometry, weights, room, self._host_room)

    @property
    def _host_room(self) -> float:
        return min(self.memory_limit_gb * GIB, self._host_ceiling)

    def _step_down(
        self, geometry: Geometry, weights: int, device: torch.device, failed: StreamingCost, on_host: bool
    ) -> tuple[DevicePlan | list[Step], StreamingCost] | None:
        """A plan for half of the memory that ran out, or for less if that changes nothing. None if there is none."""
        before = now = failed.host_bytes if on_host else failed.device_bytes
        ceiling = min(before, self._host_room) if on_host else before - weights
        while now >= before:
            if (ceiling := ceiling / 2) < _NO_ROOM:
                self._device_ceiling = self._host_ceiling = _UNLIMITED  # A smaller volume may yet fit well.
                return None
            if on_host:
                self._host_ceiling = ceiling
            else:
                self._device_ceiling = ceiling
            plan, cost = self._plan(geometry, weights, device)
            now = cost.host_bytes if on_host else cost.device_bytes
        logger.warning(
            "The %s ran out of memory with a plan for %.3g GiB. Starting this volume again within %.3g GiB, with more "
            "of it %s. The result is the same. Lower %s to avoid the wait.",
            "host" if on_host else f"device {device}",
            before / GIB,
            now / GIB,
            "on disk" if on_host else "in host memory or computed again",
            "memory_limit_gb" if on_host else "device_memory_gb",
        )
        return plan, cost

    def _check_disk(self, needed: int) -> None:
        if needed:
            self.scratch_dir.mkdir(parents=True, exist_ok=True)
            if needed > (free := shutil.disk_usage(self.scratch_dir).free):
                raise UserError(
                    f"This volume needs {needed / GIB:.1f} GiB of scratch space, and {self.scratch_dir} has "
                    f"{free / GIB:.1f} free. Set scratch_dir to a larger disk, or raise memory_limit_gb."
                )

    def _run(
        self,
        plan: DevicePlan | list[Step],
        geometry: Geometry,
        inputs: Tensor,
        device: torch.device,
        finish: Callable[[Tensor], Tensor],
    ) -> Tensor:
        def one(volume: Tensor) -> Tensor:
            if isinstance(plan, DevicePlan):
                volume = volume if volume.device == device else volume.cpu()
                return run_on_device(
                    plan, volume, finish, geometry=geometry, scratch_dir=self.scratch_dir, compile=self.compile
                )
            dtype, limit = geometry.dtype, self._host_room
            return run_on_cpu(plan, volume.cpu(), finish, dtype=dtype, limit=limit, scratch_dir=self.scratch_dir)

        with torch.autocast(device.type, enabled=False), without_tf32(device), reusing_freed_memory(device):
            volumes = [one(volume) for volume in convert_to_tensor(inputs)]
        return (volumes[0][None] if len(volumes) == 1 else torch.stack(volumes)).movedim(-1, 1)

    def _whole(self, method: Callable[[Tensor], Any], inputs: Tensor, network: Any) -> Any:
        inputs = beside(inputs, network)
        with autocast(self.precision, inputs.device), reusing_freed_memory(inputs.device):
            return method(inputs)


class StreamingDecoder(_StreamingInferer):
    """``decoder(latent, autoencoder)`` equals ``autoencoder.decode(latent)``, in bounded memory.

    With ``argmax=True`` it returns the winning channel, (B, 1, X, Y, Z) in int16, and never holds all the channels.

    Args:
        precision: that of the inner layers. Statistics and the output layer are float32.
        memory_limit_gb: GiB of host memory for slabs and activations, not counting weights, input and output. By
            default, half of the memory that is free.
        scratch_dir: a folder for activations beyond that; by default, the system's temporary folder.
        device_memory_gb: GiB on the accelerator, counting the autoencoder's weights but not an input and output that
            the caller keeps there. By default, 80% of what is free at each call. It is ignored on a CPU.
        compile: on an accelerator, fuse the passes between a slab's convolutions with ``torch.compile``. A CPU's
            slabs, and an autoencoder that runs whole, are never compiled.

    Example::

        image = StreamingDecoder(memory_limit_gb=4)(latent, autoencoder)
    """

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any, *, argmax: bool = False) -> Tensor:
        def finish(values: Tensor) -> Tensor:
            return values.argmax(-1, keepdim=True).short() if argmax else values.float()

        if isinstance(network, RescaledAutoencoder) and not isinstance(network.autoencoder, VQVAE):
            return network.to_unit_range(self(inputs, network.autoencoder))
        if not (argmax and isinstance(network, FoldedAutoencoder)) and _can_stream(inputs, network, decoder_layers):
            image = self._stream(inputs, network, finish, encode=False, argmax=argmax)
            image = network.unfolded(image) if isinstance(network, FoldedAutoencoder) else image
        else:
            image = finish(self._whole(network.decode, inputs, network).movedim(1, -1)).movedim(-1, 1)
        return image.to(inputs.device)


class StreamingEncoder(_StreamingInferer):
    """``encoder(image, autoencoder)`` equals ``autoencoder.encode(image)``: the posterior's mean and deviation.

    Args:
        precision, memory_limit_gb, scratch_dir, device_memory_gb, compile: see ``StreamingDecoder``.

    Example::

        mean, deviation = StreamingEncoder(memory_limit_gb=4)(image, autoencoder)
    """

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any) -> tuple[Tensor, Tensor]:
        def posterior(features: Tensor) -> tuple[Tensor, Tensor]:
            with torch.autocast(features.device.type, enabled=False):
                spread = network.quant_conv_log_sigma(features).clamp(-30, 20)
                return network.quant_conv_mu(features), (spread / 2).exp()

        def finish(slab: Tensor) -> Tensor:
            return as_slab(torch.cat(posterior(as_batch(slab)), dim=1))

        if isinstance(network, RescaledAutoencoder) and not isinstance(network.autoencoder, VQVAE):
            return self(network.to_own_range(inputs), network.autoencoder)
        blocks = network.folded(inputs) if isinstance(network, FoldedAutoencoder) else inputs
        if not _can_stream(blocks, network, encoder_layers):
            mean, deviation = self._whole(network.encode, inputs, network)
        elif _device_of(network).type == "cpu":
            mean, deviation = posterior(self._stream(blocks, network, lambda slab: slab, encode=True, argmax=False))
        else:  # Slab by slab, so that the features need not cross the bus and come back.
            both = self._stream(blocks, network, finish, encode=True, argmax=False)
            mean, deviation = (half.contiguous() for half in both.chunk(2, dim=1))
        return mean.float().to(inputs.device), deviation.float().to(inputs.device)
