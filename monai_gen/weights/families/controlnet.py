"""Start and save of a ControlNet with the conditioners that it alone reads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from monai_gen.data.training.dataset import TrainingData
from monai_gen.diffusion.process import Process, process_for
from monai_gen.errors import UserError, brief
from monai_gen.networks import Conditioner, Denoiser
from monai_gen.networks.adapters import widened
from monai_gen.networks.architecture import controlnet_architecture
from monai_gen.networks.backbones import with_room_for
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.initialization import copy_matching_weights
from monai_gen.networks.protocols import takes
from monai_gen.networks.tuning.fast import channels_last
from monai_gen.utils.modalities import is_ct
from monai_gen.weights.families.conditioning import learned_parts, with_seeded_weights
from monai_gen.weights.manifest import Labels, Scans
from monai_gen.weights.run_model import RunModel


def _continues_base(model: RunModel, conditioner: Conditioner) -> bool:
    base = model.base_manifest.mask_conditioner
    return base is not None and base.name == conditioner.architecture.name


def start_mask_conditioner(model: RunModel, roi_labels: Sequence[int]) -> MaskConditioner:
    """A mask conditioner whose lesions are the base model's and the ROI labels."""
    if own_channels := model.base_manifest.conditioner("ControlConditioner"):
        return own_channels.build()
    base = model.base_manifest.conditioner("MaskConditioner")
    return MaskConditioner({**dict.fromkeys(roi_labels, ()), **(base.build().lesions if base else {})})


def start_control_conditioners(
    model: RunModel, conditioner: Conditioner, extra: Sequence[Conditioner] = (), **outside: Any
) -> list[Conditioner]:
    """The ``extra`` ones, or the base ControlNet's, and last the ``conditioner`` that gives ``control``."""
    if model.base is None or not _continues_base(model, conditioner):
        return model.connected(with_seeded_weights([*extra, conditioner], model.seed), **outside)
    *own, learned = model.base.control_conditioners()
    if new := {item.name for item in extra} - {item.name for item in own}:
        raise UserError(
            f"base_model's ControlNet has no input for {brief(new)}. Add the conditioner to the U-Net, or start from "
            "a model without a ControlNet."
        )
    return model.connected([*own, learned if learned.state_dict() else conditioner], **outside)


def start_controlnet(
    model: RunModel, declared: partial, unet: Any, conditioner: Conditioner, extra: Sequence[Conditioner] = ()
) -> nn.Module:
    """The base model's, if it reads the same kind of input, or else a new one from the U-Net's weights."""
    if not takes(unet, "residuals"):
        raise UserError(
            f"{type(unet).__name__} takes no residuals, so it can have no ControlNet. Use another backbone, or give "
            "the diffusion stage the mask with --mask_input concat."
        )
    channels_last(unet)
    if _continues_base(model, conditioner):
        return channels_last(model.from_base("controlnet"))
    inputs = model.latent_channels() + sum(item.build().channels for item in model.manifest.conditioners)
    sizes = {"spatial_dims": model.manifest.spatial_dims, "in_channels": inputs}
    architecture = with_room_for(controlnet_architecture(declared, unet.architecture, model.factor(), **sizes), extra)
    network, channels = architecture.build(model.seed, "controlnet"), sum(item.channels for item in extra)
    copy_matching_weights(widened(unet, channels) if channels else unet, network)
    return channels_last(network)


def controlnet_process(model: RunModel, scheduler: Any) -> Process:
    """The scheduler's process. It may differ from the frozen U-Net's only in how it draws noise levels."""
    process = process_for(scheduler)
    process.check_fits(model.process(), "ControlNet")
    return process


def added_body_label(model: RunModel, data: TrainingData) -> int | None:
    """The id for a body label that is made from the CT: the base model's, or else the highest that is free.

    None if the data has no labelled CT, or has a body label of its own.
    """
    own, base = Labels.of(data, Labels()), model.base_manifest.labels
    channels = (data.intensity.channels_of(case.modality or "", data.num_channels) for case in data.train if case.label)
    if own.body is not None or not any(is_ct(channel.modality) for each in channels for channel in each):
        return None
    taken = {label for facts in data.facts.values() for label in facts.labels}
    free = set(range(1, 2**data.label_bits)) - taken - {*data.label_names, *base.seen}
    if (label := base.body if base.body not in (None, *taken) else max(free, default=None)) is None:
        raise UserError("add_body needs a free label id, and the data uses all. Raise label_bits, or unset add_body.")
    return label


def save_controlnet(
    model: RunModel, denoiser: Denoiser, data: TrainingData, guidance: float = 1.0, *, body_label: int | None = None
) -> None:
    """``guidance`` becomes the default guidance of a new ControlNet, whose ``control`` conditioner comes last.

    ``body_label`` is the one that was made from the CT, if any.
    """
    *others, control = denoiser.conditioners.values()
    sampling, extra = model.manifest.sampling, [item for item in others if item.name in denoiser.control_names]
    if not _continues_base(model, control):
        sampling = sampling.model_copy(update={"guidance": sampling.guidance | {control.name: guidance}})
    scans, known = Scans.of(data, model.base_manifest.scans), model.manifest.scans
    if known is not None and control.role == "mask":
        # It sees only the labelled cases.
        seen = {*known.modalities, *(case.modality or "unknown" for case in data.train if case.label)}
        names = [name for name in dict.fromkeys([*scans.modalities, *known.modalities]) if name in seen]
        scans = scans.model_copy(update={"modalities": names})
    model.store(
        {"controlnet": denoiser.controlnet, **learned_parts([*extra, control])},
        data,
        mask_conditioner=control.architecture,
        control_conditioners=[item.architecture for item in extra],
        sampling=sampling,
        labels=Labels.of(data, model.base_manifest.labels).with_added_body(body_label),
        scans=scans,
    )
