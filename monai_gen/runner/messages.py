"""What the user sees: progress notes, and a short last message when something that they can fix goes wrong."""

import errno
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType

from tqdm import tqdm

from monai_gen.errors import UserError
from monai_gen.utils.device_memory import is_out_of_memory

_BAD_COMPONENT = ("unexpected keyword argument", "Cannot locate class or function path")
_WRAPPERS = ("Failed to evaluate", "Failed to instantiate")
_OUT_OF_MEMORY = (
    "Out of memory. In training, lower batch_size (and raise accumulation_steps), lower autoencoder_patch_size or "
    "latent_patch_size, or set --activation_checkpointing true. In encoding and generation, lower device_memory_gb, "
    "memory_limit_gb or output_size. plan.yaml shows what each stage takes. Then run the command again."
)
_OUT_OF_DISK = (
    "The disk is full. Free some space, lower keep_checkpoints, or move output_dir or scratch_dir to a larger disk. "
    "Finished files are whole, and the same command continues."
)


class ConsoleHandler(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage(), file=sys.stdout)
        sys.stdout.flush()


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set[int]()  # Raising a cause again can close the chain into a ring.
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def short_message(error: BaseException) -> str | None:
    """The message for an error that the user can fix, however the runner or a loader worker has wrapped it."""
    for cause in causes(error):
        if isinstance(cause, UserError):
            return str(cause).rpartition(f"{UserError.__module__}.{UserError.__name__}: ")[2].strip()
        if is_out_of_memory(cause):
            return _OUT_OF_MEMORY
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _OUT_OF_DISK
        if (
            isinstance(cause, PermissionError | NotADirectoryError | FileExistsError)
            or getattr(cause, "errno", 0) == errno.EROFS
        ):
            return f"{cause}. Choose a folder that you can write to."
        if isinstance(cause, TypeError | ModuleNotFoundError) and any(text in str(cause) for text in _BAD_COMPONENT):
            return f"{str(cause).rstrip('.')}. Check that component's _target_ and arguments in your flags or overlay."
        if "Connection closed by peer" in str(cause) or "Connection reset by peer" in str(cause):
            return "Another rank has stopped. Its own message says why."
        if isinstance(cause, KeyboardInterrupt):
            return "Interrupted. Run the same command to continue."
    return None


def _report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    message = short_message(error)
    if message is None or os.environ.get("MONAI_GEN_TRACEBACK"):
        sys.__excepthook__(kind, error, traceback)
    if message is not None:
        sys.stdout.flush()
        print(f"\nError: {message}", file=sys.stderr, flush=True)


@contextmanager
def unwrapped_errors() -> Iterator[None]:
    """Raise what went wrong in a config, without the errors that MONAI wraps it in."""
    try:
        yield
    except RuntimeError as error:
        if (message := short_message(error)) is not None:
            raise UserError(message) from (error if os.environ.get("MONAI_GEN_TRACEBACK") else None)
        cause: BaseException = error
        while cause.__cause__ is not None and str(cause).startswith(_WRAPPERS):
            cause = cause.__cause__
        raise cause from cause.__cause__


@contextmanager
def quiet() -> Iterator[None]:
    """For trials, whose notes would be of scratch files and untrained networks."""
    package = logging.getLogger("monai_gen")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)


def show_messages() -> None:
    """Print this package's notes, above any progress bar."""
    logger = logging.getLogger("monai_gen")
    if not any(isinstance(handler, ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(ConsoleHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def install_messages() -> None:
    """For the command line, whose process is ours: the notes, and short last messages in place of tracebacks."""
    show_messages()
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _report
        gc.freeze()  # Each full collection, and several at exit, would otherwise walk all that the imports made.
    # A cluster's warning of preemption asks for a checkpoint. Between trainers there is nothing to save.
    if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread may set handlers.
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
