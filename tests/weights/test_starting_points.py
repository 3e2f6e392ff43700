"""What a run may and may not change of the model that it builds on."""

import pytest
from monai.networks.schedulers import DDPMScheduler, RFlowScheduler

from monai_gen.errors import UserError
from monai_gen.weights.families.model_in_training import ModelInTraining
from tests.support import ROOT

BASE = ROOT / "tests/fixtures/format_1/run"


def test_a_base_model_keeps_its_intensity_rule(tmp_path):
    assert ModelInTraining(tmp_path).intensity_rule([0, 80], None).ct_window == (0, 80)
    model = ModelInTraining(tmp_path, base_model=BASE)
    assert model.intensity_rule(None, None).ct_window == (-1000, 1000)
    with pytest.raises(UserError, match=r"ct_window is \[0.0, 80.0\], and base_model's is \[-1000.0, 1000.0\]"):
        model.intensity_rule([0, 80], None)


def test_a_controlnets_scheduler_may_change_only_the_drawing_of_noise_levels():
    model = ModelInTraining(BASE)
    assert model.process().logit_normal and model.controlnet_process(RFlowScheduler()).logit_normal is None
    for scheduler, difference in ((DDPMScheduler(), "kind"), (RFlowScheduler(500), "num_timesteps")):
        with pytest.raises(UserError, match=f"in its {difference}"):
            model.controlnet_process(scheduler)
