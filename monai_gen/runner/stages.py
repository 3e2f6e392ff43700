"""Runs a config's stages in order, in an output folder that no other run is using."""

import gc
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.data import TrainingData
from monai_gen.errors import UserError
from monai_gen.files import content_checksum, remove_partial_files, write_json
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.recipes.model_in_training import ModelInTraining
from monai_gen.runner.config import running_workflow
from monai_gen.runner.records import Record, data_changes, parameter_counts, plain, settings_behind
from monai_gen.runner.settings import ENGINES

logger = logging.getLogger(__name__)

# The loader workers of a killed run hold its lock for up to five seconds more.
_LOCK_WAIT_SECONDS = 7
_BUILDS_ON = {
    "diffusion": ("autoencoder",),
    "controlnet": ("autoencoder", "unet"),
    "transformer": ("autoencoder",),
    "generate": ("autoencoder", "unet", "controlnet", "transformer", "mask_unet"),
}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:

        def acquire() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=_LOCK_WAIT_SECONDS))
            except Timeout:
                raise UserError(f"Another run is using {folder}. Wait for it, or choose a new output_dir.") from None
            remove_partial_files(folder)

        distributed.on_main(acquire)
        yield


def run_stages(stages: Sequence[str]) -> None:
    """Build and run each stage's engine. Encoding is added where it is needed, and a ControlNet needs labels."""
    parser = running_workflow().parser
    output_dir = Path(parser.get_parsed_content("output_dir"))
    wanted = {*stages, *(["encode"] if {"diffusion", "controlnet", "transformer"} & set(stages) else [])}
    if absent := [stage for stage in wanted if ENGINES[stage] not in parser]:
        raise UserError(f"This config does not declare the stage '{absent[0]}'. Use pipeline.yaml.")
    with _locked(output_dir):
        model = parser.get_parsed_content("model")
        if "dataset" in parser:
            dataset = parser.get_parsed_content("dataset")
            if stages:
                distributed.on_main(lambda: _begin_training(parser, model, dataset, output_dir))
        shared = dict(parser.ref_resolver.resolved_content)
        for number, stage in enumerate(stage for stage in ENGINES if stage in wanted):
            if number:
                # Frees the last stage's networks, and lets this one read what that one wrote.
                parser.parse(reset=True)
                parser.ref_resolver.resolved_content.update(shared)
                gc.collect()
            if stage == "controlnet" and (reason := _why_no_controlnet(parser, model)):
                if len(stages) == 1:
                    raise UserError(f"{reason}, so no ControlNet can be trained.")
                logger.info("%s, so there is no ControlNet stage.", reason)
            else:
                _run_stage(parser, stage, output_dir)
        if {"generate", "evaluate"} <= wanted:
            samples = SampleFolder(parser.get_parsed_content("samples_dir"))
            logger.info("Samples: %s\nContact sheet: %s", samples.path, samples.contact_sheet)


def _why_no_controlnet(parser: ConfigParser, model: ModelInTraining) -> str | None:
    if parser.get("controlnet_patches::labelled") and not parser.get_parsed_content("dataset").labelled:
        return "The data has no labels"
    roles = [item.build().role for item in model.manifest.conditioners]
    return next((f"The U-Net itself reads a {role}" for role in roles if role in ("mask", "scan", "code")), None)


def _begin_training(parser: ConfigParser, model: ModelInTraining, dataset: TrainingData, output_dir: Path) -> None:
    """Refuse other data or another base model than the folder's results came from, and record this run's."""
    record, cases = Record(output_dir, "data"), plain(dataset.fingerprint())
    base = {"base_model": {part: stored.sha256[:12] for part, stored in model.base_manifest.networks.items()}}
    settings = plain(base | dataset.intensity.model_dump())
    if model.exists and not record.read():
        raise UserError(f"{model.path} is not from this run. Pass it as base_model, with a new output_dir.")
    if record.read() and any(output_dir.glob("checkpoints/*/*.pt")):
        record.refuse_changes(settings, data_changes(record.read()["cases"], cases), accept=parser["accept_changes"])
    elif model.exists:
        record.refuse_changes(base, [], accept=parser["accept_changes"])
    record.write(settings=settings, cases=cases)
    model.begin()


def _run_stage(parser: ConfigParser, stage: str, output_dir: Path) -> None:
    logger.info("\n== %s", stage)
    if stage in ("likelihood", "evaluate"):
        # These are worked out anew on each run, so there is no earlier result to protect.
        parser.get_parsed_content(ENGINES[stage]).run()
        return
    started = time.monotonic()
    generates = stage == "generate"
    folder = Path(parser.get_parsed_content("samples_dir")) if generates else output_dir
    manifest = parser.get_parsed_content("model").manifest
    builds_on = {
        part: stored.sha256 if generates else stored.identity
        for part, stored in manifest.networks.items()
        if part in _BUILDS_ON.get(stage, ())
    }
    if generates:
        builds_on["default guidance"] = content_checksum(manifest.sampling.guidance)
    record, settings = Record(folder, stage), settings_behind(parser.get(), ENGINES[stage])
    distributed.on_main(lambda: _check_stage(stage, record, settings, builds_on, output_dir, parser["accept_changes"]))
    with _locked(folder) if folder != output_dir else ExitStack():
        engine = parser.get_parsed_content(ENGINES[stage])
        counts = parameter_counts(engine)
        if distributed.is_main():
            record.write(
                seed=parser.get_parsed_content("seed"), parameters=counts, builds_on=builds_on, settings=settings
            )
            write_json(
                output_dir / "records" / "config.json", {k: v for k, v in parser.get().items() if k != "presets"}
            )
        if counts["trainable"]:
            logger.info("Parameters: %s", ", ".join(f"{count:,} {kind}" for kind, count in counts.items()))
        engine.run()
    if not generates:
        logger.info("%s took %.0f s. The model is in %s", stage, time.monotonic() - started, output_dir / "model")


def _check_stage(
    stage: str, record: Record, settings: dict[str, Any], builds_on: dict[str, str], output_dir: Path, accept: bool
) -> None:
    """Refuse to continue results that had other settings, and set aside those whose upstream network has changed."""
    folder, before = record.path.parent.parent, record.read()
    if stage == "generate":
        if not before and any((folder / name).exists() for name in ("dataset.json", "imagesTr", "labelsTr")):
            raise UserError(f"{folder} holds a data set that monai_gen did not generate. Choose a new output_dir.")
        results, exist = [folder], any(folder.glob("imagesTr/*.nii.gz"))
    else:
        results = [output_dir / kind / stage for kind in ("logs", "previews", "checkpoints")]
        exist = any(results[-1].glob("*.pt"))
    if not before:
        return
    changed = [
        part for part in {*builds_on, *before["builds_on"]} if builds_on.get(part) != before["builds_on"].get(part)
    ]
    if not exist:
        if stage == "generate" and (changed or settings != before["settings"]):
            # Only rejections are here, and other settings may pass.
            for rejection in folder.glob("records/samples/*.json"):
                rejection.unlink()
    elif not changed:
        record.refuse_changes(settings, [], accept=accept)
    elif output_dir in results:
        raise UserError(f"{folder} holds samples of another model: its {changed[0]} differs. Choose a new output_dir.")
    else:
        history = output_dir / "superseded" / f"{stage}-{content_checksum(before)[:12]}"
        logger.warning("The %s has changed, so %s starts again. Its old results move to %s", changed[0], stage, history)
        for path in (path for path in results if path.exists()):
            destination = history / path.relative_to(output_dir).parts[0]
            history.mkdir(parents=True, exist_ok=True)
            path.rename(destination.with_suffix(f".{time.time_ns()}") if destination.exists() else destination)
