"""A network's tensors with the meaning of each axis, in full or as int8."""

from dataclasses import dataclass

import numpy as np
from monai.networks.blocks import SABlock
from monai.networks.layers.vector_quantizer import EMAQuantizer
from torch import nn

from monai_gen.errors import UserError

_NORMS = (nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm3d, nn.BatchNorm3d, nn.PReLU)
# The axes of each kind of layer's tensors, by their number of dimensions.
_AXES: list[tuple[type | tuple[type, ...], dict[int, tuple[str, ...]]]] = [
    ((nn.Conv2d, nn.Conv3d), {5: ("out", "in", "x", "y", "z"), 4: ("out", "in", "x", "y"), 1: ("out",)}),
    (nn.ConvTranspose2d, {4: ("in", "out", "x", "y"), 1: ("out",)}),
    (nn.ConvTranspose3d, {5: ("in", "out", "x", "y", "z"), 1: ("out",)}),
    (nn.Linear, {2: ("out", "in"), 1: ("out",)}),
    ((nn.Embedding, EMAQuantizer), {2: ("index", "feature"), 1: ("index",)}),
    (_NORMS, {1: ("channel",), 0: ()}),
    (SABlock, {4: ("batch", "head", "query", "key")}),
]


@dataclass(frozen=True)
class NamedArray:
    """With ``scale``, ``values`` is int8, and stands for itself times the scale of its place on the ``out`` axis."""

    values: np.ndarray
    axes: tuple[str, ...]
    scale: np.ndarray | None = None

    def _along_out(self, scale: np.ndarray) -> np.ndarray:
        return scale.reshape([-1 if axis == "out" else 1 for axis in self.axes])

    def as_int8(self) -> "NamedArray":
        """Kernels and weight matrices, rounded symmetrically. Any other array stays as it is."""
        if "in" not in self.axes:
            return self
        others = tuple(index for index, axis in enumerate(self.axes) if axis != "out")
        peaks = np.abs(self.values).max(others)
        scale = np.where(peaks > 0, peaks / 127, 1).astype(np.float32)
        return NamedArray(np.rint(self.values / self._along_out(scale)).astype(np.int8), self.axes, scale)

    def restored(self) -> np.ndarray:
        return self.values if self.scale is None else self.values * self._along_out(self.scale)


def named_arrays(network: nn.Module, *, int8: bool = False) -> dict[str, NamedArray]:
    """The state dictionary, with each array in C order. A ``Backbone``'s other layers get numbered axes."""
    arrays = {}
    for name, tensor in network.state_dict().items():
        owner = name.rpartition(".")[0]
        layer = network.get_submodule(owner)
        axes = next((table.get(tensor.ndim) for kinds, table in _AXES if isinstance(layer, kinds)), None)
        if axes is None and hasattr(network, "accepts"):
            axes = tuple(f"axis_{index}" for index in range(tensor.ndim))
        if axes is None:
            raise UserError(
                f"'{name}' belongs to an unsupported layer, {type(layer).__name__}. The supported ones are 3D "
                "convolutions, linear layers, embeddings, norms, and MONAI's attention and quantiser."
            )
        tensor = tensor.detach().cpu()
        values = (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()
        if not np.isfinite(values).all():
            raise UserError(f"'{name}' has values that are not finite. Train the network again.")
        arrays[name] = NamedArray(values, axes).as_int8() if int8 else NamedArray(values, axes)
    return arrays
