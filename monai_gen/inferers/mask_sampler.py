"""New label maps from a mask model, with control of organ and tumour sizes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.lesions import remove_islands
from monai_gen.data.labels.names import name_key
from monai_gen.data.training.label_data import ABSENT, size_context
from monai_gen.data.volume import Volume, centred_affine, crop_to, round_up
from monai_gen.errors import UserError, suggestion
from monai_gen.inferers.sampler import Sampler, sample_latent
from monai_gen.inferers.streaming.inferers import StreamingDecoder
from monai_gen.networks import Codec, Denoiser
from monai_gen.seeding import numpy_generator, torch_generator
from monai_gen.weights import ModelFolder

# The entries of the context of MAISI's mask model, as labels: five organs, then five tumours.
SIZE_LABELS = (10, 1, 12, 4, 62, 23, 24, 26, 27, 128)
_MIDDLE_SIZE = 0.5
_ONE_PIECE = (1, 3, 4, 5, 10, 12, 14, 15)


def _given_sizes(
    sizes: Mapping[str, float], labels: Sequence[int], names: Mapping[int, str], optional: Sequence[int]
) -> dict[int, float]:
    """Each size by its place in the context. Only ``optional`` labels may be absent."""
    controlled = [names.get(label, str(label)) for label in labels]
    positions = {
        name_key(text): index
        for index, pair in enumerate(zip(controlled, map(str, labels), strict=True))
        for text in pair
    }
    if "colon cancer primaries" in controlled:
        positions[name_key("colon cancer")] = controlled.index("colon cancer primaries")
    given = {}
    for name, size in sizes.items():
        if name_key(name) not in positions:
            raise UserError(
                f"anatomy_sizes has '{name}'.{suggestion(name, controlled)} It controls: {', '.join(controlled)}."
            )
        position = positions[name_key(name)]
        if not (0 <= size <= 1 or (size == ABSENT and labels[position] in optional)):
            raise UserError(
                f"anatomy_sizes gives {name} the size {size}. Use 0-1, or -1 for none of a label that may be absent."
            )
        given[position] = float(size)
    return given


def size_vector(
    sizes: Mapping[str, float], *, anatomy: Sequence[int] = (), examples: Sequence[Sequence[float]] = ()
) -> list[float]:
    """The context of MAISI's mask model. Sizes that are left out come from the nearest of ``examples``.

    Without examples they are 0.5 for organs and for tumours in ``anatomy``, and -1 for other tumours.
    """
    vector = [ABSENT if label in ct_labels.TUMORS else _MIDDLE_SIZE for label in SIZE_LABELS]
    asked = {
        index: _MIDDLE_SIZE for index, label in enumerate(SIZE_LABELS) if label in anatomy and label in ct_labels.TUMORS
    }
    given = asked | _given_sizes(sizes, SIZE_LABELS, ct_labels.LABEL_NAMES, ct_labels.TUMORS)
    if examples:
        target = given or dict(enumerate(vector))
        vector = list(min(examples, key=lambda row: sum(abs(row[index] - size) for index, size in target.items())))
    return [given.get(index, size) for index, size in enumerate(vector)]


class MaskSampler:
    """Draws masks from a model folder's mask model. The networks load when the first mask is needed."""

    def __init__(
        self, model: ModelFolder, *, decoder: StreamingDecoder, device: torch.device, num_steps: int | None = None
    ) -> None:
        model.stored("mask_unet")
        if (description := model.manifest.mask_model) is None:
            raise UserError(f"The manifest in {model.path} does not describe its mask model. Import it again.")
        self.model, self.description, self.decoder, self.device = model, description, decoder, device
        self.sampler = Sampler(num_steps=num_steps or description.num_steps)

    @cached_property
    def _networks(self) -> tuple[Denoiser, Codec]:
        denoiser = Denoiser(self.model.network("mask_unet"), self.description.process).to(self.device).eval()
        latent, autoencoder = self.description.latent, self.model.network("mask_autoencoder").to(self.device)
        return denoiser, Codec(autoencoder, shift=latent.shift, scale=latent.scale)

    def drawn_sizes(self, sizes: Mapping[str, float], *key: Any) -> list[float]:
        """The context of a mask model that was trained here. Sizes that are left out are a random training case's."""
        labels, examples = self.description.size_labels or [], np.array(self.description.size_examples)
        optional = np.compress((examples == ABSENT).any(0), labels).tolist()
        given = _given_sizes(sizes, labels, self.model.manifest.labels.names, optional)
        return [given.get(index, size) for index, size in enumerate(numpy_generator(*key).choice(examples).tolist())]

    def __call__(self, sizes: Sequence[float], *key: Any) -> Volume:
        """A RAS mask, cleaned of stray islands, from the noise that ``key`` names."""
        denoiser, codec = self._networks
        shape = [size // codec.factor for size in round_up(self.description.shape, codec.factor * denoiser.stride)]
        noise = torch.randn(1, denoiser.latent_channels, *shape, generator=torch_generator(*key))
        batch = {"context": torch.tensor([[size_context(sizes) if self.description.size_labels else list(sizes)]])}
        latent = sample_latent(self.sampler, denoiser, batch, noise, precision=self.decoder.precision)
        channels = self.decoder(codec.denormalize(latent.cpu()), codec.autoencoder, argmax=True)
        table = np.array(
            self.description.channel_labels, np.uint8 if max(self.description.channel_labels) < 256 else np.int16
        )
        label = table[crop_to(channels[0, 0], self.description.shape).numpy()]
        label = remove_islands(label, single=self.description.one_piece if self.description.size_labels else _ONE_PIECE)
        return Volume(label[None], centred_affine(label.shape, self.description.spacing))
