"""Where a model from networks lies until it is saved."""

import os
import shutil
import weakref
from tempfile import mkdtemp
from typing import Any


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


class TemporaryFolder:
    """A folder that lasts as long as a model or its copies. Another process only borrows it."""

    def __init__(self) -> None:
        self.name = mkdtemp(prefix="monai_gen-")
        weakref.finalize(self, _remove, self.name, os.getpid())

    def __deepcopy__(self, memo: Any) -> "TemporaryFolder":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.name,)
