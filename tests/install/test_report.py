"""`python -m convgrad`, and the query behind it."""

import ctypes
import os
import re
from pathlib import Path

import pytest
import torch

import convgrad as cg
from commands import run_alone
from convgrad import _core
from convgrad.__main__ import main

CG_INVALID_VALUE = 1


def facts_of(report):
    return dict(re.findall(r"^  (\S+(?: [a-zA-Z]+\b(?= {2}))?) +(.*)$", report, re.MULTILINE))


def report_without_packages(**variables):
    return facts_of(run_alone(**variables))


def test_the_report_agrees_with_what_calls_use(capsys):
    assert main([]) == 0
    facts = facts_of(capsys.readouterr().out)
    x = torch.ones(1, 16, 8, 8)
    assert facts["instruction set"].split()[0] in cg.explain(cg.conv, x, x, engine="cpu").kernel.split()
    assert facts["convgrad"].startswith(cg.__version__)
    assert facts["PyTorch"].startswith(torch.__version__)
    assert facts["engine cpu"] == facts["engine reference"] == "on"
    assert facts["OpenMP"] in Path("/proc/self/maps").read_text()


def test_without_a_driver_or_pytorch():
    facts = report_without_packages(
        CONVGRAD_CUDA_DRIVER="/no/libcuda.so", CONVGRAD_ISA="portable", OMP_NUM_THREADS=3
    )
    assert facts["PyTorch"] == facts["NumPy"] == "not installed"
    assert facts["instruction set"].startswith("portable")
    assert facts["threads"] == "3"
    assert facts["CONVGRAD_ISA"] == "portable"
    for engine in "cuda", "cudnn":
        assert re.match("off: CONVGRAD_CUDA_DRIVER .*/no/libcuda.so", facts[f"engine {engine}"])


def test_a_wrong_switch_is_reported():
    assert "wrong value" not in report_without_packages(CONVGRAD_VARIANT="1")
    facts = report_without_packages(CONVGRAD_VARIANT="first")
    assert facts["wrong value"].startswith('CONVGRAD_VARIANT is ignored: variant is "first"')
    assert facts["engine cpu"] == "on"


def test_a_card_without_cudnn(emulated):
    facts = report_without_packages(**emulated, CONVGRAD_CUDNN="/no/libcudnn.so", CONVGRAD_EMULATED_ARCH=86)
    emulator = os.path.realpath(emulated["CONVGRAD_NVRTC"])
    assert facts["card"] == "Emulated card, sm_86, 3 multiprocessors"
    assert facts["driver's CUDA"] == f"13.0, {emulator}"
    assert facts["NVRTC"].endswith(emulator)
    assert facts["kernel cache"] == str(emulated["CONVGRAD_CACHE_DIR"])
    assert facts["engine cuda"] == "on"
    assert re.match("off: .*/no/libcudnn.so", facts["engine cudnn"])


def test_a_card_without_nvrtc_or_a_cache(emulated, tmp_path):
    (tmp_path / "file").touch()
    wrong = {"CONVGRAD_NVRTC": "/no/libnvrtc.so", "CONVGRAD_CACHE_DIR": tmp_path / "file"}
    facts = report_without_packages(**emulated | wrong)
    assert re.match("off: .*/no/libnvrtc.so", facts["engine cuda"])
    assert re.match("none: .*CONVGRAD_CACHE_DIR", facts["kernel cache"])


def test_a_broken_pytorch_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no libtorch')")
    assert report_without_packages(beside=[tmp_path])["PyTorch"] == "fails to import: no libtorch"


@pytest.mark.gpu
def test_a_real_card():
    assert int(_core.query("gpus")) == torch.cuda.device_count()
    major, minor = torch.cuda.get_device_capability(0)
    assert _core.query("gpu", 0).startswith(f"{torch.cuda.get_device_name(0)}, sm_{major}{minor},")
    version = torch.backends.cudnn.version()
    assert _core.query("cudnn").startswith(f"{version // 10000}.{version // 100 % 100}.{version % 100}, /")
    assert "libnvrtc" in _core.query("nvrtc")


def test_wrong_queries(build):
    with pytest.raises(ValueError, match='name is "ISA", but must be "isa"'):
        _core.query("ISA")
    with pytest.raises(ValueError, match="there is no GPU -1"):
        _core.query("gpu", -1)
    query, answer = ctypes.CDLL(str(build / "libconvgrad.so")).cg_query, _core.query("isa").encode()
    text = ctypes.create_string_buffer(b"untouched")
    for name, place, room in (b"isa", text, len(answer)), (None, text, 9), (b"isa", None, 9):
        assert query(name, 0, place, ctypes.c_size_t(room)) == CG_INVALID_VALUE
    assert text.value == b"untouched"
    assert query(b"isa", 0, text, ctypes.c_size_t(len(answer) + 1)) == 0
    assert text.value == answer
