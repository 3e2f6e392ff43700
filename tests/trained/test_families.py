"""The diffusion autoencoder and the token model do their jobs once trained."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from monai_gen.data import Volume, read_data_list, read_image, read_label
from monai_gen.data.io.formats import write_volume
from monai_gen.data.training.hidden_regions import ellipsoid
from monai_gen.generation.scan_planning import ScanPlanner
from monai_gen.weights import ModelFolder
from tests.support import read_json, run_config, synthesizer_of

pytestmark = pytest.mark.slow


def test_a_scans_own_code_reconstructs_it_better_than_anothers(trained, unseen):
    model = ModelFolder.open(trained("diffusion_autoencoder", "diffusion_autoencoder"))
    synthesize, given = synthesizer_of(model), [item.load_scan() for item in ScanPlanner(model).requests(unseen)]

    def psnr(index, coded):
        own = given[index]
        image = synthesize(own.mask, modality="ct", noise=[index], given=replace(own, source=given[coded].source))
        return -10 * np.log10(np.square((image.array - unseen[index].read_image().array) / 2000).mean())

    own, other = (np.mean([psnr(index, index - step) for index in range(20)]) for step in (0, 1))
    print(f"PSNR with its own code {own:.1f} dB, with another's {other:.1f} dB")
    assert own > other + 3


@pytest.fixture
def token_run(trained):
    return trained("autoregressive", "autoregressive:pipeline")


def test_perplexity_beats_token_frequencies_by_position(token_run):
    model = ModelFolder.open(token_run)
    network, codec, roles = model.token_model(), model.codec(), read_json(token_run / "records/data.json")["cases"]
    tokens = {"train": [], "validation": []}
    for case in read_data_list(next(token_run.glob("phantoms/*"))).cases:
        image = torch.from_numpy(case.normalize(case.read_image(), model.manifest.intensity).array)
        tokens[roles[case.name][0]].append(network.tokens(codec.normalize(codec.encode(image[None])[0])))
    training, held_out = map(torch.cat, tokens.values())
    counts = torch.nn.functional.one_hot(training, network.start).sum(0)

    def perplexity(logits):
        return float(torch.nn.functional.cross_entropy(logits.movedim(2, 1), held_out).exp())

    # The baseline gets the smoothing that suits the held-out cases best.
    baseline = min(perplexity((counts + prior).log().expand(len(held_out), -1, -1)) for prior in np.logspace(-3, 0, 13))
    own = perplexity(torch.cat([network(row[None]) for row in held_out]))
    print(f"Perplexity {own:.2f}; by position {baseline:.2f}")
    assert own < baseline


def test_the_likelihood_map_finds_planted_anomalies(token_run, unseen, tmp_path):
    rng, planted, bodies = np.random.default_rng(0), [], []
    for case in unseen:
        image, body = case.read_image(), read_label(case.label).array > 0
        points = np.argwhere(body[0, 8:-8, 8:-8, 4:-4]) + (8, 8, 4)
        anomaly = ellipsoid(image.shape, rng.choice(points), rng.uniform(3, 5, 3))[None] & body
        changed = image.array + anomaly * rng.choice([-1, 1]) * rng.uniform(300, 600)
        write_volume(tmp_path / f"scans/{case.name}.nii.gz", Volume(changed.astype(np.float32), image.affine))
        planted.append(anomaly)
        bodies.append(body)
    run_config("autoregressive:likelihood", model_dir=token_run, scans=tmp_path / "scans", output_dir=tmp_path)
    maps = np.array([read_image(tmp_path / f"likelihood/{case.name}.nii.gz").array for case in unseen])
    planted, scores = np.array(planted), {}
    for name, among in (("all voxels", ~planted), ("inside the body", ~planted & np.array(bodies))):
        scores[name] = stats.mannwhitneyu(maps[planted], maps[among]).statistic / planted.sum() / among.sum()
    print("AUROC:", scores)
    assert scores["all voxels"] >= 0.8
