"""What the backend keeps for the backward pass, which Inductor decides."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from convgrad import _core
from convgrad._backend import heads
from convgrad.nn import convert
from support.backend import (
    DEVICES,
    Block,
    Planned,
    Traced,
    check,
    image,
    image_like_outputs,
    step,
)
from support.modules import saved_shapes, saved_tensors

pytestmark = pytest.mark.usefixtures("fresh_backend")


def images_saved(model, x, *forbid):
    model, x = model.to(x.device), x.double().requires_grad_()
    compiled = torch.compile(model, backend="convgrad", fullgraph=True, options={"convgrad.forbid": forbid})
    return saved_shapes(lambda: compiled(x)).count(x.shape)


def _prelu(self, x):
    return self.other(F.prelu(self.norm(self.conv(x)), self.other.bias))


def _modulated(self, x):
    scale, shift = self.other.bias.view(4, 1, 1), self.conv.bias.view(4, 1, 1)
    return self.other(F.silu(self.norm(self.conv(x)) * (1 + scale) + shift))


def _excited(self, x):
    y = self.norm(self.conv(x))
    return y * self.other(y.mean((2, 3), keepdim=True)).sigmoid().expand_as(y)


def _split(self, x):
    first, second = torch.split(F.leaky_relu(self.norm(self.conv(x)), 0.2), 2, 1)
    return torch.cat([F.conv2d(first, self.other.weight[:2, :2]), second], 1).sum(1)


def _in_branches(self, x):
    y = F.silu(self.norm(self.conv(x)))
    branches = y.reshape(y.size(0), 2, 2, *y.shape[2:])
    return (branches * branches.mean((3, 4), keepdim=True).softmax(1)).sum(1)


def _excited_and_split(self, x):
    y = F.silu(self.norm(self.conv(x)))
    gated = y * self.other(F.adaptive_avg_pool2d(y, 1)).sigmoid()
    return torch.cat([F.conv2d(each, self.other.weight[:2, :2]) for each in gated.chunk(2, 1)], 1)


def _two_branches(self, x):
    y = F.instance_norm(self.other(x))
    y += self.norm(self.conv(x))
    return F.gelu(y)


def _summed_again(self, x):
    return F.dropout(F.relu(self.norm(self.conv(x)) + x, inplace=True), 0.0) * self.other.bias.view(4, 1, 1)


def _scaled_branch(self, x):
    return F.silu(self.norm(self.conv(x)) + 0.5 * x)


def _excited_for_two(self, x):
    y = F.silu(self.norm(self.conv(x)))
    gated = y * self.other(y.mean((2, 3), keepdim=True)).sigmoid()
    return self.conv(gated) + gated


_INLINED = [
    *(_excited, _split, _in_branches, _excited_and_split, _excited_for_two),
    *(_two_branches, _summed_again, _scaled_branch),
]


def bytes_saved(model, x, **keywords):
    with saved_tensors() as saved:
        torch.compile(model, **keywords)(x)
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}.values()
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("body", _INLINED)
def test_an_output_that_inductor_can_repeat_is_not_kept(body, device):
    model, x = Block(body).to(device), image(device).double().requires_grad_()
    check(model, x, backend="convgrad")
    inlined, stored = (
        bytes_saved(model.to(device), x, backend="convgrad", options={"convgrad.forbid": each})
        for each in ([], ["inlining"])
    )
    assert inlined <= stored - x.nbytes / 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("body", _INLINED)
def test_a_map_is_inlined_for_any_size(body, dynamic, caplog):
    check(Block(body), image(), dynamic=dynamic)
    assert "its map is inlined" in caplog.text


def _excited_and_convolved(self, x):
    y = F.silu(self.norm(self.conv(x)))
    return self.conv(y * self.other(y.mean((2, 3), keepdim=True)).sigmoid())


def _two_branches_with_relu(self, x):
    return self.conv(F.dropout(F.relu(self.norm(self.conv(x)) + F.instance_norm(self.other(x))), 0.0))


def _with_a_kept_residual(self, x):
    y = F.instance_norm(self.other(x))
    return F.gelu(self.norm(self.conv(y)) + y)


def _with_an_activated_branch(self, x):
    return F.gelu(self.norm(self.conv(x)) + F.silu(F.instance_norm(self.other(x))))


def _only_averaged(self, x):
    return F.silu(self.norm(self.conv(x))).mean((2, 3))


@pytest.mark.parametrize(
    "body",
    [
        _excited_and_convolved,
        _two_branches_with_relu,
        _with_a_kept_residual,
        _with_an_activated_branch,
        _only_averaged,
    ],
)
def test_a_map_is_not_inlined_where_that_would_keep_as_much(body, caplog):
    check(Block(body), image())
    assert "batch norm + " in caplog.text
    assert "inlined" not in caplog.text
    assert "can take the sum" not in caplog.text


def test_a_norm_of_a_cheap_value_is_repeated_too():
    def body(self, x):
        y = F.gelu(self.other(x))
        return self.other(F.gelu(self.norm(y) + F.instance_norm(self.conv(y))))

    model, x = Block(body).bfloat16(), torch.randn(3, 4, 16, 16, dtype=torch.bfloat16)
    images = 5  # what each convolution reads, and the first two's results
    assert bytes_saved(model, x, backend="convgrad") // x.nbytes == images


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(2))

    def forward(self, x):
        return F.gelu(self.first(x) + self.second(x))


@pytest.mark.parametrize(("save", "inlined"), [(None, 2), ("int8", 0)])
def test_converted_branches_are_inlined_unless_they_pack(save, inlined, caplog):
    torch.compile(convert(TwoBranches(), save=save), backend=Traced(), fullgraph=True)(image())
    assert caplog.text.count("its map is inlined") == inlined
    assert ("residual + gelu" in caplog.text) == (not inlined)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_an_average_of_any_rank_and_a_view_are_known(rank, caplog):
    def body(self, x):
        y = F.silu(self.norm(self.conv(x)))
        gated = y * getattr(F, f"adaptive_avg_pool{rank}d")(y, 1).sigmoid()
        return F.relu(self.norm(gated)).view(3, -1)

    check(Block(body, nn.GroupNorm(2, 4), rank), torch.randn(3, 4, *[3] * rank))
    assert caplog.text.count("its map is inlined") == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("body", "norm"),
    [(_prelu, nn.BatchNorm2d(4)), (_prelu, nn.InstanceNorm2d(4)), (_modulated, nn.GroupNorm(2, 4))],
)
def test_an_inlined_map_is_neither_stored_nor_kept(body, norm, device, monkeypatch):
    outputs, run = [], _core.run_conv_norm

    def noted(*arguments):
        results = run(*arguments)
        outputs.append(results[1][0])
        return results

    monkeypatch.setattr(_core, "run_conv_norm", noted)
    model, x = Block(body, norm, bias=True).to(device), image(device)
    check(model, x, backend="convgrad", steps=2)
    assert outputs
    assert all(each is None for each in outputs)
    assert images_saved(model, x) == images_saved(model, x, "inlining") - 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(4, affine=False),
        nn.BatchNorm2d(4).eval(),
        nn.GroupNorm(1, 4),
        nn.InstanceNorm2d(4, 1e-5, 0.1, True, True),
    ],
)
def test_any_norm_may_be_inlined(norm, dynamic, device, caplog):
    def plain(self, x):
        return F.elu_(self.norm(self.conv(x))) * self.norm(x).tanh()

    def checkpointed(self, x):
        return checkpoint(plain, self, x, use_reentrant=False)

    has_state = norm.training and getattr(norm, "track_running_stats", False)
    check(
        Block(plain if has_state else checkpointed, norm).to(device), image(device), dynamic=dynamic, steps=2
    )
    assert caplog.text.count("its map is inlined") == caplog.text.count(" norm\n") > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_inlined_norm_with_fixed_statistics_sweeps_nothing(dynamic, device, monkeypatch):
    sizes, run = [], _core.run_norm
    monkeypatch.setattr(
        _core,
        "run_norm",
        lambda *each: sizes.append(len(each[2]) if torch.is_tensor(each[2]) else 0) or run(*each),
    )
    check(Block(_prelu, bias=True).to(device).eval(), image(device), backend="convgrad", dynamic=dynamic)
    assert set(sizes) == {0}


@pytest.fixture
def _any_head_is_large(monkeypatch):
    monkeypatch.setattr(heads, "LEAST_BYTES", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(heads, "DTYPES", {torch.float64, *heads.DTYPES})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("_any_head_is_large")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("norm", "activation", "head", "lazy"),
    [
        (nn.InstanceNorm2d(8, affine=True), nn.ReLU6(True), nn.Conv2d(8, 3, 1), True),
        (nn.GroupNorm(2, 8, affine=False), nn.Identity(), nn.Conv2d(8, 1, 1, bias=False), True),
        (nn.BatchNorm2d(8).eval(), nn.ReLU(), nn.Conv2d(8, 2, 1).requires_grad_(False), True),
        (nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), True),
        (nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1, padding=1), False),
        (nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 3, 1), False),
        (nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 5, 1), False),
        (nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1), False),
    ],
)
def test_a_head_reads_its_norm_lazily(norm, activation, head, lazy, dynamic, device):
    model = nn.Sequential(nn.Conv2d(4, 8, (2, 3), padding=(0, 1)), norm, activation, head).to(device)
    assert check(model, image(device), dynamic=dynamic, steps=2).has("lazy_conv") == lazy


def _with_head(norm=nn.InstanceNorm2d, channels=8):
    first = nn.Conv2d(4, channels, (2, 3), padding=(0, 1))
    return nn.Sequential(first, norm(channels), nn.LeakyReLU(), nn.Conv2d(channels, 3, 1))


@pytest.mark.usefixtures("_any_head_is_large")
@pytest.mark.parametrize(
    ("channels", "columns", "lazy"), [(128, 6, True), (136, 6, False), (12, 6, False), (8, 5, False)]
)
def test_only_a_head_that_its_kernel_serves_is_lazy(channels, columns, lazy, caplog):
    assert check(_with_head(channels=channels), torch.randn(3, 4, 5, columns)).has("lazy_conv") == lazy
    assert ("does not serve these sizes" in caplog.text) != lazy


@pytest.mark.usefixtures("_any_head_is_large")
@pytest.mark.parametrize("changed", ["input", "result"])
def test_what_a_frozen_norm_read_may_change_before_the_backward_pass(changed):
    first, norm, _, head = _with_head(nn.BatchNorm2d).eval().requires_grad_(False)
    head.requires_grad_()

    def network(x):
        z = first(x) if changed == "result" else x
        return head(norm(z).relu()), z

    x, gradients = torch.randn(3, 4, 5, 6) if changed == "result" else torch.randn(3, 8, 4, 6), []
    for run in (network, torch.compile(network, backend=Traced())):
        output, z = run(x.clone())
        z.mul_(3)
        gradients += torch.autograd.grad(output.square().sum(), head.weight)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("_any_head_is_large")
def test_a_lazy_heads_calls_are_planned_without_tensors(device):
    backend = check(_with_head().to(device), image(device), backend=Planned(), dynamic=True)
    assert backend.kinds >= {"lazy_conv", "lazy_conv_weight"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("_any_head_is_large")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_lazy_output_is_not_kept(layout, device):
    model, x = _with_head().to(device, memory_format=layout), image_like_outputs(device, layout)
    check(model, x, backend="convgrad", steps=2)
    model, counts = model.to(device), []
    for forbidden in ([], ["head"]):
        compiled = torch.compile(model, backend="convgrad", options={"convgrad.forbid": forbidden})
        counts.append(saved_shapes(partial(compiled, x.double())).count((3, 8, 4, 6)))
    assert counts == [1, 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("_any_head_is_large")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d, lambda channels: nn.GroupNorm(2, channels)])
def test_a_lazy_head_under_autocast_matches_a_stored_one(norm, layout, device):
    model = _with_head(norm).to(device, memory_format=layout)
    model[0].bias = None  # whose gradient is rounding noise
    x = torch.randn(2, 4, 65, 96, device=device).to(memory_format=layout)
    backends = Traced(), Traced(forbid=["head"])
    lazy, stored = (step(model, torch.compile(model, backend=each), x, autocast=True) for each in backends)
    assert [each.has("lazy_conv") for each in backends] == [True, False]
    for found, expected in zip(lazy, stored, strict=True):
        assert (found - expected).float().norm() <= 0.01 * expected.float().norm()


class Skip(nn.Module):
    """One level of a U-Net. `parts` gives those of the concatenation."""

    def __init__(self, parts=lambda *both: both, width=8):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4), nn.LeakyReLU())
        self.down, self.up = nn.Conv2d(4, 2, 3, (1, 2), 1), nn.ConvTranspose2d(2, 4, (1, 2), (1, 2))
        self.merge, self.parts = nn.Conv2d(width, 3, 3), parts

    def forward(self, x):
        skip = self.first(x)
        return self.merge(torch.cat(self.parts(self.up(self.down(skip)), skip), 1))


class Aggregated(nn.Module):
    """Two residual blocks whose outputs are joined, as in a DLA or a CSP network."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(2))
        self.root = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        first = F.relu(self.blocks[0](x) + x)
        return self.root(torch.cat([F.relu(self.blocks[1](first) + first), first], 1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("network", "kept", "without"), [(Skip, 2, 3), (Aggregated, 3, 5)])
def test_an_image_is_kept_only_in_its_concatenation(network, kept, without, layout, device):
    model, x = network().to(device, memory_format=layout), image_like_outputs(device, layout)
    check(model, x, backend="convgrad", steps=2)
    assert images_saved(model, x) == kept  # the inputs of the first convolution and of the norms
    assert images_saved(model, x, "slices") == without


def _ones(like, *shape):
    return torch.ones(shape, dtype=like.dtype, device=like.device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("parts", "width", "slices"),
    [
        (lambda up, skip: [up, skip], 8, True),
        (lambda up, skip: [skip, _ones(up, 0), up], 8, True),
        (lambda up, skip: [up * skip.sin(), skip], 8, False),
        (lambda up, skip: [up, skip, _ones(up, 3, 4, 5, 6)], 12, False),
        (lambda up, skip: [up[:, :3], skip], 7, False),
    ],
    ids=["plain", "empty part", "another reader", "small share", "unaligned"],
)
def test_only_a_large_part_that_nothing_else_keeps_is_a_slice(parts, width, slices, dynamic, device, caplog):
    check(Skip(parts, width).to(device), image(device), backend=Traced(), dynamic=dynamic)
    assert ("slice of its concatenation" in caplog.text) == slices


@pytest.mark.parametrize(
    "join",
    [
        lambda merge, up, skip: merge(torch.cat([up, skip], 1)),
        lambda merge, up, skip: merge(torch.cat([up.contiguous(), skip], 1)),
        lambda merge, up, skip: checkpoint(
            lambda *parts: merge(torch.cat(parts, 1)), up, skip, use_reentrant=False
        ),
    ],
    ids=["plain", "another layout", "recomputed"],
)
def test_no_part_is_a_slice_of_a_concatenation_in_another_layout_or_that_is_not_kept(join, request, caplog):
    class Joined(Skip):
        def forward(self, x):
            skip = self.first(x)
            return join(self.merge, self.up(self.down(skip)), skip)

    check(Joined().to(memory_format=torch.channels_last), image_like_outputs("cpu"))
    assert ("slice of its concatenation" in caplog.text) == (request.node.callspec.id == "plain")


def test_an_input_is_no_slice_as_its_caller_keeps_it(caplog):
    model = Skip()
    model.first = nn.Identity()
    check(model, image())
    assert "convolution" in caplog.text
    assert "slice of its concatenation" not in caplog.text
