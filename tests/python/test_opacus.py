"""The samplers, inside Opacus, against Opacus without them."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from convgrad._torch import known_statistics
from convgrad.nn import BatchNorm2d, GroupNorm, InstanceNorm1d, convert
from support.modules import LAYERS, layer_twins, loss_of

opacus = pytest.importorskip("opacus")
wrap_data_loader = importlib.import_module("opacus.utils.batch_memory_manager").wrap_data_loader
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("opacus_tables")]


def register():
    return importlib.import_module("convgrad.opacus")


def samples_of(module, x, **options):
    loss_of(opacus.GradSampleModule(module, **options)(x)).backward()
    return [each.grad_sample for each in module.parameters()]


@pytest.mark.parametrize("name", [name for name in LAYERS if "batch" not in name])
def test_per_sample_gradients_and_norms(name, opacus_tables):
    theirs, ours, x = layer_twins(name)
    # Opacus's own sampler pads with zeros in every mode, so there it is asked for its general method.
    expected = samples_of(copy.deepcopy(theirs), x, force_functorch=theirs.padding_mode != "zeros")
    samplers = register()
    for module in (theirs, ours):
        assert [table[type(module)] for table in opacus_tables] == [
            samplers.grad_sampler,
            samplers.norm_sampler,
        ]
        assert_close(samples_of(copy.deepcopy(module), x), expected)
        ghost = opacus.grad_sample.GradSampleModuleFastGradientClipping(module)
        loss_of(ghost(x)).backward()
        assert_close(
            ghost.get_norm_sample(), torch.cat([each.flatten(1) for each in expected], 1).norm(dim=1)
        )


def train_privately(model, mode, package=opacus, most_samples=None):
    torch.manual_seed(1)
    data = torch.utils.data.TensorDataset(torch.randn(24, 2, 6, 6, dtype=torch.float64), torch.arange(24) % 3)
    criterion = nn.CrossEntropyLoss()
    private, optimizer, *criteria, loader = package.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(data, batch_size=8),
        noise_multiplier=0.1,
        max_grad_norm=0.5,
        grad_sample_mode=mode,
    )
    if most_samples:
        loader = wrap_data_loader(data_loader=loader, max_batch_size=most_samples, optimizer=optimizer)
    for x, labels in loader:
        optimizer.zero_grad()
        (*criteria, criterion)[0](private(x), labels).backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("mode", ["hooks", "ghost", "functorch", "ew"])
def test_private_training_ends_at_the_same_weights(mode, imported):
    layers = [nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=2), nn.Flatten(), nn.Linear(16, 3)]
    model = nn.Sequential(*layers).double()
    expected = train_privately(copy.deepcopy(model), mode)
    assert not torch.equal(expected[0], model[0].weight)
    if imported:
        register()
    assert_close(train_privately(convert(model), mode), expected)


@pytest.mark.parametrize("most_samples", [None, 3])
@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_convgrads_engine_ends_at_the_same_weights_in_opacuss_modes(mode, most_samples):
    twice = nn.GroupNorm(2, 4)
    layers = [
        nn.Conv2d(2, 4, 3),
        twice,
        nn.Tanh(),
        nn.InstanceNorm2d(4, affine=True),
        nn.Conv2d(4, 4, 3),
        twice,
    ]
    model = nn.Sequential(*layers, nn.Tanh(), nn.GroupNorm(1, 4), nn.Flatten(), nn.Linear(16, 3)).double()
    expected = train_privately(copy.deepcopy(model), mode, most_samples=most_samples)
    assert_close(train_privately(convert(model), mode, register(), most_samples), expected)


@pytest.mark.parametrize("tie", ["module", "weight"])
def test_ghost_clipping_of_a_convolution_that_is_used_twice(tie):
    first = second = nn.Conv2d(2, 2, 2)
    if tie == "weight":
        second = nn.Conv2d(2, 2, 2)
        second.weight = first.weight
    model = nn.Sequential(
        first, nn.Tanh(), second, nn.Conv2d(2, 1, 1), nn.Flatten(), nn.Linear(16, 3)
    ).double()
    expected = train_privately(copy.deepcopy(model), "ghost")
    register()
    assert_close(train_privately(copy.deepcopy(model), "ghost"), expected)
    assert_close(train_privately(convert(model), "ghost"), expected)


class TiedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, dtype=torch.float64))

    def forward(self, x):
        return nn.functional.group_norm(x, 2, self.weight, self.weight)


@pytest.mark.parametrize("mode", ["hooks", "ghost", "one_pass"])
def test_a_norm_whose_bias_is_its_weight(mode):
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(64, 3)
    theirs = nn.Sequential(*layers).double()
    theirs[1].bias = theirs[1].weight
    ours, general = convert(copy.deepcopy(theirs)), copy.deepcopy(theirs)
    general[1] = TiedNorm()
    train_privately(general, "hooks")
    train_privately(ours, mode, register())
    assert_close(list(ours.parameters()), list(general.parameters()))
    assert not torch.equal(ours[1].weight, theirs[1].weight)


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(4), lambda: nn.GroupNorm(2, 4)])
def test_such_a_norm_with_opacuss_own_sampler_is_refused(make, mode):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), make(), nn.Flatten(), nn.Linear(64, 3)).double()
    model[1].bias = model[1].weight
    with pytest.raises(ValueError, match="the bias of 1 is its weight"):
        train_privately(model, mode, register())


def test_an_empty_batch_and_a_frozen_weight():
    samplers = register()
    _, ours, x = layer_twins("empty-batch")
    assert [len(each) for each in samples_of(ours, x)] == [0, 0]
    ours.weight.requires_grad_(False)
    for sampler in (samplers.grad_sampler, samplers.norm_sampler):
        assert [each.ndim for each in sampler(ours, [x], x.new_ones(0, 3, 3, 4))] == [1]


def test_an_empty_batch_through_a_subclass_of_a_norm():
    class Own(nn.GroupNorm):
        def forward(self, input):
            return nn.functional.group_norm(input, self.num_groups, self.weight, self.bias).relu()

    model = convert(nn.Sequential(nn.Conv1d(2, 4, 1), Own(2, 4)))
    assert [len(each) for each in samples_of(model, torch.randn(0, 2, 3))] == [0] * 4


def test_rules_are_refused():
    _, ours, x = layer_twins("2d", weight_rule=torch.sign)
    with pytest.raises(ValueError, match="weight_rule is set"):
        samples_of(ours, x)
    with pytest.raises(ValueError, match="weight_rule is set"):
        train_privately(convert(nn.Conv2d(2, 2, 1), weight_rule=torch.sign), "functorch")


NORMS = """
import sys, torch
if sys.argv[1] == "before":
    import opacus
import convgrad.nn
kinds = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"]
norms = [getattr(torch.nn, each)(4, track_running_stats=False) for each in kinds]
models = [convgrad.nn.convert(torch.nn.Sequential(each)) for each in norms]
from opacus.validators import ModuleValidator
for model in models:
    print(ModuleValidator.is_valid(model), type(ModuleValidator.fix(model)[0]).__name__)
"""


@pytest.mark.parametrize("opacus_is_imported", ["before", "after"])
def test_opacus_refuses_a_converted_batch_norm_with_no_further_import(python, opacus_is_imported):
    assert python(NORMS, opacus_is_imported) == "False GroupNorm\n" * 4


def test_a_fixed_batch_norm_keeps_its_activation():
    model = opacus.validators.ModuleValidator.fix(nn.Sequential(BatchNorm2d(4, activation="relu")))
    x = torch.randn(2, 4, 3, 3)
    assert_close(model(x), nn.functional.group_norm(x, 4).relu())


def test_functorch_mode_refuses_a_residual():
    norm, x = GroupNorm(2, 4, activation="silu"), torch.randn(2, 4, 3)
    with pytest.raises(ValueError, match="use its hooks mode"):
        opacus.GradSampleModule(norm, force_functorch=True)(x, x)


def test_a_norms_sampler_takes_only_the_statistics_of_that_input():
    layer, x, dy = GroupNorm(2, 4), torch.randn(3, 4, 5), torch.randn(3, 4, 5)
    register()
    sampler = opacus.GradSampleModule.GRAD_SAMPLERS[GroupNorm]
    for change in (lambda: x, lambda: x.mul_(torch.rand(5)), lambda: x.view(4, 3, 5).transpose(0, 1)):
        opacus.GradSampleModule(copy.deepcopy(layer))(x)
        given = change()
        expected = (nn.functional.group_norm(given, 2) * dy).sum(2)
        torch.testing.assert_close(sampler(layer, [given], dy)[layer.weight], expected)


@pytest.mark.parametrize("make", [lambda: GroupNorm(2, 4), lambda: InstanceNorm1d(4, affine=True)])
def test_only_a_hooked_norm_keeps_its_statistics(make, monkeypatch):
    register()
    x = torch.randn(3, 4, 5)
    make()(x)
    assert x.untyped_storage() not in known_statistics._KNOWN
    monkeypatch.setattr(known_statistics, "_core", None)  # which would compute them anew
    samples_of(make(), x)
