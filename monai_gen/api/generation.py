"""A resolved ``generate.yaml``, whose components are built once and then serve many calls."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_gen.api.sample import Sample
from monai_gen.errors import UserError, brief
from monai_gen.generation.fields import CheckedRows, Columns
from monai_gen.generation.maker import SampleMaker
from monai_gen.generation.planning import is_counterfactual, needs_controlnet
from monai_gen.generation.requests import SampleRequest
from monai_gen.runner.messages import unwrapped_errors
from monai_gen.runner.run import new_parser
from monai_gen.utils.devices import choose_device
from monai_gen.weights import ModelFolder
from monai_gen.weights.manifest import Manifest

_ENGINE_ARGUMENTS = ("requests", "folder", "handlers", "replace_changed")
_LAYOUT = ("image_pattern", "label_pattern", "aliases")
# Components that are slow to prepare, with the keys that they are made from.
_SHARED = {
    "sentence_encoder": ("text_encoder",),
    "copy_guard": ("model_dir", "real_scans", "data", "train_data", "modality", "withhold_copies", *_LAYOUT),
}


def cache_key(value: Any) -> str:
    """Equal for equal settings. An object stands for itself, so the cache must keep it alive."""
    return json.dumps(value, default=lambda item: os.fspath(item) if isinstance(item, os.PathLike) else id(item))


class _LoadedFolder(ModelFolder):
    """Reads each network once."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._networks: dict[str, Any] = {}

    @cached_property
    def manifest(self) -> Manifest:
        return super().manifest

    def network(self, part: str) -> Any:
        if part not in self._networks:
            self._networks[part] = super().network(part)
        return self._networks[part]


class Generation:
    """Plans and makes samples with one set of settings.

    Args:
        config: a resolved ``generate.yaml``.
        shared: the networks and other slow components that earlier settings have built. It is updated.
    """

    def __init__(self, config: Mapping[str, Any], shared: dict[str, Any]) -> None:
        if not isinstance(config["requests"], Mapping):
            raise UserError("In Python, requests must be a component with a _target_, which each call gives its mask.")
        if (asked := cache_key([config["device"], config["precision"]])) not in shared:
            shared[asked] = choose_device(config["device"], config["precision"])
        device, precision = shared[asked]
        making = {name: value for name, value in config["sample_generator"].items() if name not in _ENGINE_ARGUMENTS}
        self.config = {
            **config,
            "device": str(device),
            "precision": precision,
            "requests": {**config["requests"], "_mode_": "callable"},
            "sample_generator": making | {"_target_": SampleMaker},
        }
        self._components: dict[str, Any] = {}
        self._makers: dict[bool, SampleMaker] = {}
        parser = self._parser()

        def share(key: str, made_from: Any, component: Any) -> None:
            if key not in shared or cache_key(shared[key][0]) != cache_key(made_from):
                shared[key] = made_from, component
            self._components[key] = parser.ref_resolver.resolved_content[key] = shared[key][1]

        with unwrapped_errors():
            folder = parser.get_parsed_content("model")
            placed = [folder.path, folder.manifest.model_dump_json(), str(device), precision]
            share("model", placed, _LoadedFolder(folder.path))
            for key, sources in _SHARED.items():
                share(key, [config.get(name) for name in (key, *sources)], parser.get_parsed_content(key))
            self.folder: ModelFolder = self._components["model"]
            self.seed: int = parser.get_parsed_content("seed")
            # ``plan_samples`` with the config's arguments, which a call may replace.
            self.plan = parser.get_parsed_content("requests")
        self.columns, manifest = Columns(self.folder.manifest), self.folder.manifest
        takes_scans = manifest.scan_task or is_counterfactual(self.plan.keywords.get("edit_options"))
        self.takes = "scans" if takes_scans else "masks" if manifest.follows_masks else None

    def _parser(self, **built: Any) -> ConfigParser:
        return new_parser(self.config | self._components | built)

    def maker(self, request: SampleRequest) -> SampleMaker:
        """What makes this request's sample, after refusing a request that cannot be made."""
        if (controlled := needs_controlnet([request])) not in self._makers:
            with unwrapped_errors():
                parser = self._parser(requests=[request])
                self._makers[controlled] = parser.get_parsed_content("sample_generator")
        self._makers[controlled].check_requests([request])
        return self._makers[controlled]

    def rows(self, arguments: Mapping[str, Any]) -> CheckedRows:
        """The values that a call's samples take in turn."""
        return self.columns.rows(arguments.get("covariate_values", self.plan.keywords.get("covariate_values")))

    def request(self, index: int, arguments: Mapping[str, Any]) -> SampleRequest:
        """The one request with this index. ``arguments`` are those of ``plan_samples``."""
        number, place = divmod(index, len(rows := self.rows(arguments)))
        own = {**arguments, "covariate_values": rows[place]} if len(rows) > 1 else arguments
        planned: Sequence[SampleRequest] = self.plan(**own, first_index=number, num_samples=number + 1)
        if len(chosen := [replace(request, index=index) for request in planned if request.index == number]) != 1:
            names = brief(request.name for request in chosen)
            raise UserError(f"generate makes one sample, and this asks for: {names or 'none'}. Use dataset().")
        return chosen[0]

    def sample(self, index: int, arguments: Mapping[str, Any]) -> Sample:
        request = self.request(index, arguments)
        maker = copy.copy(self.maker(request))
        maker.seed = arguments.get("seed", maker.seed)
        made = maker.make(request)
        if made.rejected:
            raise UserError(
                f"{made.name} was rejected in {made.record['attempts']} attempt(s): "
                f"{'; '.join(made.record['quality_faults'])}. Try another seed, or raise max_attempts."
            )
        return Sample(made, maker.label_names() if made.label is not None else {})
