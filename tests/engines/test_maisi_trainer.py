import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from monai.engines import PrepareBatchExtraInput
from monai.inferers import SimpleInferer
from monai.networks.schedulers import DDPMScheduler

from monai_gen.engines import MAISIControlNetTrainer
from tests.support import relative_error, small_controlnet, small_unet

REGIONS = {"include_top_region_index_input": True, "include_bottom_region_index_input": True}
EXTRA_KEYS = ("dim", "spacing", "top_region_index", "bottom_region_index")


def setup(prediction="epsilon", loss=None, inferer=None, **options):
    unet, controlnet = small_unet(num_class_embeds=None, **REGIONS), small_controlnet(num_class_embeds=None)
    stock = copy.deepcopy(unet).requires_grad_(False), copy.deepcopy(controlnet)
    batch = {
        "image": torch.randn(2, 2, 4, 4, 4),
        "label": torch.tensor([0.0, 23, 129, 200])[torch.randint(4, (2, 1, 16, 16, 16))],
        "dim": torch.full((2, 3), 16),
        "spacing": torch.rand(2, 3) * 100,
        "top_region_index": torch.eye(4)[:2] * 100,
        "bottom_region_index": torch.eye(4)[2:] * 100,
    }
    scheduler = DDPMScheduler(
        schedule="scaled_linear_beta", beta_start=0.0015, beta_end=0.0195, prediction_type=prediction
    )
    optimizer = torch.optim.SGD(controlnet.parameters(), 0.0)
    loss, inferer = loss or torch.nn.L1Loss(reduction="none"), inferer or SimpleInferer()
    trainer = MAISIControlNetTrainer(
        "cpu", 1, [batch], controlnet, unet, optimizer, loss, inferer, scheduler, **options
    )
    return trainer, batch, *stock


def test_the_arguments_are_the_zoos_in_order():
    names = """device max_epochs train_data_loader controlnet diffusion_unet optimizer loss_function inferer
    noise_scheduler epoch_length non_blocking prepare_batch iteration_update postprocessing key_train_metric
    additional_metrics metric_cmp_fn train_handlers amp event_names event_to_attr decollate optim_set_to_none to_kwargs
    amp_kwargs hyper_kwargs"""
    assert list(inspect.signature(MAISIControlNetTrainer).parameters) == names.split()


@pytest.mark.parametrize(
    ("weight", "options"), [(100, {}), (0.25, {"prepare_batch": PrepareBatchExtraInput({k: k for k in EXTRA_KEYS})})]
)
def test_loss_and_every_gradient_match_an_independent_computation(weight, options):
    hyper = {"weighted_loss": weight, "weighted_loss_label": [23, 129], "scale_factor": 1.3}
    trainer, batch, unet, controlnet = setup(hyper_kwargs=hyper, **options)
    torch.manual_seed(5)
    trainer.run()

    torch.manual_seed(5)
    noise, times = torch.randn(2, 2, 4, 4, 4), torch.randint(0, 1000, (2,))
    power = torch.cumprod(1 - torch.linspace(0.0015**0.5, 0.0195**0.5, 1000) ** 2, 0)[times].view(2, 1, 1, 1, 1)
    noisy = power.sqrt() * 1.3 * batch["image"] + (1 - power).sqrt() * noise
    down, middle = controlnet(noisy, times, torch.cat([batch["label"] // 2**bit % 2 for bit in range(8)], dim=1))
    extra = {f"{key}_tensor": batch[key] for key in EXTRA_KEYS[1:]}
    prediction = unet(noisy, times, down_block_additional_residuals=down, mid_block_additional_residual=middle, **extra)
    coarse = F.interpolate(batch["label"], (4, 4, 4), mode="nearest")
    loss = (torch.where((coarse == 23) | (coarse == 129), weight, 1.0) * (prediction - noise).abs()).mean()
    loss.backward()

    output = trainer.state.output
    assert float(output["loss"]) == pytest.approx(loss.item(), rel=1e-5)
    assert torch.equal(output["image"], batch["image"]) and torch.equal(output[1]["label"], batch["label"][1])
    largest = max(parameter.grad.norm() for parameter in controlnet.parameters())
    for (name, ours), theirs in zip(trainer.controlnet.named_parameters(), controlnet.parameters(), strict=True):
        if name.endswith("to_k.bias"):  # Softmax ignores it, so its gradient is rounding alone.
            assert ours.grad.norm() < 1e-5 * largest
        else:
            assert (ours.grad - theirs.grad).norm() < 1e-3 * theirs.grad.norm(), name
    assert not trainer.denoiser.unet.training


def test_the_loss_function_inferer_and_schedulers_target_are_used():
    def doubling(inputs, network, *arguments):
        return 2 * network(inputs, *arguments)

    outputs = []
    for inferer in (None, doubling):
        torch.manual_seed(3)
        trainer, batch, *_ = setup("sample", torch.nn.MSELoss(), inferer)
        trainer.run()
        outputs.append(trainer.state.output)
        assert float(outputs[-1]["loss"]) == pytest.approx(F.mse_loss(outputs[-1]["pred"], batch["image"]).item())
    assert relative_error(outputs[1]["pred"], 2 * outputs[0]["pred"]) < 1e-6
