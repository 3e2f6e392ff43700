"""What the data check has found so far, kept as it goes."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai_gen import distributed
from monai_gen.utils.files import write_json


class SurveyNotes:
    """A JSON file of facts by stamp, and beside it a journal for each rank of a check that has not ended."""

    def __init__(self, path: Path | None) -> None:
        self.path = path

    def _journals(self) -> list[Path]:
        return sorted(self.path.parent.glob("checking-*.jsonl")) if self.path else []

    def read(self) -> dict[str, Any]:
        """Whatever does not parse, such as a killed run's last line, is only examined again."""
        texts = [self.path.read_bytes()] if self.path and self.path.exists() else []
        known: dict[str, Any] = {}
        for text in texts + [line for journal in self._journals() for line in journal.read_bytes().splitlines()]:
            with suppress(ValueError, TypeError):
                known.update(json.loads(text))
        return known

    def add(self, stamp: str, facts: dict[str, Any]) -> None:
        if self.path is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_name(f"checking-{distributed.rank()}.jsonl").open("a") as journal:
                journal.write("\n" + json.dumps({stamp: facts}))

    def replace(self, known: dict[str, Any]) -> None:
        if self.path is not None:
            write_json(self.path, known)
        for journal in self._journals():
            journal.unlink()
