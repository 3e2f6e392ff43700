"""How a measure's failure is worded, and how ranks come to agree on it."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.utils.device_memory import is_out_of_memory

_WAIT_SECONDS = 120


class FailedElsewhere(Exception):
    """Another rank failed. The message is its ``cause``."""


def cause(error: BaseException) -> str:
    """A sentence or two for the report."""
    text = " ".join(str(error).split())[:600]
    if isinstance(error, UserError | FailedElsewhere):
        return text
    if is_out_of_memory(error):
        return f"It ran out of memory ({text[:200]}). Lower segmenter_patch_size or memory_limit_gb, or free memory."
    return f"It failed with {type(error).__name__}: {text}"


@contextmanager
def failing_together() -> Iterator[None]:
    """A block without collective calls. Every rank raises at its end if any did within it."""
    try:
        yield
    except Exception as error:
        distributed.gather(cause(error))
        raise
    if causes := [text for text in distributed.gather(None) if text]:
        raise FailedElsewhere(causes[0])


@contextmanager
def caught(causes: list[str]) -> Iterator[None]:
    """A block that may have collective calls. Its error, on any rank, adds a cause on every rank.

    A rank that fails while the others wait for it in such a call cannot go on, and raises.
    """
    name, own = distributed.on_main(lambda: uuid.uuid4().hex), None
    try:
        yield
    except Exception as error:
        all_are_out, deadline = distributed.enlist(name), time.monotonic() + _WAIT_SECONDS
        while not all_are_out():
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        own = cause(error)
    else:
        distributed.enlist(name)
    causes += [text for text in distributed.gather(own) if text][:1]
