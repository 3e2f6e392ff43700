"""Host work in threads, beside the thread that feeds the device. An error is raised in the thread that asked."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch

Job = TypeVar("Job")
T = TypeVar("T")


class Workers:
    """Threads that start with the first task, and again after ``close``."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool: ThreadPoolExecutor | None = None

    def submit(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        if self._pool is None:
            # The current GPU is a thread's own, and a new thread would use the first on every rank.
            gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            start = None if gpu is None else lambda: torch.cuda.set_device(gpu)
            self._pool = ThreadPoolExecutor(self.threads, "monai_gen", start)
        return self._pool.submit(task, *arguments)

    def close(self, *, cancel: bool = True) -> None:
        """Wait for the tasks that are running, and without ``cancel`` for the others too."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=cancel)
            self._pool = None


class Prefetcher(Generic[Job, T]):
    """Runs ``load`` for the jobs that come next. A job's error waits until that job is taken."""

    def __init__(self, load: Callable[[Job], T], *, threads: int = 1) -> None:
        self._load, self._workers = load, Workers(threads)
        self._loading: dict[int, Future[T]] = {}

    def take(self, job: Job, *, following: Iterable[Job] = ()) -> T:
        """``load(job)``, after which the ``following`` jobs are loading. Nothing else is kept."""
        own = self._loading.pop(id(job), None)
        loaded = self._load(job) if own is None else own.result()
        self.expect(following)
        return loaded

    def expect(self, jobs: Iterable[Job]) -> None:
        """Load these in place of any that were expected before. The caller keeps them alive."""
        self._loading = {id(job): self._loading.get(id(job)) or self._workers.submit(self._load, job) for job in jobs}

    def close(self) -> None:
        self._loading = {}
        self._workers.close()


class Writers:
    """Runs writes in the background, and holds the caller up when too many are waiting."""

    def __init__(self, threads: int = 1) -> None:
        self._workers, self._writing = Workers(threads), deque[Future]()

    def submit(self, write: Callable[[], object], *, batch_size: int = 1) -> None:
        """At most ``batch_size`` writes for each thread are unfinished, this one included."""
        most = batch_size * self._workers.threads
        while self._writing and (len(self._writing) >= most or self._writing[0].done()):
            self._writing.popleft().result()
        self._writing.append(self._workers.submit(write))

    def wait(self) -> None:
        while self._writing:
            self._writing.popleft().result()

    def close(self) -> None:
        """Finish every write without raising, so that a failing run keeps its finished work and its own error."""
        self._workers.close(cancel=False)
        self._writing.clear()
