"""The benchmark of whole models, on a tiny CPU input. No test depends on a time."""

import json

import pytest

import convgrad.nn
from bench.models.__main__ import main


@pytest.fixture
def run(tmp_path):
    def run_with(*flags):
        output = tmp_path / "results.json"
        common = ["--device", "cpu", "--models", "unet3d", "--size", "16", "--batch", "1", "--repeats", "1"]
        status = main([*common, "--modes", "fp32-last", "--json", str(output), *flags])
        return status, json.loads(output.read_text())

    return run_with


def test_rows_are_checked_and_timed(run):
    status, results = run("--profile")
    assert status == 0, results["failed"]
    (row,) = results["steps"]
    assert row["speedup"] == row["pytorch"]["seconds"] / row["convgrad"]["seconds"]
    assert 0 < row["convgrad"]["output_error"] < 1e-4
    assert ["aten::convolution" in row[side]["kernels"] for side in ("pytorch", "convgrad")] == [True, False]
    assert len(results["tiny"][0]["seconds"]) == 3


def test_a_wrong_gradient_gets_no_time(run, monkeypatch):
    convert = convgrad.nn.convert
    monkeypatch.setattr(convgrad.nn, "convert", lambda model: convert(model, weight_rule=lambda dy: dy * 1.1))
    status, results = run("--parts", "steps")
    assert (status, results["steps"]) == (1, [])
    assert "a gradient of layer down.0.0 is off" in results["failed"][0]
