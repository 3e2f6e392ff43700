"""few_steps.yaml from end to end, with a few steps of each stage."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events

import monai_gen
from monai_gen.errors import UserError
from monai_gen.generation.teacher_requests import TeacherRequests, plan_teacher_requests
from monai_gen.utils.files import check_format_version
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi.exporting import export_maisi
from monai_gen.weights.maisi.importing import import_maisi
from tests.devices.process import sim_process
from tests.devices.test_families import watched
from tests.support import (
    QUICK,
    command,
    random_extractor,
    read_json,
    relative_error,
    results,
    run_config,
    run_process,
    save_nifti,
)
from tests.weights.published import ct_mask, narrow_the_variants, write_published

SHORT = {
    "student_steps": 3,
    "light_decoder_steps": 10,
    "light_decoder_learning_rate": 0.02,
    "num_teacher_samples": 4,
    "num_compared": 4,
    "num_steps": 3,
    "num_previews": 1,
    "warmup_steps": 0,
    "student_channels": 4,
    "light_decoder_patches::patch_size": [4] * 3,
    "light_decoder_validation_patches::patch_size": [4] * 3,
    "segmenter_steps": 1,
    "extractor": "null",
    "precision": "fp32",
    "device": "cpu",
}
TRAINING = {"stages": "student,light_decoder", "num_previews": 0}


def masks_of(run):
    return next(run.glob("phantoms/*/labelsTr"))


def distil(teacher, folder, **settings):
    masks = {} if "masks" in settings else {"masks": masks_of(teacher)}
    return run_config("few_steps", base_model=teacher, output_dir=folder, **SHORT | masks | settings)


def voxels(path):
    return nib.load(path).get_fdata(dtype=np.float32)


@pytest.fixture(scope="module")
def base(quick_run, tmp_path_factory):
    """A run with its phantoms. Four steps leave a ControlNet without effect, so its weights are shaken."""
    folder = tmp_path_factory.mktemp("base")
    for name in ("model", "phantoms"):
        shutil.copytree(quick_run / name, folder / name)
    model, generator = ModelFolder.open(folder), torch.Generator().manual_seed(0)
    networks = {part: model.network(part) for part in ("unet", "controlnet")}
    for kernel in (x for network in networks.values() for x in network.parameters() if x.ndim > 1):
        kernel.data += torch.randn(kernel.shape, generator=generator) * kernel[0].numel() ** -0.5
    model.save(networks)
    return folder


@pytest.fixture(scope="module")
def student(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("student")
    features = {
        "comparison::measures::features::extractor": random_extractor(),
        "comparison::measures::features::size": 8,
    }
    distil(base, folder, **features, **{"comparison::measures::lesions::max_width": 16})
    return folder


def test_the_student_is_an_ordinary_model_that_an_earlier_release_refuses(student, base, tmp_path):
    model, teacher = ModelFolder.open(student), ModelFolder.open(base)
    assert all(model.stored(part).sha256 != teacher.stored(part).sha256 for part in teacher.manifest.networks)
    assert model.stored("autoencoder").identity == teacher.stored("autoencoder").identity
    with pytest.raises(UserError, match="Upgrade"):
        check_format_version(model.path, read_json(model.path / "manifest.json")["format_version"], 2)

    compared = min(student.glob("comparison/student/imagesTr/*_000.nii.gz"))
    mask = masks_of(base) / compared.name.replace("_000.nii", ".nii")
    run_config("generate", model_dir=student, masks=mask, output_dir=tmp_path, precision="fp32")
    (row,) = read_json(tmp_path / "dataset.json")["training"]
    assert (row["num_steps"], row["solver"], row["guidance"]) == (2, "euler", teacher.manifest.sampling.guidance)
    image = monai_gen.load(student, precision="fp32").generate(mask).image[0]
    assert np.array_equal(image, voxels(compared)) and np.array_equal(image, voxels(tmp_path / row["image"]))
    assert all(list(student.glob(f"previews/{stage}/*.png")) for stage in ("student", "light_decoder"))


def test_the_comparison_has_every_measure_and_counts_guided_calls(student):
    found = read_json(student / "comparison.json")
    rows = {title: {side: own and own["value"] for side, own in row.items()} for title, row in found["rows"].items()}
    assert rows["Network calls"] == {"teacher": 6, "student": 2, "cut_teacher": 2}
    assert not found["notes"] and len(rows) == 8
    pairs = zip(
        *(sorted(student.glob(f"comparison/{side}/imagesTr/*")) for side in ("teacher", "student")), strict=True
    )
    psnr = np.mean([-10 * np.log10(np.mean(((voxels(a) - voxels(b)) / 2000) ** 2)) for a, b in pairs])
    assert rows["PSNR against the teacher's, dB"]["student"] == pytest.approx(psnr, abs=0.01)


def test_the_comparison_counts_the_early_unets_calls(base, tmp_path):
    teacher = ModelFolder.open(shutil.copytree(base / "model", tmp_path / "teacher"))
    teacher.save({"early_unet": teacher.network("unet")})
    few = {"num_teacher_samples": 1, "num_compared": 2, "max_steps": 1, "num_previews": 0, "comparison::measures": {}}
    scales = {"mask_guidance": 1, "early_guidance": 2}
    distil(teacher.path, tmp_path / "run", masks=masks_of(base), stages="student,compare", **few | scales)
    calls = read_json(tmp_path / "run/comparison.json")["rows"]["Network calls"]
    assert {side: own["value"] for side, own in calls.items()} == {"teacher": 6, "student": 2, "cut_teacher": 2}


def test_the_cache_holds_the_teachers_guided_sample_and_its_whole_decoding(base, tmp_path):
    few = {"num_teacher_samples": 1, "max_validation_cases": 1, "max_steps": 1, "num_previews": 0}
    parser = distil(base, tmp_path, stages="teach", mask_guidance=5, **few).parser
    request, cache = parser.get_parsed_content("split_requests").train[0], parser.get_parsed_content("trajectory_cache")
    assert cache.has(request) and cache.images.has(request)
    distil(base, tmp_path / "decoder", stages="light_decoder", mask_guidance=5, **few)
    assert not ModelFolder.open(tmp_path / "decoder").manifest.is_student
    item = parser.get_parsed_content("student_patches")[0]
    noise = cache.read(request, "positions")[0].float()
    teacher = parser.get_parsed_content("teacher_synthesizer")
    teacher.body_label, whole = None, ModelFolder.open(base).codec().decode(item["image"][None])[0]
    guided = teacher(request.load(), modality="ct", noise=noise).array
    teacher.guidance = {}
    unguided = teacher(request.load(), modality="ct", noise=noise).array
    cached = teacher.intensity.restore(whole.numpy(), "ct")
    assert relative_error(cached, guided) < min(0.005, relative_error(unguided, guided) / 3)

    patch = parser.get_parsed_content("light_decoder_patches")[3, 0]
    windows = item["image"].unfold(1, 4, 1).unfold(2, 4, 1).unfold(3, 4, 1).movedim(0, 3)
    (corner,) = (windows == patch["latent"]).flatten(3).all(3).nonzero().tolist()
    assert any(corner)
    assert torch.allclose(whole[:, *(slice(2 * low, 2 * low + 8) for low in corner)], patch["image"], atol=1e-3)

    # A latent voxel is scored if the patch has every neighbour that it has in the whole.
    outside = torch.ones_like(item["image"][:1])
    box = [slice(low, low + 4) for low in corner]
    outside[:, *box] = 0
    beside_a_cut = torch.nn.functional.max_pool3d(outside, 3, stride=1, padding=1)[:, *box]
    assert torch.equal(patch["valid"], 1 - beside_a_cut.contiguous().kron(torch.ones(1, 2, 2, 2)))
    few["light_decoder_patches::patch_size"] = [99] * 3
    parser = distil(base, tmp_path, stages="teach", mask_guidance=5, **few).parser
    assert parser.get_parsed_content("light_decoder_patches")[0]["valid"].all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_steps": 15}, "samples in 2 call"),
        ({"solver": "multistep"}, "solver is multistep"),
        ({"mask_guidance": 1}, "guidance of 1.25 baked in"),
        ({"masks": None}, "from masks only"),
    ],
)
def test_generation_refuses_what_the_student_cannot_honour(student, base, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        run_config("generate", model_dir=student, output_dir=tmp_path, **{"masks": masks_of(base)} | settings)
    assert not list(tmp_path.glob("imagesTr/*"))


def test_a_student_is_no_base_for_training_and_no_maisi_model(student, base, tmp_path):
    with pytest.raises(UserError, match="no longer denoise"):
        run_config("pipeline", base_model=student, output_dir=tmp_path / "tuned", **QUICK)
    assert not list(tmp_path.glob("tuned/checkpoints"))
    with pytest.raises(UserError, match="student already"):
        distil(student, tmp_path / "again", masks=masks_of(base))
    with pytest.raises(UserError, match="few-step student"):
        export_maisi(student, tmp_path / "maisi")


def test_wrong_inputs_are_refused_before_the_teacher_samples(student, base, tmp_path):
    run, other = shutil.copytree(student, tmp_path / "run"), shutil.copytree(base / "model", tmp_path / "b/model")
    fewer = shutil.copytree(masks_of(base), tmp_path / "fewer", ignore=shutil.ignore_patterns("*000*", "*001*"))
    unet = ModelFolder(other).network("unet")
    next(unet.parameters()).data += 1
    ModelFolder(other).save({"unet": unet})
    for teacher, folder, settings, message in (
        (base, tmp_path / "new", {"masks": None}, "Set --masks"),
        (base, tmp_path / "new", {"text_guidance": 2}, "not sampled with a text"),
        (base, tmp_path / "b", {}, "is not from this run"),
        (base, run, {"mask_guidance": 3}, "mask_guidance was None"),
        (base, run, {"masks": fewer}, "gone"),
        (other, run, {"masks": masks_of(base), "accept_changes": True}, "another base_model"),
    ):
        with pytest.raises(UserError, match=message):
            distil(teacher, folder, **settings)
    assert len(list(tmp_path.glob("*/cache/teacher/*"))) == 1


def test_held_out_requests_share_no_mask_with_training_and_come_in_pairs(base):
    requests = TeacherRequests.of(
        plan_teacher_requests(ModelFolder.open(base), masks=masks_of(base), count=12, held_out=4)
    )
    trained, held_out = ([own.case.name for own in part] for part in (requests.train, requests.held_out))
    assert len(set(trained)) == 5 and not set(trained) & set(held_out) and held_out[::2] == held_out[1::2]
    assert len({own.name for own in requests.train + requests.held_out}) == 16


class Crash:
    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_STARTED, self, trainer)

    def __call__(self, trainer):
        if trainer.state.step == 2:
            raise UserError("planted crash")


def test_an_interrupted_run_ends_in_the_same_weights(student, base, tmp_path):
    for stage in ("student", "light_decoder"):
        with pytest.raises(UserError, match="planted crash"):
            distil(base, tmp_path, checkpoint_interval=1, **TRAINING, **{f"{stage}_handlers": [Crash()]})
        next(tmp_path.glob("cache/teacher/*/*")).write_bytes(b"cut short")
    distil(base, tmp_path, **TRAINING)
    assert results(tmp_path) == results(student)


@pytest.mark.parametrize(
    ("variant", "calls"),
    [("rflow-mr", 1), *(pytest.param(*own, marks=pytest.mark.slow) for own in [("ddpm-ct", 4), ("rflow-ct", 2)])],
)
def test_maisis_models_with_masks_or_from_nothing(variant, calls, tmp_path, monkeypatch):
    narrow_the_variants(monkeypatch)
    write_published(tmp_path / "hub", variant)
    teacher = import_maisi(variant, tmp_path / "teacher", weights_dir=tmp_path / "hub").model
    mask = save_nifti(tmp_path / "mask.nii.gz", ct_mask((32, 32, 32))) if teacher.has("controlnet") else None
    source = {"masks": mask, "output_size": None if mask else 32}
    few = {"num_teacher_samples": 2, "num_decoded_samples": 1, "max_validation_cases": 1, "student_steps": 1}
    distil(teacher.path, tmp_path / "run", num_calls=calls, optimizer="adamw", **source | few | TRAINING)
    model = monai_gen.load(tmp_path / "run", precision="fp32", quality_check="skip")
    sample, manifest = model.generate(mask), model.folder.manifest
    assert sample.image.shape == (1, 32, 32, 32) and sample.image.std() > 0
    assert manifest.sampling.num_steps == calls and manifest.licence == teacher.manifest.licence
    assert manifest.scans.modalities == teacher.manifest.scans.modalities[:2]


@pytest.mark.slow
@pytest.mark.parametrize("overlay", ["concatenate", "covariates", "vq"])
def test_other_conditioners_and_autoencoders(overlay, tmp_path, log):
    stages = {"stages": "autoencoder,diffusion,controlnet", "conditions": "spacing,position", "target_spacing": 9}
    run_config("pipeline", f"overlays/{overlay}", output_dir=tmp_path / "teacher", **QUICK | stages)
    masks = next(tmp_path.glob("teacher/phantoms/*"))
    source = {"masks": None, "mask_library": masks} if overlay == "vq" else {"masks": masks, "mask_split": "training"}
    distil(tmp_path / "teacher", tmp_path / "run", student_patch_size=[4] * 3, max_steps=1, num_compared=2, **source)
    assert read_json(tmp_path / "run/comparison.json")["rows"]["Network calls"]["student"]["value"] == 2
    assert ("a KL one of MONAI's, so there is no light_decoder stage" in log.text) == (overlay == "vq")


@pytest.mark.slow
def test_two_ranks_train_as_a_batch_of_two(base, tmp_path):
    settings = SHORT | {"base_model": base, "masks": masks_of(base), "optimizer": "adamw"}
    run_process(command("few_steps", ranks=2, output_dir=tmp_path / "two", **settings))
    distil(base, tmp_path / "one", batch_size=2, optimizer="adamw", **TRAINING)

    def kernels(run, part):
        return torch.cat([x.flatten() for _, x in sorted(ModelFolder.open(run).tensors(part).items()) if x.ndim == 5])

    for part in ("unet", "controlnet"):
        start, one, two = (kernels(run, part) for run in (base, tmp_path / "one", tmp_path / "two"))
        assert relative_error(two - start, one - start) < 0.02
    assert (
        read_json(tmp_path / "two/comparison.json")["rows"]["PSNR against the teacher's, dB"]["student"]["count"] == 4
    )


def distil_on_sim(teacher, folder):
    distil(teacher, folder, device="sim", student_steps=1, num_teacher_samples=2, num_compared=2)


@pytest.mark.slow
def test_on_another_device(base, tmp_path):
    with sim_process() as call:
        assert not call(watched, distil_on_sim, base, tmp_path)
    assert len(read_json(tmp_path / "comparison.json")["rows"]) >= 6


@pytest.mark.slow
def test_the_report_and_a_packaged_bundle_take_a_student(student, base, tmp_path):
    samples, data = student / "comparison/student", masks_of(base).parent
    measures = {"measures": "intensity,autoencoder", "precision": "fp32"}
    run_config("evaluate", model_dir=student, samples=samples, data=data, output_dir=tmp_path / "report", **measures)
    assert read_json(tmp_path / "report/report.json")["measures"]["autoencoder"]["figures"]["psnr"]["value"]
    run_config("package", model_dir=student, bundle_dir=tmp_path / "bundle")
    mask = next(masks_of(base).iterdir())
    packaged, own = (monai_gen.load(x, precision="fp32").generate(mask).image for x in (tmp_path / "bundle", student))
    assert own.std() > 0 and (packaged - own).abs().max() < 0.002
