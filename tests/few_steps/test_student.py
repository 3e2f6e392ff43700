"""For Gaussian data the ideal denoiser, its trajectories and the ideal student are all known in closed form."""

import pytest
import torch
from monai.networks.schedulers import DDPMScheduler
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from monai_gen.diffusion.process import FlowProcess, process_for
from monai_gen.diffusion.student import StudentProcess
from monai_gen.engines import DiffusionTrainer, OptimizerStep, StudentTrainer, WarmupDecay
from monai_gen.errors import UserError
from monai_gen.generation.trajectories import trajectory
from monai_gen.inferers import Sampler
from monai_gen.metrics.lesions import drawn_lesions, lesion_contrasts
from monai_gen.networks import Denoiser, Guided
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.tuning.mask_embedding import bit_planes
from monai_gen.runner import plan_recipe
from monai_gen.weights.families.distillation import new_light_autoencoder
from monai_gen.weights.maisi.variants import DDPM_SCHEDULE, VARIANTS
from tests.support import latent_items, relative_error, small_controlnet, small_denoiser, small_unet

MEAN, DEVIATION = 2.0, 0.5
PROCESSES = {
    "flow": FlowProcess(shift=1.5),
    "epsilon": process_for(DDPMScheduler(**DDPM_SCHEDULE)),
    "v": process_for(DDPMScheduler(**DDPM_SCHEDULE, prediction_type="v_prediction")),
}


class Ideal(nn.Module):
    def __init__(self, process):
        super().__init__()
        self.process = process

    def forward(self, noisy, timesteps, _conditions=None):
        alpha, sigma = (value.view(-1, 1, 1, 1, 1) for value in self.process.mixture(timesteps))
        standard = (noisy - alpha * MEAN) / ((alpha * DEVIATION) ** 2 + sigma**2)
        return self.process.target(MEAN + alpha * DEVIATION**2 * standard, sigma * standard, timesteps)


class LineForEachCall(nn.Module):
    def __init__(self, timesteps):
        super().__init__()
        self.known, self.lines = torch.tensor(timesteps), nn.Parameter(torch.zeros(len(timesteps), 2))

    def forward(self, x, timesteps):
        gain, offset = self.lines[(self.known == timesteps[0]).nonzero().item()]
        return gain * x + offset


def student_process(teacher, calls, **options):
    timesteps = teacher.sampling_timesteps(calls, (4, 4, 4)).tolist()
    return StudentProcess(teacher=teacher, call_timesteps=timesteps, **options)


def exact_position(noise, process, tau):
    alpha, sigma = process.mixture(torch.tensor(process.call_timesteps[0]))
    standard = (noise - alpha * MEAN) / ((alpha * DEVIATION) ** 2 + sigma**2).sqrt()
    return (1 - tau) * MEAN + (((1 - tau) * DEVIATION) ** 2 + tau**2) ** 0.5 * standard


@pytest.mark.parametrize("name", PROCESSES)
def test_a_trajectory_is_the_exact_flow_and_ends_in_the_teachers_own_sample(name):
    process, noise, teacher = student_process(PROCESSES[name], 4), torch.randn(1, 1, 8, 8, 8), Ideal(PROCESSES[name])
    sampler = Sampler(num_steps=23)  # None of its later timesteps is the student's.
    found = trajectory(sampler, noise, teacher, None, process.taus)
    assert found.shape[1] == 5 and torch.equal(found[:, -1], sampler(noise, teacher))
    for position, tau in zip(found.unbind(1), process.taus, strict=True):
        assert relative_error(position, exact_position(noise, process, tau)) < 0.012


def trained_student(process, positions, **options):
    student = Denoiser(LineForEachCall(process.call_timesteps), process, conditioners=[])
    optimizer = torch.optim.Adam(student.parameters(), 0.3, betas=(0.7, 0.9))
    StudentTrainer(
        denoiser=student,
        loss_function="l2",
        optimizer=OptimizerStep(optimizer, schedule=WarmupDecay(100, 0)),
        train_data_loader=[{"image": positions[:, -1], "positions": positions[:, :-1].flatten(1, 2)}] * 100,
        max_steps=100,
        device="cpu",
        precision="fp32",
        **options,
    ).run()
    return student


@pytest.mark.parametrize(
    ("name", "calls", "options"),
    [("flow", 2, {}), ("flow", 4, {}), ("epsilon", 2, {"variety_weight": 2}), ("v", 1, {})],
)
def test_a_student_learns_the_exact_map_which_the_teacher_misses_in_as_few_steps(name, calls, options):
    process, teacher = student_process(PROCESSES[name], calls), Ideal(PROCESSES[name])
    positions = trajectory(Sampler(num_steps=30), torch.randn(1, 1, 4, 4, 4), teacher, None, process.taus)
    student = trained_student(process, positions, **options)
    noise, sampler = torch.randn(1, 1, 8, 8, 8), Sampler(num_steps=calls, solver="euler")
    exact = exact_position(noise, process, 0.0)
    assert relative_error(sampler(noise, student), exact) < 0.03
    assert relative_error(sampler(noise, teacher), exact) > 0.25


@pytest.mark.parametrize(("calls", "weight", "deviation"), [(2, 0, 0.5), (2, 1, 0.559), (1, 1, 0.559)])
def test_variety_weight_restores_the_variance_that_a_student_cannot_predict(calls, weight, deviation):
    process, (noise, hidden) = student_process(FlowProcess(), calls), torch.randn(2, 1, 1, 32, 32, 32)
    latent = MEAN + 0.5 * noise + 0.25 * hidden
    positions = torch.stack([torch.lerp(latent, noise, tau) for tau in process.taus], dim=1)
    student = trained_student(process, positions, variety_weight=weight)
    sample = Sampler(num_steps=calls, solver="euler")(torch.randn_like(noise), student)
    assert (sample.mean().item(), sample.std().item()) == pytest.approx((MEAN, deviation), abs=0.015)


def test_a_student_of_a_noise_predictor_does_not_magnify_its_errors():
    teacher, noisy, first = PROCESSES["epsilon"], torch.zeros(1, 1, 1, 1, 1), torch.tensor([999.0])
    errors = [own.split(noisy + 0.01, noisy, first)[0].abs() for own in (teacher, student_process(teacher, 2))]
    assert errors[0] > 0.5 and errors[1] <= 0.01


def test_the_unet_trains_beside_its_controlnet_with_stock_monais_gradients():
    unet, controlnet = small_unet(), small_controlnet()
    batch = {key: value[None] for key, value in latent_items(1)[0].items() if key != "case"}
    x, time, classes = batch["image"], torch.tensor([600.0]), batch["modality"]
    parameters = [*unet.parameters(), *controlnet.parameters()]
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        down, middle = controlnet(x, time, bit_planes(batch["label"], 8), class_labels=classes)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        stock = unet(x, time, class_labels=classes, spacing_tensor=batch["spacing"], **residuals)
        wanted = torch.autograd.grad(stock.square().sum(), parameters)
    conditioners = [*conditioners_for(unet), MaskConditioner()]
    ours = Denoiser(unet, FlowProcess(), conditioners=conditioners, controlnet=controlnet, train_unet=True)
    found = torch.autograd.grad(ours(x, time, ours.embedded(ours.inputs(batch))).square().sum(), parameters)
    for own, reference in zip(found, wanted, strict=True):
        assert (own - reference).norm() <= 1e-3 * reference.norm() + 1e-4


def test_a_student_refuses_what_it_cannot_honour():
    student = small_denoiser(control=True, process=student_process(FlowProcess(), 2, guidance={"mask": 1.5}))
    batch = {key: value[None] for key, value in latent_items(1)[0].items() if key != "case"}
    conditions = Guided(student).prepare(batch, {"mask": 1.5, "modality": 0})
    assert not conditions.guides
    for guidance in ({"mask": 1}, {"mask": 2}, {"modality": 2}):
        with pytest.raises(UserError, match="baked in"):
            Guided(student).prepare(batch, guidance)
    for options, message in (
        ({"num_steps": 4, "solver": "euler"}, "--num_calls 4"),
        ({"num_steps": 2}, "solver is multistep"),
        ({"timesteps": [1000, 300], "solver": "euler"}, "timesteps are set"),
    ):
        with pytest.raises(UserError, match=message):
            Sampler(**options)(batch["image"], student, conditions)
    with pytest.raises(UserError, match="no longer denoise"):
        DiffusionTrainer(denoiser=student)


def test_the_light_decoder_for_maisi_has_under_a_tenth_of_the_arithmetic():
    architecture = VARIANTS["rflow-ct"].networks["autoencoder"].architecture
    channels = plan_recipe(None, "maisi", family="few_steps").student_channels

    def flops(autoencoder):
        with FlopCounterMode(display=False) as counter:
            assert autoencoder.decode(torch.empty(1, 4, 32, 32, 32)).shape == (1, 1, 128, 128, 128)
        return counter.get_total_flops()

    with torch.device("meta"), torch.no_grad():
        teacher = architecture.build()
        heavy, light = flops(teacher), flops(new_light_autoencoder(teacher, channels, None, 0))
    assert heavy == pytest.approx(6.7e12, rel=0.02) and 0 < light < heavy / 10


def test_a_lesion_counts_as_drawn_from_half_of_the_usual_contrast():
    label, image = torch.ones(40, 12, 12, dtype=torch.uint8), torch.full((40, 12, 12), 0.6)
    for place, (width, contrast) in enumerate([(3, -0.2), (3, -0.12), (2, -0.08), (4, 0.2)]):
        box = slice(10 * place + 3, 10 * place + 3 + width), slice(4, 6), slice(4, 6)
        label[box], image[box] = 6, 0.6 + contrast
    found = lesion_contrasts(image, label, [6])
    assert torch.allclose(found[:, 1:], torch.tensor([[3, -0.2], [3, -0.12], [2, -0.08], [4, 0.2]]), atol=1e-6)
    assert drawn_lesions(found, found[:1]) == [True, True, False, False]
