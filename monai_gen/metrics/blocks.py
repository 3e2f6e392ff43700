"""An index of small blocks of the training scans, which says where a new scan may have been copied from."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from monai_gen.metrics.registration import registered, relief, values_at, with_slopes

# By the number of dimensions: a block's radius in voxels, and the most blocks of a volume or a slice.
_RADIUS, _BLOCKS = {2: 10, 3: 6}, {2: 24, 3: 80}
_COARSE, _TURN = (1.1, 2.2), math.radians(14)
# The numbers in a block's code, and the blocks in an average cell.
_WIDTH, _CELL = 40, 4096
# So many pairs of blocks are registered, and the best of them are spread over their scans.
_PAIRS, _SEEDS = 96, 10
# A pose is judged by its best blocks, since only a part may have been copied.
_AGREEING = 6
# Blocks are kept as bytes, in steps of 1/32. The lowest byte marks a point outside its scan.
_STEPS, _OUTSIDE = 32, -128


class Source(NamedTuple):
    """A training scan, with the pose that takes its voxels into a new scan. In 2D that is of one slice, by itself."""

    scan: int
    slice: int
    pose: Tensor


def _landmarks(volume: Tensor, dims: int) -> Tensor:
    """(N, 3): the middle of a relief and its strongest peaks and pits. A copy has them in the same places."""
    height = highest = volume.abs()
    for axis in range(dims):
        padded = F.pad(highest.movedim(axis, -1), (1, 1), value=math.inf)
        highest = padded[..., :-2].maximum(padded[..., 1:-1]).maximum(padded[..., 2:]).movedim(-1, axis)
    places = ((height == highest) & (height > 0.3)).nonzero()
    last = torch.tensor(volume.shape) - 1
    depth = places.minimum(last - places)[:, :dims].clamp(max=_RADIUS[dims] - 2).add(2.0).prod(1)
    # Blocks that reach over the edge of the scan come later.
    places = places[(height[tuple(places.T)] * depth).argsort(descending=True, stable=True)[: _BLOCKS[dims] - 1]]
    steps = torch.eye(3, dtype=torch.int64)[:dims]
    before, at, after = (height[(places[:, None] + n * steps).unbind(-1)] for n in (-1, 0, 1))
    between = (after - before) / (4 * at - 2 * after - 2 * before).clamp(1e-6)  # The top of a parabola.
    return torch.cat([last[None] / 2, places + F.pad(between, (0, 3 - dims))])


@cache
def _ball(dims: int) -> Tensor:
    """A block's points, at every second voxel."""
    points = torch.cartesian_prod(*[torch.arange(-_RADIUS[dims], _RADIUS[dims] + 1.0, 2)] * dims)
    return F.pad(points[points.norm(dim=1) <= _RADIUS[dims]], (0, 3 - dims))


@cache
def _turns(dims: int) -> Tensor:
    """No rotation, and one each way about each axis. A block is small enough to be known at the angles between."""
    axes = torch.eye(3)[0 if dims == 3 else 2 :]
    vectors = _TURN * torch.cat([torch.zeros(1, 3), axes, -axes])
    return torch.from_numpy(Rotation.from_rotvec(vectors.numpy()).as_matrix()).float()


class BlockIndex:
    """Blocks around the landmarks of each training scan, or in 2D of each slice.

    Like blocks are kept together in cells, and a new block is compared with one cell. So the time of a search hardly
    grows with the number of scans.
    """

    def __init__(self, thumbnails: Iterable[Tensor], dims: int) -> None:
        self.dims, ball = dims, _ball(dims)
        owners, places, blocks = [], [], []
        for number, thumbnail in enumerate(thumbnails):
            volume = relief(thumbnail, _COARSE, dims)
            for z, part in enumerate([volume] if dims == 3 else volume.split(1, 2)):
                owners.append((number, z))
                places.append(_landmarks(part, dims))
                values, inside = values_at(part[None], places[-1][:, None] + ball)
                blocks.append((values[0] * _STEPS).round().clamp(-127, 127).where(inside, _OUTSIDE).to(torch.int8))
        counts = torch.tensor([len(own) for own in places])
        self._places, self._blocks = torch.cat(places), torch.cat(blocks)
        # For each block: its scan, its slice, and the range of the blocks that share both.
        table = torch.column_stack([torch.tensor(owners), counts.cumsum(0) - counts, counts])
        self._scans, self._slices, self._firsts, self._counts = table.int().repeat_interleave(counts, 0).T
        self._mirrors = torch.tensor(list(itertools.product(*[(1.0, -1.0)] * dims, *[(1.0,)] * (3 - dims))))
        self._bases = self._mirrored_bases()
        self._fill_cells()

    def _values(self, rows: Tensor | slice) -> Tensor:
        return (self._blocks[rows] / _STEPS).masked_fill(self._blocks[rows] == _OUTSIDE, math.nan)

    def _mirrored_bases(self) -> Tensor:
        """(mirrors, points, width): principal components, partly whitened so that a plain edge counts for less."""
        ball = _ball(self.dims)
        orders = torch.cdist(ball * self._mirrors[:, None], ball[None]).argmin(2)
        taper = torch.exp(-ball.square().sum(1) / _RADIUS[self.dims] ** 2)
        some = self._values(slice(None, None, len(self._blocks) // 2048 + 1)).nan_to_num() * taper
        some = some[:, orders].flatten(0, 1)
        variances, components = torch.linalg.eigh(some.T @ some / len(some))
        return (taper[:, None] * components[:, -_WIDTH:] / (variances[-_WIDTH:] + 0.01) ** 0.25)[orders]

    def _fill_cells(self) -> None:
        rows = torch.arange(len(self._blocks)).split(_CELL)
        codes = torch.cat([F.normalize(self._values(own).nan_to_num() @ self._bases[0]) for own in rows])
        self._centres = codes[::_CELL]
        for _ in range(4):  # Lloyd's k-means
            self._centres = F.normalize(torch.zeros_like(self._centres).index_add(0, self._cells_of(codes), codes))
        cells = self._cells_of(codes)
        used, counts = cells.unique(return_counts=True)
        self._centres = self._centres[used]
        self._cells = [(own, codes[own]) for own in cells.argsort(stable=True).split(counts.tolist())]

    def _cells_of(self, codes: Tensor) -> Tensor:
        return torch.cat([(own @ self._centres.T).argmax(1) for own in codes.split(_CELL)])

    def _nearest(self, codes: Tensor, without: Sequence[int]) -> tuple[Tensor, Tensor]:
        """For each code, its cosine with the nearest block's, and that block's number."""
        cells = self._cells_of(codes)
        cosines, blocks = torch.empty(len(codes)), torch.empty(len(codes), dtype=torch.int64)
        for cell in cells.unique().tolist():
            members, theirs = self._cells[cell]
            barred = torch.isin(self._scans[members], torch.tensor(without, dtype=torch.int32)).nonzero()[:, 0]
            for rows in (cells == cell).nonzero()[:, 0].split(256):
                alike = (codes[rows] @ theirs.T).index_fill_(1, barred, -2)
                best = torch.from_numpy(alike.numpy().argmax(1))  # NumPy's is several times as fast.
                cosines[rows], blocks[rows] = alike[torch.arange(len(rows)), best], members[best]
        return cosines, blocks

    def sources(self, thumbnail: Tensor, slices: Iterable[int], without: Sequence[int]) -> list[Source]:
        """A few training scans that a scan may be from, the likeliest first.

        Args:
            slices: in 2D, those to look in.
            without: the numbers of training scans to pass over.
        """
        ball, turns, volume = _ball(self.dims), _turns(self.dims), relief(thumbnail, _COARSE, self.dims)
        if self.dims == 3:
            places = _landmarks(volume, 3)
        else:
            places = torch.cat([_landmarks(volume[..., z, None], 2) + torch.tensor([0, 0, z]) for z in slices])
        values, inside = values_at(volume[None], places[:, None, None] + ball @ turns.mT)
        codes = F.normalize(torch.einsum("ptn,mnw->pmtw", values[0] * inside, self._bases), dim=3)
        cosines, blocks = (own.view(codes.shape[:3]) for own in self._nearest(codes.flatten(0, 2), without))
        cosines, turn = cosines.max(2)
        # A block that finds as good a match however it is mirrored is only a common one.
        distinct = (cosines - 0.7 * cosines.median(1, True).values.clamp(0)).flatten()
        place, mirror = torch.unravel_index(distinct.topk(min(_PAIRS, int((cosines > -2).sum()))).indices, turn.shape)
        blocks, turn = blocks[place, mirror, turn[place, mirror]], turn[place, mirror]
        poses = torch.cat([turns[turn] * self._mirrors[mirror, None], places[place, :, None]], 2)
        field = with_slopes(volume, self.dims)
        poses, evidence = registered(field, ball.expand(len(poses), 1, -1, -1), self._values(blocks)[:, None], poses, 3)
        seeds, seen = [], Counter[tuple[int, int]]()
        for pair in evidence[:, 0].argsort(descending=True, stable=True).tolist():
            seen[key := (int(self._firsts[blocks[pair]]), int(mirror[pair]))] += 1
            seeds += [pair] * (seen[key] <= 2)  # One scan must not crowd out all others.
        return self._spread(field, blocks[seeds[:_SEEDS]], poses[seeds[:_SEEDS]])

    def _spread(self, field: Tensor, seeds: Tensor, poses: Tensor) -> list[Source]:
        """Fit each seed block's pose to all the blocks of its scan or slice, and keep the better half."""
        ball, numbers = _ball(self.dims), torch.arange(max(int(self._counts[seeds].max()), _AGREEING))
        exists = numbers < self._counts[seeds, None]
        rows = self._firsts[seeds, None] + numbers * exists
        some = (ball.sum(1) % 4 == 0) & (ball.norm(dim=1) < _RADIUS[self.dims])
        wanted = self._values(rows)[..., some].where(exists[..., None], math.nan)
        points = (self._places[rows] - self._places[seeds, None])[:, :, None] + ball[some]
        for steps in (2, 4):
            poses, evidence = registered(field, points, wanted, poses, steps)
            best = evidence.topk(_AGREEING).values.sum(1).argsort(descending=True, stable=True)[: _SEEDS // 2]
            seeds, points, wanted, poses = seeds[best], points[best], wanted[best], poses[best]
        poses[..., 3] -= (poses[..., :3] @ self._places[seeds, :, None])[..., 0]
        return list(map(Source, self._scans[seeds].tolist(), self._slices[seeds].tolist(), poses))
