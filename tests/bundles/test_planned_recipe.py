"""The recipe that is planned from the data, and what must still work with the models that it makes."""

import pytest
import torch
from monai.bundle import ConfigParser

import monai_gen
from monai_gen.data import read_image
from monai_gen.diffusion.process import process_for
from monai_gen.inferers.streaming.inferers import StreamingDecoder
from monai_gen.inferers.streaming.layers import decoder_layers
from monai_gen.networks.architecture import Architecture, with_compression
from monai_gen.runner.recipe import FAMILIES
from monai_gen.utils.files import write_json
from monai_gen.weights import ModelFolder
from monai_gen.weights.families.distillation import new_light_autoencoder
from tests.bundles.cts import FEW, TRAIN, write_cts
from tests.support import read_json, run_config


@pytest.mark.parametrize("config", ["pipeline", "inpainting:pipeline"])
def test_a_planned_recipe_is_printed_recorded_and_kept(config, tmp_path, log, monkeypatch):
    family = config.rpartition(":")[0] or "latent_diffusion"
    settings = {key: x for key, x in FEW.items() if key not in ("autoencoder_channels", "stages")}
    settings |= {"planned_recipe": True, "output_dir": tmp_path / "run"}
    monkeypatch.setitem(FAMILIES, family, FAMILIES[family] | {"latent_patch_size": {"tiny": 6}})
    settings |= {"stages": TRAIN, "backbone": "unet"} if config == "pipeline" else {"roi_labels": 1}
    run_config(config, data=write_cts(tmp_path, (48, 40, 8)), **settings)
    plan, model = read_json(tmp_path / "run/records/recipe.json")["settings"], ModelFolder.open(tmp_path / "run")
    assert plan["compression"] == [4, 4, 2] == list(model.factor()) and "compression=[4,4,2]" in log.text
    assert plan["latent_patch_size"] == [7, 7, 4]
    assert model.manifest.conditioner("PositionConditioner") and model.has("early_unet") == (config == "pipeline")
    assert read_image(next(tmp_path.glob("run/samples/imagesTr/*"))).shape == (48, 40, 8)
    thin = write_cts(tmp_path, (48, 40, 8), spacing=(4, 4, 4))
    run_config(config, data=thin, accept_changes=True, **settings | {"stages": "autoencoder"})
    chosen = {name: value for name, value in plan.items() if name not in settings}
    assert chosen.items() <= read_json(tmp_path / "run/records/recipe.json")["settings"].items()
    if config == "pipeline":
        assert model.manifest.sampling.guidance == {"early": 1.4, "mask": 1} and model.manifest.labels.body == 255
        assert model.manifest.sampling.num_steps == 8
        run_config("exchange", model_dir=model.path, weights_dir=tmp_path / "arrays")
        run_config("package", model_dir=model.path, bundle_dir=tmp_path / "thick")
        run_config("maisi:export", model_dir=model.path, weights_dir=tmp_path / "maisi")
        assert "--planned_recipe false" in log.text
        for part in ("autoencoder", "unet", "controlnet"):
            entry = read_json(tmp_path / "maisi/networks.json")[part]
            state = torch.load(tmp_path / "maisi" / entry["file"])
            ConfigParser(entry).get_parsed_content("network").load_state_dict(state.get(f"{part}_state_dict", state))
        distil = {"data": write_cts(tmp_path, (48, 40, 8)), "max_steps": 1, "num_previews": 0}
        run_config("distillation", base_model=model.path, output_dir=tmp_path / "fast", **distil)
        assert monai_gen.load(tmp_path / "fast").generate(tmp_path / "mask0.nii", num_steps=1).image.shape[1:] == (
            48,
            40,
            8,
        )


def test_small_is_planned_alike_as_a_pipeline_and_stage_by_stage(tmp_path, log):
    settings = {"data": write_cts(tmp_path, (68, 64, 64), spacing=(3, 3, 3)), "preset": "small"}
    whole = run_config("pipeline", stages=[], output_dir=tmp_path / "whole", **settings).parser["recipe"]
    assert whole.small_patch_size == [16] * 3 and whole.add_body and "left out" not in log.text
    run_config("autoencoder", max_steps=1, num_previews=0, output_dir=tmp_path / "run", **settings)
    assert run_config("controlnet", stages=[], output_dir=tmp_path / "run", **settings).parser["recipe"] == whole


def test_among_small_patches_a_short_scan_is_not_padded(tmp_path):
    listed = read_json(data := write_cts(tmp_path, (24, 24, 16)))
    (tmp_path / "short").mkdir()
    write_cts(tmp_path / "short", (24, 24, 8))
    listed["training"][0] = {"image": "short/ct0.nii", "label": "short/mask0.nii"}
    write_json(data, listed)
    own = {
        "latent_patch_size": 8,
        "small_patch_size": 4,
        "diffusion_patches::small_share": 0,
        "stages": "autoencoder,encode",
    }
    parser = run_config("pipeline", data=data, output_dir=tmp_path / "run", **FEW | own).parser
    items = [parser.get_parsed_content("diffusion_patches")[0, index] for index in range(3)]
    assert sorted(item["image"].shape[-1] for item in items) == [4, 8, 8] and all(x["valid"].all() for x in items)


@pytest.mark.parametrize(("method", "share"), [("uniform", 0.02), ("logit-normal", 0.0006)])
def test_only_uniform_levels_reach_nearly_pure_noise(method, share, tmp_path):
    parser = run_config("diffusion", flow_sample_method=method, flow_base_voxels="null", output_dir=tmp_path, stages=[])
    levels = process_for(parser.parser.get_parsed_content("scheduler")).training_levels(
        (torch.arange(10_000) + 0.5) / 10_000, (8, 8, 8)
    )
    assert (levels > 0.98).float().mean().item() == pytest.approx(share, abs=1e-4)


@pytest.mark.parametrize("factors", [[4, 4, 2], [4, 4, 1]])
@pytest.mark.parametrize("narrow", [False, True])
def test_the_student_of_a_folded_autoencoder_keeps_its_grid_and_streams(factors, narrow):
    arguments = {"spatial_dims": 3, "in_channels": 1, "out_channels": 1, "latent_channels": 2, "channels": [4, 4, 4]}
    arguments |= {"num_res_blocks": 1, "norm_num_groups": 1, "attention_levels": [False] * 3}
    arguments |= {"with_encoder_nonlocal_attn": False, "with_decoder_nonlocal_attn": False}
    teacher = with_compression(Architecture(name="AutoencoderKL", arguments=arguments), factors).build(0)
    student = new_light_autoencoder(teacher, [4], [2] * len(teacher.architecture.channels) if narrow else None, seed=0)
    image = torch.rand(1, 1, 16, 12, 6)
    latent = student.encode(image)[0]
    assert list(student.architecture.factor) == factors and torch.equal(latent, teacher.encode(image)[0]) != narrow
    assert decoder_layers(student) and student.decode(latent).shape == image.shape
    torch.testing.assert_close(StreamingDecoder(precision="fp32")(latent, student), student.decode(latent))


def test_a_gpu_count_follows_each_axis(tmp_path):
    settings = {"data": write_cts(tmp_path, (80, 80, 44)), "preset": "small", "gpu_memory_gb": 16}
    run_config("plan", output_dir=tmp_path / "run", autoencoder_channels=[16, 16, 32], latent_patch_size=8, **settings)
    work = {stage["name"]: stage["work"] for stage in read_json(tmp_path / "run/plan.json")["stages"]}
    assert work["diffusion"] == "3 x 32x32x16" and "controlnet" not in work  # One patch of each training scan.
