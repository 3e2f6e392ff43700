"""What a denoiser and a token model share: conditioners and their dropout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_gen.data.cases import Case
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.utils.devices import send
from monai_gen.utils.host_copies import derived, on_host, with_host_copy

# Several conditioners may give each of these, so each one's is kept under its own name until the network is called.
_SHARED_KEYS = ("concat", "tokens")
# Among guidance scales, the one against an early copy of the U-Net. The others are named after conditioners.
EARLY = "early"


@dataclass(frozen=True)
class Conditions:
    """Network inputs, ready for many steps. ``guides`` pairs a guidance scale with inputs that lack one condition.

    ``early_scale`` is the scale against the denoiser's early U-Net.
    """

    inputs: Inputs = field(default_factory=dict)
    guides: Sequence[tuple[float, Inputs]] = ()
    early_scale: float = 1.0


class Conditioned(nn.Module):
    """A network that ``Synthesizer`` can sample from.

    Attributes:
        also_nulled: by conditioner, the others that are null too in the prediction that guides against it.
    """

    also_nulled: Mapping[str, Sequence[str]] = {}
    conditioners: Any
    stride: Any
    latent_channels: Any

    def set_conditioners(self, conditioners: Sequence[Conditioner]) -> None:
        self.conditioners = nn.ModuleDict({conditioner.name: conditioner for conditioner in conditioners})

    def read(self, fields: Mapping[str, str]) -> dict[str, Tensor]:
        """The entries of a batch, without its first axis, that the conditioners make of a case's columns."""
        entries: dict[str, Any] = {}
        for conditioner in self.conditioners.values():
            entries |= conditioner.read({column: fields.get(column, "") for column in conditioner.columns})
        return {key: torch.as_tensor(value) for key, value in entries.items()}

    def fields_of(self, case: Case) -> dict[str, str]:
        """The case's text in every column that a conditioner reads."""
        return {key: text for item in self.conditioners.values() for key, text in item.fields_of(case).items()}

    @property
    def follows_masks(self) -> bool:
        return any("mask" in (item.role, item.name) for item in self.conditioners.values())

    @property
    def located_labels(self) -> list[int]:
        """Those for which a batch needs ``landmarks``."""
        return [label for item in self.conditioners.values() for label in getattr(item, "located", ())]

    def by_name(self, values: Mapping[str, float]) -> dict[str, float]:
        """A value for each conditioner that ``values`` names, by its own name or by its kind."""
        kinds = {name: values[item.kind] for name, item in self.conditioners.items() if item.kind in values}
        return kinds | {name: values[name] for name in self.conditioners if name in values}

    def check_batch(self, batch: Batch) -> None:
        """Refuse a batch with a condition that the network would lose."""

    def check_inputs(self, own: Inputs) -> None:
        """Refuse one conditioner's inputs if the network would misread them."""

    def keyed(self, name: str, own: Inputs) -> Inputs:
        """One conditioner's inputs on the network's device, under keys that no other conditioner has."""
        device = next(self.parameters()).device
        return {f"{key}.{name}" if key in _SHARED_KEYS else key: send(value, device) for key, value in own.items()}

    def inputs(self, batch: Batch, dropped: Mapping[str, Sequence[bool]] | None = None) -> Inputs:
        """Every conditioner's inputs. ``dropped[name][i]`` gives sample ``i`` that conditioner's null value."""
        self.check_batch(batch)
        inputs: Inputs = {}
        repeats = batch.get("repeated_for")
        for name, conditioner in self.conditioners.items():
            own = conditioner(batch)
            self.check_inputs(own)
            rows = [row for row, drop in enumerate((dropped or {}).get(name, ())) if drop]
            # A rare class's repeats keep that value, so that samples without one have the classes' true shares.
            if rows := [row for row in rows if not (repeats and repeats[row] in conditioner.columns)]:
                own = _with_null_rows(conditioner, own, torch.tensor(rows))
            inputs |= self.keyed(name, own)
        return inputs

    @torch.no_grad()
    def prepare(self, batch: Batch) -> Inputs:
        """The inputs for many calls without guidance or gradients, at any noise levels."""
        return self.embedded(self.inputs(batch))

    def embedded(self, inputs: Inputs) -> Inputs:
        """Embed the mask once, so that each sampling step can reuse it."""
        return inputs


def _with_null_rows(conditioner: Conditioner, own: Inputs, rows: Tensor) -> Inputs:
    chosen = {key: derived(value, lambda x: x[send(rows, x.device)]) for key, value in own.items()}
    return own | {key: _replaced(own[key], rows, null) for key, null in conditioner.null(chosen).items()}


def _replaced(value: Tensor, rows: Tensor, null: Tensor) -> Tensor:
    result = value.clone()
    result[send(rows, value.device)] = null
    return with_host_copy(result, lambda: _replaced(on_host(value), rows, on_host(null)))


def cannot_guide(name: str, scale: float, *, model: str = "this model") -> str:
    why = "was not trained with early_share" if name == EARLY else f"is not sampled with a {name}"
    return f"{name}_guidance is {scale}, but {model} {why}. Unset it."


def gathered(inputs: Inputs) -> tuple[list[Tensor], Inputs]:
    """The channels to concatenate, and the other inputs, with all conditioners' tokens as one ``context``.

    Each conditioner's tokens take a range of the context's width that is theirs alone.
    """
    channels, tokens = ([x for key, x in inputs.items() if key.startswith(f"{kind}.")] for kind in _SHARED_KEYS)
    rest = {key: value for key, value in inputs.items() if "." not in key}
    if tokens:
        widths = [item.shape[2] for item in tokens]
        spread = [F.pad(item, (sum(widths[:index]), sum(widths[index + 1 :]))) for index, item in enumerate(tokens)]
        rest["context"] = torch.cat(spread, dim=1)
    return channels, rest
