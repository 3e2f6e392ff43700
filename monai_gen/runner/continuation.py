"""Whether a run may go on with the results that its folder holds."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_gen.data import LatentPatches
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.scan_record import write_scan_record
from monai_gen.data.training.split import write_split
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.runner.records import Record, as_json, data_changes, has_begun, parameter_counts, recorded_settings
from monai_gen.runner.resolution import setting_named
from monai_gen.runner.stages import STAGES, Stage
from monai_gen.utils.files import content_checksum, move_aside
from monai_gen.weights.manifest import Manifest
from monai_gen.weights.run_model import RunModel

logger = logging.getLogger(__name__)

# What the samples of version 0.1.0 have a record of.
_ALWAYS_RECORDED = {"autoencoder", "unet", "controlnet", "transformer", "mask_unet", "default guidance", "lesions"}


def _data_settings(model: RunModel, dataset: TrainingData) -> dict[str, Any]:
    base = {part: stored.sha256[:12] for part, stored in model.base_manifest.networks.items()}
    return as_json({"base_model": base, "categorical": dataset.categorical, **dataset.intensity.model_dump()})


def earlier_record(model: RunModel, record: Record) -> dict[str, Any]:
    """What the folder's results were made from. It is empty if there are no results yet."""
    before = record.read()
    if model.exists and not before:
        raise UserError(f"{model.path} is not from this run. Pass it as base_model, with a new output_dir.")
    return before if model.exists or has_begun(record.folder) else {}


def check_continuation(
    model: RunModel, dataset: TrainingData, output_dir: Path, accept: bool, *, anew: bool = False
) -> bool:
    """Refuse other data than the folder's results came from, and say whether a change was accepted.

    ``anew`` says that the run trains a new autoencoder, and so everything else.
    """
    if not earlier_record(model, record := Record(output_dir, "data")):
        return False
    settings, manifest = _data_settings(model, dataset), model.manifest
    fixed = {"base_model": (record.read()["settings"]["base_model"], settings["base_model"])}
    trained = manifest.networks != model.base_manifest.networks
    if trained and manifest.intensity and not anew:
        before, now = manifest.intensity.model_dump(), dataset.intensity.model_dump()
        fixed |= {key: (value, now.get(key)) for key, value in before.items()}
        fixed["target_spacing"] = manifest.target_spacing, dataset.grid.spacing
        fixed["spatial_dims"] = manifest.spatial_dims, dataset.spatial_dims
    raise_problems(
        f"The networks in {output_dir} were trained with these, so even accept_changes cannot change them. Restore "
        "them, or choose a new output_dir:",
        [f"{key} was {before}, and is now {now}" for key, (before, now) in fixed.items() if before != now],
    )
    if not (trained or has_begun(output_dir)):
        return False
    changes = data_changes(record.read()["cases"], as_json(dataset.fingerprint()))
    changes += [
        f"label {label} was '{name}', and is now '{dataset.label_names[label]}'"
        for label, name in model.earlier_label_names.items()
        if label in dataset.labels and dataset.label_names.get(label, name) != name
    ]
    return record.refuse_changes(settings, changes, accept=accept)


def begin_training(
    model: RunModel, dataset: TrainingData, output_dir: Path, accept: bool, *, anew: bool = False
) -> None:
    """Check that the run may go on, and record its data."""
    changed = check_continuation(model, dataset, output_dir, accept, anew=anew)
    if changed and Record(output_dir / "samples", "generate").read():
        before, now = Record(output_dir, "data").read()["cases"], as_json(dataset.fingerprint())
        samples = SampleFolder(output_dir / "samples")
        stale = [own["name"] for own in samples.records() if before.get(own["case"]) != now.get(own["case"])]
        samples.set_aside(stale, "are of cases that have changed")
    for record in (Record(output_dir, name) for name, stage in STAGES.items() if stage.trains):
        if changed:
            record.update(outdated=True)
        if not model.exists:
            record.update(stored=False)
    Record(output_dir, "data").write(
        settings=_data_settings(model, dataset), cases=as_json(dataset.fingerprint()), labels=dataset.label_names
    )
    write_split(dataset, output_dir)
    write_scan_record(dataset, output_dir)
    model.begin(dataset)
    labels = model.manifest.labels
    names = labels.names | {label: name for label, name in dataset.label_names.items() if label in labels.seen}
    if names != labels.names:
        model.save(labels=labels.model_copy(update={"names": names}))
    trained_on = model.training_cases or ()
    if seen := [case.name for case in dataset.validation if dataset.facts[case.name].scan_digest in trained_on]:
        logger.warning("These cases are held out, but the model has been trained on them: %s.", brief(seen))
    set_stale_samples_aside(model, output_dir)


def _behind_samples(manifest: Manifest) -> dict[str, str]:
    description = manifest.model_dump(mode="json")
    return {
        **manifest.checksums,
        **{key: content_checksum(description[key]) for key in ("latent", "intensity", "process", "sampling")},
        "default guidance": content_checksum(manifest.sampling.guidance),
    }


def _fit_to_share(settings: dict[str, Any]) -> dict[str, Any]:
    """Without paths, and with a checksum in the place of each definition, since that may hold one."""
    known = {key: setting_named(key) for key in settings}
    return {
        key: value if setting else content_checksum(value)[:12]
        for (key, value), setting in zip(settings.items(), known.values(), strict=True)
        if not (setting and setting.must_exist)
    }


def _changed_parts(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """What an earlier version did not record counts as unchanged."""
    parts = (part for part in now | before if part in before or part in _ALWAYS_RECORDED)
    return [part for part in parts if now.get(part) != before.get(part)]


def set_stale_samples_aside(model: RunModel, output_dir: Path) -> None:
    """A run's samples and report go as soon as its model changes, whether or not it gets as far as making new ones."""
    record = Record(output_dir / "samples", "generate").read()
    if record and (changed := _changed_parts(record["builds_on"], _behind_samples(model.manifest))):
        _set_aside(STAGES["generate"], output_dir, output_dir / "samples", changed[0], record)


def _set_aside(stage: Stage, output_dir: Path, folder: Path, cause: str, record: dict[str, Any]) -> None:
    history = output_dir / "superseded" / f"{stage.name}-{content_checksum(record)[:12]}"
    logger.warning("The %s has changed, so %s starts again. Its old results move to %s", cause, stage.name, history)
    paths = [output_dir / kind / stage.name for kind in ("logs", "previews", "checkpoints")]
    for path in (
        [output_dir / "report.json", output_dir / "report.html", folder] if stage.results == "samples" else paths
    ):
        move_aside(path, history / path.relative_to(output_dir).parts[0])


class StageResults:
    """What a stage has left under ``output_dir``, and the record of what made it.

    In a trainer's record, ``outdated`` says that a change was accepted since its last step, and ``stored`` that the
    model folder has its weights.
    """

    def __init__(self, stage: Stage, parser: ConfigParser, config: Mapping[str, Any]) -> None:
        self.stage, self.parser, self.config = stage, parser, config
        self.samples, self.output_dir = stage.results == "samples", Path(parser.get_parsed_content("output_dir"))
        self.folder = Path(parser.get_parsed_content("samples_dir")) if self.samples else self.output_dir
        self.record, self.settings = Record(self.folder, stage.name), recorded_settings(parser.get(), stage.engine)
        manifest = parser.get_parsed_content("model").manifest
        if self.samples:
            self.builds_on, self.settings = _behind_samples(manifest), _fit_to_share(self.settings)
        else:
            self.builds_on = {part: own.identity for part, own in manifest.networks.items() if part in stage.builds_on}
        if (upstream := f"{stage.name}_builds_on") in config:
            self.builds_on |= parser.get_parsed_content(upstream)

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
        changed = _changed_parts(before["builds_on"], self.builds_on)
        if not self.exist:
            if self.samples and (changed or self.settings != before["settings"]):
                # Only rejections are here, and other settings may pass.
                move_aside(self.folder / "records" / "samples", self.folder / "superseded" / "rejections")
            elif self.stage.trains and before.get("stored") and not changed:
                logger.warning("%s has no checkpoint left, so it trains again from its first step.", self.stage.name)
        elif not changed:
            self._refuse_changes(self.settings)
        elif self.samples and self.folder == self.output_dir:
            raise UserError(
                f"{self.folder} holds samples of another model: its {changed[0]} differs. Choose a new output_dir."
            )
        else:
            _set_aside(self.stage, self.output_dir, self.folder, changed[0], before)

    def _refuse_changes(self, settings: dict[str, Any]) -> None:
        if not self.record.refuse_changes(settings, [], accept=self.parser["accept_changes"]):
            return
        if self.samples:
            folder = SampleFolder(self.folder)
            folder.set_aside([record["name"] for record in folder.records()], "were made with other settings")
        else:
            self.record.update(outdated=True)

    def record_start(self, engine: Any) -> bool:
        """Returns whether the engine should run. Only it knows which columns its conditioners read."""
        patches, read = getattr(getattr(engine, "data_loader", None), "dataset", None), {}
        if isinstance(patches, LatentPatches) and any(patches.columns.values()):
            read["the checksum of the conditioners' columns"] = content_checksum(patches.columns)[:12]
        if read and self.exist:
            self._refuse_changes(read)
        before = self.record.read() if getattr(engine, "finished", False) else {"stored": False}
        state = {"outdated": before.get("outdated", False), "stored": before.get("stored", True)}
        if state["outdated"] and not state["stored"]:
            raise UserError(
                f"{self.stage.name} took all its steps with other data or settings, and the model folder does not "
                f"have its weights. Ask for more steps, or remove checkpoints/{self.stage.name} to start it again."
            )
        self.record.write(
            seed=self.parser.get_parsed_content("seed"),
            parameters=parameter_counts(engine),
            builds_on=self.builds_on,
            settings=self.settings | read,
            **state if self.stage.trains else {},
        )
        if self.folder != self.output_dir or not self.samples:  # The config has paths, and samples are for sharing.
            Record(self.output_dir, "config").store(self.config)
        if state["outdated"]:
            logger.warning(
                "%s finished before the data or settings changed, and its network stays as it is. To train it with "
                "them, ask for more steps.", self.stage.name,
            )  # fmt: skip
        return not state["outdated"]

    def record_end(self) -> None:
        if self.stage.trains:
            self.record.update(stored=True)
            if isinstance(model := self.parser.get_parsed_content("model"), RunModel):
                set_stale_samples_aside(model, self.output_dir)
