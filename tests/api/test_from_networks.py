"""From stock networks and a plain loader to a model, with no config."""

import copy
import gc
import pickle
from types import SimpleNamespace
from unittest.mock import patch

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from monai.data import DataLoader, MetaTensor
from monai.networks.nets import AutoencoderKL, ControlNet, DiffusionModelUNet
from monai.networks.schedulers import DDPMScheduler, RFlowScheduler
from monai.transforms import Compose, LoadImage, LoadImaged, Resized, ScaleIntensityd

import monai_gen
from monai_gen import Model, UserError
from monai_gen.engines import (
    AutoencoderEvaluator,
    AutoencoderTrainer,
    ControlNetTrainer,
    DiffusionEvaluator,
    DiffusionTrainer,
    OptimizerStep,
    SampleEvaluator,
)
from monai_gen.inferers import Sampler
from monai_gen.networks import ClassConditioner, Codec, CovariateConditioner, Denoiser, LabelConditioner
from monai_gen.utils.seeding import torch_generator
from monai_gen.weights import ModelFolder
from tests.support import QUICK, relative_error, run_config, save_nifti, write_dataset

MRI = {"modality": "mri", "spacing": 2}


def cases_of(shape=(8, 8, 8), low=0.0, high=1.0, label=torch.Tensor.float, affine=None):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (4, 1, *shape), generator=generator)
    images = low + (high - low) * (labels + torch.rand(labels.shape, generator=generator)) / 3
    placed = (lambda x: x) if affine is None else lambda x: MetaTensor(x, affine=np.diag(affine))
    return [{"image": placed(x), "label": placed(label(y))} for x, y in zip(images, labels, strict=True)]


def new(kind, dims=3, width=2, **changes):
    levels = {
        "spatial_dims": dims,
        "num_res_blocks": 1,
        "norm_num_groups": 2,
        "channels": (4,),
        "attention_levels": (0,),
    }
    if kind is AutoencoderKL:
        own = {"channels": (2, 4), "attention_levels": (0, 0), "latent_channels": width}
        own |= {"with_encoder_nonlocal_attn": False, "with_decoder_nonlocal_attn": False}
    else:
        own = {"in_channels": width, "num_head_channels": 4}
        own |= {"conditioning_embedding_num_channels": (4, 4)} if kind is ControlNet else {"out_channels": width}
    return monai_gen.network(kind, **levels | own | changes)


def trainer_of(kind, network, cases, steps=2, **parts):
    optimizer = OptimizerStep(torch.optim.Adam(network.parameters(), 0.05), ema_decay=0.9)
    loader = DataLoader(cases, batch_size=2)
    parts = {"device": "cpu", "precision": "fp32"} | parts
    return kind(optimizer=optimizer, train_data_loader=loader, max_steps=steps, **parts)


def train_all(cases, dims=3, device="cpu", **control):
    autoencoder, unet = new(AutoencoderKL, dims), new(DiffusionModelUNet, dims)
    common = {"cases": cases, "device": device}
    trainer_of(AutoencoderTrainer, autoencoder, autoencoder=autoencoder, **common).run()
    codec, controlnet = Codec(autoencoder), new(ControlNet, dims, **control)
    trainer_of(DiffusionTrainer, unet, denoiser=Denoiser(unet, RFlowScheduler()), codec=codec, **common).run()
    denoiser = Denoiser(unet, RFlowScheduler(), controlnet=controlnet)
    trainer = trainer_of(ControlNetTrainer, controlnet, steps=4, denoiser=denoiser, codec=Codec(autoencoder), **common)
    trainer.run()
    return SimpleNamespace(**locals())


def model_of(denoiser, **arguments):
    return Model.from_networks(denoiser, device="cpu", precision="fp32", num_steps=2, **arguments)


def by_hand(trained, control):
    """The sample for a mask, in the loader's range, from the stock networks' own calls."""

    def predict(x, timesteps, _):
        down, middle = trained.controlnet(x, timesteps, control[None].float())
        return trained.unet(x, timesteps, down_block_additional_residuals=down, mid_block_additional_residual=middle)

    predict.process, codec, size = trained.denoiser.process, trained.codec, [n // 2 for n in control.shape[1:]]
    generator = torch_generator(0, "mask", 0, 0)
    noise = torch.randn(1, 2, *size, generator=generator)
    if len(size) == 2:
        noise = 0.9**0.5 * noise + 0.1**0.5 * torch.randn(1, 2, *size, generator=generator)
    shift, scale = (x.view(-1, *[1] * len(size)) for x in (codec.shift, codec.scale))
    return trained.autoencoder.decode(Sampler(num_steps=2)(noise, predict) / scale + shift)[0].detach()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    found = train_all(cases_of())
    found.model, found.mask = model_of(found.denoiser, codec=found.codec, **MRI), found.cases[0]["label"]
    return found


def test_a_model_samples_as_its_networks_do_before_and_after_saving(trained, tmp_path):
    image = trained.model.generate(trained.mask).image
    assert relative_error(image, 1000 * by_hand(trained, trained.mask).clamp(min=0)) < 1e-3
    assert relative_error(image, 1000 * by_hand(trained, 0 * trained.mask).clamp(min=0)) > 1e-2
    assert np.allclose(image.pixdim, 2)
    loaded = monai_gen.load(trained.model.save(tmp_path / "model"), num_steps=2, device="cpu", precision="fp32")
    assert torch.equal(loaded.generate(trained.mask.numpy()[0].astype(int)).image, image)
    assert loaded.folder.manifest.labels.seen == [0, 1, 2] and loaded.folder.manifest.num_training_scans == 4


def test_the_model_has_the_averaged_weights_and_a_checkpoint_the_last_ones(trained):
    stored, state = trained.model.folder.network("controlnet"), trained.trainer.state_dict()
    assert all(map(torch.equal, stored.parameters(), trained.trainer.optimizer_step.average))
    assert not torch.equal(stored.conv_in.conv.weight, state["network"]["controlnet.conv_in.conv.weight"])


def test_a_mask_with_another_spacing_is_resampled(trained, tmp_path):
    fine = F.interpolate(trained.mask[None], scale_factor=2)[0, 0].numpy()
    sample = trained.model.generate(save_nifti(tmp_path / "mask.nii.gz", fine))
    assert sample.image.shape == (1, 16, 16, 16) and np.allclose(sample.image.pixdim, 1)
    own = trained.model.generate(trained.mask).image
    assert np.corrcoef(F.avg_pool3d(sample.image, 2).ravel(), own.ravel())[0, 1] > 0.9


def test_saving_loses_no_file_and_no_earlier_model(trained, tmp_path):
    folder, other = tmp_path / "model", monai_gen.load(trained.model.save(tmp_path / "other"))
    other.folder.save({"unet": new(DiffusionModelUNet)})
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    for model in (trained.model, trained.model, other):
        model.save(folder)
    (earlier,) = (tmp_path / "model_superseded").iterdir()
    assert ModelFolder(earlier).manifest == trained.model.folder.manifest and ModelFolder(earlier).tensors("unet")
    assert ModelFolder(folder).manifest == other.folder.manifest and len(list(folder.glob("unet-*"))) == 1
    edited = (folder / "manifest.json").read_text() + " "
    (folder / "manifest.json").write_text(edited)
    for place, message in (
        (folder, "in the way"),
        (folder / "notes.txt", "is a file"),
        (tmp_path, "a run or a bundle"),
    ):
        with pytest.raises(UserError, match=message):
            trained.model.save(place)
    assert (folder / "manifest.json").read_text() == edited and (folder / "notes.txt").read_text() == "mine"


def test_a_model_keeps_its_files_for_as_long_as_it_or_a_copy_lives(trained):
    model = model_of(trained.denoiser, codec=Codec(trained.autoencoder), **MRI)
    twin, path = copy.deepcopy(model), pickle.loads(pickle.dumps(model)).folder.path
    del model
    gc.collect()
    assert twin.folder.manifest == trained.model.folder.manifest
    del twin
    gc.collect()
    assert not path.parent.exists()


def test_what_is_missing_is_refused_by_name(trained):
    def retrained():
        autoencoder = copy.deepcopy(trained.autoencoder)
        autoencoder.quant_conv_mu.conv.weight.data += 1
        return Codec(autoencoder)

    def with_weights(network, source):
        network.load_state_dict(source.state_dict(), strict=False)
        return network

    stock = DiffusionModelUNet(**trained.unet.architecture.arguments)
    elsewhere = Denoiser(with_weights(new(DiffusionModelUNet), trained.unet), RFlowScheduler())
    copied = Denoiser(trained.unet, RFlowScheduler(), controlnet=with_weights(new(ControlNet), trained.unet))
    for denoiser, changes, message in (
        (trained.unet, {}, "takes Denoiser"),
        (Denoiser(stock, RFlowScheduler()), {}, r"monai_gen.network\(DiffusionModelUNet"),
        (Denoiser(new(DiffusionModelUNet), RFlowScheduler()), {}, "DiffusionModelUNet is untrained"),
        (Denoiser(trained.unet, DDPMScheduler()), {}, "scheduler differs"),
        (copied, {}, "ControlNet is untrained"),
        (None, {"codec": Codec(new(AutoencoderKL))}, "AutoencoderKL is untrained"),
        (None, {"codec": None}, "Give that codec"),
        (None, {"codec": retrained()}, "trained since"),
        (None, {"codec": Codec(trained.autoencoder, scale=1)}, "shift and scale are"),
        (elsewhere, {"codec": Codec(trained.autoencoder)}, "(?s)no latent statistics.*data=loader"),
        (None, {"data": [{"image": torch.rand(1, 1, 8, 8, 8)}]}, "has no labels"),
        (None, {"modality": None}, "modality is missing"),
        (None, {"spacing": None}, "spacing is missing"),
        (None, {"spacing": (1, 1)}, "Give 3 numbers"),
        (None, {"modality": "ct"}, "intensity_range is missing"),
        (None, {"intensity_range": (1, 0)}, "lower end first"),
    ):
        with pytest.raises(UserError, match=message):
            model_of(denoiser or trained.denoiser, **{"codec": trained.codec} | MRI | changes)
    model = model_of(elsewhere, codec=trained.codec, data=DataLoader(trained.cases), **MRI)
    assert torch.equal(model.generate().image, trained.model.generate().image)


@pytest.mark.parametrize(
    ("cases", "control", "message"),
    [
        (cases_of(label=lambda x: x / 2), {}, "labels such as 0.5"),
        (cases_of(label=lambda x: x * 2), {"conditioning_embedding_in_channels": 2}, "reads 0-3"),
        (cases_of(label=lambda x: torch.cat([x > 0, x > 1])), {"conditioning_embedding_in_channels": 2}, "overlap"),
        (cases_of(affine=(-1, -1, 1, 1)), {}, "LPS order.*Orientationd"),
        (cases_of((8, 8)), {}, "EnsureChannelFirstd"),
        ([{"image": torch.rand(1, 8, 8, 8)}], {}, "has no 'label'"),
        (cases_of(), {"conditioning_embedding_num_channels": (4, 4, 4)}, "Give it 2 conditioning_embedding"),
    ],
)
def test_a_loader_that_no_model_could_follow_is_refused_before_training(trained, cases, control, message):
    controlnet = new(ControlNet, **control)
    denoiser = Denoiser(trained.unet, RFlowScheduler(), controlnet=controlnet)
    with pytest.raises(UserError, match=message):
        trainer_of(ControlNetTrainer, controlnet, cases, denoiser=denoiser, codec=trained.codec)


def test_a_controlnet_needs_the_codec_and_the_scheduler_of_its_unet(trained):
    for scheduler, codec, message in ((DDPMScheduler, trained.codec, "differs"), (RFlowScheduler, None, "that codec")):
        denoiser = Denoiser(trained.unet, scheduler(), controlnet=new(ControlNet))
        with pytest.raises(UserError, match=message):
            trainer_of(ControlNetTrainer, denoiser.controlnet, trained.cases, denoiser=denoiser, codec=codec)


def test_a_trainer_standardises_latents_pads_images_and_resumes_with_its_statistics(trained):
    def started(cases):
        unet = new(DiffusionModelUNet, channels=(4, 4), attention_levels=(0, 0))
        return trainer_of(
            DiffusionTrainer, unet, cases, denoiser=Denoiser(unet, RFlowScheduler()), codec=Codec(network)
        )

    network = trained.autoencoder
    trainer = started(cases_of((9, 8, 6), label=lambda x: x[0].bool()))
    trainer.run()
    output = trainer.state.output
    assert output["image"].shape == output["label"].shape == (2, 1, 12, 8, 8) and output["clean"].shape[2:] == (6, 4, 4)
    assert output["clean"].mean((0, 2, 3, 4)).abs().max() < 0.2 and abs(output["clean"].std() - 1) < 0.15
    inside = (output["pred"] - output["target"])[:, :, :5, :, :3]
    assert torch.isclose(output["loss"], inside.square().mean())
    resumed = started(cases_of(high=0.1))
    assert not torch.equal(resumed.codec.shift, trainer.codec.shift)
    resumed.load_state_dict(trainer.state_dict())
    assert torch.equal(resumed.codec.shift, trainer.codec.shift)


def test_evaluators_take_the_same_images(trained):
    loader = DataLoader(cases_of((7, 8, 8))[:1])
    parts = {"denoiser": trained.denoiser, "codec": Codec(trained.autoencoder), "val_data_loader": loader}
    evaluators = [
        AutoencoderEvaluator(network=trained.autoencoder, val_data_loader=loader, device="cpu"),
        SampleEvaluator(inferer=Sampler(num_steps=1), device="cpu", **parts),
        DiffusionEvaluator(levels=[0.5], device="cpu", **parts),
    ]
    for evaluator in evaluators:
        evaluator.run()
    first, second, third = (evaluator.state.output for evaluator in evaluators)
    assert torch.allclose(first["pred"], second["image"], atol=0.02) and third["pred"].shape == (1, 2, 4, 4, 4)


def test_2d_ct_from_minus_one_to_one_with_one_hot_metatensors():
    def one_hot(label):
        return F.one_hot(label[0], 3).movedim(-1, 0)

    cases = cases_of((8, 12), -1, 1, one_hot, (0.5, 0.7, 1, 1))
    trained = train_all(cases, 2, conditioning_embedding_in_channels=3)
    arguments = {"codec": trained.codec, "modality": "ct", "intensity_range": (-500, 1500)}
    for changes, message in (({}, "scaled_range is missing"), ({"spacing": 1}, r"have about \[0.5, 0.7\]")):
        with pytest.raises(UserError, match=message):
            model_of(trained.denoiser, **arguments | changes)
    model, mask = model_of(trained.denoiser, scaled_range=(-1, 1), **arguments), cases[0]["label"]
    expected = 500 + 1000 * by_hand(trained, mask.as_tensor()).clamp(-1, 1)
    for given in (mask, mask.as_tensor().argmax(0), mask.argmax(0)[None, None]):
        assert relative_error(model.generate(given).image[..., 0], expected) < 1e-3


def test_voxels_in_hu_need_no_codec_and_no_range():
    cases, unet = cases_of((4, 4, 4), -900, 300), new(DiffusionModelUNet, width=1)
    trainer = trainer_of(
        DiffusionTrainer, unet, cases, denoiser=Denoiser(unet, DDPMScheduler(prediction_type="sample"))
    )
    trainer.run()
    image = model_of(trainer.denoiser, modality="ct", spacing=1).generate().image
    assert abs(trainer.state.output["clean"].std() - 1) < 0.2 and -900 <= image.min() < -300 < image.max() <= 300


@pytest.mark.slow
@pytest.mark.parametrize(("low", "bits"), [(0, 1), (-1, 8)])
def test_the_bundles_generate_from_it_package_it_and_train_on_from_it(tmp_path, low, bits):
    trained = train_all(cases_of(low=low), conditioning_embedding_in_channels=bits)
    model, mask = model_of(trained.denoiser, codec=trained.codec, **MRI), tmp_path / "mask.nii.gz"
    folder, same = model.save(tmp_path / "saved"), {"num_steps": 2, "precision": "fp32", "device": "cpu"}
    image = model.generate(save_nifti(mask, trained.cases[0]["label"][0].numpy(), np.diag([2, 2, 2, 1]))).image
    run_config("generate", model_dir=folder, masks=mask, output_dir=tmp_path / "samples", **same)
    assert np.array_equal(nib.load(tmp_path / "samples/imagesTr/mask_000.nii.gz").get_fdata(), image[0])
    run_config("package", model_dir=folder, bundle_dir=tmp_path / "bundle")
    assert torch.equal(monai_gen.load(tmp_path / "bundle", **same).generate(mask).image, image)

    settings = {key: QUICK[key] for key in ("max_steps", "warmup_steps", "num_previews")} | same
    data = write_dataset(tmp_path / "data", shapes=[(24, 24, 24)] * 4)
    run_config("pipeline", data=data, base_model=folder, output_dir=tmp_path / "run", **settings)
    before, after = model.folder.manifest, ModelFolder.open(tmp_path / "run").manifest
    for part in ("unet", "controlnet"):
        assert after.networks[part].architecture == before.networks[part].architecture
        assert after.networks[part].sha256 != before.networks[part].sha256
    assert after.latent == before.latent and list(tmp_path.glob("run/samples/imagesTr/*"))


def conditional(cases, conditioners=None, dims=3, **arguments):
    """A denoiser that was trained on these voxels."""
    unet = new(DiffusionModelUNet, dims, 1, **arguments)
    denoiser = Denoiser(unet, RFlowScheduler(), conditioners=conditioners)
    trainer_of(DiffusionTrainer, unet, cases, steps=4, denoiser=denoiser).run()
    return denoiser


def with_entry(key, values):
    return [{"image": case["image"], key: value} for case, value in zip(cases_of((4, 4, 4)), values, strict=True)]


@pytest.mark.parametrize(
    ("key", "values", "arguments", "message"),
    [
        ("context", torch.rand(4, 1, 2), {"with_conditioning": True, "cross_attention_dim": 2}, "CovariateConditioner"),
        ("modality", [0, 1, 4, 5], {"num_class_embeds": 6}, "modality was 4, 5.*ClassConditioner"),
        ("class_labels", [0, 1, 0, 1], {"num_class_embeds": 2}, "ClassConditioner"),
    ],
)
def test_a_condition_that_generation_could_not_give_is_refused_before_training(key, values, arguments, message):
    with pytest.raises(UserError, match=message):
        conditional(with_entry(key, values), **arguments)


def test_classes_that_pass_for_modalities_are_not_dropped_in_silence():
    denoiser = conditional(with_entry("modality", [1, 2, 3, 1]), num_class_embeds=4)
    with pytest.raises(UserError, match="modality was 1, 2, 3.*ClassConditioner"):
        model_of(denoiser, modality="ct", spacing=1, intensity_range=(0, 100))


def test_a_class_conditional_model_draws_the_class_that_is_asked_for(tmp_path):
    names, cases = ["Healthy", "tumour"], with_entry("label", [0, 1, 1, 0])
    denoiser = conditional(cases, [ClassConditioner("label", names)], num_class_embeds=2)
    model_of(denoiser, **MRI).save(tmp_path / "model")
    model = monai_gen.load(tmp_path / "model", num_steps=2, device="cpu", precision="fp32")
    for place, item in enumerate(model.dataset(covariate_values={"label": names})):

        def predict(x, timesteps, _, place=place):
            return denoiser.unet(x, timesteps, class_labels=torch.tensor([place]))

        predict.process = denoiser.process
        noise = torch.randn(1, 1, 4, 4, 4, generator=torch_generator(0, "sample", place, 0))
        expected = 1000 * Sampler(num_steps=2)(noise, predict)[0].detach().clamp(min=0)
        assert item["label"] == place and relative_error(item["image"], expected) < 1e-3
    options = {"edit": "counterfactual", "scan_values": {"label": "healthy"}, "covariate_values": {"label": names}}
    assert [bool(item["difference"].any()) for item in model.dataset([cases[0]["image"]], **options)] == [False, True]
    for settings, message in (
        ({}, "needs a class"),
        ({"covariate_values": {"label": "tumour"}, "covariate_guidance": 2}, "null_class"),
    ):
        with pytest.raises(UserError, match=message):
            model.generate(**settings)
    run_config("package", model_dir=tmp_path / "model", bundle_dir=tmp_path / "bundle")
    assert monai_gen.load(tmp_path / "bundle").categories == {"label": names}
    with pytest.raises(UserError, match="'label' is 2"):
        conditional(with_entry("label", [0, 1, 1, 2]), [ClassConditioner("label", names)], num_class_embeds=2)


def test_a_controlnet_on_a_class_conditional_unet_reads_the_label():
    cases, readers = [case | {"site": 1} for case in cases_of((4, 4, 4))], [ClassConditioner("site", ["a", "b"])]
    unet = conditional(cases, readers, num_class_embeds=2).unet
    controlnet = new(ControlNet, 3, 1, num_class_embeds=2, conditioning_embedding_num_channels=(4,))
    denoiser = Denoiser(unet, RFlowScheduler(), conditioners=readers, controlnet=controlnet)
    trainer_of(ControlNetTrainer, controlnet, cases, steps=4, denoiser=denoiser).run()
    model = model_of(denoiser, **MRI)
    calls = ((0, "a"), (1, "a"), (0, "b"))
    first, *others = (model.generate(cases[n]["label"], covariate_values={"site": site}).image for n, site in calls)
    assert not any(torch.equal(first, other) for other in others)


def test_a_plain_batch_gives_covariates_and_the_null_class_by_column():
    batch = {"age": torch.tensor([0.0, 60, torch.nan]), "sex": ["F", "m", ""]}
    tokens = CovariateConditioner("age", mean=50, deviation=10)(batch)["tokens"][:, 0]
    assert tokens[:, :2].tolist() == [[1, -50], [1, 10], [0, 0]]
    classes = ClassConditioner("sex", ["f", "m"], null_class=2)
    assert classes(batch)["class_labels"].tolist() == [0, 1, 2]
    assert classes.null(classes(batch))["class_labels"].tolist() == [2] * 3


def test_networks_that_were_trained_elsewhere_in_another_orientation_are_refused(trained):
    with pytest.raises(UserError, match="LPS order"):
        model_of(trained.denoiser, codec=trained.codec, data=DataLoader(cases_of(affine=(-2, -2, 2, 1))), **MRI)


@pytest.mark.parametrize(
    ("steps", "spacing"), [([], 0.5), ([Resized(["image", "label"], (4, 6), "all", "nearest")], None)]
)
def test_a_picture_is_read_as_the_loader_read_it(tmp_path, steps, spacing):
    label = np.zeros((12, 8), np.uint8)
    label[:4, :2] = 1
    files = {"image": tmp_path / "image.png", "label": tmp_path / "mask.png"}
    for file, pixels in zip(files.values(), (20 + 200 * label, label), strict=True):
        PIL.Image.fromarray(pixels).save(file)
    case = Compose([LoadImaged(list(files), ensure_channel_first=True), ScaleIntensityd("image"), *steps])(files)
    readers = [LabelConditioner([1], 1), ClassConditioner("site", ["a", "b"])]
    denoiser = conditional([case | {"site": 0}] * 2, readers, 2, in_channels=2, num_class_embeds=2)
    model = model_of(denoiser, modality="mri", spacing=spacing, covariate_values={"site": "b"})
    seen, forward = [], LabelConditioner.forward
    with patch.object(LabelConditioner, "forward", lambda self, batch: seen.append(batch) or forward(self, batch)):
        images = [model.generate(mask).image for mask in (files["label"], LoadImage()(files["label"]))]
    assert all(torch.equal(batch["label"][0], case["label"].as_tensor().byte()) for batch in seen) and len(seen) == 2
    assert torch.equal(*images)
    (library := tmp_path / "library").mkdir()
    PIL.Image.fromarray(label).save(library / "mask.png")
    drawn = model.generate(mask_library=library).label.squeeze()
    assert drawn.shape == case["label"].shape[1:] and drawn[0, 0] == 1 and not drawn[-1].any()
    options = {"edit": "counterfactual", "scan_values": {"site": "a"}}
    images = [model.generate(scan, **options).image for scan in (files["image"], LoadImage()(files["image"]))]
    assert torch.equal(*images)
