"""Builds every stage on untrained networks, in a scratch folder, to find now what it would refuse hours later."""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from monai.bundle import ConfigParser

from monai_gen.errors import UserError
from monai_gen.handlers import ModelExport
from monai_gen.runner.expressions import mapped, without_handlers
from monai_gen.runner.messages import quiet, unwrapped_errors
from monai_gen.runner.stages import Stage

logger = logging.getLogger(__name__)

# Built from all the cases and from no network, so the real ones serve.
_SHARED = ("data_list", "dataset", "field_conditioners", "sentence_encoder")


def try_stages(parser: ConfigParser, stages: Sequence[Stage], output_dir: Path) -> None:
    """No step is taken, and none of the user's handlers is built."""
    with TemporaryDirectory(prefix=".partial-trial-", dir=output_dir) as scratch:
        config = mapped(parser.get()) | {"output_dir": Path(scratch), "device": "cpu", "precision": "fp32"}
        config |= {"compile": False, "withhold_copies": False}
        trial = ConfigParser(config | {stage.engine: without_handlers(config[stage.engine]) for stage in stages})
        trial.locator, trial.globals = parser.locator, parser.globals
        shared = {key: parser.get_parsed_content(key) for key in _SHARED if key in parser}
        for number, stage in enumerate(stages):
            trial.parse(reset=True)
            trial.ref_resolver.resolved_content.update(shared)
            model, real = trial.get_parsed_content("model"), parser.get_parsed_content("model")
            if not number and real.exists and stage.name != "autoencoder":
                real.copy_to(model.path)
            model.begin()
            try:
                with quiet(), unwrapped_errors():
                    goes_on = (stage.skip is not None and stage.skip(trial)) or _stand_in(trial, stage)
            except UserError as error:
                cause = str(error).replace(scratch, str(output_dir))
                raise UserError(f"The {stage.name} stage would stop, so nothing was run. {cause}") from None
            if not goes_on:
                logger.info("The stages from %s on cannot be tried before their turn.", stage.name)
                return


def _stand_in(trial: ConfigParser, stage: Stage) -> bool:
    """Build the stage's engine, and leave what the next ones need of it. False if we do not know what that is."""
    if stage.results == "fresh":
        return stage.name != "pseudo_label"  # Later stages read its label maps.
    exports = stage.trains and ModelExport.__name__ in str(trial.get(f"{stage.name}_export"))
    if not (exports or stage.name in ("encode", "generate")):
        return False
    if "encode" in stage.needs:
        trial.get_parsed_content("latent_cache").require = lambda cases: None
    engine = trial.get_parsed_content(stage.engine)
    if stage.name == "encode" and engine.save_statistics is not None:
        engine.save_statistics([0.0], [1.0])
    elif stage.trains:
        # A network whose output layer is zero would be refused as untrained.
        for parameter in engine.network.parameters():
            if parameter.requires_grad and not parameter.any():
                parameter.detach().fill_(0.01)
        export = trial.get_parsed_content(f"{stage.name}_export")
        export.save(export.network, export.data, **export.options)
    return True
