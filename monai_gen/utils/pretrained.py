"""Frozen Hugging Face networks, which live outside a model folder."""

from pathlib import Path
from typing import Any

import torch
from monai.utils import optional_import
from torch import Tensor

from monai_gen.errors import UserError

_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def imagenet_normalized(pictures: Tensor) -> Tensor:
    """Grey (N, 1, height, width) pictures in 0-1 as the three channels that image networks were trained on."""
    mean, deviation = (
        torch.tensor(x, device=pictures.device).view(3, 1, 1) for x in (_IMAGENET_MEAN, _IMAGENET_DEVIATION)
    )
    return (pictures - mean) / deviation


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
