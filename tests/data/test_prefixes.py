import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.data.batching.prefixes import places, unshared_suffixes
from raytrain_app.data.examples import Example


@given(st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=2, max_size=7), min_size=1, max_size=12))
def test_each_distinct_prefix_is_laid_once_and_every_example_can_be_read_back(rows):
    examples = [Example(*[np.array(row, np.int32)] * 2) for row in rows]
    laid = unshared_suffixes(examples, share=True)
    pack = [token for suffix in laid for token in suffix.example.input_ids[suffix.positions].tolist()]

    assert sorted(id(suffix.example) for suffix in laid) == sorted(map(id, examples))
    assert len(pack) == len({tuple(row[:length]) for row in rows for length in range(1, len(row))})
    for suffix, ranges in zip(laid, places(laid), strict=True):
        assert [pack[at] for each in ranges for at in each] == suffix.example.input_ids[:-1].tolist()


def test_tokens_after_the_last_target_are_left_out():
    example = Example(np.arange(6, dtype=np.int32), np.array([-100, 1, -100, 3, -100, -100], np.int32))
    assert [suffix.positions for share in (True, False) for suffix in unshared_suffixes([example], share)] == [
        range(3),
        range(6),
    ]


def test_examples_share_all_of_their_images_or_nothing():
    def example(tokens, image, reply_start=3):
        return Example(np.array(tokens), np.array(tokens), reply_start=reply_start, images=(image,))

    examples = [example([1, 9, 2, 3], b"a"), example([1, 9, 2, 3], b"b"), example([1, 9, 2, 4], b"a")]
    examples.append(example([1, 10, 9, 2, 4], b"a", reply_start=4))
    shared = {suffix.index: suffix.shared for suffix in unshared_suffixes(examples, share=True)}
    assert shared == {0: 0, 1: 0, 2: 3, 3: 0}
