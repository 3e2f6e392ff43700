"""Sampling from a token model, a token at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from monai.inferers import Inferer
from torch import Tensor

from monai_gen.errors import UserError
from monai_gen.networks.conditioned import Conditions
from monai_gen.networks.token_model import TokenModel


class TokenStream:
    """Runs a ``DecoderOnlyTransformer`` on one new token at a time, keeping each layer's keys and values."""

    def __init__(self, transformer: Any, context: Tensor | None) -> None:
        self.transformer, self.context, self.position = transformer, context, 0
        self._kept: dict[int, Tensor] = {}

    def __call__(self, token: Tensor) -> Tensor:
        """The logits that follow the (B,) tokens."""
        net = self.transformer
        x = (net.token_embeddings(token) + net.position_embeddings.embedding.weight[self.position])[:, None]
        for number, block in enumerate(net.blocks):
            x = x + self._attend(number, block.attn, block.norm1(x))
            if block.with_cross_attention:
                x = x + block.cross_attn(block.norm_cross_attn(x), context=self.context)
            x = x + block.mlp(block.norm2(x))
        self.position += 1
        return net.to_logits(x[:, 0]).float()

    def _attend(self, number: int, attention: Any, x: Tensor) -> Tensor:
        parts = (
            attention.qkv(x).chunk(3, -1)
            if attention.use_combined_linear
            else (attention.to_q(x), attention.to_k(x), attention.to_v(x))
        )
        query, key, value = (part.view(len(x), attention.num_heads, 1, -1) for part in parts)
        if number not in self._kept:
            self._kept[number] = key.new_empty(2, *key.shape[:2], self.transformer.max_seq_len, key.shape[3])
        keys, values = self._kept[number][:, :, :, : self.position + 1]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return attention.out_proj(F.scaled_dot_product_attention(query, keys, values).reshape(len(x), 1, -1))


class TokenSampler(Inferer):
    """``sampler(noise, token_model, conditions)`` returns the normalised latent, with no randomness of its own.

    The noise's first channel decides each token. Guidance acts on the logits, as it does on a denoiser's prediction.

    Args:
        temperature: divides the logits.
        top_k: draw among this many likeliest codes only.
    """

    def __init__(self, *, temperature: float = 1.0, top_k: int | None = None) -> None:
        if temperature <= 0 or (top_k is not None and top_k < 1):
            raise UserError(f"temperature is {temperature} and top_k {top_k}. Both must be above 0.")
        self.temperature, self.top_k = temperature, top_k

    @property
    def solver(self) -> str:
        return f"tokens at temperature {self.temperature:g}" + (f", top {self.top_k}" if self.top_k else "")

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: TokenModel, conditions: Conditions | None = None) -> Tensor:  # type: ignore[override]
        conditions = conditions or Conditions()
        contexts: list[Any] = [network.context(own) for own in (conditions.inputs, *(g for _, g in conditions.guides))]
        stream = TokenStream(network.transformer, None if contexts[0] is None else torch.cat(contexts))
        uniform = network.in_sequence(torch.special.ndtr(inputs[:, 0].float()))
        inside = network.in_sequence(torch.ones_like(inputs[:1, 0]))[0].tolist()
        tokens = torch.full_like(uniform, network.padding, dtype=torch.long)
        token = torch.full_like(tokens[:, 0], network.start)
        for position in range(len(inside) - inside[::-1].index(1)):
            conditional, *others = stream(token.repeat(len(contexts)))[:, : network.start].chunk(len(contexts))
            if inside[position]:
                pulls = (
                    (scale - 1) * (conditional - other)
                    for (scale, _), other in zip(conditions.guides, others, strict=True)
                )
                tokens[:, position] = self._draw(sum(pulls, conditional), uniform[:, position])
            token = tokens[:, position]
        return network.codebook[network.on_grid(tokens, inputs.shape[2:])].movedim(-1, 1)

    def _draw(self, logits: Tensor, uniform: Tensor) -> Tensor:
        best, codes = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        passed = (best / self.temperature).softmax(1).cumsum(1)[:, :-1] < uniform[:, None]
        return codes.gather(1, passed.sum(1, keepdim=True))[:, 0]
