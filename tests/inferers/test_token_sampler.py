import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets import DecoderOnlyTransformer

from monai_gen.engines import TokenTrainer
from monai_gen.inferers.token_sampler import TokenSampler, TokenStream
from monai_gen.networks import Guided
from monai_gen.networks.conditioners.fields import CovariateConditioner
from monai_gen.networks.token_model import TokenModel
from tests.support import relative_error

CODES, GRID = 6, (3, 2, 2)


def token_model(context=False, **options):
    transformer = DecoderOnlyTransformer(CODES + 2, 12, 16, 2, 2, with_cross_attention=context, **options)
    return TokenModel(transformer, torch.randn(CODES, 2), GRID, conditioners=[CovariateConditioner("age")] * context)


@pytest.mark.parametrize(
    "options", [{}, {"with_cross_attention": True}, {"use_combined_linear": True, "include_fc": False}]
)
def test_one_token_at_a_time_equals_the_stock_transformer(options):
    transformer, tokens = DecoderOnlyTransformer(8, 12, 16, 2, 2, **options), torch.randint(8, (2, 12))
    context, lengths = torch.randn(2, 3, 16), []
    expected = transformer(tokens, context)
    transformer.blocks[0].norm1.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    stream = TokenStream(transformer, context)
    with torch.no_grad():
        assert relative_error(torch.stack([stream(token) for token in tokens.T], 1), expected) < 1e-5
    assert lengths == [1] * 12


@pytest.mark.parametrize(("temperature", "top_k"), [(1, None), (0.5, None), (2, 3)])
def test_tokens_are_drawn_with_the_models_probabilities(temperature, top_k):
    model = token_model()
    logits = model(torch.zeros(1, 12, dtype=torch.long))[0, 0].detach() / temperature
    logits[logits < logits.topk(top_k or CODES).values[-1]] = -torch.inf
    latent = TokenSampler(temperature=temperature, top_k=top_k)(torch.randn(4000, 2, 1, 1, 1), model)
    assert (model.tokens(latent)[:, 0].bincount(minlength=CODES) / 4000 - logits.softmax(0)).abs().max() < 0.03


def test_greedy_guided_sampling_follows_the_guided_logits_around_padding():
    model, batch = token_model(context=True), {"fields": {"age": ["2"]}}
    sampler, noise = TokenSampler(top_k=1), torch.randn(1, 2, 3, 1, 2)
    latent = sampler(noise, model, Guided(model).prepare(batch, {"covariate": 30}))
    tokens = model.tokens(latent)
    given, without = (model(tokens, model.inputs({"fields": {"age": [age]}})) for age in ("2", ""))
    inside = tokens != model.padding
    assert inside.sum() == 6 and torch.equal((without + 30 * (given - without)).argmax(2)[inside], tokens[inside])
    assert not torch.equal(latent, sampler(noise, model, Guided(model).prepare(batch)))


def test_padding_is_left_out_of_the_loss_and_perplexity():
    model, codes = token_model(), torch.randint(CODES, (1, *GRID))
    valid = torch.ones(1, 1, *GRID)
    valid[..., 1] = 0
    batch = {"image": model.codebook[codes].movedim(-1, 1), "valid": valid}
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    trainer = TokenTrainer(
        token_model=model, optimizer=optimizer, train_data_loader=[batch], max_steps=1, device="cpu", precision="fp32"
    )
    trainer.run()
    codes[..., 1] = CODES + 1
    sequence = codes.flatten()
    logits = model.transformer(torch.cat([torch.tensor([CODES]), sequence[:-1]])[None])[0, ::2, :CODES]
    assert trainer.state.output["perplexity"] == pytest.approx(
        float(F.cross_entropy(logits, sequence[::2]).exp()), rel=1e-5
    )
