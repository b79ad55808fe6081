"""Every key of `model.processor` takes effect, or is refused."""

import pytest

from raytrain_app import JobError, load_job
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.model.load.starting_files import Recorded
from tests.support.images import picture

PIXELS_IN_A_PATCH = 16


@pytest.fixture
def processor_of(tiny_base, tiny_with_eyes):
    def processor_of(family, changes, tokenisation=4):
        if family in ("vit", "resnet"):
            job = {"model": {"path": tiny_base(family)}, "objective": {"kind": "classify", "labels": ["a", "b"]}}
        else:
            job = {"model": {"path": tiny_with_eyes(family), "vision": "frozen"}}
        job = load_job(job | {"data": {"train": "-"}}, {"model.processor": changes})
        return source_of(job, recorded=Recorded(tokenisation))[0].processor

    return processor_of


def pixels(processor, side):
    return len(processor.chat_inputs([picture(0, (side, side))])["pixel_values"]) * PIXELS_IN_A_PATCH


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl"])
@pytest.mark.parametrize(
    ("changes", "side", "expected"),
    [
        ({"max_pixels": 256}, 96, 256),
        ({"size": {"longest_edge": 256}}, 96, 256),
        ({"size": {"shortest_edge": 64, "longest_edge": 9216}}, 96, 9216),
        ({"min_pixels": 576}, 8, 576),
        ({"size": {"shortest_edge": 576}, "max_pixels": 1024}, 8, 576),
        ({"max_pixels": 64}, 8, 64),  # below the checkpoint's least
    ],
)
def test_either_name_of_a_limit_limits_the_image(processor_of, family, changes, side, expected):
    assert pixels(processor_of(family, changes), side) == expected != pixels(processor_of(family, {}), side)


def test_a_stored_run_keeps_the_size_that_it_began_with(processor_of):
    changes = {"size": {"shortest_edge": 64, "longest_edge": 576}, "crop_size": 8}
    assert pixels(processor_of("qwen2.5-vl", changes, tokenisation=3), 96) == 4096


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2.5-vl", {"max_pixels": 576, "size": {"longest_edge": 900}}, "max_pixels: size.longest_edge is the same"),
        ("qwen2.5-vl", {"size": {"height": 8, "width": 8}}, "size: this model keeps an image's shape"),
        ("qwen2.5-vl", {"max_pixels": "many"}, "count pixels"),
        ("qwen2.5-vl", {"max_pixels": 576, "do_resize": False}, "no effect while do_resize is false"),
        ("qwen2.5-vl", {"do_center_crop": True, "crop_size": 8}, "would ignore it"),
        ("gemma3", {"max_pixels": 576}, "max_pixels: this model's processor has no such setting"),
        ("gemma3", {"pan_and_scan_max_num_crops": 2}, "no effect while do_pan_and_scan is false"),
        ("vit", {"crop_size": 16}, "no effect while do_center_crop is false"),
        ("vit", {"do_normalize": False, "image_mean": 0.1}, "image_mean: this model's processor would ignore it"),
        ("resnet", {"model_input_names": ["a"]}, "would ignore it"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(processor_of, family, changes, message):
    with pytest.raises(JobError, match=rf"model\.processor.*{message}"):
        processor_of(family, changes)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("vit", {"size": 32, "do_resize": True, "image_mean": 0.5}),  # all as they are already
        ("vit", {"size": 40, "do_center_crop": True, "crop_size": 32, "resample": 0, "image_std": [1, 2, 3]}),
        ("resnet", {"crop_pct": 0.5}),
        ("smolvlm", {"do_image_splitting": False, "size": {"longest_edge": 16}, "image_seq_len": 1}),
    ],
)
def test_a_key_that_works_is_set(processor_of, family, changes):
    (written,) = processor_of(family, changes).changed_files().values()
    assert changes.items() <= (written | written.get("image_processor", {})).items()
