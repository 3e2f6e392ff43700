"""A trained model, driven through its ``generate.yaml``."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ComponentLocator, ConfigParser

from monai_gen.api.dataset import SyntheticDataset
from monai_gen.api.inputs import Image, as_files
from monai_gen.api.sample import Sample
from monai_gen.data import Case
from monai_gen.devices import resolve_device, resolve_precision
from monai_gen.errors import UserError, brief
from monai_gen.generation import SampleMaker, SampleRequest
from monai_gen.runner import resolve
from monai_gen.runner.expressions import behind
from monai_gen.runner.messages import unwrapped_errors
from monai_gen.runner.records import plain
from monai_gen.runner.workflow import require_files
from monai_gen.weights import Manifest, ModelFolder

_LOCATOR = ComponentLocator()  # It indexes MONAI on first use, which would slow every call.
_KEPT = ("converted", "model", "sentence_encoder")
_NOT_HERE = {
    "output_dir": "call save(folder) on the sample",
    "output_format": "call save(folder, output_format='dicom') on the sample",
    "num_samples": "give each sample its own index or seed, or use dataset()",
    "generate_handlers": "handlers attach to generate.yaml's engine",
}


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


class Model:
    """What ``load`` and ``train`` return. Networks are read when they are first needed, and then stay in memory.

    Attributes:
        folder: its ``ModelFolder``, which has the ``manifest`` and gives each ``network``.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._kept = config, dict[str, tuple[str, Any]]()
        with unwrapped_errors():
            self.folder = ModelFolder(self._parser({}).get_parsed_content("model").path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def __repr__(self) -> str:
        manifest = self.folder.manifest
        modalities = brief(manifest.scans.modalities if manifest.scans else ())
        return f"Model({str(self.folder.path)!r}, takes={self.takes!r}, modalities={modalities!r})"

    @property
    def takes(self) -> str | None:
        """``masks``, ``scans``, or None for a model that starts from neither."""
        manifest = self.folder.manifest
        return "scans" if manifest.scan_task else "masks" if manifest.follows_masks else None

    @property
    def label_names(self) -> dict[int, str]:
        return self.folder.manifest.labels.names

    def generate(self, source: Image | None = None, *, index: int = 0, **settings: Any) -> Sample:
        """The sample that ``generate.yaml`` writes as ``NAME_INDEX`` with these settings.

        Args:
            source: a mask, or the scan for a model that edits or translates one; also as ``mask=`` or ``scan=``. A
                MetaTensor is channel first. The noise depends on the name of the file that it was read from.
            index: which of the source's samples.
            settings: any of ``generate.yaml``'s, such as ``seed``, ``num_steps``, ``text`` or ``edit``. ``label`` and
                ``lesion_mask`` may be images too.
        """
        if not isinstance(index, int) or index < 0:
            raise UserError(f"index is {index!r}. Give a whole number from 0.")
        with as_files(self._with_source(source, settings)) as files:
            maker, requests = self.plan(files, count=index + 1)
            if len(chosen := [request for request in requests if request.index == index]) != 1:
                names = brief(request.name for request in chosen)
                raise UserError(f"generate makes one sample, and this asks for: {names or 'none'}. Use dataset().")
            return self.sample(maker, chosen[0])

    def dataset(
        self,
        sources: Image | Sequence[Image] | None = None,
        *,
        transform: Callable | None = None,
        length: int | None = None,
        **settings: Any,
    ) -> SyntheticDataset:
        """A MONAI ``Dataset`` of ``{"image", "label"}``, with a new image each time that an item is read.

        Args:
            sources: masks, or scans for a model that takes those: a folder, a data list, or a list of images.
            transform: a MONAI dictionary transform.
            length: the number of items, where there are no sources.
            settings: as for ``generate``.
        """
        return SyntheticDataset(self, self._with_source(sources, settings), transform=transform, length=length)

    def _with_source(self, source: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
        for name in settings.keys() & _NOT_HERE.keys():
            raise UserError(f"{name} is not a setting in Python: {_NOT_HERE[name]}.")
        named = {f"{key}s" if key in ("mask", "scan") else key: value for key, value in settings.items()}
        if source is not None and named.setdefault(self.takes or "masks", source) is not source:
            raise UserError(f"The {self.takes or 'masks'} are given twice. Leave one out.")
        return named

    def plan(
        self, settings: Mapping[str, Any], *, count: int = 1, cases: Sequence[Case] = ()
    ) -> tuple[SampleMaker, list[SampleRequest]]:
        """``generate.yaml``'s requests and what makes their samples. ``cases`` stand for its masks or scans."""
        with unwrapped_errors():
            parser = self._parser({**settings, "num_samples": count}, cases)
            requests = parser.get_parsed_content("requests")
            maker = parser.get_parsed_content("sample_maker")
            maker.check_requests(requests)
            return maker, requests

    def sample(self, maker: SampleMaker, request: SampleRequest) -> Sample:
        """Make one of the requests of ``plan``."""
        made = maker.make(request)
        if made.rejected:
            raise UserError(
                f"{made.name} was rejected in {made.record['attempts']} attempt(s): "
                f"{'; '.join(made.record['quality_faults'])}. Raise max_attempts, or turn that check down."
            )
        return Sample(made, maker.label_names() if made.label is not None else {})

    def _parser(self, settings: Mapping[str, Any], cases: Sequence[Case] = ()) -> ConfigParser:
        config = resolve(self._config, settings)
        require_files(config)
        device = resolve_device(config["device"])
        config |= {"device": str(device), "precision": resolve_precision(config["precision"], device)}
        config |= {self.takes or "masks": list(cases)} if cases else {}
        saving = ("requests", "folder", "handlers", "replace_changed")
        making = {name: value for name, value in config["sample_generator"].items() if name not in saving}
        parser = ConfigParser(config | {"sample_maker": making | {"_target_": SampleMaker}})
        parser.locator = _LOCATOR
        parser.parse()
        for key in (key for key in _KEPT if key in config):
            made_from = json.dumps(plain({name: config[name] for name in behind(config, [key, "device", "precision"])}))
            if key not in self._kept or self._kept[key][0] != made_from:
                built = parser.get_parsed_content(key)
                self._kept[key] = made_from, _LoadedFolder(built.path) if key == "model" else built
            parser.ref_resolver.resolved_content[key] = self._kept[key][1]
        return parser
