"""Whether a run may go on with the results that its folder holds."""

import logging
import time
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_gen import __version__
from monai_gen.data import LatentPatches, TrainingData
from monai_gen.errors import UserError
from monai_gen.files import content_checksum, write_json
from monai_gen.generation import SampleFolder
from monai_gen.runner.earlier_runs import began_with
from monai_gen.runner.records import Record, data_changes, parameter_counts, plain, settings_behind
from monai_gen.runner.stages import Stage
from monai_gen.weights import RunModel

logger = logging.getLogger(__name__)


def begin_training(model: RunModel, dataset: TrainingData, output_dir: Path, accept: bool) -> None:
    """Refuse other data or another base model than the folder's results came from, and record this run's."""
    record, cases = Record(output_dir, "data"), plain(dataset.fingerprint())
    base = {"base_model": {part: stored.sha256[:12] for part, stored in model.base_manifest.networks.items()}}
    settings = plain(base | dataset.intensity.model_dump())
    if model.exists and not record.read():
        raise UserError(f"{model.path} is not from this run. Pass it as base_model, with a new output_dir.")
    if record.read() and any(output_dir.glob("checkpoints/*/*.pt")):
        record.refuse_changes(settings, data_changes(record.read()["cases"], cases), accept=accept)
    elif model.exists:
        record.refuse_changes(base, [], accept=accept)
    record.write(settings=settings, cases=cases)
    model.begin()


class StageResults:
    """What a stage has left under ``output_dir``, and the record of what made it."""

    def __init__(self, stage: Stage, parser: ConfigParser, output_dir: Path) -> None:
        self.stage, self.parser, self.output_dir = stage, parser, output_dir
        self.samples = stage.results == "samples"
        self.folder = Path(parser.get_parsed_content("samples_dir")) if self.samples else output_dir
        self.record, self.settings = Record(self.folder, stage.name), settings_behind(parser.get(), stage.engine)
        manifest = parser.get_parsed_content("model").manifest
        self.builds_on = {
            part: stored.sha256 if self.samples else stored.identity
            for part, stored in manifest.networks.items()
            if part in stage.builds_on
        }
        if self.samples:
            self.builds_on["default guidance"] = content_checksum(manifest.sampling.guidance)

    @property
    def exist(self) -> bool:
        return any(self.folder.glob("imagesTr/*.nii.gz" if self.samples else f"checkpoints/{self.stage.name}/*.pt"))

    def check(self) -> None:
        """Refuse to continue results that had other settings, and set aside those whose upstream has changed."""
        if not (before := self.record.read()):
            if self.samples and SampleFolder(self.folder).has_data:
                raise UserError(
                    f"{self.folder} holds a data set that this config did not generate. Choose a new output_dir."
                )
            return
        earlier = before["builds_on"]
        changed = [part for part in {*self.builds_on, *earlier} if self.builds_on.get(part) != earlier.get(part)]
        if not self.exist:
            if self.samples and (changed or self.settings != before["settings"]):
                # Only rejections are here, and other settings may pass.
                for rejection in self.folder.glob("records/samples/*.json"):
                    rejection.unlink()
        elif not changed:
            self.record.refuse_changes(self.settings, [], accept=self.parser["accept_changes"])
        elif self.samples and self.folder == self.output_dir:
            raise UserError(
                f"{self.folder} holds samples of another model: its {changed[0]} differs. Choose a new output_dir."
            )
        else:
            self._set_aside(changed[0], content_checksum(before)[:12])

    def _set_aside(self, cause: str, digest: str) -> None:
        name, root = self.stage.name, self.output_dir
        history = root / "superseded" / f"{name}-{digest}"
        logger.warning("The %s has changed, so %s starts again. Its old results move to %s", cause, name, history)
        paths = [self.folder] if self.samples else [root / kind / name for kind in ("logs", "previews", "checkpoints")]
        for path in (path for path in paths if path.exists()):
            destination = history / path.relative_to(root).parts[0]
            history.mkdir(parents=True, exist_ok=True)
            path.rename(destination.with_suffix(f".{time.time_ns()}") if destination.exists() else destination)

    def record_start(self, engine: Any) -> None:
        """Only the built engine knows which columns its conditioners read, so those are checked here."""
        config = self.parser.get()
        patches, read = getattr(getattr(engine, "data_loader", None), "dataset", None), {}
        if isinstance(patches, LatentPatches) and any(patches.columns.values()):
            read["the checksum of the conditioners' columns"] = content_checksum(patches.columns)[:12]
        if read and self.exist:
            self.record.refuse_changes(read, [], accept=config["accept_changes"])
        self.record.write(
            seed=self.parser.get_parsed_content("seed"),
            parameters=parameter_counts(engine),
            builds_on=self.builds_on,
            settings=self.settings | read,
            began_with=began_with(self.record.read()) if self.exist else __version__,
            preset=config.get("preset"),
            from_preset=sorted(set(config["_meta_"].get("from_preset", ())) & set(self.settings)),
        )
        write_json(self.output_dir / "records" / "config.json", {k: v for k, v in config.items() if k != "presets"})
