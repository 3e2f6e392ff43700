import json
import os
import zipfile

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from monai_gen.errors import UserError
from monai_gen.inferers import Sampler, StreamingDecoder, mask_sampler
from monai_gen.inferers.mask_context import size_vector
from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.networks import Denoiser
from monai_gen.utils.modalities import MODALITY_CODES
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi import variants as maisi_variants
from monai_gen.weights.maisi.importing import import_maisi
from tests.support import read_json, relative_error, run_config, save_nifti
from tests.weights.published import FILES, MASK_SCALE, SCALE, ct_mask, stock_networks, write_published

EXACT = {"precision": "fp32", "device": "cpu"}


@pytest.fixture
def ct_model(narrow, imported):
    model, networks = imported[1]
    return model.path, networks


def stock_prediction(networks, latent, time, mask, code, spacing, regions=(1, 2)):
    times, flow = torch.tensor([time]), networks["unet"].num_class_embeds
    inputs = {"class_labels": torch.tensor([code])} if flow else {}
    if mask is not None:
        planes = torch.stack([torch.from_numpy(mask).long() // 2**bit % 2 for bit in range(8)])[None].float()
        down, middle = networks["controlnet"](latent, times, planes, **inputs)
        inputs |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    top, bottom = 100 * torch.eye(4)[list(regions), None]
    return networks["unet"](
        latent,
        times,
        spacing_tensor=100 * torch.tensor([spacing]),
        top_region_index_tensor=top,
        bottom_region_index_tensor=bottom,
        **inputs,
    )


@torch.no_grad()
def check_import(folder, variant, **options):
    masks = variant == "rflow-ct"
    networks = write_published(folder / "hub", variant, masks=masks, **options)
    model = import_maisi(variant, folder / "model", weights_dir=folder / "hub", mask_model=masks).model
    latent, mask = torch.randn(1, 4, 8, 8, 8), ct_mask((32, 32, 32)) if "controlnet" in networks else None
    batch = {
        "spacing": torch.tensor([[1.0, 1.5, 2.0]]),
        "modality": torch.tensor([9]),
        "top_region_index": torch.eye(4)[[1]],
        "bottom_region_index": torch.eye(4)[[2]],
        "label": torch.from_numpy(ct_mask((32, 32, 32)))[None, None],
    }
    denoiser, decoder = model.denoiser(), StreamingDecoder(precision="fp32")
    pairs = [
        (
            denoiser(latent, torch.tensor([700]), denoiser.prepare(batch)),
            stock_prediction(networks, latent, 700, mask, 9, (1.0, 1.5, 2.0)),
        ),
        (model.codec(decoder=decoder).decode(latent), networks["autoencoder"].decode(latent / SCALE)),
    ]
    if masks:
        context, times = torch.rand(1, 1, 10), torch.tensor([700])
        denoiser = Denoiser(model.network("mask_unet"), model.manifest.mask_model.process)
        pairs.append(
            (
                denoiser(latent, times, denoiser.prepare({"context": context})),
                networks["mask_unet"](latent, times, context),
            )
        )
        pairs.append((decoder(latent, model.network("mask_autoencoder")), networks["mask_autoencoder"].decode(latent)))
    errors = [relative_error(*pair) for pair in pairs]
    print(variant, errors)
    assert max(errors) < 1e-4
    return model


@pytest.mark.parametrize("variant", FILES)
def test_an_import_computes_what_the_stock_networks_do(variant, narrow, tmp_path, log):
    check_import(tmp_path, variant)
    assert ("non-commercial" in log.text) == (variant == "rflow-mr") and "icen" in log.text


@pytest.mark.parametrize("name", FILES)
def test_the_architectures_have_the_published_sizes(name):
    counts = {
        "autoencoder": 20_944_897,
        "unet": 180_500_868,
        "controlnet": 72_037_072,
        "mask_autoencoder": 5_256_509,
        "mask_unet": 197_163_012,
    }
    variant = maisi_variants.VARIANTS[name]
    with torch.device("meta"):
        stock = stock_networks(name, masks=True, narrowing=1)
    for part, network in (variant.networks | variant.mask_networks).items():
        shapes = [
            {key: value.shape for key, value in built.state_dict().items()}
            for built in (network.architecture.skeleton(), stock[part])
        ]
        assert shapes[0] == shapes[1]
        assert name == "ddpm-ct" or sum(shape.numel() for shape in shapes[0].values()) == counts[part]


@pytest.mark.slow
def test_full_size_import_generation_and_fine_tuning_on_the_abdomen(real_data, tmp_path):
    model = check_import(tmp_path, "rflow-ct", narrowing=1).path
    own = real_data / "abdomen/label.nii.gz"
    run_config("maisi:map_masks", data=real_data / "abdomen/ct.nii.gz", label=own, output_dir=tmp_path / "masks")
    run_config(
        "generate",
        model_dir=model,
        masks=tmp_path / "masks",
        output_dir=tmp_path / "samples",
        num_steps=2,
        quality_check="skip",
    )
    (image,) = map(nib.load, (tmp_path / "samples/imagesTr").iterdir())
    assert (
        image.shape == nib.load(own).shape
        and np.allclose(image.affine, nib.load(own).affine)
        and image.get_fdata().min() == -1000
    )
    run_config(
        "controlnet",
        base_model=model,
        data=tmp_path / "masks",
        output_dir=tmp_path / "tuned",
        preset="maisi",
        max_steps=1,
        num_previews=0,
        num_workers=0,
    )
    assert read_json(tmp_path / "tuned/records/controlnet.json")["parameters"]["trainable"] == 72_037_072
    assert (
        ModelFolder.open(tmp_path / "tuned").stored("controlnet").sha256
        != ModelFolder(model).stored("controlnet").sha256
    )


@pytest.mark.parametrize("variant", ["rflow-ct", "rflow-mr"])
@torch.no_grad()
def test_a_guided_volume_matches_an_independent_loop(variant, narrow, tmp_path):
    networks, noises = write_published(tmp_path / "hub", variant), []
    ct, spacing = variant == "rflow-ct", (1.0, 1.5, 2.0)
    mask = ct_mask() if ct else None
    if ct:
        settings = {
            "masks": save_nifti(tmp_path / "mask.nii", mask, np.diag([*spacing, 1])),
            "mask_guidance": 3,
            "quality_check": "skip",
        }
    else:
        settings = {"output_size": (32, 32, 64), "spacing": spacing, "modality": "T2"}

    def inferer(noise, *arguments):
        noises.append(noise)
        return Sampler(num_steps=4, solver="euler")(noise, *arguments)

    run_config(
        "maisi:generate",
        variant=variant,
        weights_dir=tmp_path / "hub",
        model_dir=tmp_path / "model",
        output_dir=tmp_path / "out",
        inferer=inferer,
        **settings,
        **EXACT,
    )

    (latent,), ratio = noises, (8 * 8 * 16 / 32**3) ** (1 / 3)
    times = [ratio * t / (1 + (ratio - 1) * t) for t in (1, 0.75, 0.5, 0.25, 0)]
    for time, following in zip(times, times[1:], strict=False):
        conditional = stock_prediction(networks, latent, 1000 * time, mask, 1 if ct else 10, spacing)
        null = stock_prediction(
            networks, latent, 1000 * time, np.where(mask == 26, 1, mask) if ct else None, 0, spacing
        )
        latent = latent + (time - following) * (null + (3 if ct else 15) * (conditional - null))
    decoded = networks["autoencoder"].decode(latent / SCALE)[0, 0].numpy()
    expected = np.where(mask == 0, -1000, decoded.clip(0, 1) * 2000 - 1000) if ct else (decoded * 1000).clip(0)
    (path,) = (tmp_path / "out/imagesTr").iterdir()
    print(variant, error := relative_error(nib.load(path).get_fdata(), expected))
    assert error < 1e-3


def test_the_defaults_are_maisis():
    sections = {name: variant.sections for name, variant in maisi_variants.VARIANTS.items()}
    assert [
        (s["sampling"].solver, s["sampling"].num_steps, s["sampling"].guidance)
        for n, s in sections.items()
        if "rflow" in n
    ] == [
        ("euler", 30, {}),
        ("euler", 30, {"modality": 15}),
        ("euler", 30, {"modality": 2}),
    ]
    table = torch.cumprod(1 - torch.linspace(0.0015**0.5, 0.0195**0.5, 1000) ** 2, 0)
    torch.testing.assert_close(torch.tensor(sections["ddpm-ct"]["process"].alphas_cumprod), table)


@pytest.mark.parametrize(
    ("variant", "codes", "unfamiliar"),
    [("rflow-mr", {8, 9, 10, 11}, "mri_dwi"), ("rflow-mr-brain", {9, 10, 11, 16, 20, *range(29, 34)}, "mri_t1c")],
)
def test_an_mr_variant_knows_its_contrasts_and_fields_of_view(variant, codes, unfamiliar, narrow, tmp_path, log):
    write_published(tmp_path, variant)
    model = import_maisi(variant, tmp_path / "model", weights_dir=tmp_path).model
    assert {MODALITY_CODES[name] for name in model.manifest.scans.modalities} == codes
    # As the release stored it.
    model.save(scans=model.manifest.scans.model_copy(update={"modalities": [unfamiliar], "field_of_view_range": None}))
    settings = {"variant": variant, "weights_dir": tmp_path, "model_dir": model.path, "output_size": 32, "num_steps": 1}
    with pytest.raises(UserError, match="knows only: mri_t1"):
        run_config("maisi:generate", output_dir=tmp_path / "out", modality=unfamiliar, **settings)
    run_config("maisi:generate", output_dir=tmp_path / "out", **settings)
    assert "The field of view of sample_000" in log.text


def test_export_then_import_changes_no_tensor(ct_model, tmp_path):
    model, networks = ct_model
    run_config("maisi:export", model_dir=model, weights_dir=tmp_path / "exported")
    again = ModelFolder(tmp_path / "again")
    run_config("maisi:import", weights_dir=tmp_path / "exported", model_dir=again.path, mask_model=True)
    definitions = read_json(tmp_path / "exported/networks.json")
    for part, entry in ((part, definitions[part]) for part in networks):
        content = torch.load(tmp_path / "exported" / entry["file"], weights_only=True)
        ConfigParser(entry).get_parsed_content("network").load_state_dict(
            content.get("unet_state_dict", content.get("controlnet_state_dict", content))
        )
        torch.testing.assert_close(again.tensors(part), dict(networks[part].state_dict()), rtol=0, atol=0)
    assert (again.manifest.latent.scale, again.manifest.mask_model.latent.scale) == ([SCALE], [MASK_SCALE])


@torch.no_grad()
def test_a_model_trained_here_exports_in_maisis_conventions(unet_run, tmp_path):
    run_config("maisi:export", model_dir=unet_run, weights_dir=tmp_path)
    model, parser = ModelFolder.open(unet_run), ConfigParser(read_json(tmp_path / "networks.json"))
    autoencoder, unet = (parser.get_parsed_content(f"{part}::network") for part in ("autoencoder", "unet"))
    autoencoder.load_state_dict(torch.load(tmp_path / "models/autoencoder.pt"))
    unet.load_state_dict(torch.load(tmp_path / "models/unet.pt")["unet_state_dict"])
    codec, latent, image = model.codec(), torch.randn(1, 4, 4, 4, 4), torch.rand(1, 1, 8, 8, 8)
    assert relative_error(autoencoder.decode(latent), codec.decode(latent)) < 1e-4
    assert relative_error(autoencoder.encode(image)[0], codec.normalize(codec.encode(image)[0])) < 1e-4
    times, inputs = (
        torch.tensor([500.0]),
        {"class_labels": torch.tensor([1]), "spacing_tensor": torch.full((1, 3), 7.0)},
    )
    ours = model.denoiser(control=False)(latent, times, inputs)
    assert relative_error(unet(latent, times, **inputs | {"spacing_tensor": torch.full((1, 3), 700.0)}), ours) < 1e-4


def edit_unet(folder, change):
    path = folder / "models/diff_unet_3d_rflow-mr.pt"
    content = torch.load(path, weights_only=False)
    torch.save(content | {"unet_state_dict": change(content["unet_state_dict"])}, path)


def test_older_names_load_and_other_mismatches_are_named(narrow, tmp_path):
    networks = write_published(tmp_path, "rflow-mr")
    edit_unet(
        tmp_path,
        lambda state: {k.replace("attn.out_proj", "proj_attn").replace("attn.to_", "to_"): v for k, v in state.items()},
    )
    edit_unet(tmp_path, lambda state: state | {"extra.weight": torch.ones(1)})
    with pytest.raises(UserError, match="unexpected: extra.weight"):
        import_maisi("rflow-mr", tmp_path / "a", weights_dir=tmp_path)
    model = import_maisi("rflow-mr", tmp_path / "a", weights_dir=tmp_path, ignore_keys=["extra.*"]).model
    torch.testing.assert_close(model.tensors("unet"), dict(networks["unet"].state_dict()))
    edit_unet(tmp_path, lambda state: {key: value for key, value in state.items() if key != "conv_in.conv.bias"})
    with pytest.raises(UserError, match="missing: conv_in.conv.bias"):
        import_maisi("rflow-mr", tmp_path / "b", weights_dir=tmp_path, ignore_keys=["*"])
    with pytest.raises(UserError, match="another model"):
        import_maisi("rflow-mr", tmp_path / "a", weights_dir=tmp_path)


def test_a_file_that_would_run_code_is_refused(narrow, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_published(tmp_path, "rflow-mr")
    edit_unet(tmp_path, lambda state: state | {"payload": MakesAFolder()})
    with pytest.raises(UserError, match="would run code"):
        import_maisi("rflow-mr", tmp_path / "model", weights_dir=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_from_a_name_to_pairs_by_anatomy_through_a_stand_in_hub(narrow, tmp_path, monkeypatch):
    hub, asked = tmp_path / "hub", []
    write_published(hub, "ddpm-ct")
    (hub / "datasets").mkdir()
    with zipfile.ZipFile(hub / "datasets/all_masks_flexible_size_and_spacing_4000.zip", "w") as archive:
        archive.write(
            save_nifti(tmp_path / "m.nii.gz", ct_mask()), "all_masks_flexible_size_and_spacing_4000/set/m.nii.gz"
        )
    entry = {
        "pseudo_label_filename": "./set/m.nii.gz",
        "label_list": [1, 26, 28, 200],
        "dim": [32, 32, 64],
        "spacing": [1, 1, 1],
    }
    (hub / "datasets/candidate_masks_flexible_size_and_spacing_3000.json").write_text(json.dumps([entry]))
    (hub / "datasets/all_anatomy_size_conditions.json").write_text("[]")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda repo_id, filename, revision: asked.append((repo_id, revision)) or hub / filename,
    )
    monkeypatch.chdir(tmp_path)
    run_config(
        "maisi:generate",
        variant="ddpm-ct",
        anatomy="hepatic tumor",
        body_region="abdomen",
        output_size=32,
        num_steps=2,
        quality_check="skip",
        save_labels=["liver", 26],
    )
    assert set(asked) == {("nvidia/NV-Generate-CT", "75ac080fb1083c403793563477724c038e7d430c")}
    label = nib.load(tmp_path / "samples/labelsTr/sample_000.nii.gz")
    assert (label.shape, label.header.get_zooms(), set(np.unique(label.dataobj))) == ((32,) * 3, (1.5,) * 3, {0, 1, 26})
    assert read_json(tmp_path / "samples/dataset.json")["labels"] == {
        "0": "background",
        "1": "liver",
        "26": "hepatic tumor",
    }


@torch.no_grad()
def test_generated_masks_come_from_the_size_vector_and_channel_table(ct_model, tmp_path, monkeypatch):
    model, networks = ct_model
    examples = [[0.1] * 5 + [-1] * 5, [0.8] * 5 + [-1] * 5]
    sizes = size_vector({"Liver": 0.7, "hepatic tumour": 0.2}, examples=examples)
    assert sizes == [0.8, 0.7, 0.8, 0.8, 0.8, -1, -1, 0.2, -1, -1]
    monkeypatch.setattr(mask_sampler, "clean_ct_mask", lambda label, **_: label)
    monkeypatch.setattr(mask_sampler, "torch_generator", lambda *_: torch.Generator().manual_seed(3))
    mask = MaskSampler(
        ModelFolder(model), decoder=StreamingDecoder(precision="fp32"), device=torch.device("cpu"), num_steps=1
    )(sizes)
    noise = torch.randn(1, 4, 8, 8, 8, generator=torch.Generator().manual_seed(3))
    power = torch.prod(1 - torch.linspace(0.0015**0.5, 0.0195**0.5, 1000) ** 2)
    clean = (
        noise - (1 - power).sqrt() * networks["mask_unet"](noise, torch.tensor([999]), torch.tensor([[sizes]]))
    ) / power.sqrt()
    table = np.array([label for label in (*range(133), 200) if label not in (2, 16, 18, 20, 21, 116, 117, 130, 131)])
    assert (mask.array == table[networks["mask_autoencoder"].decode(clean / MASK_SCALE).argmax(1)]).mean() > 0.999
    run_config(
        "generate",
        model_dir=model,
        output_dir=tmp_path / "out",
        anatomy_sizes={"liver": 0.7},
        output_size=32,
        num_steps=1,
        quality_check="skip",
        **{"requests::mask_steps": 1},
    )
    assert read_json(tmp_path / "out/dataset.json")["training"][0]["anatomy_sizes"][1] == "0.7"


def test_fine_tuning_on_maisis_latents_adds_a_label_and_keeps_the_scale(ct_model, tmp_path):
    model, entries, affine = ModelFolder(ct_model[0]), [], np.diag([1.5, 1.5, 2, 1])
    for index in range(2):
        latent = np.random.default_rng(index).standard_normal((8, 8, 16, 4), np.float32)
        save_nifti(tmp_path / f"c{index}_emb.nii.gz", latent, affine)
        save_nifti(tmp_path / f"c{index}_label.nii.gz", np.where(ct_mask() == 26, np.uint8(129), ct_mask()), affine)
        entries.append(
            {
                "image": f"c{index}_emb.nii.gz",
                "label": f"c{index}_label.nii.gz",
                "dim": [32, 32, 64],
                "spacing": [1.5, 1.5, 2],
                "modality": "ct",
                "fold": 1 - index,
            }
        )
    (tmp_path / "list.json").write_text(json.dumps({"training": entries}))
    settings = {
        "base_model": model.path,
        "data": tmp_path / "list.json",
        "fold": 1,
        "max_steps": 1,
        "num_previews": 0,
        "num_steps": 1,
        "stages": "controlnet,generate",
        "quality_check": "skip",
        "roi_labels": "stent",
        **EXACT,
    }
    seen = []

    class Spy:
        def attach(self, trainer):
            predict = trainer.forward
            trainer.forward = lambda batch: seen.append((batch, trainer.codec.scale)) or predict(batch)

    run_config(
        "pipeline", output_dir=tmp_path / "tuned", label_names={129: "stent"}, train_handlers=[Spy()], **settings
    )
    assert np.array_equal(seen[0][0]["image"][0].movedim(0, -1), latent) and seen[0][1] == SCALE
    tuned = ModelFolder.open(tmp_path / "tuned")
    assert (tuned.manifest.labels.names[129], tuned.manifest.labels.names[1], tuned.manifest.latent) == (
        "stent",
        "liver",
        model.manifest.latent,
    )
    assert [
        tuned.stored(part).sha256 == model.stored(part).sha256 for part in ("autoencoder", "unet", "controlnet")
    ] == [True, True, False]
    with pytest.raises(UserError, match="Label 1 is 'stent' in the data but 'liver'"):
        run_config("pipeline", output_dir=tmp_path / "clash", label_names={1: "stent"}, **settings)


def test_a_maisi_diffusion_list_finds_its_latents(ct_model, tmp_path):
    save_nifti(
        tmp_path / "latents/set/a_emb.nii.gz", np.random.default_rng(0).standard_normal((8, 8, 8, 4), np.float32)
    )
    (tmp_path / "latents/set/a_emb.nii.gz.json").write_text(
        json.dumps({"spacing": [1, 2, 3], "modality": "ct_contrast"})
    )
    (tmp_path / "list.json").write_text(json.dumps({"training": [{"image": "set/a.nii.gz"}]}))
    run_config(
        "diffusion",
        base_model=ct_model[0],
        data=tmp_path / "list.json",
        latents_dir=tmp_path / "latents",
        output_dir=tmp_path / "out",
        max_steps=1,
        num_previews=0,
    )
    tuned = ModelFolder.open(tmp_path / "out").manifest
    assert (tuned.scans.spacing, tuned.scans.modalities[0], tuned.process.base_voxels) == (
        (1, 2, 3),
        "ct_contrast",
        32**3,
    )
