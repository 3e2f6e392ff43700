"""Refuses what cannot run in 2D, before any scan is read."""

from collections.abc import Sequence

from monai_gen.errors import UserError
from monai_gen.runner.references import dependencies
from monai_gen.runner.run import Run
from monai_gen.runner.stages import Stage
from monai_gen.weights import ModelFolder

# By a key that only this family's config gives its stages.
_ONLY_3D = {
    "transformer_trainer": "Token models",
    "likelihood_mapper": "Token models",
    "distillation_trainer": "Distillation and its students",
    "code_conditioner": "Diffusion autoencoders",
}


def _stored_dims(run: Run) -> int | None:
    """Of the model that the run starts from, if it has one."""
    if path := run.value("base_model") or run.value("model_dir"):
        model = ModelFolder.open(path)
        return model.manifest.spatial_dims if model.has("autoencoder") else None
    return None


def check_spatial_dims(run: Run, stages: Sequence[Stage]) -> None:
    asked, used = run.value("spatial_dims") or 3, dependencies(run.config, [stage.engine for stage in stages])
    families = [name for key, name in _ONLY_3D.items() if key in used]
    if run.value("slice_thickness") or run.value("added_noise"):
        families.append("Restoration models")
    stored = _stored_dims(run) if families or asked == 2 else None
    if families and 2 in (asked, stored):
        cause = "spatial_dims is 2" if asked == 2 else "the model is 2D (spatial_dims 2)"
        raise UserError(f"{families[0]} do not work in 2D, and {cause}. Use 3D volumes and a 3D model.")
    if (asked, stored) == (2, 3):
        raise UserError("spatial_dims is 2, but base_model is 3D. Unset one of them.")
