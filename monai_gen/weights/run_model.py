"""The model folder of a training run."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.scaling import starting_rule
from monai_gen.errors import UserError, brief
from monai_gen.networks import Architecture
from monai_gen.networks.latent_spaces import image_channels
from monai_gen.utils.files import file_checksum, read_json, write_bytes
from monai_gen.utils.output_folder import OutputFolder
from monai_gen.weights.latent_space import chosen_autoencoder, is_choice_of
from monai_gen.weights.manifest import LEARNED, CaseHashes, Manifest
from monai_gen.weights.model_folder import ModelFolder, serialized

logger = logging.getLogger(__name__)


class RunModel(ModelFolder):
    """``OUTPUT_DIR/model``. It starts as a copy of ``base_model``, whose networks, process, intensity rule and latent
    scale then take the place of the declared ones. ``latent_space`` is the setting of that name."""

    def __init__(
        self, output_dir: Path, *, base_model: Path | None = None, seed: int = 0, latent_space: Any = None
    ) -> None:
        super().__init__(Path(output_dir) / "model")
        self.seed, self.latent_space = seed, str(latent_space) if isinstance(latent_space, Path) else latent_space
        self._new_autoencoder: Any = None
        self._output = OutputFolder(output_dir)
        self.history = Path(output_dir) / "superseded"
        self.base = None if base_model is None else ModelFolder.open(base_model)
        self.base_manifest = Manifest() if self.base is None else self.base.manifest
        if self.base is not None and self.base.path.resolve() == self.path.resolve():
            raise UserError(f"base_model is this run's own model, {self.path}. Choose a new output_dir.")

    def frozen_autoencoder(self, data: TrainingData) -> Architecture | None:
        """That of a run that learns none, stored or not. Another ``latent_space`` than the model's is refused."""
        manifest, choice = self.manifest if self.exists else self.base_manifest, self.latent_space
        stored = manifest.networks.get("autoencoder")
        if stored is None and not any(self.path.parent.glob("checkpoints/autoencoder/*.pt")):
            if choice in (None, LEARNED):
                return None
            if self._new_autoencoder is None:
                self._new_autoencoder = chosen_autoencoder(choice, data)
            return self._new_autoencoder.architecture
        if choice is not None and not is_choice_of(manifest, choice, data):
            owner, fix = (
                ("base_model", "train without base_model")
                if "autoencoder" in self.base_manifest.networks
                else (f"The model in {self.path.parent}", "choose a new output_dir")
            )
            raise UserError(f"{owner} has another latent_space, {manifest.latent_space}. Unset it, or {fix}.")
        self.latent_space = None  # It is the model's own, so its source need not be read again.
        if stored is None or manifest.latent_space == LEARNED:
            return None
        if (channels := image_channels(stored.architecture)) != data.num_channels:
            raise UserError(
                f"The model is for scans of {channels} contrast(s), and these have {data.num_channels}. Choose as many "
                "with channels, or train a new model."
            )
        return stored.architecture

    def begin(self, data: TrainingData | None = None) -> None:
        """Copy in the base model, or the frozen autoencoder for this data, and bring an earlier format up to date."""
        if self.base is not None and not self.exists:
            self.base.copy_to(self.path, with_records=True)
            self._output.adopt(self._manifest_file)
            if self.base_manifest.trained_here and self.training_cases is None:
                logger.warning(
                    "base_model is not beside the records of its run, so this run cannot tell which scans it has "
                    "seen. Keep those out of the held-out cases."
                )
        elif self.is_outdated:
            self.save()
        if data is not None and not self.has("autoencoder") and self.frozen_autoencoder(data):
            new, self._new_autoencoder = self._new_autoencoder, None
            self.save({"autoencoder": new}, intensity=data.intensity, target_spacing=data.grid.spacing)

    @property
    def _manifest_file(self) -> Path:
        return self.path.absolute() / "manifest.json"

    def save(self, networks: Mapping[str, nn.Module] | None = None, **sections: Any) -> None:
        """As ``ModelFolder.save``, but a manifest that may have been edited is first copied to ``superseded/``."""
        if self.exists and not self._output.is_ours(file := self._manifest_file):
            kept = self.history / f"manifest-{file_checksum(file)[:12]}.json"
            write_bytes(kept, file.read_bytes())
            logger.warning("%s was edited, or is from an earlier version. A copy is kept as %s", file, kept)
        super().save(networks, **sections)
        self._output.adopt(self._manifest_file)

    def intensity_rule(
        self, ct_window: Sequence[float] | None, mr_percentiles: Sequence[float] | None
    ) -> IntensityRule:
        """None stands for the base model's value, or else for the rule's default."""
        given = {"ct_window": ct_window, "mr_percentiles": mr_percentiles}
        declared = IntensityRule.model_validate({key: value for key, value in given.items() if value is not None})
        base = self.base_manifest.intensity
        for key in sorted(declared.model_fields_set) if base else ():
            value, kept = getattr(declared, key), getattr(base, key)
            if value != kept:
                raise UserError(
                    f"base_model keeps what it was trained with. {key} is {list(value)}, and base_model's is "
                    f"{list(kept)}. Unset it, or train without base_model."
                )
        recorded = record.get("settings", {}) if (record := self._data_record()) else None
        return starting_rule(declared, base=base, recorded=recorded)

    def _data_record(self) -> dict[str, Any]:
        """The run's record of its data, which is empty until something has been trained."""
        record = self.path.parent / "records" / "data.json"
        begun = record.exists() and (self.exists or any(self.path.parent.glob("checkpoints/*/*.pt")))
        return read_json(record) if begun else {}

    @property
    def earlier_label_names(self) -> dict[int, str]:
        """The table that this run has trained with so far."""
        recorded = {int(label): name for label, name in self._data_record().get("labels", {}).items()}
        return {**recorded, **self.manifest.labels.names}

    def target_spacing(self, declared: Sequence[float] | str | None) -> Sequence[float] | str | None:
        """A base model's unless one is declared. The median is taken once, for the run's first network."""
        if declared == "median":
            return self.manifest.target_spacing or self.base_manifest.target_spacing or declared
        return declared or self.base_manifest.target_spacing

    def spatial_dims(self, declared: int) -> int:
        return self.base_manifest.spatial_dims if "autoencoder" in self.base_manifest.networks else declared

    def label_bits(self, declared: int) -> int:
        base = self.base_manifest
        return base.label_bits or max(declared, max(base.labels.seen, default=0).bit_length())

    @property
    def base_has_generator(self) -> bool:
        return bool({"unet", "transformer"} & set(self.base_manifest.networks))

    def conditions(self, declared: Sequence[str]) -> Sequence[str]:
        return [item.build().name for item in self.base_manifest.conditioners] if self.base_has_generator else declared

    @property
    def base_columns(self) -> list[str]:
        """The data list's columns that the base model reads."""
        return [column for item in self.base_manifest.conditioners for column in item.build().columns]

    def from_base(self, part: str) -> Any:
        """The base model's network, or None if there is none."""
        if self.base is None or part not in self.base_manifest.networks:
            return None
        logger.info("The %s starts from %s, with that model's architecture.", part, self.base.path)
        return self.base.network(part)

    @property
    def trains_on_latents(self) -> bool:
        """Whether a stored network, or one in a checkpoint, has been trained with the present latent statistics."""
        begun = {path.parent.name for path in self.path.parent.glob("checkpoints/*/*.pt")}
        return bool(begun - {"autoencoder", "distillation"} or {"unet", "transformer"} & set(self.manifest.networks))

    def store(self, networks: Mapping[str, nn.Module], data: TrainingData, **sections: Any) -> None:
        """``save`` networks that were trained on ``data``, with the ``sections`` that describe them.

        What a network was trained with changes only with that network. So weights that are stored already keep
        their description, and those of this run that were built on replaced ones move to ``superseded/`` with them.
        """
        before = self.manifest
        checksums = {part: serialized(network)[1] for part, network in networks.items()}
        replaced = {part for part, own in checksums.items() if own != getattr(before.networks.get(part), "sha256", "")}
        if not replaced:
            labels = sections.get("labels", before.labels)
            names = {label: name for label, name in labels.names.items() if label in before.labels.seen}
            labels = before.labels.model_copy(update={"names": before.labels.names | names, "body": labels.body})
            self.save(sampling=sections.get("sampling", before.sampling), labels=labels)
            return
        if "autoencoder" in before.networks and sections.get("stands_for") == before.networks["autoencoder"].identity:
            replaced.discard("autoencoder")
        known = self.training_cases or CaseHashes(num_unknown=before.num_training_scans)
        cases = known.including(data.facts[case.name].scan_digest for case in data.train)
        sections |= {"training_cases": cases, "num_training_scans": cases.num_scans}
        sections |= {"intensity": data.intensity, "target_spacing": data.grid.spacing}
        stale, reset = self._built_on(replaced & set(before.networks))
        without = {*stale, *sections.pop("without", ())}
        self.save(networks, history=self.history, without=without, **reset | sections)

    def _built_on(self, replaced: Collection[str]) -> tuple[set[str], dict[str, Any]]:
        """The parts that do not fit the successors of these, and their sections as the base model has them.

        A part that the base model has stays, since fine-tuning only some stages asks for that.
        """
        manifest, base = self.manifest, self.base_manifest
        parts: set[str] = set()
        sections: list[str] = []
        if "autoencoder" in replaced and not self.base_has_generator:
            parts |= {"unet", "early_unet", "transformer"}
            parts |= {f"{item.build().name}_conditioner" for item in manifest.conditioners}
            sections += ["latent", "process", "conditioners", "scans", "token_grid", "sampling", "labels"]
            sections += ["unet_reads_augmentation"]
        if (parts or "unet" in replaced) and "controlnet" in manifest.networks.keys() - base.networks.keys():
            parts |= {"controlnet", *(f"{item.name}_conditioner" for item in self.control_conditioners())}
            sections += ["mask_conditioner", "control_conditioners"]
        if parts := parts & set(manifest.networks):
            logger.warning(
                "These were trained on the replaced weights, and must train again: %s.", brief(sorted(parts))
            )
        return parts, {name: getattr(base, name) for name in sections}
