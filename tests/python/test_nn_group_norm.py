"""Group and instance norm, and every norm's activation and residual, against PyTorch's separate
operations."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convgrad as cg
import convgrad.nn
from support.modules import assert_near, loss_of, saved_shapes, saved_tensors, step, twins
from support.targets import every_device

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    ("leaky_relu", 0.2): lambda z: F.leaky_relu(z, 0.2),
}
NORMS = {
    "batch": ("BatchNorm2d", (6,), {}),
    "group": ("GroupNorm", (2, 6), {}),
    "instance": ("InstanceNorm2d", (6,), {"affine": True}),
    "tracked": ("InstanceNorm2d", (6,), {"affine": True, "track_running_stats": True}),
}
every_norm = pytest.mark.parametrize("norm", NORMS)


class Block(nn.Module):
    """A norm whose residual is a function of its input."""

    def __init__(self, norm, activation, fused):
        super().__init__()
        name, arguments, keywords = NORMS[norm]
        keywords = keywords | ({"activation": activation} if fused else {})
        self.norm = getattr(convgrad.nn if fused else nn, name)(*arguments, dtype=torch.float64, **keywords)
        self.activation, self.fused = activation, fused
        with torch.no_grad():
            self.norm.weight.copy_(torch.tensor([3, -2, 0, 1, 0.5, 4]))
            self.norm.bias.copy_(torch.linspace(-1, 2, 6))

    def forward(self, x):
        return self.norm(x, x.cos()) if self.fused else ACTIVATIONS[self.activation](self.norm(x) + x.cos())


def blocks(norm, activation="silu"):
    torch.manual_seed(0)
    torch.compiler.reset()
    return (
        Block(norm, activation, False),
        Block(norm, activation, True),
        torch.randn(3, 6, 4, 5, dtype=torch.float64),
    )


@every_device
@every_norm
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_step_in_training_and_in_eval(target, norm, activation):
    if target.on_gpu and (norm == "tracked" or activation not in ("gelu", "relu6")):
        pytest.skip("each costs several compiles, and the C tests cover the others")
    theirs, ours, x = (each.to(target.device) for each in blocks(norm, activation))
    for training in (True, False):
        assert_close(step(ours.train(training), x), step(theirs.train(training), x))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.GroupNorm(3, 6), (4, 6)),
        (lambda: nn.GroupNorm(1, 5, affine=False), (1, 5, 7)),
        (lambda: nn.GroupNorm(2, 4), (2, 4, 2, 3, 2, 3)),
        (lambda: nn.GroupNorm(2, 4), (0, 4, 3)),
        (lambda: nn.InstanceNorm1d(3), (2, 3, 9)),
        (lambda: nn.InstanceNorm2d(3, affine=True), (3, 4, 5)),
        (lambda: nn.InstanceNorm3d(2, momentum=None, track_running_stats=True), (1, 2, 3, 4, 5)),
    ],
)
def test_converted_modules(make, shape, last):
    theirs, ours = twins(make().double())
    x = torch.randn(shape, dtype=torch.float64)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    assert type(ours) is getattr(convgrad.nn, type(theirs).__name__)
    expected = step(theirs, x.contiguous())
    assert_close(step(ours, x)[:2], expected[:2])
    assert_close(
        step(ours, x)[2:], expected[2:] if len(x) else [torch.zeros_like(each) for each in expected[2:]]
    )


@pytest.mark.parametrize("shape", [(2, 6, 5), (2, 6, 4, 5), (2, 6, 3, 4, 5)])
def test_channels_last_is_kept(shape):
    x = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    assert [each.stride() for each in step(convgrad.nn.GroupNorm(2, 6), x)[:2]] == [x.stride()] * 2


class Calling(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        return F.group_norm(x, 2) if self.kind == "group" else F.instance_norm(x)


LAID_OUT = {
    "group": lambda rank: nn.GroupNorm(2, 6),
    "instance": lambda rank: getattr(nn, f"InstanceNorm{rank}d")(6, affine=True),
    "frozen": lambda rank: getattr(nn, f"InstanceNorm{rank}d")(6, track_running_stats=True).eval(),
    "batch": lambda rank: getattr(nn, f"BatchNorm{rank}d")(6),
    "group-call": lambda rank: Calling("group"),
    "instance-call": lambda rank: Calling("instance"),
}


@every_device
@pytest.mark.parametrize("shape", [(2, 6, 5), (2, 6, 4, 5), (2, 6, 3, 4, 5)])
@pytest.mark.parametrize("name", LAID_OUT)
def test_a_converted_norm_gives_pytorchs_layout_unless_asked(target, name, shape):
    x = torch.randn(shape, device=target.device).movedim(1, -1).contiguous().movedim(-1, 1)
    theirs, ours = twins(LAID_OUT[name](len(shape) - 2).to(target.device))
    with convgrad.nn.route():
        routed = theirs(x)
    results = [theirs(x), ours(x), routed]
    for each in results:
        each.flatten(1).mul_(2)  # which changes a contiguous one alone
    assert_close(results[1:], results[:1] * 2, check_stride=True)

    convgrad.nn.convert(convgrad.nn.convert(ours, keep_layout=True))
    with convgrad.nn.route(keep_layout=True):
        routed = theirs(x)
    kept = results[0] if name in ("batch", "frozen") and x.ndim == 3 else x
    assert ours(x).stride() == routed.stride() == kept.stride()
    assert convgrad.nn.convert(ours, keep_layout=False)(x).stride() == results[0].stride()


@every_device
@pytest.mark.parametrize(
    "norm", [nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)], ids=["group", "instance"]
)
def test_autocast_gives_pytorchs_type_and_saves_no_copy(target, norm):
    theirs, ours = twins(copy.deepcopy(norm).to(target.device))
    x = torch.randn(2, 8, 8, 8, device=target.device).bfloat16().requires_grad_()
    with torch.autocast(target.device, torch.bfloat16):
        with saved_tensors() as saved:
            results = step(ours, x)
        expected = step(theirs, x)
    assert [each.dtype for each in results] == [each.dtype for each in expected]
    assert saved[0].data_ptr() == x.data_ptr()
    assert_near(results, step(theirs.double(), x.double()), 0.03)


def test_a_float32_residual_gives_a_float32_sum():
    x, residual = torch.randn(2, 4, 5).bfloat16(), torch.randn(2, 4, 5)
    output = convgrad.nn.functional.group_norm(x, 2, activation="relu", residual=residual)
    assert_close(output, (F.group_norm(x.float(), 2) + residual).relu())


def test_the_activations_input_is_not_saved():
    x = torch.randn(2, 6, 5, requires_grad=True)
    assert saved_shapes(lambda: convgrad.nn.GroupNorm(2, 6, activation="gelu")(x)) == [
        x.shape,
        (6,),
        (6,),
        (2, 2, 2),
    ]


@every_norm
@pytest.mark.parametrize("activation", [None, "silu", "gelu", "hardswish"])
def test_a_gradient_penalty(norm, activation):
    def penalty(model):
        leaves = [x.requires_grad_(), *model.parameters()]
        gradients = torch.autograd.grad(loss_of(model(x)), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves)

    theirs, ours, x = blocks(norm, activation)
    assert_close(penalty(ours), penalty(theirs))


@pytest.mark.parametrize("norm", ["group", "instance"])
def test_transforms(norm):
    def per_sample(model):
        loss = lambda parameters, x: loss_of(func.functional_call(model, parameters, x[None]))  # noqa: E731
        return torch.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    def rows(model):
        return torch.autograd.grad(
            model(x.requires_grad_()), x, torch.stack([x, x.sin()]).detach(), is_grads_batched=True
        )

    theirs, ours, x = blocks(norm)
    for way in (per_sample, lambda model: func.jvp(model, (x,), (x.sin(),)), rows):
        assert_close(way(ours), way(theirs))


@every_norm
@pytest.mark.parametrize("activation", [None, ("leaky_relu", 0.2)], ids=str)
@pytest.mark.parametrize("way", ["compile", "export", "checkpoint", "pickle"])
def test_other_ways(norm, activation, way):
    theirs, ours, x = blocks(norm, activation)
    ours = {
        "compile": lambda: torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager"),
        "export": lambda: torch.export.export(ours, (x,)).module(),
        "pickle": lambda: pickle.loads(pickle.dumps(ours)),
    }.get(way, lambda: ours)()
    output = (
        checkpoint(ours, x.requires_grad_(), use_reentrant=False)
        if way == "checkpoint"
        else ours(x.requires_grad_())
    )
    assert_close([output, *torch.autograd.grad(loss_of(output), [x, *ours.parameters()])], step(theirs, x))


@every_device
def test_the_array_calls(target):
    theirs, _, x = (each.to(target.device) for each in blocks("group"))
    weight, bias = theirs.parameters()
    residual, dy = (torch.randn_like(x).requires_grad_() for _ in range(2))
    fused = {"activation": "silu", "residual": residual}
    expected = F.silu(F.group_norm(x.requires_grad_(), 2, weight, bias) + residual)
    output, mean, invstd = cg.group_norm(x, 2, weight, bias, **fused)
    assert_close([output, mean], [expected, x.view(3, 2, -1).mean(2)])
    operands = (x, weight, mean, invstd)
    gradients = torch.autograd.grad(expected, (x, weight, bias, residual), 2 * dy, retain_graph=True)
    assert_close(cg.group_norm_backward(cg.lazy(dy, scale=2), *operands, bias=bias, **fused), gradients)
    rows = cg.group_norm_backward(
        dy, *operands, bias=bias, mask=(False, True, True, False), per_sample=True, **fused
    )
    assert (rows[0], rows[3]) == (None, None)
    assert_close([each[1] for each in rows[1:3]], torch.autograd.grad(expected[1], (weight, bias), dy[1]))


def test_batch_norms_stages_take_an_activation():
    x, dy, residual = np.random.default_rng(0).normal(size=(3, 4, 3, 5))
    fused = {"activation": "relu", "residual": residual}
    output, mean, invstd = cg.batch_norm(x, None, None, training=True, **fused)
    dx, dw, db, dr = cg.batch_norm_backward(dy, x, None, mean, invstd, training=True, **fused)
    assert_close(dr, np.where(output > 0, dy, 0))
    assert_close(cg.batch_norm_apply(x, mean, invstd, **fused), output)
    assert_close(cg.batch_norm_backward_sums(dy, x, None, mean, invstd, **fused), (dw, db))
    assert_close(cg.batch_norm_backward_apply(dy, x, None, mean, invstd, dw, db, **fused), (dx, dr))


X = torch.ones(2, 6, 3)


@pytest.mark.parametrize(
    "function", [cg.group_norm, convgrad.nn.functional.group_norm], ids=["array", "functional"]
)
@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((X, 4), {}, "6 channels, which cannot be divided into 4 groups"),
        ((X, 0), {}, "num_groups is 0"),
        ((X, 2, torch.ones(2)), {}, "weight has shape"),
        ((X, 2), {"activation": "tanh"}, "activation is 'tanh', but should be 'relu'"),
        ((X, 2), {"activation": ("relu", 0.1)}, "activation is"),
        ((X, 2), {"residual": X[0]}, "residual has shape"),
        ((X, 2), {"eps": 0}, "eps is 0"),
    ],
)
def test_wrong_calls(function, arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments, **keywords)


@every_device
@pytest.mark.parametrize("activation", ["silu", "gelu", "hardswish"])
def test_an_activation_gives_pytorchs_values_at_huge_and_infinite_sums(target, activation):
    x = torch.arange(16.0).view(1, 4, 4)
    residual = torch.tensor([[[-torch.inf], [torch.inf], [-1e38], [1e38]]]).expand_as(x).contiguous()
    exact = residual.double().requires_grad_()
    own = residual.to(target.device).requires_grad_()
    expected = ACTIVATIONS[activation](F.group_norm(x.double(), 2) + exact)
    found = convgrad.nn.functional.group_norm(x.to(target.device), 2, activation=activation, residual=own)
    expected.sum().backward(), found.sum().backward()
    assert_close(
        (found, own.grad), (expected.float(), exact.grad.float()), equal_nan=True, check_device=False
    )


def test_an_activation_is_never_dropped():
    norm = convgrad.nn.convert(nn.GroupNorm(2, 6))
    norm.activation = "relu"
    assert norm(torch.randn(2, 6, 3)).min() == 0
    with pytest.raises(ValueError, match="applies an activation"):
        convgrad.nn.revert(norm)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("norm", ["group", "instance"])
def test_opacus(norm, opacus_tables):
    opacus = pytest.importorskip("opacus")
    *models, x = blocks(norm)
    for model in models:
        loss_of(opacus.GradSampleModule(model)(x)).backward()
    assert_close(*([each.grad_sample for each in model.parameters()] for model in models))
    assert opacus.validators.ModuleValidator.validate(blocks("tracked")[1])


def test_running_statistics_under_a_transform():
    theirs, ours = twins(nn.InstanceNorm1d(2, track_running_stats=True))
    x = torch.randn(2, 2, 4)
    assert_close(*[[torch.func.jvp(each, (x,), (x.sin(),)), each.state_dict()] for each in (ours, theirs)])


def test_pytorchs_conversion_to_sync_batch_norm_keeps_the_activation():
    model = nn.Sequential(convgrad.nn.BatchNorm1d(4, activation="relu"), nn.BatchNorm1d(4))
    x = torch.randn(3, 4, 5)
    expected = model(x)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert all(isinstance(each, nn.SyncBatchNorm) for each in model)
    assert_close(model(x), expected)


def test_a_checkpoint_moves_an_instance_norms_running_statistics_as_in_pytorch():
    norms = twins(nn.InstanceNorm1d(4, affine=True, track_running_stats=True))
    x = torch.randn(2, 4, 9, requires_grad=True)
    for each in norms:
        torch.utils.checkpoint.checkpoint(each, x, use_reentrant=False).sum().backward()
    assert_close(norms[1].running_var, norms[0].running_var)
