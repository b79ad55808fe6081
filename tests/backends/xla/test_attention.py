"""The blockwise and the Pallas kernel, against torch's attention on each segment alone."""

import re
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raytrain_app.model.packed.attention.spans import Scoring
from tests.support.ranks import close_pools, on_ranks

pytestmark = pytest.mark.xla

SEGMENTS = np.array([np.repeat(range(4), lengths) for lengths in [(290, 3, 270, 13), (1, 400, 100, 75)] * 2])
PLAIN = Scoring(0.2)


@pytest.fixture(scope="module", autouse=True)
def own_process():
    """JAX brings a second XLA runtime, and a process in which both have run may crash later."""
    yield
    close_pools()


def random_inputs(head_dim=8):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(4, heads, SEGMENTS.shape[1], head_dim, generator=generator) for heads in (4, 2, 2, 4)]


def expected(scoring):
    """The output and the gradients, in float64."""
    *inputs, upstream = (each.double().requires_grad_() for each in random_inputs())
    sinks = [] if scoring.sinks is None else [scoring.sinks.double().requires_grad_()]
    rows = []
    for row, segments in enumerate(SEGMENTS):
        pieces = (each[row].split(np.bincount(segments).tolist(), 1) for each in inputs)
        rows.append(torch.cat([alone(*piece, scoring, *sinks) for piece in zip(*pieces, strict=True)], 1))
    return [output := torch.stack(rows), *torch.autograd.grad(output, inputs + sinks, upstream)]


def alone(query, key, value, scoring, sinks=None):
    mask = torch.ones(key.shape[1], key.shape[1]).tril().triu(1 - (scoring.window or key.shape[1])).bool()
    if not scoring.cap and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale, enable_gqa=True)
    scores = (query @ key.repeat_interleave(2, 0).mT * scoring.scale / scoring.cap).tanh() * scoring.cap
    weights = scores.exp() * mask
    return weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ value.repeat_interleave(2, 0)


def found_by(attend, devices, scoring):
    import torch_xla

    *inputs, upstream = (devices.batch(each.numpy()).requires_grad_() for each in random_inputs())
    sinks = [] if scoring.sinks is None else [scoring.sinks.to(torch_xla.device()).requires_grad_()]
    output = attend(*inputs, devices.batch(SEGMENTS), replace(scoring, sinks=next(iter(sinks), None)))
    return [output, *torch.autograd.grad(output, inputs + sinks, upstream)]


def on_host(tensors):
    import torch_xla

    torch_xla.sync()
    return [each.detach().cpu() for each in tensors]


def errors(found, wanted):
    return [((one - other).norm() / other.norm()).item() for one, other in zip(found, wanted, strict=True)]


def _blockwise(scoring, host):
    from raytrain_app.backends.xla.attention import blockwise
    from raytrain_app.backends.xla.devices import Devices

    return on_host(found_by(blockwise.attend, Devices.start("all"), scoring))


@pytest.mark.parametrize(
    "scoring",
    [PLAIN, replace(PLAIN, window=40, cap=1.5, sinks=torch.linspace(-1, 2, 4))],
    ids=["plain", "window, cap and sinks"],
)
def test_blockwise_attention_keeps_segments_apart_across_blocks(scoring):
    (found,) = on_ranks(1, _blockwise, scoring)
    assert max(errors(found, expected(scoring))) < 1e-5


def test_both_passes_of_blockwise_attention_drop_the_same_weights():
    """The output is linear in the values, so <output, upstream> = <value, its gradient> only if they do."""
    ((output, _, _, gradient),) = on_ranks(1, _blockwise, replace(PLAIN, dropout=0.5))
    _, _, value, upstream = random_inputs()
    assert (output.double() * upstream).sum().item() == pytest.approx(
        (value.double() * gradient).sum().item(), rel=1e-4
    )
    assert errors([output], expected(PLAIN)[:1])[0] > 0.3


@contextmanager
def interpreted(broken=False):
    """Runs each kernel that torch_xla asks for in Pallas's interpret mode, in place of the call that needs a TPU."""
    import jax
    import torch_xla
    from jax.experimental.pallas import tpu
    from torch_xla.experimental import custom_kernel

    def traced(kernel, *args, static_argnums=None, static_argnames=None, use_cache=False, **options):
        return (kernel, args, options), []

    def call(tensors, payload, shapes, dtypes):
        def as_jax(each):
            return (
                jax.numpy.asarray(each.detach().cpu().float().numpy(), str(each.dtype)[6:])
                if torch.is_tensor(each)
                else each
            )

        kernel, args, options = payload
        query_ids, key_ids = (as_jax(each) * (not broken) for each in tensors if each.dtype == torch.int32)
        given = list(map(as_jax, args))
        given[4] = type(args[4])(query_ids[:, :, 0], key_ids[:, 0])
        with tpu.force_tpu_interpret_mode():
            results = jax.tree.leaves(kernel(*given, **options))
        results = [torch.tensor(np.asarray(each, np.float32)) for each in results]
        filled = (
            each if each.ndim == len(shape) else each[..., None].expand(*shape)
            for each, shape in zip(results, shapes, strict=True)
        )
        return [each.to(dtype).contiguous().to(torch_xla.device()) for each, dtype in zip(filled, dtypes, strict=True)]

    with (
        patch.object(custom_kernel, "trace_pallas", traced),
        patch.object(torch_xla._XLAC, "_xla_tpu_custom_call", call),
    ):
        yield


def _one_device():
    """The interpreter can't read a device's own shard, so it is given the whole batch, as on a lone chip."""
    from raytrain_app.backends.xla.devices import Devices
    from raytrain_app.backends.xla.share import Share

    class Lone(Devices):
        def batch(self, array):
            return self._send(torch.from_numpy(array), (None,) * array.ndim)

    return Lone("CPU", Devices.start("all").mesh, Share(1, 1, 0, 1), False, False)


def _interpreted_flash(host):
    from raytrain_app.backends.xla.attention import flash

    devices = _one_device()
    with interpreted():
        found = on_host(found_by(partial(flash.attend, devices=devices), devices, PLAIN))
        sound = flash.fault(devices, 8)
    with interpreted(broken=True):
        return found, sound, flash.fault(devices, 8)


def test_the_pallas_kernel_is_right_in_interpret_mode_and_the_trial_finds_one_that_is_not():
    ((found, sound, broken),) = on_ranks(1, _interpreted_flash)
    print(f"output and gradients within {max(errors(found, expected(PLAIN))):.1e}")
    assert max(errors(found, expected(PLAIN))) < 1e-5
    assert (sound, broken) == (None, "its output differs from the blockwise kernel's")


def _lowered(shard, host):
    import jax
    import torch_xla

    from raytrain_app.backends.xla.attention import flash
    from raytrain_app.backends.xla.devices import Devices

    def jit_for_a_tpu(kernel, **options):
        jitted = jit(kernel, **options)
        if "flash_attention" not in getattr(kernel, "__name__", ""):
            return jitted
        return SimpleNamespace(
            lower=lambda *args, **more: jitted.trace(*args, **more).lower(lowering_platforms=("tpu",))
        )

    devices, jit = Devices.start(shard), jax.jit
    without_a_tpu = flash.fault(devices, 8)
    with patch.object(jax, "jit", jit_for_a_tpu):
        results = found_by(partial(flash.attend, devices=devices), devices, PLAIN)
        inputs = [devices.batch(each.numpy()) for each in random_inputs()[:3]]
        results.append(flash.attend(*inputs, devices.batch(SEGMENTS), PLAIN, devices))  # as in an evaluation
    return torch_xla._XLAC._get_xla_tensors_hlo(results), [tuple(each.shape) for each in results], without_a_tpu


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("shard", ["all", "none"])
def test_lowered_for_a_tpu_each_device_calls_the_kernels_on_its_own_rows(shard):
    ((graph, shapes, without_a_tpu),) = on_ranks(1, _lowered, shard)
    assert shapes == [(4, heads, 576, 8) for heads in (4, 4, 2, 2, 4)] and "interpret mode" in without_a_tpu
    calls = [line for line in graph.splitlines() if 'custom_call_target="tpu_custom_call"' in line]
    assert len(calls) == 4  # two forward passes, the query's gradient, and those of the key and the value
    for call in calls:
        operands = re.findall(r"\w+\[[\d,]+\]", call.partition("operand_layout_constraints=")[2])
        assert operands[:5] == ["f32[1,4,1024,8]"] * 3 + ["s32[1,1024,128]", "s32[1,8,1024]"]


def _served(host):
    from raytrain_app.backends.xla.attention.flash import serves

    def heads(size):
        return torch.empty(1, 1, 100, size)

    scorings = [replace(PLAIN, **change) for change in ({"window": 100}, {"window": 99}, {"cap": 1}, {"dropout": 0.1})]
    cases = [(64, 64, 1, scoring) for scoring in scorings]
    cases += [(256, 256, 2, PLAIN), (192, 192, 2, PLAIN), (64, 32, 2, PLAIN), (64, 64, 3, PLAIN)]
    return [serves(heads(query), heads(value), rows, scoring) for query, value, rows, scoring in cases]


def test_what_the_pallas_kernel_cannot_express_is_left_to_the_blockwise_one():
    assert on_ranks(1, _served) == [[True, False, False, False] * 2]
