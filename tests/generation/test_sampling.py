import numpy as np
import pytest
import torch

from raytrain_app.generation.sampling import RandomStream, choose_tokens
from raytrain_app.model import products
from raytrain_app.model.loss.distribution import Decoding

TOKENS = [3, 255, 256, 700, 999]  # in several buckets, and at their edges
SHARES = [0.5, 0.0, 0.3, 0.15, 0.05]


@pytest.mark.parametrize(
    ("decoding", "least"), [(Decoding(2), 0.05), (Decoding(2, top_p=0.9), 0.15), (Decoding(2, top_k=2), 0.3)]
)
def test_tokens_are_drawn_in_proportion_to_their_tempered_and_filtered_probabilities(decoding, least):
    kept = sum(share for share in SHARES if share >= least)
    logits = torch.full((4000, 1000), -torch.inf)
    logits[:, TOKENS] = torch.tensor(SHARES).log() * 2 + 7
    draws = np.concatenate([RandomStream((0, row)).draws(1) for row in range(4000)])
    tokens, log_probabilities = choose_tokens(logits, decoding, torch.from_numpy(draws))
    expected = {token: share / kept for token, share in zip(TOKENS, SHARES, strict=True) if share >= least}
    assert {token: (tokens == token).float().mean().item() for token in tokens.unique().tolist()} == pytest.approx(
        expected, abs=0.025
    )
    assert log_probabilities.exp().tolist() == pytest.approx([expected[token] for token in tokens.tolist()], abs=1e-5)


def test_a_draw_picks_the_token_that_a_sum_over_the_whole_vocabulary_would():
    logits = torch.randn(500, 3001, generator=torch.Generator().manual_seed(0)) * 3
    draws = torch.from_numpy(RandomStream((1,)).draws(500))
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), draws[:, None])[:, 0]
    assert torch.equal(choose_tokens(logits, Decoding(1), draws)[0], expected)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 40), (3, 40), (20, 40), (20, 8200)])
def test_the_products_of_a_decoding_step_are_those_of_a_linear_layer(rows, outputs, monkeypatch):
    monkeypatch.setattr(products, "_IS_AMD", True)
    inputs, weight, bias = torch.randn(rows, 16), torch.randn(outputs, 16), torch.randn(outputs)
    assert torch.allclose(products.decoding_linear(inputs, weight, bias), inputs @ weight.T + bias, atol=1e-5)
