"""save=: models that keep their activations in few bits."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convgrad.nn
from convgrad._backend import FUSIONS, rewrite
from convgrad.nn import WeightGradientQueue, convert, coverage, revert, route
from support.backend import Traced
from support.backend import step as backend_step
from support.modules import saved_tensors

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.GroupNorm(2, 8))
        self.skip, self.out = nn.Conv2d(8, 8, 1), nn.LeakyReLU(0.1)

    def forward(self, x):
        x = self.stem(x)
        return self.out(self.body(x) + self.skip(x))


def images(device="cpu"):
    return torch.randn(4, 3, 18, 18, device=device, dtype=torch.float64)


def step(model, x, run=None):
    """The output, all gradients as one vector, and the bytes of the large tensors that were saved."""
    model.zero_grad()
    with saved_tensors() as kept:
        output = (model if run is None else run)(x)
    saved = {each.untyped_storage().data_ptr(): each for each in kept}
    (output * torch.arange(output.numel(), device=x.device).view(output.shape).cos()).sum().backward()
    size = sum(each.nbytes for each in saved.values() if not isinstance(each, nn.Parameter))
    return output.detach(), torch.cat([each.grad.flatten() for each in model.parameters()]), size


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def traced(module, inputs):
    rewrite(module, set(FUSIONS))
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("save", "most_error", "bits"), [("int8", 0.01, 8), ("int4", 0.2, 4), ("int2", 1, 2)]
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_the_output_stays_and_the_gradient_is_near(save, most_error, bits, layout, device):
    model, x = convert(Network().double().to(device)), images(device).to(memory_format=layout)
    saving = convert(copy.deepcopy(model), save=save)
    (output, gradient, size), found = step(model, x), step(saving, x)
    assert_close((found[0], saving.state_dict()), (output, model.state_dict()), **EXACT)
    assert 0 < error(found[1], gradient) < most_error
    assert found[2] < size * (bits + 3) / 64


def test_the_mean_gradient_is_the_true_one():
    model, x = convert(Network().double()), images()
    expected = step(model, x)[1]
    convert(model, save="int2")
    gradients = torch.stack([step(model, x)[1] for _ in range(100)])
    assert error(gradients.mean(0), expected) < 0.15 * error(gradients[0], expected)


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", traced),
        ("cpu", "aot_eager"),
        ("cpu", "convgrad"),
        pytest.param("cuda", "convgrad", marks=pytest.mark.gpu),
    ],
)
def test_a_compiled_model_keeps_as_little(device, backend):
    model, x = convert(Network().double().to(device)), images(device)
    output, gradient, size = step(model, x)
    run = torch.compile(
        convert(model, save="int8"), backend=backend, fullgraph=True, dynamic=backend is traced
    )
    run(x)
    first, second = step(model, x, run), step(model, x, run)
    assert_close(first[0], output)
    assert 0 < error(first[1], gradient) < 0.01
    assert not torch.equal(first[1], second[1])
    assert backend == "aot_eager" or first[2] < size * 11 / 64


@pytest.mark.parametrize("activation", ["relu", "relu6", ("leaky_relu", 0.2), ("leaky_relu", -1), "silu"])
def test_a_norms_mask_is_exact(activation):
    x, residual = (torch.randn(4, 3, 9, 9, dtype=torch.float64).mul(4).requires_grad_() for _ in range(2))
    found = []
    for save in (None, "int8"):
        norm = convgrad.nn.BatchNorm2d(3, activation=activation, save=save, dtype=torch.float64)
        found.append(torch.autograd.grad(norm(x, residual).sin().sum(), (residual, x)))
    if activation == "silu":
        assert error(found[1][0], found[0][0]) < 0.02
    else:
        assert_close(found[1][0], found[0][0])
    assert error(found[1][1], found[0][1]) < 0.02


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
@pytest.mark.parametrize("size", [(8, 6, 7, 7), (3, 6, 13, 13), (2, 6, 16, 16), (2, 6, 1, 3)], ids=str)
@pytest.mark.parametrize("groups", [0, 2, 6])
def test_a_quiet_channel_or_sample_beside_a_loud_one(groups, size, layout, device):
    x, grad, found = torch.randn(size, device=device), torch.randn(size, device=device), []
    x[1], x[:, 3:] = 0, 0
    x = x.contiguous(memory_format=layout).requires_grad_()
    for save in (None, "int4"):
        norm = convert(nn.GroupNorm(groups, 6) if groups else nn.BatchNorm2d(6), save=save).to(device)
        found.append(torch.autograd.grad(norm(x), x, grad)[0])
    assert error(found[1], found[0]) < 0.02


@pytest.mark.parametrize("activation", ["silu", "gelu", "hardswish"])
def test_a_norms_smooth_activation_adds_no_bias(activation):
    x, residual, grad = torch.randn(3, 4, 3, 16, 16) * 2
    norm = convgrad.nn.BatchNorm2d(3, activation=activation)

    def gradients():
        return torch.cat(torch.autograd.grad(norm(x, residual), list(norm.parameters()), grad.abs()))

    expected = gradients()
    convert(norm, save="int2")
    draws = torch.stack([gradients() for _ in range(300)])
    assert ((draws.mean(0) - expected).abs() < 4.5 * draws.std(0) / 300**0.5).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", [None, traced], ids=["eager", "traced"])
def test_autocast_with_a_smooth_activation_and_a_large_pool(backend, device):
    layers = [nn.Conv3d(1, 2, 1), nn.GroupNorm(1, 2), nn.SiLU(), nn.MaxPool3d(2), nn.Conv3d(2, 2, 1)]
    model, x = convert(nn.Sequential(*layers).to(device)), torch.randn(1, 1, 2, 182, 182, device=device)
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    with torch.autocast(device, torch.bfloat16):
        output, gradient, _ = step(model, x, run)
        convert(model, save="int8")
        found = step(model, x, run)
    assert_close(found[0], output, **EXACT)
    assert 0 < error(found[1], gradient) < 0.1


def test_a_large_volumes_pool_keeps_a_byte_for_each_maximum():
    x = torch.randn(1, 1, 2, 192, 192, requires_grad=True)
    assert sum(coverage(convert(nn.MaxPool3d(2), save="int4"), x).kept.values()) == 96 * 96


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("module", "size"),
    [
        *(
            (each, (3, 5, 7))
            for each in (nn.ReLU(), nn.ReLU6(True), nn.LeakyReLU(-0.5), nn.LeakyReLU(0.2, True))
        ),
        (nn.MaxPool1d(3), (2, 3, 11)),
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 3, 9, 12)),
        (nn.MaxPool2d((2, 3), 1, dilation=2), (3, 6, 140)),
        (nn.MaxPool3d(2), (1, 2, 4, 182, 182)),
    ],
    ids=str,
)
def test_relus_and_pools_give_pytorchs_derivatives(module, size, device):
    x, found = (torch.randn(size, device=device, dtype=torch.float64) * 5).round().requires_grad_(), []
    for each in (module, convert(copy.deepcopy(module), save="int2")):
        y = each(x * 1)
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        found.append((y, first, *torch.autograd.grad(first.square().sum(), x)))
    assert type(each) is not type(module)
    assert_close(*found)


@pytest.mark.parametrize("pool", [nn.MaxPool3d(2), nn.MaxPool3d(2, 2, 1, dilation=(2, 1, 1))], ids=str)
def test_a_window_of_minus_infinity_keeps_its_gradient_within_itself(pool):
    x = torch.full((1, 3, 5, 2, 2), -torch.inf, requires_grad=True)
    last = x.contiguous(memory_format=torch.channels_last_3d)
    found = torch.autograd.grad(convert(copy.deepcopy(pool), save="int4")(last).sum(), x)
    assert_close(found, torch.autograd.grad(pool(x).sum(), x))


def test_coverage_tells_the_bytes_and_a_tensor_is_packed_once():
    model, x = convert(Network().double(), save="int4"), images()
    report = coverage(model, x)
    assert report.kept["stem.2"] == 4 * 8 * 16 * 16 // 8
    assert report.kept["stem.3"] == 4 * 8 * 8 * 8
    assert report.kept["body.0"] == 4 * 8 * 8 * 8 * 5 // 8
    assert "skip" not in report.kept
    assert f"keeps {step(model, x)[2]:,} bytes" in repr(report)


def test_a_tensor_that_was_changed_is_packed_again():
    conv = convgrad.nn.Conv1d(1, 1, 1, save="int8")
    x = torch.ones(1, 1, 8, requires_grad=True) * 1
    outputs = conv(x), conv(x.mul_(3))
    assert [float(torch.autograd.grad(each.sum(), conv.weight)[0]) for each in outputs] == [8, 24]


def test_route_serves_functions():
    model, x = Network().double(), images()

    def run(x):
        y = F.batch_norm(F.conv2d(x, model.stem[0].weight), None, None, training=True)
        return F.max_pool2d(torch.relu(y), 2)

    output = run(x)
    with route(save="int8"):
        report = coverage(type("Caller", (nn.Module,), {"forward": lambda _, x: run(x)})(), x)
        found = run(x)
    assert_close(found, output)
    assert sum(report.kept.values()) < 2 * x.numel() + 2 * 4 * output.numel()
    assert (
        error(*(torch.autograd.grad(each.sin().sum(), model.stem[0].weight)[0] for each in (found, output)))
        < 0.02
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_works_with_checkpoints_and_rules(reentrant):
    model, x = Network().double(), images().requires_grad_()
    convert(model, rule=lambda dy, layer: dy * layer.input.std())
    expected = step(model, x)[1]
    convert(model, save="int8")
    found = step(model, x, lambda x: checkpoint(model, x, use_reentrant=reentrant))[1]
    assert 0 < error(found, expected) < 0.02


def test_the_setting_stays_until_it_is_removed():
    model, x = Network().double(), images()
    whole = step(convert(model), x)[2]
    small = step(convert(model, save="int4"), x)[2]
    assert step(pickle.loads(pickle.dumps(convert(model))), x)[2] == small
    assert (
        small < step(convert(model, save=None, where=lambda name, _: name.startswith("stem")), x)[2] < whole
    )
    assert step(convert(model, save=None), x)[2] == whole
    assert all(type(each).__module__.startswith("torch") for each in revert(convert(model, save="int4")).stem)
    assert step(convert(model), x)[2] == whole


def test_the_noise_repeats_and_leaves_pytorchs_generator_alone():
    model, x = Network().double(), images()
    state = torch.get_rng_state()
    first, second = (step(convert(model, save="int2"), x)[1] for _ in range(2))
    assert not torch.equal(first, second)
    assert_close(step(convert(revert(model), save="int2"), x)[1], first, **EXACT)
    assert torch.equal(torch.get_rng_state(), state)


def test_what_cannot_work_is_refused():
    model, x = convert(Network().double(), save="int4"), images().requires_grad_()
    with pytest.raises(RuntimeError, match="save=None"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="save is 4"):
        convert(model, save=4)
    with pytest.raises(ValueError, match="queue"):
        convert(model, queue=WeightGradientQueue())


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    model, x = convert(Network().double().cuda()), images("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def gradient():
        return torch.autograd.grad(model(x).sin().sum(), model.skip.weight)[0]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = gradient()
        convert(model, save="int8")
        gradient()
    with torch.cuda.graph(graph, stream=stream):
        result = gradient()
    replays = [graph.replay() or result.clone() for _ in range(2)]
    assert not torch.equal(*replays)
    assert error(replays[1], expected) < 0.02


def test_training_at_4_bits_stays_within_a_point():
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = torch.randperm(len(digits.target))
    x, labels = torch.tensor(digits.images).float()[order, None] / 16, torch.tensor(digits.target)[order]
    accuracies = []
    for save in (None, "int4"):
        torch.manual_seed(0)
        layers = [
            each for inputs in (1, 16) for each in (nn.Conv2d(inputs, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        ]
        model = convert(
            nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(16, 10, 2), nn.Flatten()), save=save
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        for epoch in range(6):
            optimizer.param_groups[0]["lr"] = 0.05 * (1 - epoch / 6)
            for batch in torch.arange(1200).split(50):
                optimizer.zero_grad()
                F.cross_entropy(model(x[batch]), labels[batch]).backward()
                optimizer.step()
        accuracies.append(float((model.eval()(x[1200:]).argmax(1) == labels[1200:]).float().mean()))
    assert accuracies[1] > accuracies[0] - 0.01 > 0.95


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(32, 32, taps, padding="same", bias=False) for taps in (1, 3, 1, 1, 3)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(32, affine=index > 0) for index in range(3))
        nn.init.uniform_(self.norms[1].weight, -1, 1)
        nn.init.uniform_(self.norms[1].bias, -1, 1)

    def forward(self, x):
        first = F.relu(self.norms[0](self.convs[0](x)))
        second = F.relu(self.norms[1](self.convs[1](first)))
        third = F.relu(self.norms[2](self.convs[2](second)) + first)
        return self.convs[3](third) + self.convs[4](third)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("last", [False, True])
def test_the_backend_packs_in_the_norm_and_shares_its_codes(device, last):
    layout = torch.channels_last if last else torch.contiguous_format
    model, x = Residual().to(device, memory_format=layout), torch.randn(4, 32, 8, 8, device=device)
    step, backend = partial(backend_step, autocast=device == "cuda"), Traced()
    whole = copy.deepcopy(model)
    expected = step(whole, torch.compile(whole, backend=Traced()), x.to(memory_format=layout))
    run = torch.compile(convert(model, save="int4"), backend=backend)
    draws = [step(model, run, x.to(memory_format=layout)) for _ in range(64)]
    assert_close(draws[0][0], expected[0], **EXACT)
    names = [each.split(".")[1] for each in backend.operators if each.startswith("convgrad.")]
    assert [
        names.count(each) for each in ("conv_batch_norm_saving", "conv_late_backward", "unpack_relu")
    ] == [3] * 3
    assert (names.count("pack"), "apply_mask" in names, "save_mask" in names) == (1, False, False)
    for index in range(1, 2 + len(list(model.parameters()))):
        errors = torch.stack([each[index] - expected[index] for each in draws]) / expected[index].norm()
        assert errors[0].norm() < 0.3
        assert errors.mean(0).norm() < errors[0].norm() / 5 + 0.01
