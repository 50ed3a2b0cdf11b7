"""The benchmark of whole models, on a tiny CPU input. No test depends on a time."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convgrad.nn
from convgrad.bench.models import steps
from convgrad.bench.models.__main__ import main
from convgrad.bench.models.side import Side, errors


@pytest.fixture
def run(tmp_path):
    def run_with(*flags):
        output = tmp_path / "results.json"
        common = ["--device", "cpu", "--models", "unet3d", "--size", "16", "--batch", "1", "--repeats", "1"]
        status = main([*common, "--modes", "fp32-last", "--json", str(output), *flags])
        return status, json.loads(output.read_text())

    return run_with


def test_rows_are_checked_and_timed(run):
    status, results = run()
    assert status == 0, results["failed"]
    (row,) = results["steps"]
    assert min(row[side]["seconds"] for side in ("pytorch", "convgrad")) > 0
    assert 0 < row["convgrad"]["errors"][0] < 1e-4
    assert len(results["tiny"][0]["seconds"]) == 3


def test_the_chart_shows_each_side(tmp_path):
    chart = pytest.importorskip("convgrad.bench.models.chart")
    sides = ("pytorch", *steps.PAIRS["backend"])
    row = {side: {"seconds": 0.0111 * (3 - index)} for index, side in enumerate(sides)}
    run = {"setup": {"device": "CPU"}, "steps": [row | {"model": "unet3d", "mode": "fp32-last"}, {}]}
    (tmp_path / "run.json").write_text(json.dumps(run))
    chart.main([str(tmp_path / "run.json"), str(tmp_path / "chart.svg")])
    assert all(each in (tmp_path / "chart.svg").read_text() for each in ("33.3", "22.2", "11.1", "unet3d"))


def test_the_memory_chart_shows_each_setting(tmp_path):
    chart = pytest.importorskip("convgrad.bench.models.chart")
    sides = ("pytorch", "pytorch, checkpointed", "convgrad", "convgrad, int4", "convgrad, top rule")
    row = {side: {"card_seconds": 0.01 * index, "peak_bytes": 2**30} for index, side in enumerate(sides)}
    run = {"setup": {"device": "GPU"}, "steps": [row | {"model": "unet3d"}, {}]}
    (tmp_path / "run.json").write_text(json.dumps(run))
    chart.main([str(tmp_path / "run.json"), str(tmp_path / "chart.svg"), "--memory"])
    text = (tmp_path / "chart.svg").read_text()
    assert [each in text for each in ("checkpointed", "int4", "top rule")] == [True, True, False]


@pytest.fixture
def in_threads(monkeypatch):
    """Threads start at once, and see a test's patches."""
    monkeypatch.setattr(steps, "own_process", lambda _: ThreadPoolExecutor(1))
    monkeypatch.setattr(Side, "prepare", lambda _: 1.0)  # or the threads would share PyTorch's flags
    yield
    Side._built.cache_clear()


@pytest.mark.usefixtures("in_threads")
def test_rules_and_saving_are_timed_beside_their_peers(run, capsys):
    status, results = run("--parts", "steps", "--rules", "int8", "top", "--save", "int4")
    assert status == 0, results["failed"]
    moved = {name: side["errors"][1] for name, side in results["steps"][0].items() if "," in name}
    assert moved["pytorch, checkpointed"] < 1e-5 < moved["convgrad, int4"]
    assert moved["convgrad, top rule"] == pytest.approx(moved["pytorch, top rule"], rel=0.01)
    assert moved["convgrad, int8 rule"] == pytest.approx(moved["pytorch, int8 rule"], rel=0.3)
    assert len(capsys.readouterr().out.splitlines()) == 9


@pytest.mark.usefixtures("in_threads")
@pytest.mark.parametrize(
    ("keywords", "flags", "failure"),
    [
        ({"weight_rule": lambda dy: dy * 1.1}, [], "a gradient of layer down.0.0 is off"),
        ({}, ["--rules", "top"], "convgrad, top rule moves the gradient by 0"),
    ],
)
def test_a_wrong_gradient_gets_no_time(keywords, flags, failure, run, monkeypatch):
    convert = convgrad.nn.convert
    monkeypatch.setattr(convgrad.nn, "convert", lambda model, **_: convert(model, **keywords))
    status, results = run("--parts", "steps", *flags)
    assert (status, results["steps"]) == (1, [])
    assert failure in results["failed"][0]


def test_a_result_of_zeros_must_be_matched_exactly():
    zeros, ones = torch.zeros(3), torch.ones(3)
    assert errors([zeros, ones, 3 * ones], [zeros, zeros, 2 * ones]) == pytest.approx([0, math.inf, 0.5])


def test_private_steps_are_checked_and_timed(run):
    pytest.importorskip("opacus")
    flags = ["--models", "wrn_16_4", "--modes", "fp32-first", "--size", "8", "--batch", "3"]
    status, results = run("--parts", "private", *flags)
    assert status == 0, results["failed"]
    found = results["private"][0]["steps"]
    assert len(found) == 6
    assert min(each["seconds"] for each in found.values()) > 0
    assert 0 < found["one_pass"]["error"] < 1e-4
