"""The benchmark itself, on a tiny CPU layer. No test depends on a time."""

import json
import math
from dataclasses import replace

import pytest
import torch

import convgrad as cg
from convgrad.bench import render
from convgrad.bench.__main__ import main
from convgrad.bench.suite.layers import NORM_SETS, SETS, load_layers
from convgrad.bench.suite.passes import PASSES
from convgrad.bench.suite.promises import judge
from convgrad.bench.suite.report import summary_lines
from convgrad.bench.suite.results import Results, Row, Summary


@pytest.fixture
def run(tmp_path):
    layer = {
        "name": "tiny",
        "family": "dense",
        "input": None,
        "cpu_input": [2, 4, 9, 8],
        "weight": [32, 4, 3, 2],
        "twice": True,
    }
    norm = {"name": "small", "family": "norm", "input": None, "cpu_input": [3, 4, 5, 6]}
    group = norm | {"name": "grouped", "family": "group", "groups": 2, "activation": "relu"}
    (tmp_path / "tiny.json").write_text(json.dumps([layer | {"stride": 2, "padding": 1}, norm, group]))
    threads = torch.get_num_threads()

    def run_with(*flags):
        output = tmp_path / "results.json"
        common = [
            "--device",
            "cpu",
            "--sets",
            str(tmp_path / "tiny.json"),
            "--repeats",
            "1",
            "--json",
            str(output),
        ]
        return main([*common, *flags]), Results.load(output)

    yield run_with
    torch.set_num_threads(threads)


def test_every_pass_is_checked_timed_and_rendered(run, capsys, monkeypatch):
    monkeypatch.setattr("convgrad.bench.suite.promises.DOUBLE_BACKWARD_RATIO", math.inf)
    status, results = run("--passes", "all", "--threads", "1", "2")
    assert status == 0, results.failed
    assert {row.pass_name for row in results.timed} == set(PASSES)
    assert all(row.peer_seconds > 0 and row.floor_seconds > 0 and row.kernel for row in results.rows)
    assert not any(row.unchecked for row in results.rows)
    assert "From 1 to 2 threads" in capsys.readouterr().out
    page = render.markdown(results, with_rows=True)
    assert page.count("| tiny |") == sum(row.layer == "tiny" for row in results.rows)
    assert page.count("| small |") == 3 * 2 * 2  # each direction and both, in two modes, on two thread counts


def test_chart_is_drawn(run, tmp_path):
    pytest.importorskip("matplotlib")
    run("--passes", "forward")
    render.main([str(tmp_path / "results.json"), "--chart", str(tmp_path / "chart.svg")])
    assert "fp32-last" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("fault", [math.nan, 1.0])
def test_one_wrong_element_fails_its_row_and_the_command_only(run, monkeypatch, fault):
    conv, explain = cg.conv, cg.explain

    def faulty(*args, **keywords):
        result = conv(*args, **keywords)
        result[1, 2, 3, 0] += fault
        return result

    monkeypatch.setattr(cg, "conv", faulty)
    monkeypatch.setattr(
        cg, "explain", lambda call, *args, **kw: explain(conv if call is faulty else call, *args, **kw)
    )
    status, results = run("--modes", "fp32-first", "--layers", "tiny")
    assert status == 1
    assert [row.pass_name for row in results.failed] == ["forward"]
    assert "convgrad is off by" in results.failed[0].failure
    assert [row.pass_name for row in results.timed] == ["grad_input", "grad_weight"]


def test_a_filter_that_matches_nothing_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("--layers", "tinny")
    assert "there are: tiny" in capsys.readouterr().err


def timed_row(name, pass_name, seconds, earlier=()):
    """Of a layer in the benchmark's own sets, judged. PyTorch takes 100 seconds."""
    layers = (layer for source in SETS + NORM_SETS for layer in load_layers(source, "cuda"))
    layer = next(layer for layer in layers if layer.name == name)
    row = Row(layer.set, name, "", "", pass_name, None, seconds=seconds, peer_seconds=100, floor_seconds=1)
    judge(row, layer, list(earlier))
    return row


@pytest.mark.parametrize(
    ("layer", "pass_name", "enough", "too_long", "earlier"),
    [
        ("bn-140000x256", "bn_backward", 99, 101, []),
        ("batch-64", "forward", 11, 13, [("batch-63", "forward", 10), ("batch-63", "grad_input", 20)]),
        (
            "penalty-64ch",
            "double_backward",
            23,
            25,
            [("penalty-64ch", *row) for row in (("forward", 1), ("grad_input", 2), ("grad_weight", 3))],
        ),
    ],
)
def test_a_row_that_falls_behind_fails(layer, pass_name, enough, too_long, earlier):
    earlier = [timed_row(*row) for row in earlier]
    kept = timed_row(layer, pass_name, enough, earlier)
    assert (kept.failure, kept.unchecked) == (None, None)
    assert timed_row(layer, pass_name, too_long, earlier).failure


@pytest.mark.parametrize(
    ("layer", "pass_name"), [("batch-64", "forward"), ("penalty-64ch", "double_backward")]
)
def test_a_comparison_that_was_not_made_is_reported(layer, pass_name):
    lines = summary_lines(Results({}, [timed_row(layer, pass_name, 1)]))
    assert "NOT COMPARED: there is no time for" in lines[-1]


def test_summary_is_a_geometric_mean():
    row = Row("", "", "", "", "", None, seconds=1, floor_seconds=0.5)
    mean = Summary.of([replace(row, peer_seconds=0.5), replace(row, peer_seconds=8)])
    assert (mean.speedup, mean.worst, mean.over_floor, mean.peer_over_floor) == pytest.approx((2, 0.5, 2, 4))


@pytest.mark.parametrize("source", SETS)
def test_output_shapes_agree_with_pytorch(source):
    for layer in load_layers(source, "cuda"):
        if layer.is_norm:
            continue
        axes = len(layer.input) - 2
        x, w = (torch.empty(shape, device="meta") for shape in (layer.input, layer.weight))
        geometry = ([value] * axes for value in (layer.stride, layer.padding, layer.dilation))
        y = torch.convolution(x, w, None, *geometry, layer.transposed, [0] * axes, layer.groups)
        assert list(y.shape) == layer.output, layer.name


def test_held_out_layers_are_in_no_other_set():
    def geometry(layer):
        return str((layer.input, layer.weight, layer.stride, layer.dilation, layer.groups, layer.transposed))

    everywhere = [geometry(layer) for source in SETS for layer in load_layers(source, "cuda")]
    held_out = [layer for source in ("heldout", "census-heldout") for layer in load_layers(source, "cuda")]
    assert held_out
    assert not [layer.name for layer in held_out if everywhere.count(geometry(layer)) != 1]
