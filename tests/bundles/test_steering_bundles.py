"""Inpainting, translation, concatenation, LoRA, text, covariates and mask models, after a few steps of training."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_gen.data import Volume, read_data_list, read_image, read_label, write_phantoms
from monai_gen.data.training.pairs import Degradation, aligned
from monai_gen.errors import UserError
from monai_gen.networks import Denoiser
from monai_gen.networks.adapters import add_lora, merged, widened
from monai_gen.networks.conditioners.fields import TextEncoder
from monai_gen.networks.conditioners.masks import LabelConditioner
from monai_gen.networks.conditioners.volumes import ScanConditioner
from monai_gen.weights import ModelFolder, load_adapter
from tests.support import QUICK, read_json, relative_error, results, run_config, save_nifti

SHORT = QUICK | {"phantom_size": (24, 24, 16), "roi_labels": "lesion"}


@pytest.fixture(scope="module")
def inpainting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inpainting")
    run_config("inpainting:pipeline", output_dir=folder, **SHORT)
    return folder


@pytest.fixture
def scan(inpainting, tmp_path):
    """A phantom with a lesion, stored as LPS with swapped axes and values beyond the CT window."""
    case = next(c for c in read_data_list(next(inpainting.glob("phantoms/*"))).cases if 6 in read_label(c.label).array)
    paths = {}
    for key, path in (("scans", case.images[0]), ("label", case.label)):
        image = nib.load(path).as_reoriented(np.array([[1, -1], [0, -1], [2, 1]]))
        array = np.asarray(image.dataobj).copy()
        if key == "scans":
            array[0, 0] = 3000
        paths[key] = save_nifti(tmp_path / key / "scan.nii", array, image.affine)
    return paths


def edited(model, folder, margins=None, **settings):
    settings |= {f"requests::edit_options::{name}": voxels for name, voxels in (margins or {}).items()}
    run_config("inpainting:generate", model_dir=model, output_dir=folder, num_steps=2, precision="fp32", **settings)
    return [nib.load(folder / f"{kind}sTr/scan_000.nii.gz") for kind in ("image", "label", "region")]


@pytest.mark.parametrize("edit", ["insert", "remove"])
def test_an_edit_changes_its_region_and_margin_and_nothing_else(edit, inpainting, scan, tmp_path):
    files = edited(inpainting, tmp_path / "out", {"context": 2, "blend": 1}, edit=edit, **scan)
    image, label, region = (file.get_fdata() for file in files)
    before, old = (nib.load(path).get_fdata() for path in scan.values())
    distance = ndimage.distance_transform_edt(region == 0)
    far = distance > (edit == "remove")  # An inserted lesion's region includes its margin.
    assert np.array_equal(image[far], before[far]) and far.mean() > 0.5
    assert (image != before)[~far].mean() > 0.9 and np.allclose(files[0].affine, nib.load(scan["scans"]).affine)
    assert (label != old).any() and region[label != old].all()
    assert (label[label != old] == 6).all() if edit == "insert" else not (label == 6).any()
    assert "patient data" in read_json(tmp_path / "out/dataset.json")["description"]


def test_what_is_hidden_cannot_reach_the_result(inpainting, scan, tmp_path):
    first, _, region = edited(inpainting, tmp_path / "a", edit="remove", **scan)
    for name, where in (("inside", region.get_fdata() > 0), ("outside", region.get_fdata() == 0)):
        original = nib.load(scan["scans"])
        path = save_nifti(tmp_path / name / "scan.nii", original.get_fdata() + 150 * where, original.affine)
        second = edited(inpainting, tmp_path / f"{name}_out", edit="remove", scans=path, label=scan["label"])[0]
        hidden = region.get_fdata() > 0
        assert np.array_equal(first.get_fdata()[hidden], second.get_fdata()[hidden]) == (name == "inside")


def test_an_extension_keeps_the_scan_where_it_was_in_the_world(inpainting, scan, tmp_path):
    image, label, _ = edited(
        inpainting, tmp_path / "out", {"blend": 0}, edit="extend", extend_voxels=(3, 0, 0, 2, 4, 0), **scan
    )
    assert image.shape == (26, 27, 20)
    for file, path in zip((image, label), scan.values(), strict=True):
        original = read_image(path)
        back = Volume(file.get_fdata()[None], file.affine).resampled(original.shape, original.affine)
        assert np.array_equal(back.array, original.array)


def test_a_given_lesion_mask_and_wrong_requests(inpainting, quick_run, scan, tmp_path):
    lesion = np.zeros((24, 24, 16), np.uint8)
    lesion[5:8, 10:13, 6:9] = 1
    mask = save_nifti(tmp_path / "lesion.nii", lesion, nib.load(scan["scans"]).affine)
    assert np.array_equal(
        edited(inpainting, tmp_path / "out", scans=scan["scans"], lesion_mask=mask)[1].get_fdata(), 6 * lesion
    )
    for model, settings, message in (
        (inpainting, {}, "needs --scans"),
        (quick_run, scan, "takes no scans"),
        (inpainting, {"scans": scan["scans"], "edit": "remove"}, "no label"),
        (inpainting, scan | {"edit_labels": "spine"}, r"can draw: 6 \(lesion\)"),
        (quick_run, {"text": "large"}, "not trained on text"),
    ):
        with pytest.raises(UserError, match=message):
            run_config("generate", model_dir=model, output_dir=tmp_path / "none", **settings)


@pytest.mark.parametrize("overlays", [(), ("translation:overlays/controlnet",)])
def test_translation_gives_a_mean_and_an_uncertainty(overlays, quick_run, tmp_path):
    stages = "controlnet,generate" if overlays else "diffusion,generate"
    run_config("translation:pipeline", *overlays, base_model=quick_run, stages=stages, output_dir=tmp_path, **SHORT)
    ((case, files),) = read_json(tmp_path / "samples/dataset.json")["summaries"].items()
    samples = [nib.load(path).get_fdata() for path in tmp_path.glob("samples/imagesTr/*")]
    mean, spread = (nib.load(tmp_path / "samples" / file).get_fdata() for file in files.values())
    assert len(samples) == 4 and np.allclose(mean, np.mean(samples, 0), atol=1e-3) and spread.max() > 0
    assert np.allclose(spread, np.std(samples, 0, ddof=1), atol=1e-3)
    source = next(tmp_path.glob(f"phantoms/*/source_imagesTr/{case}*"))
    run_config("translation:generate", model_dir=tmp_path, scans=source, num_samples=1, output_dir=tmp_path / "new")
    assert nib.load(tmp_path / f"new/imagesTr/{case}_000.nii.gz").shape == nib.load(source).shape == (24, 24, 13)


def test_thick_slices_are_restored_to_the_models_spacing(tmp_path):
    run_config("translation:pipeline", "translation:overlays/thick_slices", output_dir=tmp_path, **SHORT)
    spacing = ModelFolder.open(tmp_path).manifest.scans.spacing
    array = read_image(next(tmp_path.glob("phantoms/*/imagesTr/*"))).array[0, :, :, ::4]
    thick = save_nifti(tmp_path / "thick.nii", array, np.diag([*np.multiply(spacing, (-1, 1, 4)), 1]))
    run_config("translation:generate", model_dir=tmp_path, scans=thick, num_samples=1, output_dir=tmp_path / "new")
    image = nib.load(tmp_path / "new/imagesTr/thick_000.nii.gz")
    assert image.shape == (24, 24, 16)
    assert np.allclose(image.affine @ (11.5, 11.5, 7.5, 1), nib.load(thick).affine @ (11.5, 11.5, 1.5, 1), atol=1e-3)


def test_sources_are_aligned_by_affine():
    def ramp(shape, affine):
        world = nib.affines.apply_affine(affine, np.stack(np.indices(shape), -1))
        return Volume((world @ (1, 2, 3))[None].astype(np.float32), affine)

    target, flipped = ramp((8, 8, 16), np.eye(4)), np.diag([-2.0, 2, 2, 1])
    flipped[:3, 3] = 9, -1, -1
    values, unknown = aligned(ramp((6, 6, 6), flipped), target.shape, target.affine)
    assert np.allclose(values[..., :10], target.array[..., :10], atol=1e-4)
    assert unknown[..., 11:].all() and not unknown[..., :10].any()
    thick = Degradation(4)(target, np.random.default_rng(0))
    assert np.allclose(thick.array, ramp((8, 8, 4), thick.affine).array)


def test_missing_or_distant_sources_are_named(inpainting, tmp_path):
    data = next(inpainting.glob("phantoms/*"))
    with pytest.raises(UserError, match="phantom_00.* have no source_image"):
        run_config("translation:pipeline", data=data, output_dir=tmp_path / "a", **SHORT)
    with pytest.raises(UserError, match="base_model reads its scan as .*inpainting"):
        run_config(
            "translation:pipeline", base_model=inpainting, stages="diffusion", output_dir=tmp_path / "c", **SHORT
        )
    far = save_nifti(tmp_path / "far.nii", np.random.rand(8, 8, 8), nib.affines.from_matvec(np.eye(3), (900, 0, 0)))
    rows = [{"image": str(next(data.glob("imagesTr/*"))), "source_image": far.name}]
    (tmp_path / "list.json").write_text(json.dumps({"modality": "CT", "training": rows}))
    with pytest.raises(UserError, match="far.nii and .*phantom.* cover different places"):
        run_config(
            "translation:pipeline", data=tmp_path / "list.json", output_dir=tmp_path / "b", **SHORT | {"roi_labels": []}
        )


def prediction(unet, model, extra=()):
    generator = torch.Generator().manual_seed(0)
    batch = {
        "spacing": torch.ones(1, 3),
        "modality": torch.ones(1),
        "label": torch.randint(6, (1, 1, 16, 16, 16), generator=generator),
        "source": torch.rand(1, 1, 16, 16, 16, generator=generator),
        "region": torch.zeros(1, 1, 16, 16, 16),
    }
    denoiser = Denoiser(unet, model.process(), conditioners=[*model.conditioners(), *model.connected(extra)])
    return denoiser(torch.randn(1, 4, 8, 8, 8, generator=generator), torch.tensor([400.0]), denoiser.inputs(batch))


def test_widening_and_lora_start_as_the_base_model_and_merge_exactly(quick_run):
    model, extra = ModelFolder.open(quick_run), [LabelConditioner([1, 2], 2), ScanConditioner("inpainting", 4)]
    base = prediction(model.network("unet"), model)
    unet = add_lora(widened(model.network("unet"), 7), 2)
    assert base.std() > 0 and relative_error(prediction(unet, model, extra), base) < 1e-5
    trained = {name for name, parameter in unet.named_parameters() if parameter.requires_grad}
    assert {name for name in trained if "lora_" not in name} == {"conv_in.weight", "conv_in.bias"}
    assert {unet.get_parameter(name).ndim for name in trained if "lora_" in name} == {2, 5}
    for name in trained:
        unet.get_parameter(name).data += 0.1 * torch.randn_like(unet.get_parameter(name))
    adapted = prediction(unet, model, extra)
    assert (
        relative_error(adapted, base) > 0.1 and relative_error(prediction(merged(unet), model, extra), adapted) < 1e-4
    )


def test_an_adapter_gives_its_model_back_on_its_own_base_only(quick_run, inpainting, tmp_path):
    run = tmp_path / "run"
    run_config(
        "pipeline", "overlays/concatenate", "overlays/lora", base_model=quick_run, output_dir=run, lora_rank=1, **QUICK
    )
    model, adapter = ModelFolder.open(run), run / "adapter.safetensors"
    labels = len(model.manifest.labels.seen) - 1
    assert model.stored("unet").architecture.arguments["in_channels"] == 4 + labels and not model.has("controlnet")
    assert adapter.stat().st_size < (model.path / model.stored("unet").file).stat().st_size / 2
    run_config("merge_adapter", base_model=quick_run, adapter=adapter, model_dir=tmp_path / "merged")
    assert ModelFolder.open(tmp_path / "merged").manifest == model.manifest and list(run.glob("samples/labelsTr/*"))
    with pytest.raises(UserError, match="trained on another model"):
        load_adapter(ModelFolder.open(inpainting), adapter)


def test_the_label_channels_are_each_labels_share():
    label = torch.zeros(1, 1, 4, 2, 2, dtype=torch.uint8)
    label[0, 0, 0], label[0, 0, 3, 0, 0] = 5, 2
    assert LabelConditioner([0, 2, 5, 258], 2)({"label": label})["concat"].flatten().tolist() == [
        0,
        1 / 8,
        0.5,
        0,
        0,
        0,
    ]


@pytest.mark.slow
def test_text_and_covariates_each_steer_and_take_guidance(tmp_path):
    try:
        TextEncoder().signature()
    except UserError as error:
        pytest.skip(str(error))
    data = write_phantoms(tmp_path, count=6, shape=(16, 16, 16)) / "dataset.json"
    content = read_json(data)
    for index, row in enumerate(content["training"]):
        row |= {"Report": f"{('small', 'large')[index % 2]} lesion", "age": 30 + 9 * index, "sex": "FM"[index % 2]}
    data.write_text(json.dumps(content))
    settings = QUICK | {"stages": "autoencoder,diffusion,controlnet"}
    overlays = "overlays/text", "overlays/image_loss"
    run_config("pipeline", *overlays, data=data, covariates="Age,sex", output_dir=tmp_path / "run", **settings)
    given = {"text": "small lesion", "covariate_values": {"age": 40, "sex": "f"}, "text_guidance": 1}
    changes = [{}, {"text": "large lesion"}, {"text_guidance": 3}, {"covariate_guidance": 3}]
    changes += [
        {"covariate_values": values} for values in ({"age": 70, "sex": "f"}, {"age": 40, "sex": "M"}, {"age": 40})
    ]
    images = set()
    for index, change in enumerate(changes):
        run_config(
            "generate",
            model_dir=tmp_path / "run",
            output_dir=tmp_path / str(index),
            num_steps=2,
            precision="fp32",
            **given | change,
        )
        images.add((tmp_path / f"{index}/imagesTr/sample_000.nii.gz").read_bytes())
    assert len(images) == len(changes)
    for values, message in (
        ({"sex": "x"}, "knows: f, m"),
        ({"age": "old"}, "expects a number"),
        ({"aeg": 1}, "mean 'age'"),
    ):
        with pytest.raises(UserError, match=message):
            run_config("generate", model_dir=tmp_path / "run", output_dir=tmp_path / "bad", covariate_values=values)
    other = TextEncoder()
    other.embed = lambda _: torch.ones(384)
    with pytest.raises(UserError, match="not trained with the text encoder"):
        ModelFolder.open(tmp_path / "run").denoiser(text_encoder=other)
    with pytest.raises(UserError, match="No training case has the column 'ages'. Did you mean 'age'"):
        run_config("check", data=data, covariates="ages", output_dir=tmp_path / "bad")


@pytest.fixture(scope="module")
def mask_model(quick_run, tmp_path_factory):
    settings = {key: QUICK[key] for key in ("max_steps", "num_phantoms", "phantom_size", "precision", "device")}
    folder = tmp_path_factory.mktemp("mask_model")
    run_config("mask_model", base_model=quick_run, output_dir=folder, size_labels="liver,spine", **settings)
    return folder


def test_a_mask_model_joins_an_image_model_and_needs_no_real_mask(mask_model, quick_run, tmp_path):
    model = ModelFolder.open(mask_model)
    assert {name: content for name, content in results(mask_model).items() if "mask_" not in name}.items() <= results(
        quick_run
    ).items()
    assert model.manifest.mask_model.absent == [0, 0]
    assert model.training_cases == ModelFolder.open(quick_run).training_cases
    run_config("generate", model_dir=model.path, anatomy_sizes={"liver": 0.8}, num_steps=2, output_dir=tmp_path / "out")
    (row,) = read_json(tmp_path / "out/dataset.json")["training"]
    assert row["anatomy_sizes"][0] == "0.8" and read_label(tmp_path / "out" / row["label"]).shape == (16, 16, 16)
    assert float(row["anatomy_sizes"][1]) not in (0.1, 0.3, 0.5, 0.7, 0.9)
    with pytest.raises(UserError, match="It controls: liver, spine"):
        run_config("generate", model_dir=model.path, anatomy_sizes={"lung": 0.8}, output_dir=tmp_path / "bad")


def test_samples_of_masks_that_an_earlier_release_drew_are_neither_mixed_nor_lost(mask_model, tmp_path):
    def generate(**settings):
        settings |= {"generate_masks": True, "num_steps": 1, "requests::mask_steps": 1, "withhold_copies": False}
        run_config("generate", model_dir=mask_model, output_dir=tmp_path, **settings)

    def stored(pattern):
        return {path: path.read_bytes() for path in tmp_path.glob(pattern)}

    generate(num_samples=2)
    shutil.rmtree(tmp_path / ".monai_gen")
    for path in tmp_path.glob("records/samples/*"):
        earlier = {"mask_digest": "0" * 64, "anatomy_sizes": [0.123456, 0.5]}
        path.write_text(json.dumps({k: v for k, v in read_json(path).items() if k != "from_patient"} | earlier))
    before = stored("*Tr/*") | stored("records/samples/*")
    with pytest.raises(UserError, match="from another mask"):
        generate(num_samples=3)
    assert stored("*Tr/*") | stored("records/samples/*") == before
    volumes = sorted(stored("*Tr/*").values())
    generate(accept_changes=True)
    assert [row["name"] for row in read_json(tmp_path / "dataset.json")["training"]] == ["sample_000"]
    assert sorted(stored("superseded/*/*Tr/*").values()) == volumes
    assert not any(b"0.123456" in text for text in stored("**/*.json").values())
