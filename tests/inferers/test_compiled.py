"""Compiled sampling and decoding, with a backend that only notes each graph."""

from functools import partial

import pytest
import torch

from monai_gen.diffusion.process import FlowProcess
from monai_gen.diffusion.solvers import SOLVERS
from monai_gen.inferers import Sampler, StreamingDecoder
from monai_gen.inferers.sampler import sample_latent
from monai_gen.inferers.streaming import inferers
from monai_gen.networks import Denoiser, Guided
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.tuning.fast import freeze
from monai_gen.utils.compiling import compiled
from tests.support import relative_error, run_config, small_autoencoder, small_controlnet, small_unet


@pytest.fixture
def graphs(monkeypatch):
    """A graph break is an error here."""
    found = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    compiled.cache_clear()
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: found.append(graph) or graph.forward):
        yield found
    compiled.cache_clear()


@pytest.mark.slow
def test_one_graph_for_each_network_serves_every_solver_guide_and_sample(graphs):
    one_level = {"num_channels": (8,), "attention_levels": (True,)}
    unet, early, controlnet = small_unet(**one_level), small_unet(**one_level), small_controlnet(**one_level)
    conditioners = [*conditioners_for(unet), MaskConditioner()]
    denoiser = Denoiser(unet, FlowProcess(), conditioners=conditioners, controlnet=controlnet, early_unet=early)
    freeze(denoiser)
    guided = Guided(denoiser, compile=True)
    for steps, solver in enumerate(SOLVERS, start=2):
        label = torch.randint(0, 4, (1, 1, 16, 16, 16), dtype=torch.uint8)
        batch = {"label": label, "spacing": torch.rand(1, 3) + 1, "modality": torch.tensor([steps])}
        guidance = {"mask": steps, "modality": 1.5, "early": 1 + 1 / steps}
        sample = partial(sample_latent, Sampler(num_steps=steps, solver=solver), guidance=guidance, precision="fp32")
        noise = torch.randn(1, 2, 4, 4, 4)
        assert relative_error(sample(guided, batch, noise), sample(denoiser, batch, noise)) < 1e-4
        assert len(graphs) == 2


@pytest.mark.parametrize("room", [2**24, pytest.param(300 * 2**10, marks=pytest.mark.slow)])
@torch.no_grad()
def test_an_accelerators_slabs_of_any_shape_share_their_graphs(room, graphs, monkeypatch):
    plan_within = inferers.plan_within
    monkeypatch.setattr(
        inferers, "plan_within", lambda geometry, weights, _, host: plan_within(geometry, weights, room, host)
    )
    network, decoder, counts = small_autoencoder(), StreamingDecoder(precision="fp32", compile=True), []
    for shape in ((13, 4, 4), (13, 4, 4), (12, 3, 5)):
        latent = torch.randn(1, 2, *shape) + torch.linspace(-3, 3, shape[0]).view(-1, 1, 1)
        assert relative_error(decoder(latent, network), network.decode(latent)) < 1e-5
        counts.append(len(graphs))
    assert 2 <= counts[0] == counts[-1] <= 8


@pytest.mark.slow
def test_a_compiled_sample_does_not_depend_on_those_before_it(graphs, quick_run, tmp_path):
    masks = sorted(quick_run.glob("samples/labelsTr/*"))
    generate = partial(run_config, "generate", model_dir=quick_run, masks=masks[0], device="cpu", precision="fp32")
    for count in (1, 3):
        generate(output_dir=tmp_path / "resumed", num_samples=count, compile=True, withhold_copies=False)
    generate(output_dir=tmp_path / "whole", num_samples=3, compile=True, withhold_copies=False)
    files = [sorted(tmp_path.glob(f"{name}/imagesTr/*")) for name in ("resumed", "whole")]
    assert 1 <= len(graphs) <= len(files[0]) == 3  # At most one graph for each run.
    assert all(one.read_bytes() == other.read_bytes() for one, other in zip(*files, strict=True))
