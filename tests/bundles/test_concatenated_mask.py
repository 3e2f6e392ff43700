"""What the small preset trains by default: a lean denoiser that reads the mask as input channels."""

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events

import monai_gen
from monai_gen import UserError
from monai_gen.data import write_phantoms
from monai_gen.diffusion.process import FlowProcess
from monai_gen.networks import Denoiser, Guided, LabelConditioner
from monai_gen.networks.adapters import widened
from monai_gen.networks.architecture import Architecture
from monai_gen.weights import ModelFolder
from tests.few_steps.test_bundle import distil, masks_of
from tests.support import QUICK, randomized, read_json, run_config

SMALL = {key: value for key, value in QUICK.items() if key != "mask_embedding_channels"}
SMALL |= {"preset": "small", "withhold_copies": False, "stages": "autoencoder,diffusion,generate"}
SMALL |= {"drop_labels": "body"}  # So that the recipe adds one.
SAMPLING = {"num_steps": 2, "precision": "fp32"}


def lean(in_channels):
    arguments = {"spatial_dims": 2, "in_channels": in_channels, "out_channels": 1, "channels": [4, 4]}
    return randomized(Architecture(name="LeanUNet", arguments=arguments).build())


@pytest.mark.parametrize("factor", [[2, 3], [4, 4, 2]])
def test_each_of_many_labels_gets_its_share_and_others_are_background(factor):
    labels, label = [*range(300, 180, -1)], torch.randint(170, 310, (2, 1, 8, 12, 4)[: 2 + len(factor)])
    pool = F.avg_pool2d if len(factor) == 2 else F.avg_pool3d
    expected = pool(torch.cat([label == value for value in labels], dim=1).float(), factor)
    for kind in (torch.int16, torch.float32):
        torch.testing.assert_close(LabelConditioner(labels, factor)({"label": label.to(kind)})["concat"], expected)


def test_guidance_removes_only_the_lesions_and_dropout_the_whole_mask():
    organ = F.pad(torch.ones(1, 1, 6, 6, dtype=torch.uint8), [1] * 4)
    label = organ + F.pad(torch.ones(1, 1, 2, 2, dtype=torch.uint8), [3] * 4)
    denoiser = Denoiser(lean(3), FlowProcess(), conditioners=[LabelConditioner([1, 2], 2, lesions=[2])])
    ((_, opposite),) = Guided(denoiser).prepare({"label": label}, {"mask": 2}).guides
    assert torch.equal(opposite["concat.mask"], denoiser.prepare({"label": organ})["concat.mask"])
    assert not denoiser.inputs({"label": label}, {"mask": [True]})["concat.mask"].any()


def test_channels_that_are_added_between_others_change_nothing():
    network, x, times = lean(4), torch.randn(1, 6, 4, 4), torch.tensor([300.0])
    torch.testing.assert_close(widened(network, 2, before_last=1)(x, times), network(x[:, [0, 1, 2, 5]], times))


class Weights:
    """Collects the values of the loss's weights."""

    def __init__(self):
        self.seen = set()

    def attach(self, trainer):
        def note():
            self.seen |= set(trainer.loss_weights(trainer.state.batch, trainer.state.output).unique().tolist())

        trainer.add_event_handler(Events.ITERATION_COMPLETED, note)


@pytest.fixture(scope="module", params=[3, pytest.param(2, marks=pytest.mark.slow)])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("concatenated") / "run"
    settings = {"spatial_dims": request.param, "backbone": "lean", "early_share": 0.5, "roi_labels": "lesion"}
    run_config("pipeline", output_dir=folder, **SMALL | settings)
    return folder


def test_it_samples_with_and_without_a_mask_and_with_each_guidance(trained):
    model, manifest = monai_gen.load(trained, **SAMPLING), ModelFolder.open(trained).manifest
    assert set(manifest.networks) == {"autoencoder", "unet", "early_unet"} and manifest.labels.body_is_optional
    masks = sorted(masks_of(trained).iterdir())
    mask = next(path for path in masks if set(manifest.with_role("mask").lesions) & {*nib.load(path).get_fdata().flat})
    changes = [{}, {"mask_guidance": 3}, {"early_guidance": 1}, {"lesion_scale": [1.8, 2]}]
    images = [model.generate(mask, **change).image for change in changes]
    assert not any(torch.equal(images[0], other) for other in images[1:])
    assert all(image.isfinite().all() for image in (*images, model.generate().image))
    assert model.dataset(masks_of(trained))[0]["label"].any()


def test_a_base_model_learns_a_new_label_from_where_it_was(trained, tmp_path):
    data, base = write_phantoms(tmp_path / "data", count=4, shape=(16, 16, 16)), ModelFolder.open(trained)
    for path in data.glob("labelsTr/*"):
        label = np.asarray((image := nib.load(path)).dataobj).copy()
        label[6:10, 6:10] = 77
        nib.save(nib.Nifti1Image(label, image.affine), path)
    names = read_json(data / "dataset.json")["labels"]
    names = {int(key): name for key, name in names.items()} | {77: "stent"}
    settings = {"data": data, "label_names": names, "stages": "diffusion", "roi_labels": [], "label_weight": 3}
    settings |= {"lora_rank": 1, "learning_rate": 1e-9, "diffusion_handlers": [weights := Weights()]}
    run_config("pipeline", output_dir=tmp_path / "tuned", base_model=trained, **SMALL | settings)
    assert weights.seen == {1, 3}

    adapter = tmp_path / "tuned/adapter.safetensors"
    run_config("merge_adapter", base_model=trained, adapter=adapter, model_dir=tmp_path / "merged")
    known, now = (own.manifest.with_role("mask") for own in (base, ModelFolder.open(tmp_path / "merged")))
    assert now.labels == [*known.labels, 77] and now.lesions == known.lesions
    mask = min(masks_of(trained).iterdir())
    before = monai_gen.load(trained, **SAMPLING).generate(mask, early_guidance=1).image
    after = monai_gen.load(tmp_path / "merged", **SAMPLING).generate(mask).image
    torch.testing.assert_close(after, before, atol=0.5, rtol=0)
    with pytest.raises(UserError, match="base_model reads masks as input channels"):
        run_config("pipeline", output_dir=tmp_path / "other", base_model=trained, mask_input="unused", **SMALL)


@pytest.mark.slow
def test_it_is_packaged_exchanged_and_distilled(trained, tmp_path):
    mask, is_flat = min(masks_of(trained).iterdir()), ModelFolder.open(trained).manifest.spatial_dims == 2
    run_config("package", model_dir=trained, bundle_dir=tmp_path / "bundle")
    for kind in ("npy", "c", "onnx"):
        run_config("exchange", model_dir=trained, weights_dir=tmp_path / kind, weight_format=kind, int8=kind == "c")
    assert read_json(tmp_path / "onnx/output_errors.json")["denoiser"] < 1e-4
    assert 0 < read_json(tmp_path / "c/output_errors.json")["unet"] < 0.05
    run_config("restore", weights_dir=tmp_path / "npy", model_dir=tmp_path / "restored")
    paths = trained, tmp_path / "bundle", tmp_path / "restored"
    own, *others = (monai_gen.load(path, **SAMPLING).generate(mask).image for path in paths)
    assert all(torch.equal(own, other) for other in others)
    if not is_flat:
        with pytest.raises(UserError, match="Train with --backbone unet"):
            run_config("maisi:export", model_dir=trained, weights_dir=tmp_path / "maisi")
        distil(trained, tmp_path / "student", stages="student")
        assert read_json(tmp_path / "student/records/student.json")["parameters"]["trainable"]
        assert monai_gen.load(tmp_path / "student").generate(mask).image.isfinite().all()
