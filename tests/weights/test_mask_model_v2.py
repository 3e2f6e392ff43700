"""The figures called NVIDIA's are from its own class, at commit 450e8ea of NVIDIA-Medtech/NV-Generate-CTMR."""

import hashlib
import json
import zlib

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.generation import plan_samples
from monai_gen.inferers import StreamingDecoder, mask_sampler
from monai_gen.inferers.mask_context import context_v2
from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.weights.maisi.importing import import_maisi
from monai_gen.weights.maisi.variants import VARIANTS
from tests.support import read_json, run_config
from tests.weights.published import MASK_SCALE, ct_mask, write_published

SLOTS = """liver, spleen, stomach, pancreas, colon, left kidney, right kidney, lung, gallbladder, lung tumor,
pancreatic tumor, hepatic tumor, colon cancer primaries, bone lesion"""


def test_the_tensors_have_nvidias_names_and_shapes():
    network = VARIANTS["rflow-ct"].mask_networks_v2["mask_unet"].architecture.skeleton()
    shapes = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    digest = hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()[:16]
    assert (len(shapes), sum(map(torch.numel, network.parameters())), digest) == (566, 204_839_620, "21412c08b61a981b")


@torch.no_grad()
def test_the_network_gives_nvidias_output(narrow):
    def drawn(name, shape):
        return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()

    def weights(name, like):
        if like.ndim > 1:
            return drawn(name, like.shape) * like[0].numel() ** -0.5
        return drawn(name, like.shape) * 0.3 + name.endswith("weight")

    network = VARIANTS["rflow-ct"].mask_networks_v2["mask_unet"].architecture.build()
    network.load_state_dict({name: weights(name, like) for name, like in network.state_dict().items()})
    spacing = torch.tensor([[1.5, 1.5, 2.0], [0.8, 1.0, 3.0]])
    output = network(
        drawn("x", (2, 4, 8, 8, 16)), torch.tensor([700.0, 120.0]), drawn("context", (2, 1, 19)), spacing_tensor=spacing
    )
    nvidias = [-2.1142, -0.9098, -0.4397, 0.4005, -0.4335, -2.0421, -2.1546, 1.591]
    assert output[:, :, 3, 4, 5].flatten().tolist() == pytest.approx(nvidias, abs=1e-3)


def test_each_size_and_each_trait_has_its_slot(log):
    for slot, name in enumerate(" ".join(SLOTS.split()).split(", ")):
        assert context_v2({name: 0.25}) == [0.25 if index == slot else -1 for index in range(19)]
    assert context_v2({}, demographics={"Age": 60, "sex": "f", "BMI": "30"})[13:] == [-1, 0.5, 0, -1, 0.4, -1]
    assert context_v2({}, anatomy=[128], demographics={"sex": "M", "weight": 80})[13:] == [0.5, -1, 1, 0.4, -1, -1]
    assert not log.text
    context_v2({"liver": 0.5, "lung": 0.5}, demographics={"age": 6})
    assert "one size at a time" in log.text and "trained on 19 to 87" in log.text


@pytest.mark.parametrize(
    ("demographics", "cause"),
    [
        ({"height": 170}, "trained on: age, sex, weight, bmi"),
        ({"weight": 70, "bmi": 24}, "Keep one"),
        ({"age": 130}, "from 0 to 120"),
        ({"age": "old"}, "from 0 to 120"),
        ({"bmi": float("nan")}, "from 0 to 75"),
        ({"sex": 1}, "F or M"),
    ],
)
def test_a_patient_that_cannot_be_drawn_is_refused(demographics, cause):
    with pytest.raises(UserError, match=cause):
        context_v2({}, demographics=demographics)


@torch.no_grad()
def test_a_mask_matches_an_independent_guided_loop(imported, monkeypatch):
    model, networks = imported[2]
    monkeypatch.setattr(mask_sampler, "clean_ct_mask", lambda label, **_: label)
    monkeypatch.setattr(mask_sampler, "torch_generator", lambda *_: torch.Generator().manual_seed(3))
    decoder = StreamingDecoder(precision="fp32")
    assert MaskSampler(model, decoder=decoder, device=torch.device("cpu")).sampler.num_steps == 100
    (request,) = plan_samples(
        model, anatomy_sizes={"spleen": 0.7}, demographics={"age": 30}, spacing=(1, 2, 3), output_size=(32, 32, 32),
        mask_steps=4, decoder=decoder,
    )  # fmt: skip
    mask = request.load()

    latent, null = torch.randn(1, 4, 8, 8, 8, generator=torch.Generator().manual_seed(3)), -torch.ones(1, 1, 19)
    context, spacing, ratio = null.clone(), torch.tensor([[100.0, 200, 300]]), 8 / 32
    context[0, 0, 1], context[0, 0, 14] = 0.7, 0.25
    times = [ratio * t / (1 + (ratio - 1) * t) for t in (1, 0.75, 0.5, 0.25, 0)]
    for time, following in zip(times, times[1:], strict=False):
        given, free = (
            networks["mask_unet"](latent, torch.tensor([1000 * time]), own, spacing_tensor=spacing)
            for own in (context, null)
        )
        latent = latent + (time - following) * (free + 2 * (given - free))
    table = np.array([label for label in (*range(133), 200) if label not in (2, 16, 18, 20, 21, 116, 117, 130, 131)])
    expected = table[networks["mask_autoencoder"].decode(latent / MASK_SCALE).argmax(1)]
    assert mask.spacing == (1, 2, 3) and len(np.unique(expected)) > 10 and (mask.array == expected).mean() > 0.999


def test_a_larger_image_is_filled_by_a_mask_drawn_at_a_wider_spacing(imported, monkeypatch):
    told = []
    monkeypatch.setattr(
        MaskSampler, "_decoded", lambda _, sizes, spacing, key: told.append(spacing) or ct_mask((32,) * 3)
    )
    (request,) = plan_samples(imported[2][0], generate_masks=True, output_size=(64, 64, 16), spacing=(1, 1, 3))
    mask = request.load()
    assert told == [[2, 2, 3]] and (mask.shape, mask.spacing) == ((64, 64, 16), (1, 1, 3))
    assert mask.array[0, 4:-4, 4:-4].all()


def test_from_a_name_to_a_pair_by_demographics(imported, narrow, tmp_path, monkeypatch):
    hub, asked = imported[2][0].path.with_name("hub"), {}

    def download(repo_id, filename, revision):
        asked[filename] = revision
        return hub / filename

    drawn = ct_mask((32, 32, 32))
    drawn[22:26, 22:26, 4:8] = 129
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(MaskSampler, "_decoded", lambda *_: drawn)
    monkeypatch.chdir(tmp_path)
    settings = {"output_size": 32, "num_steps": 1, "quality_check": "skip"}
    run_config("maisi:generate", demographics={"age": 60, "sex": "F"}, **settings)
    assert asked.pop("models/mask_generation_diffusion_unet_v2.pt") == "main"
    assert len(asked["models/diff_unet_3d_rflow-ct.pt"]) == 40
    index = read_json(tmp_path / "samples/dataset.json")
    assert index["training"][0]["demographics"] == {"age": 60, "sex": "F"} and index["labels"]["129"] == "kidney mass"
    assert set(np.unique(nib.load(tmp_path / "samples/labelsTr/sample_000.nii.gz").dataobj)) == {0, 1, 28, 129, 200}
    asked.clear()
    run_config("maisi:generate", demographics={"age": 61}, accept_changes=True, **settings)
    assert read_json(tmp_path / "samples/dataset.json")["training"][0]["demographics"] == {"age": 61} and not asked


def test_a_folder_keeps_its_version_and_either_can_be_chosen(imported, narrow, tmp_path):
    def version(name, **options):
        model = import_maisi("rflow-ct", tmp_path / name, weights_dir=tmp_path, mask_model=True, **options).model
        return {10: 1, 19: 2}[model.stored("mask_unet").architecture.arguments["cross_attention_dim"]]

    write_published(tmp_path, "rflow-ct", masks=1)
    assert version("old") == 1
    name = "models/mask_generation_diffusion_unet_v2.pt"
    (tmp_path / name).write_bytes((imported[2][0].path.with_name("hub") / name).read_bytes())
    assert (version("old"), version("new"), version("chosen", mask_model_version=1)) == (1, 2, 1)
    with pytest.raises(UserError, match="already holds version 1"):
        version("old", mask_model_version=2)
