"""The denoiser and the decoder as ONNX graphs, through PyTorch's exporter."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.utils import optional_import
from torch import Tensor, nn

from monai_gen.errors import UserError
from monai_gen.exchange.probes import control_input, latent_shape, output_error, stored_inputs
from monai_gen.networks import Codec
from monai_gen.networks.autoencoders import decoded
from monai_gen.networks.denoiser import controlled_prediction
from monai_gen.utils.seeding import seeded
from monai_gen.weights import ModelFolder


class _Decoder(nn.Module):
    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self.codec, self.autoencoder = codec, codec.autoencoder

    def forward(self, latent: Tensor) -> Tensor:
        return decoded(self.autoencoder, self.codec.denormalize(latent))


class _Denoiser(nn.Module):
    def __init__(self, unet: nn.Module, controlnet: nn.Module | None, names: Sequence[str]) -> None:
        super().__init__()
        self.unet, self.controlnet, self.names = unet, controlnet, list(names)

    def forward(self, *values: Tensor) -> Tensor:
        inputs = dict(zip(self.names, values, strict=True))
        return controlled_prediction(self.unet, self.controlnet, inputs.pop("x"), inputs.pop("timesteps"), inputs)


def save_onnx(network: nn.Module, inputs: Mapping[str, Tensor], path: Path) -> float:
    """Export for inputs of these names and shapes. Returns ONNX Runtime's error against PyTorch on them."""
    runtime, installed = optional_import("onnxruntime")
    if not installed or not optional_import("onnxscript")[1]:
        raise UserError("weight_format onnx needs the 'onnx' extra: pip install onnx onnxruntime onnxscript")
    with torch.no_grad():
        expected = network.eval()(*inputs.values())
        try:
            program: Any = torch.onnx.export(
                network,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=["output"],
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            raise UserError(f"The {path.stem} has a layer that ONNX does not support: {cause}") from error
    program.save(path)
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    return output_error(torch.from_numpy(output), expected)


def save_model_as_onnx(model: ModelFolder, folder: Path, size: Sequence[int] | None) -> dict[str, float]:
    """``decoder.onnx``, and ``denoiser.onnx`` if there is a U-Net, for one image size. Returns each one's error."""
    if model.manifest.control_conditioners:
        raise UserError("A ControlNet with conditioners of its own has no ONNX graph. Use --weight_format npy.")
    codec, shape = model.codec(), latent_shape(model, size)
    with seeded("probe"):
        graphs: dict[str, Any] = {
            "decoder": (_Decoder(codec), {"latent": torch.randn(1, model.latent_channels(), *shape)})
        }
        if model.has("unet"):
            unet, controlnet = model.network("unet"), model.network("controlnet") if model.has("controlnet") else None
            inputs = stored_inputs(model, unet, shape)
            inputs |= {"control": control_input(controlnet, shape)} if controlnet else {}
            graphs["denoiser"] = _Denoiser(unet, controlnet, list(inputs)), inputs
    return {name: save_onnx(network, inputs, folder / f"{name}.onnx") for name, (network, inputs) in graphs.items()}
