"""The autoencoder's options, distillation and the image-space loss, each against a calculation by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets import VQVAE, PatchDiscriminator

from monai_gen.engines import AutoencoderTrainer, DiffusionTrainer, DistillationTrainer
from monai_gen.errors import UserError
from monai_gen.losses.image_space import ImageSpaceLoss
from monai_gen.networks import Codec
from tests.support import latent_items, relative_error, small_autoencoder, small_denoiser

CPU = {"device": "cpu", "precision": "fp32", "decollate": False}


def one_step(kind, network, batch, steps=1, rate=0.0, **options):
    batches = batch if isinstance(batch, list) else [batch]
    trainer = kind(
        optimizer=torch.optim.SGD(network.parameters(), rate),
        train_data_loader=batches,
        max_steps=steps,
        **CPU,
        **options,
    )
    trainer.run()
    return trainer.state.output


def small_vq():
    return VQVAE(3, 1, 1, (4,), 1, (4,), (2, 4, 1, 1), (2, 4, 1, 1, 0), num_embeddings=16, embedding_dim=2, decay=0.9)


def test_other_keys_give_the_input_and_the_target():
    network, batch = small_autoencoder(), {"noisy": torch.rand(1, 1, 8, 8, 8), "clean": torch.rand(1, 1, 8, 8, 8)}
    output = one_step(AutoencoderTrainer, network, batch, autoencoder=network, input_key="noisy", target_key="clean")
    assert relative_error(output["mean"], network.encode(batch["noisy"])[0]) < 1e-5
    assert output["l1_loss"] == pytest.approx(float((output["pred"] - batch["clean"]).abs().mean()))
    with pytest.raises(UserError, match="no 'image', only noisy, clean"):
        one_step(AutoencoderTrainer, network, batch, autoencoder=network)


def test_latent_dropout_zeroes_its_share():
    network, seen = small_autoencoder(), []
    network.post_quant_conv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    one_step(
        AutoencoderTrainer, network, {"image": torch.rand(2, 1, 32, 32, 32)}, autoencoder=network, latent_dropout=0.3
    )
    assert float((seen[0] == 0).float().mean()) == pytest.approx(0.3, abs=0.04)


def test_feature_matching_counts_from_the_adversarial_start():
    network, critic = small_autoencoder(), PatchDiscriminator(3, 2, 1, num_layers_d=1, kernel_size=3, norm="instance")
    batch, optimizer = {"image": torch.rand(1, 1, 16, 16, 16)}, torch.optim.SGD(critic.parameters(), 0.0)
    options = {
        "discriminator": critic,
        "discriminator_optimizer": optimizer,
        "feature_matching_weight": 2,
        "adversarial_start": 1,
    }
    assert "feature_matching_loss" not in one_step(AutoencoderTrainer, network, batch, autoencoder=network, **options)
    output = one_step(AutoencoderTrainer, network, batch, steps=2, autoencoder=network, **options)
    layers = list(zip(critic(output["pred"]), critic(batch["image"]), strict=True))[:-1]
    assert output["feature_matching_loss"] == pytest.approx(
        2 * float(sum(F.l1_loss(*pair) for pair in layers)) / len(layers), rel=1e-4
    )


def test_a_vq_codebook_is_all_used_and_survives_a_bad_batch():
    network, image = small_vq(), torch.rand(1, 1, 16, 16, 16)
    one_step(AutoencoderTrainer, network, {"image": image}, steps=30, autoencoder=network)
    assert len(network.eval().index_quantize(image).unique()) >= 14
    before = copy.deepcopy(network.state_dict())
    one_step(AutoencoderTrainer, network, {"image": image * torch.nan}, rate=0.1, autoencoder=network)
    assert all(torch.equal(value, before[key]) for key, value in network.state_dict().items())
    codec = Codec(network)
    assert relative_error(codec.decode(codec.encode(image)[0]), network(image)[0]) < 1e-5 and codec.factor == 2


@pytest.mark.parametrize(
    ("term", "reached"),
    [("l1", {"encoder", "decoder"}), ("decoder", {"decoder"}), ("latent", {"encoder"}), ("encoder", {"encoder"})],
)
def test_each_distillation_term_sends_gradients_to_its_half(term, reached):
    student, teacher = small_autoencoder(), small_autoencoder()

    class OneTerm(DistillationTrainer):
        def losses(self, batch, output):
            return {term: super().losses(batch, output)[term]}

    batch = {"image": torch.rand(1, 1, 8, 8, 8)}
    output = one_step(OneTerm, student, batch, student=student, teacher=teacher)
    halves = {name: getattr(student, name).parameters() for name in ("encoder", "decoder")}
    assert {name for name, own in halves.items() if any(p.grad is not None and p.grad.any() for p in own)} == reached
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert relative_error(output["teacher_of_student"], teacher.decode(output["latent"])) < 1e-5


def test_the_image_loss_decodes_only_samples_with_little_noise():
    denoiser, codec = small_denoiser(), Codec(small_autoencoder())
    batch = torch.utils.data.default_collate(latent_items(2))

    class FixedTimes(DiffusionTrainer):
        def sample_timesteps(self, latent):
            return torch.tensor([200.0, 800.0])

        def losses(self, batch, output):
            return {"image": super().losses(batch, output)["image"]}

    output = one_step(FixedTimes, denoiser, batch, denoiser=denoiser, image_loss=ImageSpaceLoss(codec.decode, 3.0, 0.3))
    images = [codec.autoencoder.decode(x[:1]) for x in (output["noisy"] + 0.2 * output["pred"], batch["image"])]
    assert output["sample_loss"].tolist() == pytest.approx([3 * float(F.l1_loss(*images)), 0], rel=1e-4)
    assert denoiser.unet.conv_in.conv.weight.grad.any() and all(p.grad is None for p in codec.autoencoder.parameters())
