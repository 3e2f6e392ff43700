"""Any backbone through the bundles: it trains, resumes, is stored and shared, or is refused before anything trains."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from ignite.engine import Events
from torch import nn

import monai_gen
from monai_gen import UserError
from monai_gen.data import write_phantoms
from monai_gen.weights import ModelFolder
from tests import families
from tests.backbones import save_dit
from tests.bundles.test_family_bundles import Interrupt
from tests.few_steps.test_bundle import distil, masks_of
from tests.support import QUICK, ROOT, read_json, results, run_config

SHORT = QUICK | {"stages": "autoencoder,diffusion,controlnet,generate", "num_phantoms": 4, "withhold_copies": False}
# At the recipe's rate, four steps from layers of zeros leave a mask's effect below float32's resolution.
SHORT |= {"learning_rate": 0.05}
OWN = ["VoxelMixer", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dit", "lean"))]


def pipeline(folder, **settings):
    run_config("pipeline", output_dir=folder, **SHORT | settings)
    return ModelFolder.open(folder)


def interrupted_and_whole(tmp_path, **settings):
    settings |= {"checkpoint_interval": 1}
    with pytest.raises(RuntimeError) as stopped:
        pipeline(tmp_path / "broken", train_handlers=[Interrupt("DiffusionTrainer")], **settings)
    assert isinstance(stopped.value.__cause__, ZeroDivisionError) and list(tmp_path.glob("broken/checkpoints/diff*/*"))
    pipeline(tmp_path / "broken", **settings)
    model = pipeline(tmp_path / "whole", **settings)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
    return model


def assert_follows_masks(folder, masks):
    """From the same noise, another mask or another scale of guidance gives another image."""
    model = monai_gen.load(folder, num_steps=2, precision="fp32")
    # Guidance strengthens the roi_labels, which is the liver here.
    with_liver = next(path for path in sorted(masks.iterdir()) if 2 in nib.load(path).get_fdata())
    label = model.generate(with_liver).label
    images = [model.generate(own, mask_guidance=scale).image for own, scale in ((label, 1), (0 * label, 1), (label, 3))]
    assert images[0].isfinite().all() and not any(torch.equal(images[0], other) for other in images[1:])


@pytest.fixture(scope="module", params=OWN)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone") / "run"
    settings = {"early_share": 0.5, "augmented_copies": 1, "covariates": "lesion_radius"}
    pipeline(folder, backbone=request.param, mask_input="concat" if request.param == "lean" else "auto", **settings)
    return folder


def test_a_backbone_without_residuals_reads_the_mask_itself(trained):
    model = ModelFolder.open(trained)
    assert set(model.manifest.networks) == {"autoencoder", "unet", "early_unet"}
    assert model.manifest.sampling.guidance == {"mask": 1.25, "early": 2}
    assert {"mask", "spacing", "modality", "covariate_lesion_radius"} <= set(model.denoiser().conditioners)
    assert list(trained.glob("previews/diffusion/*")) and list(trained.glob("samples/labelsTr/*"))
    assert_follows_masks(trained, masks_of(trained))


def test_it_is_packaged_and_exported(trained, tmp_path):
    mask, settings = next(masks_of(trained).iterdir()), {"num_steps": 2, "precision": "fp32"}
    run_config("package", model_dir=trained, bundle_dir=tmp_path / "bundle")
    packaged, own = (monai_gen.load(path, **settings).generate(mask).image for path in (tmp_path / "bundle", trained))
    assert torch.equal(packaged, own)
    run_config("exchange", model_dir=trained, weights_dir=tmp_path / "arrays", int8=True)
    assert 0 < read_json(tmp_path / "arrays/output_errors.json")["unet"] < 0.05
    with pytest.raises(UserError, match="MAISI's layout has no place"):
        run_config("maisi:export", model_dir=trained, weights_dir=tmp_path / "maisi")


@pytest.mark.slow
def test_it_is_exported_to_onnx(trained, tmp_path):
    run_config("exchange", model_dir=trained, weights_dir=tmp_path / "onnx", weight_format="onnx")
    assert read_json(tmp_path / "onnx/output_errors.json")["denoiser"] < 1e-4


@pytest.mark.slow
def test_it_is_distilled_and_adapted(trained, tmp_path):
    distil(trained, tmp_path / "student", stages="student")
    student, teacher = ModelFolder.open(tmp_path / "student"), ModelFolder.open(trained)
    assert student.manifest.is_student and student.stored("unet").sha256 != teacher.stored("unet").sha256
    assert monai_gen.load(student.path).generate(next(masks_of(trained).iterdir())).image.isfinite().all()
    settings = {"stages": "diffusion", "lora_rank": 1, "covariates": "lesion_radius"}
    adapted = pipeline(tmp_path / "lora", base_model=trained, **settings)
    adapter = tmp_path / "lora/adapter.safetensors"
    run_config("merge_adapter", base_model=trained, adapter=adapter, model_dir=tmp_path / "merged")
    assert ModelFolder.open(tmp_path / "merged").stored("unet") == adapted.stored("unet") != teacher.stored("unet")


class Unregistered(nn.Conv3d):
    size_multiple, accepts = 1, frozenset({"concat"})

    def __init__(self, in_channels, out_channels, size):
        super().__init__(in_channels, out_channels, size, padding="same")

    def forward(self, x, timesteps):
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_class_is_swapped_in_by_its_target_and_resumes_exactly(whole, tmp_path):
    own = {"_target_": f"{__name__}.Unregistered", "_mode_": "callable", "size": 3}
    swap = {"unet_network": own} if whole else {f"unet_network::{key}": value for key, value in own.items()}
    model = interrupted_and_whole(tmp_path, **swap)
    labels = len(model.manifest.labels.seen) - 1
    assert model.stored("unet").architecture.arguments == {"in_channels": 4 + labels, "out_channels": 4, "size": 3}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Blind does not accept concat, so it cannot read the mask. Set mask_input to unused"),
        ({"mask_input": "unused", "unet_network::outputs": 3}, "returns the shape"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ({"mask_input": "unused", "covariates": "lesion_radius"}, "does not accept context"),
                ({"mask_input": "unused", "conditions": "spacing"}, "does not accept the condition spacing"),
                ({"backbone": "dit", "mask_input": "controlnet"}, "takes no residuals"),
                ({"backbone": "dit", "unet_network::depht": 2}, "depht"),
                ({"backbone": "dti"}, "backbone is 'dti'"),
            )
        ),
    ],
)
def test_what_a_backbone_cannot_do_is_refused_before_anything_trains(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        pipeline(tmp_path, **{"backbone": "Blind"} | settings)
    assert not (tmp_path / "checkpoints").exists() and not (tmp_path / "model").exists()


@pytest.mark.slow
def test_a_backbone_does_without_the_default_conditions_unless_modalities_differ(tmp_path):
    model = pipeline(tmp_path / "run", backbone="Blind", mask_input="unused")
    assert not model.manifest.all_conditioners and list(tmp_path.glob("run/samples/imagesTr/*"))
    phantoms = write_phantoms(tmp_path, count=4, shape=(16, 16, 16))
    rows = [
        f"{path},{kind}" for path, kind in zip(sorted(phantoms.glob("imagesTr/*")), ["ct", "unknown"] * 2, strict=True)
    ]
    (tmp_path / "cases.csv").write_text("\n".join(["image,modality", *rows]))
    with pytest.raises(UserError, match="does not accept the condition modality"):
        pipeline(tmp_path / "mixed", backbone="Blind", data=tmp_path / "cases.csv", roi_labels=[])


@pytest.mark.slow
def test_a_class_that_takes_residuals_gets_a_controlnet(tmp_path):
    model = pipeline(tmp_path, backbone="Steerable")
    assert model.has("controlnet") and model.stored("unet").architecture.arguments["in_channels"] == 4
    assert_follows_masks(tmp_path, masks_of(tmp_path))


def test_the_lean_backbone_spares_thick_slices_and_gets_its_own_controlnet(tmp_path):
    phantoms = write_phantoms(tmp_path / "data", count=4, shape=(16, 16, 8))
    for path in phantoms.glob("*Tr/*"):
        nib.save(nib.Nifti1Image(np.asarray(nib.load(path).dataobj), np.diag([1.5, 1.5, 9, 1])), path)
    settings = {"planned_recipe": True, "unet_channels": [8, 8, 8], "autoencoder_channels": [4, 4]}
    model = pipeline(tmp_path, backbone="lean", data=phantoms, **settings)
    unet, controlnet = (model.stored(part).architecture for part in ("unet", "controlnet"))
    assert controlnet.name == "LeanControlNet" and controlnet.arguments["factor"] == [2, 2, 1]
    assert unet.arguments["level_strides"] == controlnet.arguments["level_strides"] == [[2, 2, 1], [2, 2, 2]]
    assert_follows_masks(tmp_path, phantoms / "labelsTr")


@pytest.mark.slow
def test_a_unet_reads_a_concatenated_mask_with_a_body_and_also_learns_from_unlabelled_scans(tmp_path):
    path = write_phantoms(tmp_path, count=6, shape=(16, 16, 16)) / "dataset.json"
    content = read_json(path)
    rows = [f"{path.parent / row['image']},{path.parent / row['label']}" for row in content["training"]]
    (tmp_path / "cases.csv").write_text(
        "\n".join(["image,label", *rows[:3], *(row.split(",")[0] + "," for row in rows[3:])])
    )
    seen = set()

    class Cases:
        def attach(self, trainer):
            trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.update(trainer.state.batch["case"]))

    settings = {"mask_input": "concat", "add_body": True, "modality": "ct", "roi_labels": [], "val_fraction": 0}
    settings |= {"data": tmp_path / "cases.csv", "max_steps": 6, "stages": "autoencoder,diffusion,controlnet"}
    model = pipeline(tmp_path / "run", diffusion_handlers=[Cases()], **settings)
    labels = model.manifest.labels
    assert len(seen) == 6 and not model.has("controlnet")
    assert labels.body_is_optional and labels.body in model.manifest.with_role("mask").labels


@pytest.mark.slow
def test_lora_on_a_pretrained_transformer_gives_a_model_that_needs_no_source(tmp_path):
    stock = save_dit(tmp_path / "source").state_dict()
    (tmp_path / "source/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    settings = {"backbone": "dit", "pretrained_backbone": tmp_path / "source", "lora_rank": 1, "spatial_dims": 2}
    model = interrupted_and_whole(tmp_path, **settings)
    shutil.rmtree(tmp_path / "source")
    name, tensors = "transformer_blocks.1.attn1.to_v.weight", model.tensors("unet")
    assert torch.linalg.matrix_rank(tensors[name] - stock[name], rtol=0.01) == 1
    assert "source" not in (model.path / "manifest.json").read_text()
    assert_follows_masks(model.path, masks_of(tmp_path / "whole"))
    with pytest.raises(UserError, match="cc-by-nc-4.0 of its backbone.*must be non-commercial"):
        run_config("package", model_dir=model.path, bundle_dir=tmp_path / "bundle", licence="mit")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["inpainting", "translation", "code"])
def test_the_other_families_take_a_backbone(family, quick_run, tmp_path):
    files, settings = families.FAMILIES[family]
    settings = settings | {"backbone": "dit"} | ({"base_model": quick_run} if "base_model" in settings else {})
    families.workflow(ROOT / "bundles", files[:1], output_dir=tmp_path, **settings).run()
    assert ModelFolder.open(tmp_path).stored("unet").architecture.name == "DiffusionTransformer"
    assert list(tmp_path.glob("samples/imagesTr/*"))


@pytest.mark.slow
def test_few_labels_makes_its_pairs_without_a_controlnet(tmp_path):
    settings = {key: value for key, value in QUICK.items() if key != "mask_embedding_channels"}
    stages = "autoencoder,diffusion,teacher,pseudo_label,encode_labels,controlnet,generate"
    run_config("few_labels:pipeline", output_dir=tmp_path, backbone="dit", stages=stages, **settings)
    assert not ModelFolder.open(tmp_path).has("controlnet") and list(tmp_path.glob("samples/labelsTr/*"))


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["unet", "lean", "dit"])
@pytest.mark.parametrize("latent_space", ["learned", "voxels", "pretrained"])
def test_each_kind_of_latent_trains_resumes_exactly_and_generates_from_a_stored_folder(
    latent_space, backbone, tmp_path
):
    source = tmp_path / "vae"
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks).save_pretrained(source)
    latent_space = source if latent_space == "pretrained" else latent_space
    model = interrupted_and_whole(tmp_path, backbone=backbone, latent_space=latent_space)
    assert (tmp_path / "whole/checkpoints/autoencoder").exists() == (latent_space == "learned")
    assert model.has("controlnet") == (backbone != "dit")

    shutil.rmtree(source)
    moved, masks = shutil.move(model.path, tmp_path / "moved"), masks_of(tmp_path / "whole")
    settings = {key: QUICK[key] for key in ("num_steps", "precision", "device")}
    run_config("generate", model_dir=moved, masks=masks, output_dir=tmp_path / "new", **settings)
    (own,) = tmp_path.glob("whole/samples/imagesTr/*")
    np.testing.assert_array_equal(*(nib.load(path).get_fdata() for path in (own, tmp_path / "new/imagesTr" / own.name)))
    assert_follows_masks(moved, masks)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["VoxelMixer", "dit"])
def test_plans_and_budgets_leave_the_controlnet_out(backbone, tmp_path):
    settings = SHORT | {"backbone": backbone, "output_dir": tmp_path}
    for options in ({}, {"gpu_memory_gb": 16}):
        costs = {cost["name"]: cost for cost in run_config("plan", **settings | options)["stages"]}
        assert "controlnet" not in costs and costs["diffusion"]["device_bytes" if options else "seconds"] > 0
