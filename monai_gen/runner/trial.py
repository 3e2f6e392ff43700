"""Builds every stage on untrained networks, in a scratch folder, to find now what it would refuse hours later."""

import os
from collections.abc import Sequence

from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.handlers import ModelExport
from monai_gen.networks import Denoiser
from monai_gen.runner.backbone_check import check_backbone
from monai_gen.runner.messages import unwrapped_errors
from monai_gen.runner.run import Run
from monai_gen.runner.stages import Stage


def try_stages(run: Run, stages: Sequence[Stage]) -> None:
    """No step is taken, and none of the user's handlers is built. Under ``torchrun``, the first rank does it alone."""
    if problem := distributed.on_main_at_length(lambda: _first_problem(run, stages)):
        raise UserError(problem)


def _first_problem(run: Run, stages: Sequence[Stage]) -> str | None:
    with distributed.alone(), run.in_scratch(stages, device="cpu", precision="fp32", compile=False) as trial:
        model, real = trial.value("model"), run.value("model")
        if stages and real.exists and stages[0].name != "autoencoder":
            real.copy_to(model.path)
        model.begin(trial.value("dataset"))
        for stage in stages:
            parser = trial.parser()
            try:
                with unwrapped_errors():
                    if not ((stage.skip is not None and stage.skip(parser)) or _stand_in(parser, stage)):
                        return None
            except (ValueError, TypeError) as error:
                if os.environ.get("MONAI_GEN_TRACEBACK"):
                    raise
                cause = str(error).replace(str(trial.output_dir), str(run.output_dir))
                return f"The {stage.name} stage would stop, so nothing was run. {cause}"
    return None


def _stand_in(trial: ConfigParser, stage: Stage) -> bool:
    """Build the stage's engine, and leave what the next ones need of it. False if we do not know what that is."""
    if stage.name == "lesions":
        trial.get_parsed_content(stage.engine).run()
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
        if isinstance(engine.network, Denoiser) and stage.name != "mask_model":
            check_backbone(trial.get_parsed_content("model"), getattr(engine.data_loader.dataset, "patch_size", None))
    return True
