"""Handlers for two ranks, which leave what each rank did in a folder."""

import time
from pathlib import Path

import torch.distributed as dist
from ignite.engine import Events

from monai_gen import distributed
from monai_gen.engines.workflow import JobEngine
from monai_gen.handlers.preview import SamplePreview


class SlowSecondRank:
    """Rank 1 stays in its first job until rank 0 has no more. Rank 0 must not wait for it in a collective call."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def attach(self, engine):
        if isinstance(engine, JobEngine):
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._hold)
            engine.add_event_handler(Events.COMPLETED, self._report)

    def _path(self, engine, rank):
        return self.folder / f"{type(engine).__name__}_{rank}"

    def _hold(self, engine):
        deadline = time.monotonic() + 60
        while distributed.rank() == 1 and not self._path(engine, 0).exists():
            assert time.monotonic() < deadline
            time.sleep(0.3)

    def _report(self, engine):
        barrier = dist.barrier

        def checked():
            dist.barrier = barrier
            assert self._path(engine, 1).exists()
            barrier()

        dist.barrier = checked
        self._path(engine, distributed.rank()).write_text(f"{engine.state.iteration} {engine.state.jobs_done}")


class ComparedPreviews:
    """A preview on both ranks, and one that only rank 0 attaches. Each counts the pictures that a rank decodes."""

    def __init__(self, folder, dataset, inferer, codec):
        self.folder, self.parts = Path(folder), (dataset, inferer, codec)

    def attach(self, trainer):
        dataset, inferer, codec = self.parts
        for name in ("shared", "alone")[: 2 - distributed.rank()]:
            counting = _CountingCodec(codec, self.folder / f"{name}_{distributed.rank()}")
            SamplePreview(self.folder / name, [dataset], inferer=inferer, codec=counting).attach(trainer)


class _CountingCodec:
    def __init__(self, codec, path):
        self.codec, self.path, self.normalize, self.factor = codec, path, codec.normalize, codec.factor

    def decode(self, latent):
        with self.path.open("a") as file:
            file.write(".")
        return self.codec.decode(latent)
