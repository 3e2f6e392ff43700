"""New label maps from a mask model, with control of organ and tumour sizes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from monai_gen.data import ct_labels
from monai_gen.data.label_names import name_key
from monai_gen.data.lesions import remove_islands
from monai_gen.data.masks import centred_affine
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, suggestion
from monai_gen.inferers.sampler import Sampler
from monai_gen.inferers.streaming import StreamingDecoder
from monai_gen.inferers.synthesis import sample_latent
from monai_gen.networks import Codec, Denoiser
from monai_gen.seeding import torch_generator
from monai_gen.weights import ModelFolder

# The entries of the mask model's context, as labels: five organs, then five tumours.
SIZE_LABELS = (10, 1, 12, 4, 62, 23, 24, 26, 27, 128)
_NO_TUMOR = -1.0
_MIDDLE_SIZE = 0.5
_ONE_PIECE = (1, 3, 4, 5, 10, 12, 14, 15)


def size_vector(
    sizes: Mapping[str, float], *, anatomy: Sequence[int] = (), examples: Sequence[Sequence[float]] = ()
) -> list[float]:
    """The model's context. Sizes that are left out come from the nearest of ``examples``.

    Without examples they are 0.5 for organs and for tumours in ``anatomy``, and -1 for other tumours.
    """
    names = [ct_labels.LABEL_NAMES[label] for label in SIZE_LABELS]
    positions = {name_key(name): index for index, name in enumerate(names)} | {name_key("colon cancer"): 8}
    given = {}
    for name, size in sizes.items():
        if name_key(name) not in positions:
            raise UserError(f"anatomy_sizes has '{name}'.{suggestion(name, names)} It controls: {', '.join(names)}.")
        position = positions[name_key(name)]
        if not (0 <= size <= 1 or (size == _NO_TUMOR and SIZE_LABELS[position] in ct_labels.TUMORS)):
            raise UserError(f"anatomy_sizes gives {name} the size {size}. Use 0-1, or -1 for no such tumour.")
        given[position] = float(size)
    vector = [_NO_TUMOR if label in ct_labels.TUMORS else _MIDDLE_SIZE for label in SIZE_LABELS]
    asked = {
        index: _MIDDLE_SIZE for index, label in enumerate(SIZE_LABELS) if label in anatomy and label in ct_labels.TUMORS
    }
    given = asked | given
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

    def __call__(self, sizes: Sequence[float], *key: Any) -> Volume:
        """A RAS mask, cleaned of stray islands, from the noise that ``key`` names."""
        denoiser, codec = self._networks
        shape = [size // codec.factor for size in self.description.shape]
        noise = torch.randn(1, denoiser.latent_channels, *shape, generator=torch_generator(*key))
        batch = {"context": torch.tensor([[list(sizes)]])}
        latent = sample_latent(self.sampler, denoiser, batch, noise, precision=self.decoder.precision)
        channels = self.decoder(codec.denormalize(latent.cpu()), codec.autoencoder, argmax=True)
        label = np.array(self.description.channel_labels, np.uint8)[channels[0, 0].numpy()]
        label = remove_islands(label, single=_ONE_PIECE)
        return Volume(label[None], centred_affine(label.shape, self.description.spacing))
