import math

import pytest

from raytrain_app.training.evaluation.scores import Generation, score


def test_each_reply_is_scored_against_all_of_its_references():
    generations = [
        Generation("", "a b c d e", ["v w x y z", " a b c d e "]),
        Generation("", "a b c d x", ["a b c d e"]),
    ]
    scores = score(["exact_match", "rouge", "bleu"], generations)
    bleu = 100 * math.prod([9 / 10, 7 / 8, 5 / 6, 3 / 4]) ** 0.25
    assert scores == pytest.approx({"exact_match": 50, "rouge1": 90, "rouge2": 87.5, "rougeL": 90, "bleu": bleu})


@pytest.mark.parametrize(
    ("reference", "half_right"),
    [
        ("Синий шарф", "синий плащ"),
        ("天空蓝色", "天空红花"),
        ("आकाश नीला", "आकाश लाल"),
        ("café crème", "café crime"),
    ],
)
def test_rouge_reads_any_script(reference, half_right):
    for text, expected in ((reference, 100), (half_right, 50)):
        assert score(["rouge"], [Generation("", text, [reference])])["rouge1"] == pytest.approx(expected)
