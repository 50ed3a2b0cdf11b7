"""A convolution's residual, relu_output and norm. tests/c/test_conv_norm.c goes through the kernels."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import convgrad as cg
from support.targets import every_engine


def operands(device, last, dtype=torch.float64):
    torch.manual_seed(0)
    images = [torch.randn(3, 8, 6, 7, device=device).to(dtype) for _ in range(4)]
    layout = torch.channels_last if last else torch.contiguous_format
    return *[each.to(memory_format=layout) for each in images], torch.randn(8, 8, 3, 3, device=device).to(
        dtype
    )


@every_engine
@pytest.mark.parametrize("limit", [None, 9000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_residual_and_relu_output_are_the_separate_steps(target, dtype, limit):
    x, dy, skip, z, w = operands(target.device, limit is None, dtype)
    z[0, :, 0, :5] = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf])
    skip[0, :, 0, 0], skip = torch.nan, skip.transpose(2, 3).contiguous().transpose(2, 3) if limit else skip
    options = {"padding": 1, "engine": target.engine, "workspace_limit": limit and limit * x.itemsize}
    for call in (partial(cg.conv, x, w, w[:, 0, 0, 0]), partial(cg.conv_input, x.shape, w, dy)):
        expected = torch.where(z <= 0, 0, call(**options) + skip)
        assert_close(call(residual=skip, relu_output=z, **options), expected, equal_nan=True)


@every_engine
@pytest.mark.parametrize("last", [False, True])
def test_the_residual_may_be_part_of_a_concatenation(target, last):
    x, _, skip, z, w = operands(target.device, last, torch.float32)
    x, skip, z = (torch.cat([each, each], 2) for each in (x, skip, z))
    for part in (torch.cat([z, skip], 1)[:, 8:], torch.cat([z, skip], 3)[..., 7:], skip[:1].expand_as(z)):
        found = cg.conv(x, w, padding=1, residual=part, engine=target.engine)
        assert_close(found, cg.conv(x, w, padding=1, engine=target.engine) + part)


@every_engine
def test_a_sum_without_terms_still_gets_them(target):
    x, dy, skip, z, w = operands(target.device, False)
    nothing = cg.lazy(dy, samples=[])
    found = cg.conv_input(x.shape, w, nothing, padding=1, residual=skip, relu_output=z, engine=target.engine)
    assert_close(found, skip * (z > 0))


@every_engine
@pytest.mark.parametrize("last", [False, True])
def test_every_norm_may_follow(target, last):
    x, dy, y, z, w = operands(target.device, last)
    options = {"padding": 1, "engine": target.engine}
    for norm in (
        cg.batch_norm_statistics,
        partial(cg.batch_norm, training=True, activation="silu", residual=z),
        partial(cg.group_norm, num_groups=2),
    ):
        output = cg.conv(x, w, **options)
        assert_close(cg.conv(x, w, norm=norm, **options), (output, norm(output)))
    for norm, (_, mean, invstd) in (
        (partial(cg.batch_norm_backward, training=True), cg.batch_norm(y, None, None, training=True)),
        (cg.batch_norm_backward_sums, cg.batch_norm(y, None, None, training=True)),
        (cg.group_norm_backward, cg.group_norm(y, 4)),
    ):
        norm = partial(norm, input=y, mean=mean, invstd=invstd, activation="relu")
        mask = (True, True, target.engine != "cudnn")  # which has no bias gradient
        dx, *others = cg.conv_backward(x, w, dy, mask=mask, **options)
        expected = ((dx + z, *others), norm(dx + z))
        assert_close(cg.conv_backward(x, w, dy, mask=mask, residual=z, norm=norm, **options), expected)


def test_numpy_arrays_and_explain():
    x, w = np.arange(24.0).reshape(2, 2, 6), np.ones((3, 2, 1))
    y, (mean, var) = cg.conv(x, w, norm=cg.batch_norm_statistics)
    assert np.allclose([mean, var], [y.mean((0, 2)), y.var((0, 2))])
    assert cg.explain(cg.conv, x, w, norm=cg.batch_norm_statistics).kernel.count(" + ") == 1


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"norm": torch.relu}, TypeError, "norm has type"),
        ({"norm": partial(cg.group_norm, 2)}, TypeError, "keywords alone"),
        ({"norm": cg.group_norm}, TypeError, "num_groups"),
        ({"norm": partial(cg.group_norm, num_groups=3)}, ValueError, "cannot be divided"),
        ({"residual": torch.ones(8)}, ValueError, "residual has shape"),
        ({"relu_output": torch.ones(3, 8, 6, 7)}, TypeError, "relu_output is float32"),
        ({"residual": torch.ones(3, 8, 6, 7).double(), "accumulate": True}, ValueError, "accumulate"),
    ],
)
def test_a_wrong_call_writes_nothing(keywords, error, words):
    x, out, _, _, w = operands("cpu", False)
    before = out.clone()
    with pytest.raises(error, match=words):
        cg.conv(x, w, padding=1, out=out, **keywords)
    assert torch.equal(out, before)


def test_a_norm_needs_a_batch_and_the_inputs_gradient():
    x, dy, _, _, w = operands("cpu", False)
    with pytest.raises(ValueError, match="no batch axis"):
        cg.conv(x[0], w, norm=cg.batch_norm_statistics)
    with pytest.raises(ValueError, match="nothing to read"):
        cg.conv_backward(x, w, dy, padding=1, mask=(False, True, True), norm=cg.batch_norm_statistics)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"benchmark": True}], ids=str)
def test_a_large_pointwise_layer_takes_the_sums_with_the_same_bits(options):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("its kernels need sm_90")
    x = torch.randn(64, 56, 56, 64, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2) + 3
    w = torch.rand(256, 64, 1, 1, device="cuda", dtype=torch.bfloat16)
    call = (cg.conv, x, w), {"norm": cg.batch_norm_statistics, **options}
    (y, found), (_, again) = (cg.conv(x, w, **call[1]) for _ in range(2))
    assert "the norm's sums" in cg.explain(*call[0], **call[1]).kernel
    assert_close(found, again, rtol=0, atol=0)
    var, mean = torch.var_mean(y.double(), (0, 2, 3), correction=0)
    assert_close(found, (mean.float(), var.float()), rtol=1e-5, atol=0)


def test_a_result_may_not_overlap_what_else_the_norm_reads():
    x, skip, y, dy, w = operands("cpu", False)
    _, mean, invstd = cg.batch_norm(y, training=True)
    before = skip.clone(), y.clone()
    with pytest.raises(ValueError, match="overlaps the norm's residual"):
        cg.conv(x, w, padding=1, out=skip, norm=partial(cg.batch_norm, training=True, residual=skip))
    backward = partial(cg.batch_norm_backward, input=y, weight=None, mean=mean, invstd=invstd, training=True)
    with pytest.raises(ValueError, match="overlaps the norm's input"):
        cg.conv_input(x.shape, w, dy, padding=1, out=y, norm=backward)
    assert_close((skip, y), before)


@every_engine
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("options", [{}, {"benchmark": True}], ids=str)
def test_an_operand_may_be_a_norms_map(target, last, options):
    x, g, y, skip, w = operands(target.device, last)
    options = {"padding": 1, "engine": target.engine, **options}
    gain, shift = w[0, :, 0, 0], w[1, :, 0, 0]
    _, mean, invstd = cg.batch_norm(y, training=True)
    forward = partial(cg.batch_norm_apply, y, mean, invstd, gain, shift, residual=skip, activation="silu")
    z = torch.empty_like(y)
    assert_close(cg.conv(forward, w, **options), cg.conv(forward(), w, **options))
    found, _ = cg.conv(partial(forward, out=z), w, norm=cg.batch_norm_statistics, **options)
    assert_close((found, z), (cg.conv(forward(), w, **options), forward()))

    given, activated = (g, y, gain, mean, invstd), {"bias": shift, "activation": "relu"}
    sums = cg.batch_norm_backward_sums(*given, **activated)
    backward = partial(cg.batch_norm_backward_apply, *given, *sums, **activated)
    mask = (True, True, target.engine != "cudnn")
    expected = cg.conv_backward(x, w, backward(), mask=mask, **options)
    assert_close(cg.conv_weight(x, w.shape, backward, **options), expected[1])
    assert_close(cg.conv_backward(x, w, partial(backward, scratch=g), mask=mask, **options), expected)


def test_a_wrong_map_writes_nothing():
    _, z, y, skip, w = operands("cpu", False)
    _, mean, invstd = cg.batch_norm(y, training=True)
    apply, before = partial(cg.batch_norm_apply, y, mean, invstd, out=z), (z.clone(), y.clone())
    following = partial(cg.batch_norm, training=True, residual=z)
    for operand, keywords, error, words in [
        (partial(cg.batch_norm, y, training=True), {}, TypeError, "partial of batch_norm_apply"),
        (torch.relu, {}, TypeError, "partial of batch_norm_apply"),
        (partial(apply, scratch=skip), {}, ValueError, "stands in for out"),
        (partial(apply, out=None, scratch=z[:1]), {}, ValueError, "scratch has shape"),
        (partial(apply, weight=mean[1:]), {}, ValueError, "weight has shape"),
        (apply, {"out": y}, ValueError, "overlaps the norm's input"),
        (partial(apply, out=None, scratch=z), {"residual": z}, ValueError, "scratch overlaps"),
        (partial(apply, out=None, scratch=z), {"relu_output": z}, ValueError, "scratch overlaps"),
        (partial(apply, out=None, scratch=z), {"norm": following}, ValueError, "scratch overlaps"),
        (apply, {"groups": 3}, ValueError, "groups"),
        (apply, {"engine": "cuda", "benchmark": True}, Exception, "cuda"),
    ]:
        with pytest.raises(error, match=words):
            cg.conv(operand, w, padding=1, **keywords)
    backward = partial(
        cg.batch_norm_backward_apply,
        input=y,
        weight=None,
        mean=mean,
        invstd=invstd,
        grad_weight=mean,
        grad_bias=mean,
    )
    with pytest.raises(ValueError, match="scratch overlaps"):
        cg.conv_backward(z, w, partial(backward, skip, scratch=z), padding=1)
    with pytest.raises(ValueError, match="overlaps the norm's edits"):
        cg.conv_input(z.shape, w, partial(backward, cg.lazy(skip, scale=z)), padding=1, out=z)
    assert_close((z, y), before)


def test_a_map_is_stored_though_no_gradient_is_wanted():
    x, g, y, z, w = operands("cpu", False)
    _, mean, invstd = cg.batch_norm(y, training=True)
    backward = partial(cg.batch_norm_backward_apply, g, y, None, mean, invstd, mean, invstd)
    assert cg.conv_backward(x, w, partial(backward, out=z), padding=1, mask=[False] * 3) == (None,) * 3
    assert_close(z, backward(scratch=g))


@pytest.mark.gpu
def test_a_pointwise_layers_load_applies_a_map(override):
    x, g, y, z, w = operands("cuda", True, torch.bfloat16)
    w = w[:, :, :1, :1].contiguous()
    _, mean, invstd = cg.batch_norm(y, training=True)
    sums = cg.batch_norm_backward_sums(g, y, None, mean, invstd)
    forward = partial(cg.batch_norm_apply, y, mean, invstd, activation="relu", out=z)
    backward = partial(cg.batch_norm_backward_apply, g, y, None, mean, invstd, *sums)
    mask = (True, True, False)
    expected = cg.conv(forward(out=None), w), cg.conv_backward(x, w, backward(), mask=mask), forward(out=None)
    override("kernel", "gemm")
    assert "the norm's map" in cg.explain(cg.conv, forward, w).kernel
    assert "the norm's map" in cg.explain(cg.conv_backward, x, w, backward, mask=mask).kernel
    found = cg.conv(forward, w), cg.conv_backward(x, w, partial(backward, scratch=g), mask=mask), z
    assert_close(found, expected, rtol=2e-2, atol=5e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("channels", "stride"), [(16, 1), (32, 1), (32, 2)])
def test_a_volumes_store_takes_an_instance_norms_sums(channels, stride, last, override):
    layout = torch.channels_last_3d if last else torch.contiguous_format
    x, y, wide = (
        torch.randn(3, each, 46, 30, 64, device="cuda").bfloat16().to(memory_format=layout)
        for each in (channels, channels, 2 * channels)
    )
    w = torch.randn(channels, channels, 3, 3, 3, device="cuda").bfloat16() / 16
    options, gain = {"padding": 1, "stride": stride}, torch.rand(channels, device="cuda") + 0.5
    forward = partial(cg.group_norm, num_groups=channels, weight=gain, activation="relu")
    _, mean, invstd = forward(y)
    backward = partial(
        cg.group_norm_backward, input=y, weight=gain, mean=mean, invstd=invstd, activation="relu"
    )
    override("kernel", "dense-image")
    output, found = cg.conv(x, w, norm=forward, **options)
    late = {"residual": wide[:, channels:], "norm": backward, **options}
    dx, gradients = cg.conv_input(x.shape, w, output, **late)
    assert "the norm's sums" in cg.explain(cg.conv_input, x.shape, w, output, **late).kernel
    override("kernel", None)
    exact = torch.conv3d(x.double(), w.double(), **options)
    assert_close(output.double(), exact, rtol=1e-2, atol=1e-2)
    exact = torch.nn.grad.conv3d_input(x.shape, w.double(), output.double(), **options) + wide[:, channels:]
    assert_close(dx.double(), exact, rtol=2e-2, atol=5e-2)
    assert_close(found[1:], forward(output)[1:], rtol=1e-5, atol=1e-6)
    assert_close(found[0], forward(output)[0])
    assert_close(gradients, backward(dx), rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [None, "dense-image"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "stride"),
    [
        ((2, 64, 64, 64, 64), 128, 3, 2),
        ((2, 128, 32, 32, 32), 256, 3, 2),
        ((64, 128, 56, 56), 128, 3, 2),
        ((64, 192, 32, 32), 128, 3, 1),
        ((64, 256, 56, 56), 64, 1, 1),
    ],
    ids=str,
)
def test_a_busy_cards_late_steps_are_exact_every_time(shape, outputs, taps, stride, last, kernel, override):
    """The images pass through shared memory, where a copy that comes too soon would leave weights."""

    def integers(size, scale=1.0):
        values = torch.randint(-2, 3, size, device="cuda").bfloat16() * scale
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if last else values

    w = integers((outputs, shape[1], *[taps] * len(shape[2:])))
    dy = integers((shape[0], outputs, *[each // stride for each in shape[2:]]), 2**-20)
    skip, z = integers(shape, 2**-20), integers(shape)
    call = partial(cg.conv_input, shape, w, dy, stride=stride, padding=taps // 2)
    expected = call() + skip
    override("kernel", kernel)
    for _ in range(10):
        assert torch.equal(call(residual=skip), expected)
        assert torch.equal(call(residual=skip, relu_output=z), expected * (z > 0))
