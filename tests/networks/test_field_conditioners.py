import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.networks.conditioned import gathered
from monai_gen.networks.conditioners.fields import CovariateConditioner


def test_numbers_are_standardised_and_a_missing_one_is_the_null_value():
    conditioner = CovariateConditioner.fit("age", ["10", "30,0"])
    tokens = conditioner({"fields": {"age": ["40", "20", ""]}})["tokens"]
    assert tokens[:, 0, :2].tolist() == [[1, 20], [1, 0], [0, 0]] and not tokens[2].any()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,250.75", "2"], "thousands marks"),
        (["1 250", "2"], "thousands marks"),
        (["1", "2", "NA"], "mixes numbers with na"),
        ([f"patient {number}" for number in range(100)], "100 categories"),
    ],
)
def test_a_column_that_would_be_misread_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        CovariateConditioner.fit("volume", values)


def test_each_conditioners_tokens_keep_their_own_part_of_the_context():
    _, inputs = gathered({"tokens.a": torch.full((1, 1, 2), 1.0), "tokens.b": torch.full((1, 1, 1), 2.0)})
    assert inputs["context"].tolist() == [[[1, 1, 0], [0, 0, 2]]]
