"""Keeps released import paths working after their code has moved."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module or package, and the modules that now have its names.
_MOVED = {
    "data": "generation.sample_folder generation.requests",
    "data.cache": "data.training.cache",
    "data.ct_labels": "data.labels.ct_labels",
    "data.dataset": "data.training.dataset data.training.check data.training.validation",
    "data.edits": "generation.edits",
    "data.formats": "data.io.formats",
    "data.given": "generation.starting_scan",
    "data.hiding": "data.training.hidden_regions",
    "data.label_data": "data.training.label_data",
    "data.label_mapping": "data.labels.mapping",
    "data.label_names": "data.labels.names",
    "data.lesions": "data.labels.lesions",
    "data.loaders": "data.training.loaders",
    "data.mask_library": "generation.mask_library",
    "data.masks": "generation.requests",
    "data.pairs": "data.training.pairs",
    "data.patches": "data.training.patches",
    "data.pictures": "data.io.pictures",
    "data.samples": "generation.sample_folder",
    "data.sources": "data.io.sources",
    "data.split": "data.training.split",
    "data.survey": "data.training.survey",
    "data.tables": "data.io.tables",
    "inferers": "generation.planning generation.scan_planning generation.fields generation.synthesis",
    "inferers.activations": "inferers.streaming.activations",
    "inferers.layers": "inferers.streaming.layers",
    "inferers.memory_plan": "inferers.streaming.memory_plan",
    "inferers.planning": "generation.planning",
    "inferers.scan_planning": "generation.scan_planning generation.fields",
    "inferers.slabs": "inferers.streaming.slabs",
    "inferers.synthesis": "generation.synthesis",
    "networks.convolutions": "networks.tuning.convolutions",
    "networks.fast": "networks.tuning.fast",
    "networks.field_conditioners": "networks.conditioners.fields",
    "networks.group_norm": "networks.tuning.group_norm",
    "networks.mask_embedding": "networks.tuning.mask_embedding",
    "networks.pretrained": "pretrained",
    "networks.volume_conditioners": "networks.conditioners.volumes networks.conditioners.masks",
    "runner.config": "runner.workflow runner.expressions runner.resolution",
    "runner.settings": "runner.stages",
    "runner.stages": "runner.pipeline",
    "weights": "recipes.model_in_training recipes.mask_model",
    "weights.maisi_export": "weights.maisi.exporting",
    "weights.maisi_import": "weights.maisi.importing",
    "weights.maisi_variants": "weights.maisi.variants",
    "weights.mask_model_in_training": "recipes.mask_model",
    "weights.model_in_training": "recipes.model_in_training",
    "weights.starting_points": "recipes.diffusion recipes.distillation recipes.tokens",
}


def _successors(module: str) -> list[str]:
    return [f"monai_gen.{name}" for name in _MOVED.get(module.removeprefix("monai_gen."), "").split()]


def moved_names(module: str) -> Callable[[str], Any]:
    """The ``__getattr__`` of a module that has lost names or submodules to others."""

    def find(name: str) -> Any:
        if _successors(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        for successor in () if name.startswith("_") else map(importlib.import_module, _successors(module)):
            if name in vars(successor):
                return getattr(successor, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class MovedModules(MetaPathFinder, Loader):
    """Last on ``sys.meta_path``, so that it is asked only for modules that have no file."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname.startswith("monai_gen.") and _successors(fullname) else None

    def exec_module(self, module: ModuleType) -> None:
        first, *others = _successors(module.__name__)
        if others:
            module.__getattr__ = moved_names(module.__name__)  # type: ignore[method-assign]
        else:
            sys.modules[module.__name__] = importlib.import_module(first)
