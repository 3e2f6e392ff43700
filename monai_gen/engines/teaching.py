"""The teaching stage: a teacher's samples into the cache that its student trains from."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from monai.engines import Workflow

from monai_gen.data.volume import Volume
from monai_gen.engines.workflow import JobEngine
from monai_gen.generation.maker import SampleMaker
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.trajectories import TrajectoryCache, TrajectoryRecorder
from monai_gen.utils.seeding import derive_seed
from monai_gen.weights.manifest import Manifest


class TeacherSampler(JobEngine):
    """Records the trajectories that the cache lacks, and decodes those of ``decoded``. ``state.output`` has ``name``.

    Its noise is not that of ``generate.yaml`` with the same seed, so a student's samples are never ones it has learnt.

    Args:
        modality: of all samples; by default, each request's own.
    """

    def __init__(
        self,
        *,
        requests: Sequence[SampleRequest],
        recorder: TrajectoryRecorder,
        manifest: Manifest,
        cache: TrajectoryCache,
        decoded: Sequence[SampleRequest] = (),
        modality: str | None = None,
        seed: int = 0,
        handlers: Iterable | None = None,
    ) -> None:
        self.recorder, self.cache, self.seed = recorder, cache, derive_seed(seed, "teaching")
        self.maker = SampleMaker(synthesizer=recorder, manifest=manifest, modality=modality, quality_check="skip")
        self.maker.check_requests(requests)
        self.decoded = {request.name for request in decoded}
        jobs = list({request.name: request for request in (*requests, *decoded)}.values())
        super().__init__(jobs, is_done=self._is_cached, handlers=handlers)

    def _is_cached(self, request: SampleRequest) -> bool:
        return self.cache.has(request) and (request.name not in self.decoded or self.cache.images.has(request))

    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        request: SampleRequest = batchdata
        if not self.cache.has(request):
            self._record(request)
        if request.name in self.decoded:
            # From the stored latent, so that it makes no difference whether a run was stopped in between.
            self.cache.images.write(request, self.recorder.codec.decode(self.cache.latent(request)[None])[0].cpu())
        return {"name": request.name}

    def _record(self, request: SampleRequest) -> None:
        loaded, grid = self.maker.load_request(request), self.maker.manifest.grid
        mask = loaded.mask.to_ras()
        if grid.changes(mask):
            mask = grid.working_label(mask)
            mask = Volume(mask.array, np.diag([*mask.spacing, 1]))
        noise = self.seed, request.case.name, request.index
        batch, positions = self.recorder.record(
            mask, modality=loaded.modality, noise=noise, covariates=loaded.regions, fields=request.fields
        )
        grid_facts = {"shape": list(mask.shape), "spacing": list(map(float, mask.spacing))}
        self.cache.write(request, batch, positions, modality=loaded.modality, **grid_facts)
