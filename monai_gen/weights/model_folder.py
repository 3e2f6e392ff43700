"""A model folder: ``manifest.json`` and a safetensors file for each network."""

import hashlib
import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from monai_gen.data.slices import Factor
from monai_gen.diffusion.process import Process
from monai_gen.errors import UserError
from monai_gen.networks import Codec, Conditioner, Denoiser
from monai_gen.networks.architecture import Architecture, load_exactly
from monai_gen.networks.autoencoders import latent_channels
from monai_gen.networks.codec import WholeIfSmall
from monai_gen.networks.conditioners.fields import TextEncoder
from monai_gen.networks.token_model import TokenModel
from monai_gen.networks.tuning.fast import accelerate, channels_last, freeze, to_device
from monai_gen.utils.devices import resolve_device
from monai_gen.utils.files import (
    atomic_folder,
    atomic_path,
    content_checksum,
    file_checksum,
    move_aside,
    path_inside,
    write_bytes,
    write_json,
)
from monai_gen.weights.maisi.variants import has_published_controlnet
from monai_gen.weights.manifest import LEARNED, CaseHashes, LatentStatistics, Manifest, StoredNetwork
from monai_gen.weights.migrations import current_manifest, embedded_cases, is_outdated
from monai_gen.weights.safe_load import load_torch_file, read_document, validated
from monai_gen.weights.training_cases import read_cases, write_cases

logger = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
# Only beside a folder of this name are records written. Any other lies in a folder that is the user's.
_IN_A_RUN = "model"
_UPSTREAM = {"unet": "autoencoder", "controlnet": "unet", "transformer": "autoencoder"}
_MADE_BY = {
    "autoencoder": "autoencoder.yaml",
    "unet": "diffusion.yaml",
    "controlnet": "controlnet.yaml",
    "transformer": "the autoregressive bundle's pipeline.yaml",
}


def read_manifest(path: Path) -> Manifest:
    return current_manifest(read_document(path), path)


def serialized(network: nn.Module) -> tuple[bytes, str]:
    """A network's weights file, and its checksum."""
    # Copies, since safetensors refuses tied weights.
    items = network.state_dict().items()
    content = save({key: value.to("cpu", copy=True).contiguous() for key, value in items})
    return content, hashlib.sha256(content).hexdigest()


def frozen_identity(autoencoder: Any, checksum: str) -> str:
    """What a pretrained autoencoder's latents depend on: its weights, and arguments such as the axis of its slices."""
    return content_checksum(checksum, autoencoder.architecture.model_dump())


class ModelFolder:
    """Reads and updates a model folder.

    The parts are ``autoencoder``, ``unet``, ``early_unet``, ``controlnet``, ``transformer``, ``mask_autoencoder``,
    ``mask_unet``, and ``NAME_conditioner`` for a conditioner that has weights.

    Args:
        path: the folder, which need not exist yet. ``open`` also takes a run or a packaged bundle.

    Example::

        model = ModelFolder.open("output")
        unet, codec = model.network("unet"), model.codec()
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    @classmethod
    def open(cls, path: Path | str) -> "ModelFolder":
        """A folder that must already hold a model. A run's ``output_dir`` or a packaged bundle stands for its model."""
        for folder in (cls(path), cls(Path(path) / "model"), cls(Path(path) / "models")):
            if folder.exists:
                return folder
        raise UserError(
            f"{path} is not a model folder: it has no {_MANIFEST}. Training writes one to OUTPUT_DIR/model."
        )

    @property
    def exists(self) -> bool:
        return (self.path / _MANIFEST).is_file()

    @property
    def manifest(self) -> Manifest:
        """The manifest as it is on disk now. A new folder has an empty one."""
        return read_manifest(path_inside(self.path, _MANIFEST)) if self.exists else Manifest()

    @property
    def training_cases(self) -> CaseHashes | None:
        """Which scans it was trained on. The ``records`` beside the folder know, so a model that was moved does not."""
        if not self.exists:
            return None
        manifest, path, run = self.manifest, self.path / _MANIFEST, self._run
        run = run.parent if run.name == "superseded" else run
        return read_cases(run, manifest) or embedded_cases(read_document(path), path)

    @property
    def _run(self) -> Path:
        return self.path.resolve().parent

    @property
    def is_outdated(self) -> bool:
        """Whether the manifest on disk has an earlier format. ``save`` writes the current one."""
        return bool(self.exists and self.manifest and is_outdated(read_document(self.path / _MANIFEST)))

    def has(self, part: str) -> bool:
        return part in self.manifest.networks

    def stored(self, part: str) -> StoredNetwork:
        if not self.has(part):
            fix = (
                f"Run {_MADE_BY[part]} first, or train from a base_model that has one."
                if part in _MADE_BY
                else "Train one with mask_model.yaml, or import MAISI's with --mask_model true."
            )
            fix = "Sample it with the autoregressive bundle." if part == "unet" and self.has("transformer") else fix
            raise UserError(f"The model in {self.path} has no {part}. {fix}")
        return self.manifest.networks[part]

    def tensors(self, part: str) -> dict[str, Tensor]:
        stored = self.stored(part)
        path = path_inside(self.path, stored.file)
        try:
            if file_checksum(path) == stored.file_sha256:
                if stored.shared_sha256 is None:
                    # Tensors that stay mapped to the file would change, or crash, if it were overwritten.
                    return {key: value.clone() for key, value in load_file(path).items()}
                items = load_torch_file(path).items()
                return {key.removeprefix(f"{part}."): value for key, value in items if key.startswith(f"{part}.")}
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} cannot be read ({error}). Copy the model folder again.") from error
        raise UserError(f"{path} does not match its checksum in the manifest. Copy the model folder again.")

    def network(self, part: str) -> Any:
        """A stock MONAI network on the CPU, with the stored weights."""
        stored = self.stored(part)
        return stored.architecture.load(self.tensors(part), source=self.path / stored.file)

    def _frozen(self, part: str, device: torch.device | str) -> Any:
        return self.network(part).to(resolve_device(device)).eval().requires_grad_(False)

    def factor(self) -> Factor:
        return self.stored("autoencoder").architecture.factor

    def latent_channels(self) -> int:
        return latent_channels(self.stored("autoencoder").architecture.skeleton())

    def latent_statistics(self) -> LatentStatistics:
        if (latent := self.manifest.latent) is None:
            raise UserError(f"The model in {self.path} has no latent statistics. Run encode.yaml first.")
        return latent

    def process(self) -> Process:
        self.stored("unet")
        if (process := self.manifest.process) is None:
            raise UserError(f"The manifest in {self.path} has a U-Net but no process. Copy the model folder again.")
        return process

    def known_modality(self, modality: str | None) -> str | None:
        """Refuse a modality that the model was not trained on, before any network is loaded."""
        scans = self.manifest.scans
        if modality is not None and scans is not None and modality not in scans.modalities:
            raise UserError(f"modality is '{modality}', but this model knows only: {', '.join(scans.modalities)}.")
        return modality

    def conditioners(self, **outside: Any) -> list[Conditioner]:
        """The U-Net's or the transformer's own conditioners. See ``connected`` for the arguments."""
        return self.connected([self._conditioner(item) for item in self.manifest.conditioners], **outside)

    def control_conditioners(self) -> list[Conditioner]:
        """The conditioners that only the ControlNet reads, not yet connected. The last one gives ``control``."""
        manifest = self.manifest
        return [self._conditioner(item) for item in (*manifest.control_conditioners, manifest.mask_conditioner) if item]

    def _conditioner(self, architecture: Architecture) -> Conditioner:
        conditioner = architecture.build()
        if not conditioner.state_dict():
            return conditioner
        return load_exactly(conditioner, self.tensors(f"{conditioner.name}_conditioner"), source=self.path)

    def connected(
        self,
        conditioners: Sequence[Conditioner],
        *,
        device: torch.device | str = "cpu",
        codec: Codec | None = None,
        text_encoder: TextEncoder | None = None,
        large_encoder: Any = None,
    ) -> list[Conditioner]:
        """Give conditioners what they need from outside. Without a ``codec``, they get ``whole_codec``'s."""
        load_codec = cache(lambda: codec or self.whole_codec(device, large_encoder=large_encoder))
        for conditioner in conditioners:
            conditioner.connect(codec=load_codec, text_encoder=text_encoder)
        return list(conditioners)

    def whole_codec(self, device: torch.device | str = "cpu", *, large_encoder: Any = None) -> Codec:
        """A tuned codec that runs a training step's patches whole. Large scans go to any ``large_encoder``."""
        codec = self.codec(device, encoder=large_encoder and WholeIfSmall(large_encoder))
        if self.manifest.latent_space == LEARNED:
            freeze(accelerate(codec.autoencoder))
        return codec

    def codec(self, device: torch.device | str = "cpu", *, encoder: Any = None, decoder: Any = None) -> Codec:
        """``encoder`` and ``decoder`` are inferers, such as ``StreamingEncoder`` and ``StreamingDecoder``."""
        latent = self.manifest.latent or LatentStatistics()
        autoencoder = self._frozen("autoencoder", device)
        return Codec(autoencoder, shift=latent.shift, scale=latent.scale, encoder=encoder, decoder=decoder)

    def latent_scaling(self) -> Codec:
        """The latent statistics without the autoencoder, which is all that training on cached latents needs."""
        latent = self.latent_statistics()
        return Codec(shift=latent.shift, scale=latent.scale)

    def denoiser(self, device: torch.device | str = "cpu", *, control: bool = True, **outside: Any) -> Denoiser:
        """The frozen denoiser, with the ControlNet if there is one and ``control`` asks for it."""
        if not control and self.manifest.is_student and self.manifest.follows_masks:
            raise UserError(
                f"The model in {self.path} is a student that has learnt to sample from masks only. Set masks, "
                "mask_library or generate_masks, or use its teacher."
            )
        own = self.connected(self.control_conditioners() if control else [], device=device, **outside)
        self._warn_if_stale(*(("unet", "controlnet") if own else ("unet",)))
        denoiser = Denoiser(
            channels_last(self._frozen("unet", device)),
            self.process(),
            conditioners=self.conditioners(device=device, **outside),
            controlnet=channels_last(self._frozen("controlnet", device)) if own else None,
            control_conditioners=own,
            early_unet=channels_last(self._frozen("early_unet", device)) if self.has("early_unet") else None,
        )
        if has_published_controlnet(self.manifest):
            denoiser.also_nulled = {"mask": ["modality"]}  # As NVIDIA guides these weights.
        freeze(denoiser)
        return to_device(denoiser, resolve_device(device))

    def token_model(self, device: torch.device | str = "cpu", **outside: Any) -> TokenModel:
        """The frozen transformer, with its codebook."""
        self._warn_if_stale("transformer")
        parts = self.network("transformer"), self.codec().codebook, self.manifest.token_grid or ()
        model = TokenModel(*parts, conditioners=self.conditioners(**outside))
        return model.to(resolve_device(device)).eval().requires_grad_(False)

    def _warn_if_stale(self, *parts: str) -> None:
        for part in parts:
            if self.stored(part).trained_on not in (None, self.stored(_UPSTREAM[part]).identity):
                logger.warning("The %s has changed since the %s was trained. Train that again.", _UPSTREAM[part], part)

    def save(
        self,
        networks: Mapping[str, nn.Module] | None = None,
        *,
        without: Collection[str] = (),
        stands_for: str | None = None,
        history: Path | None = None,
        training_cases: CaseHashes | None = None,
        **sections: Any,
    ) -> None:
        """Store networks that an ``Architecture`` built, and replace sections of the manifest, all or nothing.

        Weights files are named by their content, so the old model stays whole until the manifest is replaced. If that
        would discard weights, the old model is first copied into the folder ``history``. The parts in ``without``
        are removed. ``stands_for`` is the identity of the autoencoder whose latents a new one keeps.
        ``training_cases``, by default those known so far, go to the run's ``records``, if this is a run's model.
        A pretrained autoencoder brings its name and licence with it, as its ``manifest_sections``.
        """
        before, known = self.manifest, self.training_cases if self.path.name == _IN_A_RUN else None
        stored = {part: network for part, network in before.networks.items() if part not in without}
        contents: dict[Path, bytes] = {}
        for part, network in (networks or {}).items():
            content, checksum = serialized(network)
            if part == "autoencoder" and hasattr(network, "manifest_sections"):
                sections |= dict(network.manifest_sections)  # type: ignore[arg-type]
                stands_for = frozen_identity(network, checksum)
            upstream = stored.get(_UPSTREAM.get(part, ""))
            stored[part] = StoredNetwork(
                architecture=network.architecture,  # type: ignore[arg-type]
                file=f"{part}-{checksum[:12]}.safetensors",
                sha256=checksum,
                trained_on=upstream.identity if upstream else None,
                stands_for=stands_for if part == "autoencoder" and stands_for != checksum else None,
            )
            contents[self.path / stored[part].file] = content
        manifest = validated(Manifest, {**dict(before), "networks": stored, **sections}, source=self.path / _MANIFEST)
        for path, content in contents.items():
            if not path.is_file() or path.read_bytes() != content:
                move_aside(path, path.with_name(f"{path.name}.edited"))
                write_bytes(path, content)
        in_use = {new.file for new in stored.values()}
        dropped = {old.file: old.file_sha256 for old in before.networks.values() if old.file not in in_use}
        replaced = any(old.shared_sha256 and stored.get(part) != old for part, old in before.networks.items())
        if (dropped or replaced) and history is not None:
            kept = history / f"model-{file_checksum(self.path / _MANIFEST)[:12]}"
            if not kept.exists():
                write_cases(self._run, before, known)
                self.copy_to(kept)
            logger.info("The model as it was is kept in %s", kept)
        write_cases(self._run, manifest, training_cases or known)
        write_json(self.path / _MANIFEST, manifest.model_dump(mode="json"))
        for file, checksum in dropped.items():
            if (path := self.path / file).is_file() and file_checksum(path) == checksum:
                path.unlink()

    def copy_to(self, destination: Path, *, with_records: bool = False) -> None:
        """Copy the model to a new folder, whole or not at all, and in the current format.

        ``with_records`` also tells the ``records`` beside ``destination`` which scans trained it.
        """
        with atomic_folder(destination) as partial:
            self.copy_into(partial)
            write_cases(partial.parent, self.manifest, self.training_cases if with_records else None)

    def copy_into(self, empty_folder: Path) -> None:
        manifest = self.manifest
        for file in {stored.file for stored in manifest.networks.values()}:
            with atomic_path(empty_folder / file) as copy:
                shutil.copyfile(path_inside(self.path, file), copy)
        write_json(empty_folder / _MANIFEST, manifest.model_dump(mode="json"))
