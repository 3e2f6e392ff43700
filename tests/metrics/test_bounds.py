"""Memory that grows with neither a volume's size nor its labels, counted at small sizes."""

import pytest
import torch
from monai.inferers import sliding_window_inference
from monai.metrics import SSIMMetric
from torch.utils._python_dispatch import TorchDispatchMode

from monai_gen.metrics import fidelity
from monai_gen.metrics.spectrum import radial_spectrum
from monai_gen.segmentation import segmenter
from monai_gen.segmentation.segmenter import WindowedSegmenter
from monai_gen.utils import devices


class Allocations(TorchDispatchMode):
    """The values in the largest new tensor, and in all."""

    largest = total = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest, self.total = max(self.largest, result.numel()), self.total + result.numel()
        return result


def test_fidelity_takes_slabs_and_one_pass_whatever_the_labels(monkeypatch):
    image, valid = torch.rand(1, 1, 150, 10, 9), torch.ones(1, 1, 150, 10, 9)
    other, valid[:, :, 131:] = image + torch.linspace(0, 0.3, 150).view(-1, 1, 1) * torch.randn_like(image), 0
    few, many = (torch.randint(count, (150, 10, 9), dtype=torch.uint8) for count in (2, 119))
    whole = fidelity.fidelity_by_label(other[0], image[0], many)
    monkeypatch.setattr(fidelity, "_SLAB_VOXELS", 1000, raising=False)
    with Allocations() as with_few:
        fidelity.fidelity_by_label(other[0], image[0], few), fidelity.dice(few, few, range(2))
    with Allocations() as with_many:
        scores, _ = fidelity.fidelity_by_label(other[0], image[0], many), fidelity.dice(many, many, range(119))
    with Allocations() as plain:
        ssim, psnr = fidelity.ssim(other, image, valid), fidelity.psnr(other, image, valid)
    assert with_many.total < 1.1 * with_few.total and max(with_many.largest, plain.largest) < image.numel() / 5
    assert scores == pytest.approx(whole, rel=1e-5)
    squares = (other - image).square()[0, 0]
    assert scores["psnr_77"] == pytest.approx(-10 * float(squares[many == 77].mean().log10()), rel=1e-5)
    assert float(psnr) == pytest.approx(-10 * float(squares[:131].mean().log10()), rel=1e-5)
    stock = SSIMMetric(3, win_size=7)(other[:, :, :131], image[:, :, :131])
    assert float(ssim) == pytest.approx(float(stock), abs=1e-5)


def test_in_2d_ssim_and_the_spectrum_stay_within_slices():
    image = torch.rand(1, 1, 20, 18, 8)
    other = image + 0.2 * torch.randn_like(image)
    slices = [volume[0].movedim(-1, 0) for volume in (other, image)]
    stock = SSIMMetric(2, win_size=7)(*slices)[:, 0]
    assert float(fidelity.ssim(other, image, spatial_dims=2)) == pytest.approx(float(stock.mean()), abs=1e-5)
    assert torch.allclose(fidelity.ssim(*slices, torch.ones_like(slices[0])), stock, atol=1e-5)
    repeated = torch.randn(96, 96, 1).expand(96, 96, 8)
    assert radial_spectrum(repeated, spatial_dims=2)[3:].abs().max() < 1


class NearestLevel(torch.nn.Module):
    """Class N for an intensity of N."""

    def forward(self, image):
        return -(image - torch.arange(119.0).view(-1, *[1] * (image.ndim - 2))).abs()


@pytest.mark.parametrize(("window", "shrink"), [((8, 8, 8), False), ((32, 32, 32), True), ((16, 16), True)])
def test_the_segmenter_never_holds_labels_times_voxels(window, shrink, monkeypatch):
    monkeypatch.setattr(segmenter, "_MAX_SCORES", 119 * 1200, raising=False)
    label, labels = torch.randint(119, (30, 21, 13)), range(119) if shrink else None
    with Allocations() as made:
        found = WindowedSegmenter(NearestLevel(), labels=labels, window=window, shrink=shrink, device="cpu")(
            label.float()
        )
    assert torch.equal(found, label) and made.largest <= 119 * 1200


def test_with_few_labels_the_segmenter_blends_windows_as_monai_does():
    network, image = torch.nn.Conv3d(1, 3, 3, padding=1), torch.randn(14, 12, 9)
    stock = sliding_window_inference(image[None, None], 8, 1, network)[0].argmax(0)
    assert (WindowedSegmenter(network, window=(8, 8, 8), device="cpu")(image) == stock).float().mean() > 0.999


@pytest.mark.skipif(not devices.psutil.LINUX, reason="needs Linux")
@pytest.mark.parametrize(("name", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_free_memory_is_within_a_ulimit(name, field):
    process, kind = devices.psutil.Process(), getattr(devices.psutil, name)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), field) + 2**29, before[1]))
    try:
        assert devices.free_memory_gb() == 0.5
    finally:
        process.rlimit(kind, before)


def test_control_groups_of_both_versions_are_read(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/other\n4:memory:/slurm/job\n0::/box\n",
        "sys/fs/cgroup/memory/slurm/memory.limit_in_bytes": "600\n",
        "sys/fs/cgroup/box/memory.max": "max\n",
        "sys/fs/cgroup/memory.max": "700\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(devices._group_limits(tmp_path)) == [600, 700]
