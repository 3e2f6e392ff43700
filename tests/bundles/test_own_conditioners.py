"""A user's learned conditioners at each stage: through training, resuming, the model folder and generation."""

import json

import pytest
import torch

import monai_gen
from monai_gen import UserError
from monai_gen.data import write_phantoms
from monai_gen.networks import Conditioner, register_network
from monai_gen.weights import ModelFolder
from tests.bundles.test_family_bundles import Interrupt
from tests.support import QUICK, read_json, results, run_config


@register_network
class Scanner(Conditioner):
    name, columns = "scanner", ("Scanner",)

    def __init__(self, key):
        super().__init__(key=key)
        self.key, self.table = key, torch.nn.Embedding(3, 4)
        self.channels, self.context_width = (4, 0) if key == "concat" else (0, 4)

    def read(self, fields):
        if fields["Scanner"] not in ("", "a", "b"):
            raise UserError(f"{fields['Scanner']} is no scanner.")
        return {"scanner": ["", "a", "b"].index(fields["Scanner"])}

    def forward(self, batch):
        vector = self.table(batch["scanner"])
        return {self.key: vector if self.channels else vector[:, None]}


@register_network
class LabelTable(Conditioner):
    name, role = "labels", "mask"

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(7, 3)

    def forward(self, batch):
        return {"control": self.table(batch["label"][:, 0].long()).movedim(-1, 1)}


def listed(folder, scanners):
    path = write_phantoms(folder, count=6, shape=(16, 16, 16)) / "dataset.json"
    content = read_json(path)
    content["training"] = [row | {"scanner": own} for row, own in zip(content["training"], scanners, strict=True)]
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize("key", ["concat", pytest.param("tokens", marks=pytest.mark.slow)])
def test_learned_conditioners_of_the_controlnet(key, quick_run, tmp_path):
    data = listed(tmp_path, "ababab")
    own = {"control_conditioners": [Scanner(key)], "mask_conditioner": LabelTable()}
    own |= {"controlnet_network::conditioning_embedding_in_channels": 3, "dropout::scanner": 0.2}
    settings = QUICK | own | {"data": data, "base_model": quick_run, "stages": "controlnet", "checkpoint_interval": 1}
    settings |= {"max_steps": 6, "learning_rate": 0.02}
    model = monai_gen.train(output_dir=tmp_path / "whole", **settings)
    with pytest.raises(ZeroDivisionError):
        monai_gen.train(output_dir=tmp_path / "broken", train_handlers=[Interrupt("ControlNetTrainer")], **settings)
    monai_gen.train(output_dir=tmp_path / "broken", **settings)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")

    assert model.folder.stored("unet") == ModelFolder.open(quick_run).stored("unet")
    for learned in model.folder.control_conditioners():
        assert not torch.equal(learned.table.weight, learned.architecture.build(0, learned.name).table.weight)
    run_config("generate", model_dir=model.folder.path, masks=data, output_dir=tmp_path / "out", num_steps=2)
    assert [row["fields"]["Scanner"] for row in read_json(tmp_path / "out/dataset.json")["training"]] == list("ababab")
    run_config("package", model_dir=model.folder.path, bundle_dir=tmp_path / "bundle")
    mask, packaged = data.parent / "labelsTr/phantom_000.nii.gz", monai_gen.load(tmp_path / "bundle", num_steps=2)
    first, second = (packaged.generate(mask, covariate_values={"scanner": own}, precision="fp32").image for own in "ab")
    expected = model.generate(mask, covariate_values={"Scanner": "a"}, num_steps=2).image
    assert (first - expected).abs().max() < 0.002 and not torch.equal(first, second)
    with pytest.raises(UserError, match="c is no scanner"):
        model.generate(mask, covariate_values={"scanner": "c"})

    for scanners, message in (("bababa", "conditioners' columns was"), ("cccccc", "phantom_000: c is no scanner")):
        listed(tmp_path, scanners)
        with pytest.raises(UserError, match=message):
            monai_gen.train(output_dir=tmp_path / "whole", **settings)
