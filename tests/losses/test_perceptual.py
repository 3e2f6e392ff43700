"""The perceptual term from a pretrained 2D network."""

import pytest
import torch
import torch.nn.functional as F

from monai_gen.errors import UserError
from monai_gen.losses.perceptual import SliceFeatureLoss
from tests.support import QUICK, run_config

transformers = pytest.importorskip("transformers")


def random_resnet():
    return transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 3, depths=[1] * 3))


def test_it_is_the_distance_between_the_models_own_hidden_states():
    model, (first, second) = random_resnet().eval(), torch.rand(2, 2, 1, 72, 72)
    mean, deviation = (torch.tensor(x).view(3, 1, 1) for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    states = [model((x - mean) / deviation, output_hidden_states=True).hidden_states[:3] for x in (first, second)]
    gaps = [(F.normalize(a) - F.normalize(b)).square().sum(1).mean((1, 2)) for a, b in zip(*states, strict=True)]
    assert torch.allclose(SliceFeatureLoss(model.train())(first, second), torch.stack(gaps).mean(0), atol=1e-5)


def test_a_samples_value_is_its_own_and_only_the_prediction_gets_a_gradient():
    loss, target = SliceFeatureLoss(random_resnet()), torch.rand(2, 2, 12, 9, 5)
    prediction = torch.cat([target[:1], torch.rand_like(target[1:])]).requires_grad_()
    values = loss(prediction, target)
    values.sum().backward()
    assert values[0] == 0 and torch.allclose(values[1], loss(prediction[1:], target[1:])[0])
    assert prediction.grad[1].any() and all(parameter.grad is None for parameter in loss.parameters())


def test_the_pretrained_network_minds_blur_more_than_an_offset_of_the_same_size():
    try:
        loss = SliceFeatureLoss()
    except UserError as error:
        pytest.skip(str(error))
    image = 0.3 + 0.4 * F.avg_pool3d(torch.rand(1, 1, 25, 25, 25), 2, 1)
    blurred = F.avg_pool3d(image, 3, 1, 1, count_include_pad=False)
    assert loss(blurred, image) > 3 * loss(image + (blurred - image).abs().mean(), image)


def test_the_bundle_trains_with_it_but_never_with_the_reports_network(tmp_path):
    random_resnet().save_pretrained(name := str(tmp_path / "resnet"))
    settings = QUICK | {"perceptual_network": name, "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match="would flatter the report"):
        run_config("pipeline", extractor=name, **settings)
    run = run_config("pipeline", stages="autoencoder", **settings)
    assert run.parser.get_parsed_content("autoencoder_trainer").state.output["perceptual_loss"] > 0
    with pytest.raises(UserError, match="Linear. Name a ResNet"):
        SliceFeatureLoss(torch.nn.Linear(1, 1))
