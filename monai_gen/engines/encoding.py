"""The encoding stage: every case into the latent cache."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from monai.engines import Workflow

from monai_gen import distributed
from monai_gen.data.cases import Case
from monai_gen.data.labels.body import with_body
from monai_gen.data.training.cache import LatentCache
from monai_gen.data.training.survey import MAISI_LATENT_FACTOR, read_latent
from monai_gen.data.volume import Volume
from monai_gen.engines.workflow import JobEngine
from monai_gen.errors import UserError
from monai_gen.networks import Codec
from monai_gen.utils.background import Prefetcher

Pair = tuple[Volume, Volume | None]

# Reading and normalising a large scan can take longer than encoding it.
_READ_AHEAD = 2


class LatentEncoder(JobEngine):
    """Encodes the cases that the cache lacks. ``state.output`` has ``case``, ``mean`` and ``deviation``.

    While one is encoded, the next two are read and the last is written. A case's augmented copies are part of its
    iteration.

    Args:
        save_statistics: called on rank 0 with the shift and scale of the training cases' latents.
    """

    def __init__(
        self,
        *,
        cache: LatentCache,
        codec: Codec,
        save_statistics: Callable[[list[float], list[float]], None] | None = None,
        handlers: Iterable | None = None,
    ) -> None:
        self.cache, self.codec, self.save_statistics = cache, codec, save_statistics
        if (ready := next((case for case in cache.data.cases if case.latent), None)) is not None:
            self._read(ready)  # It may not fit the autoencoder.
        self._reader = Prefetcher(self._read, threads=_READ_AHEAD)
        self._copier = Prefetcher[Callable[[], Pair], Pair](lambda make: make())
        super().__init__(cache.data.cases, is_done=cache.is_complete, handlers=handlers)

    def _read(self, case: Case) -> Pair:
        """The network's input, or the latent that the case brings, and the label map."""
        if case.latent is not None:
            scan, shape = read_latent(case.latent)
            if (self.codec.factor, self.codec.autoencoder.latent_channels) != (MAISI_LATENT_FACTOR, len(scan.array)):
                raise UserError(
                    f"{case.latent} does not fit this autoencoder. Set base_model to the model that made it."
                )
        else:
            scan = self.cache.data.network_input(case)
            shape = scan.shape
        data = self.cache.data
        regridded = data.facts[case.name].is_regridded
        label = data.network_label(case) if regridded else case.read_label(shape, scan.affine)
        if label is not None and self.cache.body_label is not None and (ct := data.ct(case)) is not None:
            label = with_body(label, ct, self.cache.body_label)
        return scan, label

    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        case: Case = batchdata
        scan, label = self._reader.take(case, following=self._next_jobs(_READ_AHEAD))
        self._store_copies(case, scan, label)
        return self._store(self.cache, case, scan, label)

    def _store_copies(self, case: Case, scan: Volume, label: Volume | None) -> None:
        if (augmentation := self.cache.augmentation) is None:
            return
        missing = {number: own for number, own in enumerate(self.cache.copies_of(case)) if not own.has(case)}
        makers = [partial(augmentation.apply, self.cache.data, case, number, scan, label) for number in missing]
        for index, cache in enumerate(missing.values()):
            self._store(cache, case, *self._copier.take(makers[index], following=makers[index + 1 : index + 2]))

    def _store(self, cache: LatentCache, case: Case, scan: Volume, label: Volume | None) -> dict[str, Any]:
        if case.latent is not None:
            mean, deviation = torch.from_numpy(scan.array), torch.zeros(scan.array.shape)
        else:
            mean, deviation = (value[0].cpu() for value in self.codec.encode(torch.from_numpy(scan.array)[None]))
        # Copies, since handlers may change the output while it is written.
        stored = mean.clone(), deviation.clone(), None if label is None else label.array
        self._writers.submit(partial(cache.write, case, *stored))
        return {"case": case.name, "mean": mean, "deviation": deviation}

    def _stop_preparing(self) -> None:
        self._reader.close()
        self._copier.close()

    def finish(self) -> None:
        if (save := self.save_statistics) is not None:
            distributed.on_main_at_length(lambda: save(*self.cache.statistics()))
