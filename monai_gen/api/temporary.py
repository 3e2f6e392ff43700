"""Where a model from networks lies until it is saved."""

import os
import shutil
import weakref
from tempfile import mkdtemp
from typing import Any


class TemporaryFolder:
    """A folder that lasts as long as a model or its copies. Another process only borrows it."""

    def __init__(self) -> None:
        self.name, owner = mkdtemp(prefix="monai_gen-"), os.getpid()
        weakref.finalize(self, lambda path: os.getpid() == owner and shutil.rmtree(path, ignore_errors=True), self.name)

    def __deepcopy__(self, memo: Any) -> "TemporaryFolder":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.name,)
