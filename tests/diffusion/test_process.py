import pytest
import torch
from monai.networks.schedulers import DDIMScheduler, DDPMScheduler, RFlowScheduler

from monai_gen.diffusion.process import FlowProcess, process_for
from monai_gen.diffusion.solvers import solve
from monai_gen.errors import UserError
from tests.support import relative_error

MAISI_TABLE = {"schedule": "scaled_linear_beta", "beta_start": 0.0015, "beta_end": 0.0195}
SCHEDULERS = {
    "epsilon": lambda: DDPMScheduler(**MAISI_TABLE),
    "sample": lambda: DDPMScheduler(prediction_type="sample"),
    "v": lambda: DDIMScheduler(schedule="cosine", prediction_type="v_prediction"),
    "flow": lambda: RFlowScheduler(use_discrete_timesteps=False),
    "shifted flow": lambda: RFlowScheduler(use_timestep_transform=True, base_img_size_numel=512),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_noising_and_targets_match_monai_and_split_inverts_them(name):
    scheduler = SCHEDULERS[name]()
    process, (clean, noise), times = process_for(scheduler), torch.randn(2, 3, 2, 4, 4, 4), torch.tensor([20, 500, 900])
    noisy = process.add_noise(clean, noise, times)
    assert relative_error(noisy, scheduler.add_noise(clean, noise, times)) < 1e-5
    expected = {"epsilon": noise, "sample": clean, "flow": clean - noise, "shifted flow": clean - noise}.get(name)
    expected = scheduler.get_velocity(clean, noise, times) if expected is None else expected
    assert relative_error(process.target(clean, noise, times), expected) < 1e-5
    assert relative_error(torch.stack(process.split(expected, noisy, times)), torch.stack([clean, noise])) < 1e-4


def gaussian_error(process, solver, steps, mean=2.0, deviation=0.5):
    """With the exact denoiser of N(2, 0.5), the flow from each noise value is known in closed form."""

    def predict(noisy, times):
        alpha, sigma = process.mixture(times)
        residual = (noisy - alpha * mean) / (alpha**2 * deviation**2 + sigma**2)
        return process.target(mean + alpha * deviation**2 * residual, sigma * residual, times)

    noise = torch.randn(1, 1, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    alpha, sigma = process.mixture(process.sampling_timesteps(steps, noise.shape[2:])[:1])
    exact = mean + deviation * (noise - alpha * mean) / (alpha**2 * deviation**2 + sigma**2).sqrt()
    return relative_error(solve(predict, process, noise, num_steps=steps, solver=solver), exact)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_solvers_reach_the_exact_gaussian_sample(name):
    process = process_for(SCHEDULERS[name]())
    assert gaussian_error(process, "euler", 50) < 0.06
    assert gaussian_error(process, "euler", 1000) < 0.01
    assert gaussian_error(process, "multistep", 50) < 0.01
    assert gaussian_error(process, "multistep", 15) < gaussian_error(process, "euler", 30)
    assert gaussian_error(process, "tapered", 15) < gaussian_error(process, "euler", 30)
    assert gaussian_error(process, "tapered", 1000) < 0.01


def test_tapered_steps_are_shorter_at_both_ends():
    called = []

    def predict(noisy, timesteps):
        called.append(timesteps.item())
        return noisy

    solve(predict, process_for(RFlowScheduler()), torch.zeros(1, 1, 4, 4, 4), num_steps=3, solver="tapered")
    # Halfway between thirds and the cosine's 3/4 and 1/4.
    assert called == pytest.approx([1000, 1000 * 17 / 24, 1000 * 7 / 24])


def test_flow_times_are_shifted_by_size_in_float32():
    times = process_for(RFlowScheduler(use_timestep_transform=True)).sampling_timesteps(30, (128, 128, 128))
    plain = 1 - torch.arange(30) / 30
    torch.testing.assert_close(times, 1000 * 4 * plain / (1 + 3 * plain))


def test_logit_normal_levels_have_the_declared_distribution():
    process = process_for(RFlowScheduler(sample_method="logit-normal", loc=0.5, scale=1.5))
    logits = process.training_levels(torch.rand(100_000), (4, 4, 4)).double().logit(1e-9)
    assert (float(logits.mean()), float(logits.std())) == pytest.approx((0.5, 1.5), abs=0.03)


def test_discrete_times_fall_strictly_and_too_many_are_refused():
    process = process_for(DDPMScheduler())
    for steps in (1, 7, 400, 1000):
        times = process.sampling_timesteps(steps, (4, 4, 4))
        assert len(times) == steps and times[0] == 999 and times[-1] >= 0 and (times.diff() < 0).all()
    with pytest.raises(UserError, match="num_steps"):
        process.sampling_timesteps(1001, (4, 4, 4))


def test_bf16_input_is_noised_in_float32():
    clean = torch.randn(1, 1, 2, 2, 2).bfloat16()
    assert process_for(DDPMScheduler()).add_noise(clean, clean, torch.tensor([3])).dtype == torch.float32


def test_a_solver_takes_explicit_times_and_reports_each_estimate():
    # With the prediction x0 - eps = -noisy, each Euler step multiplies by one less its length.
    seen = []
    result = solve(
        lambda noisy, _: -noisy,
        FlowProcess(),
        torch.ones(1, 1, 1, 1, 1),
        solver="euler",
        timesteps=torch.tensor([1000.0, 750, 250]),
        callback=lambda index, clean: seen.append(float(clean)),
    )
    assert float(result) == pytest.approx(0.75 * 0.5 * 0.75)
    assert seen == pytest.approx([0, 0.75 * 0.25, 0.375 * 0.75])
