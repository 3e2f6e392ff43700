"""Start and save of a distilled autoencoder."""

from collections.abc import Sequence
from typing import Any

from monai.networks.nets import AutoencoderKL
from torch import nn

from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError
from monai_gen.networks import Architecture
from monai_gen.networks.autoencoders import LightAutoencoder, LightFoldedAutoencoder, encoder_state
from monai_gen.networks.by_axis import FoldedAutoencoder
from monai_gen.networks.initialization import open_bottleneck
from monai_gen.weights.run_model import RunModel


def new_light_autoencoder(
    teacher: Any, channels: Sequence[int], encoder_channels: Sequence[int] | None, seed: int, *, norm_eps: float = 1.0
) -> Any:
    """A ``LightAutoencoder`` for this teacher. Without ``encoder_channels`` it has the teacher's encoder, frozen."""
    encoder: Architecture = teacher.architecture.encoder
    if not isinstance(teacher, AutoencoderKL):
        raise UserError(f"Distillation needs a KL autoencoder of MONAI's, and base_model has a {encoder.name}.")
    fold = {"fold": list(teacher.fold)} if isinstance(teacher, FoldedAutoencoder) else {}
    # A large epsilon keeps a norm from depending on the patch that it sees.
    arguments: dict[str, Any] = {
        "decoder_channels": list(channels),
        "norm_eps": max(encoder.arguments.get("norm_eps", 0), norm_eps),
    }
    if encoder_channels is not None:
        if len(encoder_channels) != (levels := len(encoder.channels)):
            raise UserError(f"student_encoder_channels needs {levels} values, one for each of the teacher's levels.")
        shared = {
            key: encoder.arguments[key] for key in ("spatial_dims", "in_channels", "out_channels", "latent_channels")
        }
        narrow = {
            "channels": list(encoder_channels), "num_res_blocks": 1, "norm_num_groups": 1,
            "norm_eps": arguments["norm_eps"], "attention_levels": [False] * levels,
            "with_encoder_nonlocal_attn": False,
        }  # fmt: skip
        encoder = Architecture(name=encoder.name if fold else "AutoencoderKL", arguments=shared | narrow | fold)
    kind = LightFoldedAutoencoder if fold else LightAutoencoder
    arguments = {"encoder": encoder.model_dump(), **arguments, **fold}
    student = Architecture(name=kind.__name__, arguments=arguments).build(seed, "student")
    open_bottleneck(student)
    if encoder_channels is None:
        state = encoder_state(teacher)
        student.load_state_dict({**student.state_dict(), **state})
        for name in state:
            student.get_parameter(name).requires_grad_(False)
    return student


def base_autoencoder(model: RunModel) -> nn.Module:
    """The autoencoder that is distilled."""
    if model.base is None:
        raise UserError("Distillation needs a teacher. Set --base_model to its model folder.")
    return model.base.network("autoencoder")


def start_light_autoencoder(
    model: RunModel, channels: Sequence[int], encoder_channels: Sequence[int] | None
) -> nn.Module:
    return new_light_autoencoder(base_autoencoder(model), channels, encoder_channels, model.seed)


def save_light_autoencoder(model: RunModel, student: nn.Module, data: TrainingData) -> None:
    model.store({"autoencoder": student}, data, stands_for=model.base_manifest.networks["autoencoder"].identity)
