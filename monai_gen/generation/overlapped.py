"""Sampling with the host's work beside it: the next masks are loaded, and the last images are checked."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from monai_gen.data.volume import Volume
from monai_gen.generation.maker import LoadedRequest, MadeSample, SampleMaker, Verdict
from monai_gen.generation.requests import SampleRequest
from monai_gen.utils.background import Prefetcher, Workers

Group = Sequence[SampleRequest]


class _Draft(NamedTuple):
    loaded: LoadedRequest
    image: Volume
    verdict: Future[Verdict]


class OverlappedMaker:
    """Gives what ``maker.make`` gives. Every network runs in the caller's thread, and at most three batches are held.

    Args:
        batches: all requests, as they are sampled together. Finished ones are sampled again with the rest of their
            batch, so that a resumed run rounds as an unbroken one does.
        upcoming: returns up to a number of the groups that follow. A group is the unfinished part of a batch.
    """

    def __init__(self, maker: SampleMaker, batches: Sequence[Group], upcoming: Callable[[int], list[Group]]) -> None:
        self.maker, self.upcoming = maker, upcoming
        self._batch_of = {id(request): batch for batch in batches for request in batch}
        # One checker, so that a user's check is never called twice at once.
        self._loader, self._checker = Prefetcher(self._load), Workers(1)
        self._drawn: dict[int, dict[int, _Draft] | Exception] = {}

    def make(self, request: SampleRequest, group: Group) -> MadeSample:
        """The sample of a request of ``group``."""
        if not any(request is member for member in group):
            return self.maker.make(request)
        drafts = self._drawn[id(group)] if id(group) in self._drawn else self._draw(group, ahead=0)
        if isinstance(drafts, Exception):
            raise drafts
        following = self.upcoming(1)
        self._drawn = {id(group): drafts} | {id(g): self._drawn[id(g)] for g in following if id(g) in self._drawn}
        if (draft := drafts.pop(id(request), None)) is None:
            return self.maker.make(request)
        if following and id(following[0]) not in self._drawn and self.maker.has_checks(draft.loaded):
            try:
                self._drawn[id(following[0])] = self._draw(following[0], ahead=1)
            except Exception as error:  # It waits for its turn, so that this sample is saved first.
                self._drawn[id(following[0])] = error
        return self.maker.settle_sample(draft.loaded, draft.image, draft.verdict.result(), check=self._check)

    def _load(self, group: Group) -> list[LoadedRequest]:
        return [self.maker.load_request(request) for request in self._batch_of[id(group[0])]]

    def _draw(self, group: Group, *, ahead: int) -> dict[int, _Draft]:
        following = self.upcoming(ahead + 1)[ahead:]
        early = [own for own in following if all(request.prefetch for request in self._batch_of[id(own[0])])]
        batch, wanted = self._loader.take(group, following=early), set(map(id, group))
        return {
            id(loaded.request): _Draft(loaded, image, self._checker.submit(self.maker.check_image, loaded, image))
            for loaded, image in zip(batch, self.maker.draw_batch(batch), strict=True)
            if id(loaded.request) in wanted
        }

    def _check(self, loaded: LoadedRequest, image: Volume) -> Verdict:
        return self._checker.submit(self.maker.check_image, loaded, image).result()

    def close(self) -> None:
        self._drawn = {}
        self._loader.close()
        self._checker.close()
