"""The terms that weights pass on to every model that derives from them."""

import re
from dataclasses import dataclass
from pathlib import Path

from monai_gen.errors import UserError
from monai_gen.weights.manifest import Manifest

NVIDIA_OPEN = "NVIDIA Open Model License"
NVIDIA_NON_COMMERCIAL = "NVIDIA's non-commercial licence"
# The agreement asks for these words in a file named Notice.
_OPEN_NOTICE = "Licensed by NVIDIA Corporation under the NVIDIA Open Model License\n"
_NON_COMMERCIAL = r"\bnc\b|non[- ]?commercial"
# These give up every right, or forbid any further restriction.
_UNRESTRICTED = r"cc0|unlicense|pddl|public[- ]domain|gpl|wtfpl"
# A licence is longer than a notice that only names it.
_MIN_CHARACTERS = 1000


def _says(pattern: str, text: str) -> bool:
    return re.search(pattern, " ".join(text.split()), re.IGNORECASE) is not None


def is_text_of(licence: str, text: str) -> bool:
    """Whether this can be the wording of one of NVIDIA's licences. Its code has another, in a file of the same name."""
    mark = NVIDIA_OPEN if NVIDIA_OPEN in licence else _NON_COMMERCIAL
    return len(text) >= _MIN_CHARACTERS and _says("NVIDIA", text) and _says(mark, text)


def read_licence(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as a licence ({error}). Save it as plain text, in UTF-8.") from error


def with_terms_of(network: object, manifest: Manifest) -> dict[str, str | None]:
    """The manifest's sections on its licence, joined with the ``inherited_terms`` of a network that has any."""
    terms: dict[str, str | None] = getattr(network, "inherited_terms", {})
    sections = {}
    for key, own in terms.items():
        before, joint = getattr(manifest, key), " and " if key == "licence" else "\n\n"
        sections[key] = before if not own or own in (before or "") else joint.join(filter(None, (before, own)))
    return sections


@dataclass(frozen=True)
class Terms:
    """The names of a packaged model's ``own`` licence and of the ``inherited`` one, and the ``text`` of both."""

    own: str | None = None
    inherited: str | None = None
    text: str | None = None

    @classmethod
    def of(cls, manifest: Manifest, licence: str | None, licence_file: Path | None) -> "Terms":
        """Refuse terms that conflict with the inherited ones, and NVIDIA's weights without NVIDIA's text."""
        inherited, given = manifest.licence, read_licence(licence_file) if licence_file else ""
        own = None if not licence or licence.casefold() in ("other", (inherited or "").casefold()) else licence
        texts = [manifest.licence_text or "", given]
        if inherited is None:
            return cls(own or ("the terms in LICENSE" if given else None), None, given or None)
        if _says(_NON_COMMERCIAL, inherited) and not all(_says(_NON_COMMERCIAL, x) for x in (own, given) if x):
            raise UserError(
                f"This model derives from weights under {inherited}, so its own terms must be non-commercial too. "
                "Unset licence and licence_file, or give non-commercial ones such as cc-by-nc-4.0."
            )
        if "NVIDIA" in inherited and own and _says(_UNRESTRICTED, own):
            raise UserError(
                f"This model derives from weights under {inherited}, whose conditions {own} does not allow. Unset "
                "licence, or choose another."
            )
        if "NVIDIA" in inherited and not any(is_text_of(inherited, text) for text in texts):
            raise UserError(
                f"This model derives from weights under {inherited}, which must go with it in full, and the model "
                "folder does not have that text. Save it as plain text from the weights' page on huggingface.co/nvidia"
                ", add any terms of your own below it, and pass the file as --licence_file."
            )
        return cls(own, inherited, "\n\n".join(dict.fromkeys(filter(None, texts))) or None)

    @property
    def name(self) -> str | None:
        return " and ".join(filter(None, (self.own, self.inherited))) or None

    @property
    def summary(self) -> str:
        own = self.own and f"These weights are under the licence: {self.own}."
        base = self.inherited and f"This model derives from weights under {self.inherited}, which still applies."
        return " ".join(filter(None, (own, base))) or "No licence is granted for these weights."

    def files(self) -> dict[str, str]:
        """The name and text of each file that goes with the weights."""
        parts = [self.summary, self.text] if self.inherited or not self.text else [self.text]
        notice = {"Notice": _OPEN_NOTICE} if NVIDIA_OPEN in (self.inherited or "") else {}
        return {"LICENSE": "\n\n".join(filter(None, parts)).rstrip() + "\n", **notice}

    def hub_fields(self) -> dict[str, str]:
        """Hugging Face takes one of the ids that it lists, which have no spaces, or ``other`` with a name."""
        if self.name is None:
            return {}
        if self.inherited is None and re.fullmatch(r"[\w.-]+", self.name):
            return {"license": self.name.lower()}
        name = re.sub(r"[^a-z0-9.]+", "-", self.name.lower().replace("'s", "")).strip("-")
        return {"license": "other", "license_name": name or "custom", "license_link": "LICENSE"}
