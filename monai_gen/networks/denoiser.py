"""The U-Net, its conditioners and an optional ControlNet: the one network that training and sampling call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from monai.networks.schedulers import Scheduler
from torch import Tensor, nn

from monai_gen.diffusion.process import Process, process_for
from monai_gen.errors import UserError
from monai_gen.networks.augmentation_code import with_augmentation_code
from monai_gen.networks.conditioned import Conditioned, gathered
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.networks.conditioners.fields import CovariateConditioner
from monai_gen.networks.conditioners.masks import ControlConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.initialization import require_trained
from monai_gen.networks.protocols import SWITCHES, declared, layer_for_code, required, takes
from monai_gen.networks.tuning.fast import freeze, tuned
from monai_gen.networks.tuning.mask_embedding import EmbeddedControl, MaskEmbedding, bit_planes, check_label_range
from monai_gen.utils.internals import add_residuals_out_of_place, frozen_twin_of

_CONTROLNET_INPUTS = ("context", "class_labels")


class Denoiser(Conditioned):
    """Predicts the process's target from a noisy latent. ``Guided`` samples from it.

    With a ControlNet, it runs a frozen twin of the U-Net as that is now, so ``unet`` itself can still be trained.

    Args:
        unet: one of MONAI's, or a ``Backbone``.
        scheduler: a MONAI scheduler, or a process.
        conditioners: by default, one for each optional input of the U-Net.
        controlnet: one of MONAI's ControlNets, whose residuals are added to the U-Net's.
        control_conditioners: those that only the ControlNet reads, and that train with it. If neither kind is given,
            or only covariates and classes, the ControlNet reads ``label``.
        activation_checkpointing: recompute each block in the backward pass, to save memory.
        tune: run faster twins of the networks, which share their parameters. The networks given stay stock.
        unet_reads_augmentation: give the U-Net a training batch's ``augmentation`` code. A ControlNet always gets it,
            but a frozen U-Net that was trained without it must not.
        train_unet: let the U-Net train beside its ControlNet. It needs ``tune``.
        early_unet: the U-Net as it was early in training, which the guidance scale ``early`` steers away from.

    Example::

        denoiser = Denoiser(unet, RFlowScheduler(), controlnet=controlnet)
        prediction = denoiser(noisy, timesteps, denoiser.inputs({"label": label}))
    """

    def __init__(
        self,
        unet: nn.Module,
        scheduler: Scheduler | Process,
        *,
        conditioners: Sequence[Conditioner] | None = None,
        controlnet: nn.Module | None = None,
        control_conditioners: Sequence[Conditioner] = (),
        activation_checkpointing: bool = False,
        tune: bool = True,
        unet_reads_augmentation: bool = False,
        train_unet: bool = False,
        early_unet: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.unet_reads_augmentation, self.train_unet = unet_reads_augmentation, train_unet
        self.process = process_for(scheduler)
        if (activation_checkpointing or train_unet) and not tune:
            raise UserError(f"{'train_unet' if train_unet else 'activation_checkpointing'} needs tune=True.")
        self.tune, frozen = tune, controlnet is not None and not train_unet
        shared = list(conditioners_for(unet) if conditioners is None else conditioners)
        if controlnet is not None:
            _check_accepts(unet, "residuals", "A ControlNet")
            are_covariates = conditioners and all(isinstance(item, CovariateConditioner) for item in conditioners)
            if (conditioners is None or are_covariates) and not control_conditioners:
                embedding: Any = controlnet.controlnet_cond_embedding
                control_conditioners = [ControlConditioner(embedding.conv_in.in_channels)]
        if frozen:
            require_trained(unet)
            unet = frozen_twin_of(unet)
            shared = [frozen_twin_of(item) if list(item.parameters()) else item for item in shared]
        self.unet: Any = tuned(unet, checkpointing=activation_checkpointing) if tune else unet
        self.controlnet: Any = (
            tuned(controlnet, checkpointing=activation_checkpointing) if tune and controlnet else controlnet
        )
        self.early_unet = tuned(early_unet) if tune and early_unet else early_unet
        own = [item for item in control_conditioners if item.name not in {other.name for other in shared}]
        if clash := [item.name for item in control_conditioners if item not in own and item.role is None]:
            raise UserError(f"The U-Net already reads {clash[0]}. Give it to one network, or under another name.")
        self.control_names = [item.name for item in own]
        self.set_conditioners([*shared, *own])
        if train_unet:
            add_residuals_out_of_place(self.unet)
        elif frozen:
            freeze(self.unet)

    @property
    def stride(self) -> int:
        """What each axis of a latent must be a multiple of."""
        return required(self.unet, "size_multiple")

    @property
    def latent_channels(self) -> int | None:
        """The U-Net's argument or attribute ``out_channels``. Without either, only the codec knows."""
        arguments = self.unet.architecture.arguments if hasattr(self.unet, "architecture") else {}
        return arguments.get("out_channels") or declared(self.unet, "out_channels")

    def train(self, mode: bool = True) -> "Denoiser":
        super().train(mode)
        if self.controlnet is not None and not self.train_unet:
            for frozen in (self.unet, *(x for name, x in self.conditioners.items() if name not in self.control_names)):
                frozen.eval()
        return self

    def inputs(self, batch: Batch, dropped: Mapping[str, Sequence[bool]] | None = None) -> Inputs:
        if "augmentation" not in batch:
            return super().inputs(batch, dropped)
        if self.controlnet is None and not self.unet_reads_augmentation:
            raise UserError("The batch is augmented, which would leak into samples. Set unet_reads_augmentation.")
        if self.unet_reads_augmentation and not layer_for_code(self.unet) and "augmentation" not in self.conditioners:
            raise UserError(
                f"The batch is augmented, and {type(self.unet).__name__} cannot be told so. Name its embedding of time "
                "in the attribute augmentation_layer, or add an AugmentationConditioner."
            )
        return super().inputs(batch, dropped) | {"augmentation": batch["augmentation"]}

    def check_batch(self, batch: Batch) -> None:
        """Only a network that declares its inputs can be known to need no spacing or modality."""
        unread = [name for name in ("spacing", "modality") if name in batch and name not in self.conditioners]
        if unread and declared(self.unet, "accepts") is None:
            raise UserError(
                f"The batch has {' and '.join(unread)}, which {type(self.unet).__name__} would never see. Give its "
                "class an attribute `accepts` with the inputs that it reads, such as frozenset({'spacing_tensor', "
                "'class_labels'}), or an empty set to train without them."
            )

    def check_inputs(self, own: Inputs) -> None:
        embedding = getattr(self.controlnet, "controlnet_cond_embedding", None)
        if "control" in own and isinstance(embedding, MaskEmbedding) and not own["control"].is_floating_point():
            check_label_range(own["control"], embedding.conv_in.in_channels)

    def keyed(self, name: str, own: Inputs) -> Inputs:
        if "control" in own and self.controlnet is None:
            raise UserError(f"The conditioner {name} is for a ControlNet, and this denoiser has none.")
        for key in own.keys() & {"concat", "tokens", *SWITCHES}:
            wanted = "context" if key == "tokens" else key
            if wanted not in (declared(self.controlnet, "accepts") or ()):
                _check_accepts(self.unet, wanted, f"The conditioner {name}")
        return super().keyed(name, own)

    def embedded(self, inputs: Inputs) -> Inputs:
        if "control" not in inputs or not self.tune:
            return inputs
        return inputs | {"control": EmbeddedControl(self.controlnet.controlnet_cond_embedding(inputs["control"]))}

    def forward(self, noisy: Tensor, timesteps: Tensor, inputs: Inputs | None = None) -> Tensor:
        """The prediction in float32. ``inputs`` is from ``inputs`` or ``prepare``."""
        inputs = dict(inputs or {})
        code = inputs.pop("augmentation", None)
        shared = self._for_unet(inputs)
        x, arguments = _network_inputs(noisy, shared)
        if self.controlnet is not None:
            if "control" not in inputs:
                raise UserError("No conditioner gives the ControlNet its `control`. Add a MaskConditioner.")
            own_x, own = (x, arguments) if len(shared) == len(inputs) else _network_inputs(noisy, inputs)
            if not self.tune and not own["control"].is_floating_point():
                bits = self.controlnet.controlnet_cond_embedding.conv_in.in_channels
                own = own | {"control": bit_planes(own["control"], bits)}
            with with_augmentation_code(self.controlnet, code):
                arguments = _with_residuals(arguments, self.controlnet, own_x, timesteps, own)
        with with_augmentation_code(self.unet, code if self.unet_reads_augmentation else None):
            return self.unet(x, timesteps, **arguments).float()

    def predict_early(self, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        """The early U-Net's prediction. It runs without the ControlNet, so it guides towards the mask too."""
        assert self.early_unet is not None
        x, arguments = _network_inputs(noisy, self._for_unet(inputs))
        arguments.pop("control", None)
        return self.early_unet(x, timesteps, **arguments).float()

    def _for_unet(self, inputs: Inputs) -> Inputs:
        return {key: value for key, value in inputs.items() if key.partition(".")[2] not in self.control_names}


def _check_accepts(network: nn.Module, name: str, source: str) -> None:
    if not takes(network, name):
        fix = f"Build it with {SWITCHES[name]}, or add that" if name in SWITCHES else "Add that"
        raise UserError(f"{source} gives {name}, which {type(network).__name__} does not read. {fix} to its `accepts`.")


def _network_inputs(noisy: Tensor, inputs: Inputs) -> tuple[Tensor, Inputs]:
    channels, arguments = gathered(inputs)
    size = noisy.shape[2:]
    spread = [x[..., *[None] * len(size)].expand(-1, -1, *size) if x.ndim == 2 else x for x in channels]
    return torch.cat([noisy, *spread], dim=1) if channels else noisy, arguments


def _with_residuals(arguments: Inputs, controlnet: Any, x: Tensor, timesteps: Tensor, inputs: Inputs) -> Inputs:
    """The U-Net's ``arguments``, with the residuals of the ControlNet on ``inputs`` in place of ``control``."""
    own = {key: inputs[key] for key in _CONTROLNET_INPUTS if key in inputs and takes(controlnet, key)}
    down, middle = controlnet(x, timesteps, inputs["control"], **own)
    rest = {key: value for key, value in arguments.items() if key != "control"}
    return rest | {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}


def controlled_prediction(unet: Any, controlnet: Any, x: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
    """The U-Net's output, with the ControlNet's residuals if ``inputs`` has ``control``. Both read all of ``x``."""
    arguments = _with_residuals(inputs, controlnet, x, timesteps, inputs) if "control" in inputs else inputs
    return unet(x, timesteps, **arguments)
