"""grad_sample_mode="one_pass" against a loop that clips each sample in float64."""

import copy
import importlib
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import convgrad.nn
from support.clipping import CLASSES, clipped_mean, gradient, make_private, one_step, sample_gradients

opacus = pytest.importorskip("opacus")
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("opacus_tables")]

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDTH = 12


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Apply(nn.Module):
    """A function of the input and of some modules."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


class Standardised(nn.Conv2d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        weight = F.batch_norm(self.weight.reshape(1, WIDTH, -1), None, None, self.gain, training=True)
        return F.conv2d(x, weight.view_as(self.weight) / 10, 2 * self.bias, padding="same")


class Scaled(nn.Module):
    """It has both a parameter and a child."""

    def __init__(self):
        super().__init__()
        self.conv, self.scale = conv(), nn.Parameter(torch.rand(WIDTH, 1, 1))

    def forward(self, x):
        return x + self.scale * self.conv(x)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.rand(2))

    def forward(self, inputs, shared=1):
        return sum(weight * x for weight, x in zip(self.weights, inputs["images"], strict=True)) * shared


def conv(taps=3, **options):
    return nn.Conv2d(WIDTH, WIDTH, taps, padding=taps // 2, **options)


def tied():
    first, second = conv(), nn.ConvTranspose2d(WIDTH, WIDTH, 3, padding=1)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def with_weight_as_bias(norm):
    norm.bias = norm.weight
    return norm


def on_pixels(*modules):
    return Apply(lambda x, layers: layers(x.movedim(1, -1)).movedim(-1, 1), nn.Sequential(*modules))


def frozen(module, name):
    getattr(module, name).requires_grad_(False)
    return module


BLOCKS = {
    "dense": lambda: nn.Sequential(conv(), nn.ReLU(inplace=True)),
    "pointwise": lambda: conv(1, bias=False),
    "depthwise": lambda: conv(groups=WIDTH, padding_mode="circular"),
    "resampled": lambda: nn.Sequential(conv(stride=2), nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2, groups=2)),
    "1d": lambda: Apply(
        lambda x, layer: layer(x.flatten(2)).reshape(x.shape), nn.Conv1d(WIDTH, WIDTH, 5, 1, 2)
    ),
    "3d": lambda: Apply(lambda x, layer: layer(x[:, :, None])[:, :, 0], nn.Conv3d(WIDTH, WIDTH, 3, 1, 1)),
    "group norm": lambda: nn.GroupNorm(3, WIDTH),
    "fused norm": lambda: Apply(
        lambda x, norm: norm(x, residual=x.sin()), convgrad.nn.GroupNorm(2, WIDTH, activation="silu")
    ),
    "summed norm": lambda: Apply(lambda x, norm: norm(x, x), convgrad.nn.GroupNorm(2, WIDTH)),
    # On one sample, PyTorch's is wrong for a gradient in channels-last.
    "instance norm": lambda: Apply(
        lambda x, norm: norm(x).flatten(1).view_as(x), nn.InstanceNorm2d(WIDTH, affine=True)
    ),
    "linear": lambda: on_pixels(nn.Linear(WIDTH, 99), nn.ReLU(inplace=True), nn.Linear(99, WIDTH)),
    "layer norm": lambda: on_pixels(nn.LayerNorm(WIDTH), nn.Tanh(), nn.LayerNorm(WIDTH, bias=False)),
    "nested": lambda: Apply(lambda x, layer: layer({"images": [x, x.sin()]}), Weighted()),
    "no sampler": lambda: nn.PReLU(WIDTH),
    "parent": Scaled,
    "standardised": Standardised,
    "parametrized": lambda: parametrizations.weight_norm(conv()),
    "twice": lambda: Apply(lambda x, layer: layer(layer(x).tanh()), conv()),
    "tied": tied,
    "tied in a norm": lambda: on_pixels(with_weight_as_bias(nn.LayerNorm(WIDTH))),
    "frozen": lambda: nn.Sequential(frozen(conv(), "weight"), frozen(nn.GroupNorm(1, WIDTH), "bias")),
    "unused": lambda: Apply(lambda x, layer: x, conv()),
    "checkpoint": lambda: Apply(lambda x, block: checkpoint(block, x, use_reentrant=False), Standardised()),
}


def network(*blocks):
    layers = [nn.Conv2d(2, WIDTH, 3, padding=1), *blocks, nn.Flatten(), nn.Linear(WIDTH * 16, CLASSES)]
    return nn.Sequential(*layers).double()


def batch(*leading, device="cpu"):
    x = torch.randn(*leading, 2, 4, 4, dtype=torch.float64, device=device)
    return x, torch.arange(len(x), device=device) % CLASSES


@pytest.mark.parametrize("name", BLOCKS)
def test_each_kind_of_layer(name):
    model, (x, labels) = network(BLOCKS[name]()), batch(6)
    expected, bound = clipped_mean(sample_gradients(model, x, labels))
    assert_close(one_step(model, bound, x, labels), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_random_models_with_copies_and_slices(seed, device, monkeypatch):
    names = random.Random(seed // 3).sample(list(BLOCKS), len(BLOCKS))[seed % 3 :: 3]
    copies = 1 + seed % 2 * 2
    model, (x, labels) = (
        network(*(BLOCKS[each]() for each in names)).to(device),
        batch(5, copies, device=device),
    )
    rows = sample_gradients(
        model, x, labels, lambda model, x, y: F.cross_entropy(model(x[0]), y.repeat(copies))
    )
    expected, bound = clipped_mean(rows)
    monkeypatch.setattr(importlib.import_module("convgrad.opacus._clipping"), "SLICE_ELEMENTS", 3000)
    assert_close(one_step(model, bound, x.squeeze(1), labels, copies=copies), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_lower_precisions_in_channels_last(dtype, device):
    blocks = [
        BLOCKS[each]() for each in ("pointwise", "group norm", "standardised", "parent", "instance norm")
    ]
    model = network(*blocks, conv()).to(device, torch.float32, memory_format=torch.channels_last)
    x, labels = batch(6, device=device)
    expected, bound = clipped_mean(sample_gradients(model, x, labels))
    private, optimizer, criterion, _ = make_private(model, bound)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        criterion(private(x.float()), labels).backward()
        optimizer.step()
    tolerance = 1e-5 if (dtype, device) == (torch.float32, "cpu") else 0.04
    assert (gradient(model) - expected).norm() < tolerance * expected.norm()
    assert all(each.grad.stride() == each.stride() for each in model.parameters() if 1 not in each.shape)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1, 30, 1000])
def test_rounding_keeps_a_sample_within_the_margin(size, dtype, device):
    """The weight's terms cancel exactly, and no longer do once they are scaled and rounded."""
    model = nn.Conv1d(64, 64, 1).to(device)
    x = torch.full((1, 64, 4), float(size), device=device)
    grad = torch.tensor([7.0, -3, -4, 0], device=device).repeat(1, 64, 1)
    x[..., 3], grad[..., 3] = 0, 0.375
    private, optimizer, *_ = make_private(model, 1.0, samples=1)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        output = private(x)
    output.backward(grad.to(output))
    optimizer.step()
    assert 0 < gradient(model).norm() <= (1.01 if (dtype, device) == (torch.float32, "cpu") else 1.1)


def test_an_embedding_that_is_tied_to_the_head():
    model = nn.Sequential(
        nn.Embedding(CLASSES, 8, padding_idx=0), nn.Linear(8, CLASSES), nn.Flatten()
    ).double()
    model[1].weight = model[0].weight
    x, labels = torch.randint(CLASSES, (6, 4)), torch.arange(6)
    expected, bound = clipped_mean(sample_gradients(model, x, labels))
    assert_close(one_step(model, bound, x, labels), expected)


@pytest.mark.parametrize(
    "name", ["nf_resnet26", "resnetv2_50x1_bit", "convnext_atto", "vit_tiny_patch16_224"]
)
def test_timm(name):
    sizes = {"img_size": 32, "depth": 2} if "vit" in name else {}
    sizes |= {"channels": (256,) * 4} if "bit" in name else {}
    model = pytest.importorskip("timm").create_model(name, num_classes=CLASSES, **sizes).double()
    x, labels = torch.randn(2, 3, 32, 32, dtype=torch.float64), torch.arange(2)
    expected, bound = clipped_mean(sample_gradients(model, x, labels))
    assert_close(one_step(model, bound, x, labels), expected)


def test_two_backward_passes_through_one_batch_are_clipped_as_one():
    model, (x, labels) = network(conv()), batch(6)
    expected, bound = clipped_mean(2 * sample_gradients(model, x, labels))
    private, optimizer, criterion, _ = make_private(model, bound)
    private(x[:3])  # an evaluation that forgot no_grad
    loss = criterion(private(x), labels)
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    assert_close(gradient(model), expected)


def test_under_torch_compile():
    model, (x, labels) = network(conv(), nn.Tanh(), Scaled()), batch(6)
    expected, bound = clipped_mean(sample_gradients(model, x, labels))
    private, optimizer, criterion, _ = make_private(model, bound)
    criterion(torch.compile(private, backend="aot_eager")(x), labels).backward()
    optimizer.step()
    assert_close(gradient(model), expected)


def test_a_shared_argument_that_is_as_long_as_the_batch():
    def problem():
        shared = torch.randn(4, 4, dtype=torch.float64)
        return network(Apply(lambda x, layer: layer({"images": [x, x.sin()]}, shared), Weighted()))

    model, (x, labels) = problem(), batch(4)
    expected, bound = clipped_mean(sample_gradients(model, x, labels))
    private, optimizer, criterion, _ = make_private(model, bound, samples=4)
    private(x[:3])
    criterion(private(x), labels).backward()
    optimizer.step()
    assert_close(gradient(model), expected)
    with pytest.raises(ValueError, match="its output is then another"):
        one_step(problem(), bound, x, labels)


def test_accumulation_an_inputs_gradient_and_a_reentrant_checkpoint():
    model, (x, labels) = network(conv()), batch(6)
    expected, bound = clipped_mean(sample_gradients(model, x, labels))
    (of_input,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), labels), x)
    wrapped = Apply(lambda x, model: model(x), model)
    private, optimizer, criterion, _ = make_private(wrapped, bound, batch=3)
    assert_close(torch.autograd.grad(criterion(private(x), labels), x)[0], of_input)
    wrapped.function = lambda x, model: model[2:](checkpoint(model[:2], x, use_reentrant=True))
    for half in (slice(3), slice(3, 6)):
        criterion(private(x[half]), labels[half]).backward()
    optimizer.step()
    assert_close(gradient(model), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_samples_loss_does_not_depend_on_the_others(reduction):
    model, x = nn.Conv1d(2, CLASSES, 1).double(), torch.randn(4, 2, 5, dtype=torch.float64)
    labels = torch.randint(CLASSES, (4, 5)).tril() - 100 * torch.ones(4, 5).triu(1).long()
    criterion = nn.CrossEntropyLoss(reduction=reduction)
    expected, bound = clipped_mean(
        sample_gradients(model, x, labels, lambda model, x, y: criterion(model(x), y))
    )
    found = one_step(model, bound, x, labels, criterion=criterion, loss_reduction=reduction)
    assert_close(found, expected * (1 if reduction == "mean" else 4))


def test_training_with_noise_equals_opacus_and_spends_the_same_epsilon():
    """The batches are Poisson's, some empty and some split."""
    from opacus.utils.batch_memory_manager import BatchMemoryManager

    model, data, ends = network(conv(), nn.GroupNorm(2, WIDTH)), TensorDataset(*batch(24)), []
    for mode in ("hooks", "one_pass"):
        torch.manual_seed(3)
        own, engine = copy.deepcopy(model), importlib.import_module("convgrad.opacus").PrivacyEngine()
        options = {
            "noise_multiplier": 1,
            "poisson_sampling": True,
            "grad_sample_mode": mode,
            "engine": engine,
        }
        private, optimizer, *_, loader = make_private(own, 2.0, data_loader=DataLoader(data, 2), **options)
        optimizer.param_groups[0]["lr"], sizes = 0.01, []
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=2, optimizer=optimizer
        ) as batches:
            for x, labels in batches:
                optimizer.zero_grad()
                F.cross_entropy(private(x), labels).backward()
                optimizer.step()
                sizes.append(len(x))
        assert 0 in sizes
        assert len(sizes) > len(loader)
        ends.append((private.state_dict(), engine.get_epsilon(1e-3)))
    assert_close(*ends)


def test_a_target_epsilon_with_copies():
    model, (x, labels) = network(), batch(8, 2)
    engine = importlib.import_module("convgrad.opacus").PrivacyEngine(accountant="rdp")
    private, optimizer, criterion, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(TensorDataset(x, labels), 4),
        target_epsilon=3,
        target_delta=1e-3,
        epochs=1,
        max_grad_norm=1,
        grad_sample_mode="one_pass",
        copies=2,
    )
    for images, targets in loader:
        optimizer.zero_grad()
        criterion(private(images), targets).backward()
        optimizer.step()
    assert 2.9 < engine.get_epsilon(1e-3) <= 3
    assert private.eval()(x[:, 0]).shape == (8, CLASSES)


def test_the_model_is_copied_and_given_back():
    model, (x, labels) = network(conv(), nn.PReLU()), batch(6)
    expected = sample_gradients(model, x, labels).mean(0)
    with pytest.raises(TypeError):
        make_private(model, 1.0, data_loader=DataLoader([0, 1]), poisson_sampling=True)
    private, *_ = make_private(model, 1.0)
    with pytest.raises(ValueError, match="private already"):
        make_private(model, 1.0)
    for other in (copy.deepcopy(private), pickle.loads(pickle.dumps(private))):
        assert_close(other(x), private(x))
    private.disable_hooks()
    F.cross_entropy(private(x), labels).backward()
    private.enable_hooks()
    F.cross_entropy(private.to_standard_module()(x), labels).backward()
    assert_close(gradient(model), 2 * expected)


class Modulated(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight * (1 + 0 * x.mean()))


REFUSED = {
    "BatchNorm": lambda: nn.BatchNorm2d(WIDTH),
    "statistics over the batch": lambda: nn.BatchNorm2d(WIDTH, affine=False),
    "mixes its samples before layer 3": lambda: Apply(lambda x: F.batch_norm(x, None, None, training=True)),
    "mixes its samples": lambda: Apply(lambda x: x.cumsum(0)),
    "mixes its samples before": lambda: Apply(lambda x: x - x.detach().mean()),
    "mixes its samples after layer 0": lambda: Apply(lambda x: x.detach() + (x - x.detach()).mean(0)),
    "without dropout": lambda: with_dropout(Scaled()),
    "weight_rule is set": lambda: conv_with(weight_rule=torch.sign),
    "input_rule is set": lambda: conv_with(input_rule=torch.sign).requires_grad_(False),
    "parts.0.weight is used outside": lambda: Apply(
        lambda x, layer: F.conv2d(layer(x), layer.weight), conv(1)
    ),
    "computed from more": lambda: Modulated(WIDTH, WIDTH, 1),
    "along its first axis": lambda: Apply(
        lambda x, layer: layer(x.flatten(0, 1).flatten(1)).view(x.shape), nn.Linear(16, 16)
    ),
}


def with_dropout(module):
    module.conv = nn.Sequential(module.conv, nn.Dropout())
    return module


def conv_with(**rules):
    return convgrad.nn.convert(conv(), **rules)


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_bounded_is_refused_before_the_first_step(message):
    model = network(REFUSED[message]())
    before = copy.deepcopy(list(model.parameters()))
    with pytest.raises(ValueError, match=message):
        one_step(model, 1.0, *batch(6))
    assert_close(list(model.parameters()), before)


def test_mixing_before_the_first_layer_and_a_norm_that_thaws_are_refused():
    x, labels = batch(6)
    with pytest.raises(ValueError, match="mixes its samples before layer 1"):
        one_step(nn.Sequential(Apply(lambda x: x - x.mean()), network()), 1.0, x, labels)
    model = network(nn.BatchNorm2d(WIDTH).requires_grad_(False).eval())
    private, *_ = make_private(model, 1.0)
    private(x)
    with pytest.raises(ValueError, match="statistics over the batch"):
        private.train()(x)


@pytest.mark.parametrize("hiding", ["zero head", "own loss", "eval first", "later"])
def test_mixing_is_found_where_it_hides(hiding):
    mixer, (x, labels) = Apply(lambda x: x - x.mean(0) if mixer.training else x), batch(6)
    model = network(mixer, nn.Dropout())
    nn.init.zeros_(model[-1].weight)
    if hiding == "own loss":
        model = Apply(lambda x, model: F.cross_entropy(model(x), labels), model)
    private, *_ = make_private(model, 1.0)
    if hiding == "eval first":
        private.eval()(x)
    if hiding == "later":
        mixer.eval()
        for _ in range(9):
            private(x)
    with pytest.raises(ValueError, match="mixes its samples"):
        private.train()(x)


def test_the_check_for_mixing_leaves_the_random_numbers_alone():
    model, (x, _) = network(nn.Dropout(), conv()), batch(6)
    state, expected = torch.get_rng_state(), model(x)
    torch.set_rng_state(state)
    assert_close(make_private(model, 1.0)[0](x), expected)


def test_what_is_added_later_is_refused():
    model, (x, labels) = network(), batch(6)
    private, optimizer, criterion, _ = make_private(model, 1.0)
    optimizer.param_groups[0]["params"].append(nn.Parameter(torch.ones(1)))
    criterion(private(x), labels).backward()
    with pytest.raises(ValueError, match="not the model's"):
        optimizer.step()
    model[-1] = copy.deepcopy(network()[-1])
    with pytest.raises(ValueError, match="added or replaced"):
        private(x)


def test_wrong_loops_are_refused():
    model, (x, labels) = network(), batch(6)
    private, optimizer, criterion, _ = make_private(model, 1.0, poisson_sampling=True)

    def loss(x=x):
        return criterion(private(x), labels)

    with pytest.raises(ValueError, match="no backward pass"):
        optimizer.step()
    with pytest.raises(ValueError, match="weight_decay"):
        (loss() + model[0].weight.square().sum()).backward()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss(images := x.clone().requires_grad_()), images, create_graph=True)
    with pytest.raises(ValueError, match="route"), convgrad.nn.route():
        loss()
    with pytest.raises(ValueError, match="two forward passes"):
        (loss() + loss()).backward()
    optimizer.zero_grad()
    (first := loss()).backward(retain_graph=True)
    with pytest.raises(ValueError, match="BatchMemoryManager"):
        loss().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="clipped already"):
        first.backward()
    loss().backward()
    with pytest.raises(ValueError, match="zero_grad"):
        optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="called by itself"):
        model[0](x)


def test_a_sum_that_was_frozen_during_zero_grad_gets_no_second_step():
    model, (x, labels) = network(), batch(6)
    private, optimizer, criterion, _ = make_private(model, 1.0, noise_multiplier=1)
    criterion(private(x), labels).backward()
    optimizer.step()
    model[0].requires_grad_(False)
    optimizer.zero_grad()
    model[0].requires_grad_(True)
    criterion(private(x), labels).backward()
    with pytest.raises(ValueError, match="zero_grad"):
        optimizer.step()


def test_the_callers_buffers_may_be_filled_again_before_the_step():
    model, x, grad = nn.Linear(64, 64).double(), torch.randn(6, 64).double(), torch.randn(6, 64).double()
    expected, bound = clipped_mean(
        sample_gradients(model, x, grad, lambda model, x, grad: (model(x) * grad).sum())
    )
    private, optimizer, *_ = make_private(model, bound)
    private(x).backward(grad.div_(len(x)))
    x.numpy()[:] = grad.numpy()[:] = 1
    optimizer.step()
    assert_close(gradient(model), expected)


def test_an_activation_that_is_overwritten_before_the_step_is_refused():
    model, seen = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    private, optimizer, *_ = make_private(model, 1.0)
    private(torch.randn(6, 64)).sum().backward()
    seen[-1].zero_()
    with pytest.raises(RuntimeError, match="written to"):
        optimizer.step()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clipping": "per_layer"}, "needs 'flat'"),
        ({"batch_first": False}, "needs True"),
        ({"copies": 0}, "copies is 0"),
        ({"copies": 2, "grad_sample_mode": "hooks"}, "copies is 2"),
        ({"copies": 3}, r"start with \[samples, 3\]"),
        ({"criterion": nn.CrossEntropyLoss(reduction="sum")}, "loss_reduction is 'mean'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        one_step(network(), 1.0, *batch(6), **options)


def test_parameters_in_16_bits_are_refused():
    with pytest.raises(ValueError, match="use autocast"):
        make_private(network().bfloat16(), 1.0)
