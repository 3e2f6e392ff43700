"""The generation stage: a checked, saved sample for each request."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from monai.engines import Workflow

from monai_gen import distributed
from monai_gen.engines.workflow import JobEngine
from monai_gen.errors import UserError, brief
from monai_gen.generation import Synthesizer
from monai_gen.generation.maker import SampleMaker
from monai_gen.generation.overlapped import OverlappedMaker
from monai_gen.generation.reconciling import earlier_names, is_made_for, marks_of, orphans, renamed
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.generation.sample_index import PRIVATE
from monai_gen.weights.manifest import Manifest

logger = logging.getLogger(__name__)

# Compressing a large sample can take longer than sampling it.
_WRITERS = 3


class SampleGenerator(SampleMaker, JobEngine):
    """Makes the samples that ``folder`` lacks. Loading, checking and writing run beside the sampling.

    ``state.output`` has ``name``, ``image`` and ``label`` as volumes on the mask's grid, and the sample's ``record``.

    Args:
        requests: one for each sample, as ``plan_samples`` gives them.
        synthesizer: turns a mask into an image.
        manifest: the model's, for its labels, modalities and limits.
        folder: where the samples are saved.
        handlers: are attached to this engine.
        replace_changed: make a sample again if its mask, scan or row has changed. Otherwise that stops the run.
        options: ``seed``, ``modality``, ``quality_check``, ``max_attempts``, ``save_labels``, ``withhold`` and
            ``copy_guard``, as for ``monai_gen.generation.maker.SampleMaker``.

    Example::

        requests = plan_samples(model, masks="my_masks", num_samples=4)
        SampleGenerator(
            requests=requests, synthesizer=synthesizer, manifest=model.manifest, folder=SampleFolder("samples")
        ).run()
    """

    def __init__(
        self,
        *,
        requests: Sequence[SampleRequest],
        synthesizer: Synthesizer,
        manifest: Manifest,
        folder: SampleFolder,
        handlers: Iterable | None = None,
        replace_changed: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(synthesizer=synthesizer, manifest=manifest, **options)
        self.folder, folder.label_names = folder, self.label_names()
        self.check_requests(requests)
        names = distributed.on_main_at_length(partial(self._tidy_folder, requests, replace_changed))
        self.requests = requests = renamed(requests, names)
        groups = self.plan_batches(requests)
        batches = [[requests[index] for index in group] for group in groups]
        JobEngine.__init__(self, requests, is_done=self._is_saved, handlers=handlers, groups=groups, writers=_WRITERS)
        self._overlapped = OverlappedMaker(self, batches, self._queue.upcoming)

    def _tidy_folder(self, requests: Sequence[SampleRequest], replace_changed: bool) -> dict[str, str]:
        """Leave only samples that are what would be made now. Returns the names that cases keep."""
        folder = self.folder
        records = folder.records()
        names, made = earlier_names(requests, records), {record["name"]: record for record in records}
        requests = renamed(requests, names)
        changed = [own.name for own in requests if own.name in made and not self._is_current(own, made[own.name])]
        if changed and not replace_changed:
            raise UserError(
                f"{folder.path} has a sample {brief(changed, 3)} from another mask, scan, modality, text, covariate, "
                "size, spacing, number of steps or format. Choose a new output_dir, or use --accept_changes true to "
                "replace it."
            )
        folder.adopt_earlier_release()
        # A case's further samples go too, though fewer are asked for now.
        cases, asked = {made[name].get("case") for name in changed}, {request.name for request in requests}
        further = [name for name, own in made.items() if own.get("case") in cases and name not in asked]
        folder.set_aside(sorted({*changed, *further}), "are of a mask, scan or row that has changed")
        folder.set_aside(orphans(requests, folder.records()), "are of cases that are no longer listed")
        folder.set_aside(folder.damaged(), "are damaged")
        for request in requests:
            if request.name in made and (record := folder.record(request.name)):
                folder.amend(record, {"from_patient": request.taken_from_patient, **request.notes}, marks_of(request))
        folder.make_room([request.name for request in requests if not self._is_saved(request)])
        return names

    def _is_current(self, request: SampleRequest, record: dict[str, Any]) -> bool:
        lacks_dicom = self.folder.output_format == "dicom" and "image" in record and "dicom" not in record
        # The number of samples decides between a best estimate and draws, and the two must not be mixed.
        if "filled" in record and record["num_steps"] != getattr(self.synthesizer.inferer, "num_steps", None):
            return False
        is_alike = not lacks_dicom and record["modality"] == request.notes.get("modality", self.modality_of(request))
        return is_alike and is_made_for(request, record, self.folder.path, self.save_labels)

    def _is_saved(self, request: SampleRequest) -> bool:
        record = self.folder.record(request.name)
        return record is not None and ("image" in record or record["attempts"] >= self.max_attempts)

    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        group, own_make = self._queue.current, type(self).make is not SampleMaker.make
        made = self.make(batchdata) if own_make else self._overlapped.make(batchdata, group)
        image = None if made.rejected else made.image
        record = made.record | {PRIVATE: marks_of(batchdata)}
        write = partial(self.folder.write, made.name, image, made.label, record, **made.companions)
        self._writers.submit(write, batch_size=max(len(group), 1))
        return {"name": made.name, "image": made.image, "label": made.label, "record": made.record}

    def _stop_preparing(self) -> None:
        self._overlapped.close()

    def finish(self) -> None:
        names = self.label_names() if any(request.has_mask for request in self.requests) else {}
        index = distributed.on_main_at_length(lambda: self.folder.write_index(names))
        if rejected := index["rejected"]:
            message = (
                f"{len(rejected)} sample(s) failed the quality check or were withheld as copies, and were not saved: "
                f"{brief(record['name'] for record in rejected)}. {self.folder.path / 'dataset.json'} has the reasons. "
                "Raise max_attempts to draw them again. A model that keeps copying needs more training scans."
            )
            if not index["training"]:
                raise UserError(message)
            logger.warning(message)
        logger.info("%d sample(s) are in %s", len(index["training"]), self.folder.path)
        logger.info("Contact sheet: %s", self.folder.contact_sheet)
