"""The audit sees the launches that a real GPU makes: the same kernels, grids, types and constants."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from patchstack.audit.host.record import record
from patchstack.audit.target import load_module

PROGRAMS = Path(__file__).with_name("programs.py")
RECORDED = json.loads(PROGRAMS.with_name("real_launches.json").read_text())["launches"]


@pytest.fixture(scope="module")
def programs():
    return load_module(PROGRAMS)


def audited(programs, name):
    recorded = record(programs.PROGRAMS[name], {})
    assert not recorded.gaps
    return sorted({programs.described(*launch.lower.inputs, launch.grid) for launch in recorded.launches})


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("name", RECORDED)
def test_as_a_gpu_launched(programs, name):
    assert audited(programs, name) == RECORDED[name]


def test_every_program_is_on_record(programs):
    assert list(programs.PROGRAMS) == list(RECORDED), "On a GPU, run: python programs.py real_launches.json"


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="it needs an H100 or H200"
)
def test_as_this_gpu_launches(programs, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, PROGRAMS, tmp_path / "launches.json"], env=env, check=True)
    real = json.loads((tmp_path / "launches.json").read_text())["launches"]
    assert {name: audited(programs, name) for name in programs.PROGRAMS} == real
