"""Models on Hugging Face."""

from pathlib import Path

from monai.utils import optional_import

from monai_gen.errors import UserError
from monai_gen.weights import ModelFolder
from monai_gen.weights.hub_errors import why_not_downloaded

# A packaged bundle's, and a model folder's. A config could run code, so only these and their weights are taken.
_MANIFESTS = ["models/manifest.json", "manifest.json"]


def download_model(name: str, *, revision: str | None = None) -> ModelFolder:
    """The model in the repository ``OWNER/NAME``, from Hugging Face's cache on this machine once it is there."""
    hub, installed = optional_import("huggingface_hub")
    if not installed:
        raise UserError(
            f"{name} is no folder, and a Hugging Face name needs the 'hub' extra: pip install huggingface_hub"
        )
    # A model folder may not link out of itself, as the hub's own cache does.
    folder = Path(hub.cached_assets_path("monai_gen", name, revision or "main"))

    def fetch(names: list[str]) -> None:
        try:
            hub.snapshot_download(name, revision=revision, local_dir=folder, allow_patterns=names)
        except Exception as error:
            cause = why_not_downloaded(name, error)
            raise UserError(f"{name} is no folder here, and cannot be had from Hugging Face. {cause}") from error

    fetch(_MANIFESTS)
    if not any((folder / file).is_file() for file in _MANIFESTS):
        raise UserError(f"The Hugging Face repository {name} holds no monai_gen model. package.yaml writes one.")
    model = ModelFolder.open(folder)
    fetch([(model.path / stored.file).relative_to(folder).as_posix() for stored in model.manifest.networks.values()])
    return model
