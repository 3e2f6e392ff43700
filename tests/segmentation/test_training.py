import copy

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import BasicUNet
from monai.transforms import RandAffined, RandShiftIntensityd
from torch import nn

from monai_gen.data import Volume, check_data
from monai_gen.data.cases import Case, DataList
from monai_gen.data.io.formats import write_volume
from monai_gen.engines import OptimizerStep
from monai_gen.segmentation import SegmenterTrainer, SelfTrainingTrainer
from monai_gen.segmentation.mixture import MixedPatches, PairSource
from monai_gen.segmentation.patches import read_with_margin
from monai_gen.segmentation.self_training import weighted_dice_ce


def self_trainer(network, batches, *, ema_decay=0.9, rate=0.05, **options):
    step = OptimizerStep(torch.optim.Adam(network.parameters(), rate), ema_decay=ema_decay)
    options = {"precision": "fp32", "max_steps": len(batches), "decollate": False} | options
    return SelfTrainingTrainer(network=network, optimizer=step, train_data_loader=batches, device="cpu", **options)


def batch():
    image, other = torch.rand(2, 3, 1, 16, 16)
    return {"image": image, "label": (image > 0.5).float(), "unlabelled": other + 10, "unlabelled_plain": other}


def test_the_weighted_loss_is_monais_and_ignores_what_has_no_weight():
    scores, classes = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randint(3, (2, 1, 8, 8)).float()
    stock = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)(scores, classes)
    assert weighted_dice_ce(scores, classes, torch.ones_like(classes)).item() == pytest.approx(stock.item())
    weights = (torch.rand_like(classes) > 0.5).float()
    weighted_dice_ce(scores, classes, weights).backward()
    assert torch.equal(scores.grad.abs().sum(1, keepdim=True) > 0, weights > 0)


def test_any_monai_network_trains_with_any_monai_loss():
    network, seen = BasicUNet(2, 1, 2, features=(4, 4, 4, 4, 4, 4)), []

    def loss(scores, classes):
        seen.append(DiceCELoss(to_onehot_y=True, softmax=True)(scores, classes))
        return seen[-1]

    image = torch.rand(2, 1, 32, 32)
    SegmenterTrainer(
        network=network, optimizer=torch.optim.Adam(network.parameters(), 0.02), loss_function=loss, max_steps=12,
        train_data_loader=[{"image": image, "label": (image > 0.5).float()}], device="cpu", precision="fp32",
    ).run()  # fmt: skip
    assert len(seen) == 12 and seen[-1] < 0.9 * seen[0]


def test_the_guess_is_the_emas_and_leaves_out_unsure_voxels():
    network, image = nn.Conv2d(1, 2, 1), torch.linspace(0, 1, 101).view(1, 1, 1, -1)
    trainer = self_trainer(network, [batch()], threshold=0.8)
    for average, value in zip(trainer.optimizer_step.average, ([0.0, 10.0], [0.0, -5.0]), strict=True):
        average.copy_(torch.tensor(value).view_as(average))
    classes, sure = trainer.guess(image)
    assert torch.equal(classes > 0, image > 0.5) and torch.equal(sure > 0, (10 * image - 5).abs() > np.log(4))


def test_the_guess_neither_reads_nor_changes_running_statistics():
    network, image = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)), torch.rand(3, 1, 8, 8)
    expected = copy.deepcopy(network)(image).argmax(1, keepdim=True)
    network[1].running_mean[0] = 100
    assert torch.equal(self_trainer(network, [batch()]).guess(image)[0], expected.float())
    assert network[1].running_mean.tolist() == [100, 0] and 0 < expected.sum() < expected.numel()


def test_each_voxel_of_a_mixture_has_its_own_scans_label():
    network, given = nn.Conv2d(1, 2, 1), batch()
    trainer = self_trainer(network, [given])
    output, (guessed, sure) = trainer.forward(given), trainer.guess(given["unlabelled_plain"])
    pasted = output["image"] >= 10
    assert all(0.2 < own.float().mean() < 0.65 for own in pasted) and not torch.equal(pasted[0], pasted[1])
    for key, labelled, unlabelled in (("label", given["label"], guessed), ("weights", 1.0, sure)):
        expected = torch.cat([torch.where(pasted, unlabelled, labelled), torch.where(pasted, labelled, unlabelled)])
        assert torch.equal(output[f"mixed_{key}"], expected)
    trainer.start = 1
    assert torch.equal(trainer.forward(given)["image"], given["image"])


def test_under_autocast_the_training_pass_has_the_trained_weights():
    network, given = nn.Conv2d(1, 2, 1), batch()
    trainer, stock = self_trainer(network, [given], precision="bf16"), copy.deepcopy(network)
    for average in trainer.optimizer_step.average:
        average.add_(3)
    trainer.run()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(trainer.state.output["pred"], stock(trainer.state.output["image"]).float())
    assert trainer.state.samples_seen == 3 and not torch.equal(network.weight, stock.weight)


def data_of(folder, values, *, labelled):
    """Scans of one value each, with label 7 in a brighter cube."""
    cases, label = [], np.zeros((1, 12, 12, 12), np.uint8)
    label[:, 4:8, 4:8, 4:8] = 7
    for value in values:
        write_volume(image := folder / f"{value}.nii.gz", Volume(np.float32(value + 500.0 * (label > 0)), np.eye(4)))
        write_volume(mask := folder / f"{value}_label.nii.gz", Volume(label, np.eye(4)))
        cases.append(Case(str(value), (image,), mask if value in labelled else None, modality="ct"))
    return check_data(DataList(cases), val_fraction=0)


def test_pairs_take_their_share_and_leave_the_real_patches_as_they_are(tmp_path):
    real, synthetic = data_of(tmp_path, [-900, -800], labelled=[-900]), data_of(tmp_path, [-400], labelled=[-400])
    options = {
        "labels": [0, 7], "size": [8, 8, 8], "unlabelled": PairSource.unlabelled(tmp_path, real),
        "spatial": RandAffined(["image", "label"], mode="nearest", prob=1, rotate_range=0.5, padding_mode="border"),
        "intensity": RandShiftIntensityd("image", (0.01, 0.02), prob=1), "synthetic_share": 0.25,
    }  # fmt: skip
    plain = MixedPatches(PairSource.of(tmp_path, real), **options)
    mixed = MixedPatches(PairSource.of(tmp_path, real), synthetic=PairSource.of(tmp_path, synthetic), **options)
    items = [(plain[epoch, 0], mixed[epoch, 0]) for epoch in range(40)]
    assert 4 <= sum(own["case"] == "-400" for _, own in items) <= 17
    for without, own in items:
        assert torch.equal(without["image"], own["image"]) == (own["case"] == "-900")
        assert torch.equal(without["unlabelled"], own["unlabelled"])
        assert torch.equal(without["label"] == 1, without["image"] > 0.2)
        assert own["unlabelled_plain"].min() == pytest.approx(0.1) and own["unlabelled"].min() > 0.109


def test_outside_the_box_the_guess_is_background_and_counts():
    given, network = batch(), nn.Conv2d(1, 2, 1)
    given["label"][:], given["unlabelled_box"] = 0, (torch.rand(3, 1, 16, 16) > 0.5).float()
    trainer = self_trainer(network, [given])
    for average, value in zip(trainer.optimizer_step.average, ([0.0, 0.0], [0.0, 0.1]), strict=True):
        average.copy_(torch.tensor(value).view_as(average))
    output = trainer.forward(given)
    assert torch.equal(sum(output["mixed_label"].chunk(2)), given["unlabelled_box"])
    assert torch.equal(sum(output["mixed_weights"].chunk(2)), 2 - given["unlabelled_box"])


@pytest.mark.parametrize("dims", [2, 3])
def test_a_margin_is_the_scan_or_zero_and_a_guess_gives_a_box_around_it(dims, tmp_path):
    source = PairSource.of(tmp_path, data_of(tmp_path, [-900], labelled=[-900]))
    patches = [
        [
            read_with_margin(source.path(0), labels, [8] * dims, np.random.default_rng(seed), on_label=1, margin=0.5)
            for seed in range(12)
        ]
        for labels in ([0, 7], None)
    ]
    for own in patches[0]:
        assert own["image"].shape[1:] == (16,) * dims and torch.equal(own["label"] == 1, own["image"] > 0.2)
        assert own["label"].sum() == 4**dims and own["label"][0][(slice(4, 12),) * dims].any()
    assert any(own["image"].min() == 0 for own in patches[0])
    for own in patches[1]:
        assert own["label"][own["image"] > 0.2].all() and 4**dims < own["label"].sum() <= 8**dims
    assert any(own["image"].max() < 0.2 for own in patches[1]) == (dims == 2)


def test_in_2d_no_patch_of_a_pair_is_of_a_slice_without_labels(tmp_path):
    real, synthetic = data_of(tmp_path, [-900], labelled=[-900]), data_of(tmp_path, [-400], labelled=[-400])
    patches = MixedPatches(
        PairSource.of(tmp_path, real), synthetic=PairSource.of(tmp_path, synthetic), labels=[0, 7], size=[16, 16]
    )
    assert {own["case"] for own in (patches[epoch, 0] for epoch in range(80)) if not own["label"].any()} == {"-900"}
