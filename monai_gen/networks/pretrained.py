"""Frozen Hugging Face networks, which live outside a model folder."""

from pathlib import Path
from typing import Any

from monai.utils import optional_import

from monai_gen.errors import UserError


def load_pretrained(name: str | Path, *, setting: str, kind: str = "AutoModel") -> Any:
    """A model or tokenizer by its name on the hub or from a folder. No code that comes with it is run."""
    transformers, installed = optional_import("transformers")
    if not installed:
        raise UserError(f"{setting} needs the 'pretrained' extra: pip install transformers")
    transformers.utils.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(str(name), trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"{setting} is '{name}', which cannot be loaded ({cause}). Give a name on huggingface.co, or a folder "
            "that save_pretrained wrote."
        ) from error
