"""A wheel of this tree is built from this tree, whatever the environment says."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# Runs setup.py's bdist_wheel as on a machine with CUDA 12.8 and a matching torch, up to where it would compile.
BDIST_WHEEL = """
import runpy, sys
from unittest import mock
import setuptools

torch = mock.Mock(__version__="2.8.0", version=mock.Mock(hip=None, cuda="12.8"))
cpp_extension = mock.Mock(CUDA_HOME="cuda", CUDAExtension=dict)
sys.modules.update({"torch": torch, "torch.utils.cpp_extension": cpp_extension})
with mock.patch("setuptools.setup") as setup:
    with mock.patch("subprocess.check_output", return_value="Cuda compilation tools, release 12.8, V12.8.61"):
        runpy.run_path("setup.py")
command = setup.call_args.kwargs["cmdclass"]["bdist_wheel"]
with mock.patch.object(command.__base__, "run", lambda self: print("built from source")):
    with mock.patch("urllib.request.urlretrieve", lambda url, *args: sys.exit(f"tried to download {url}")):
        command(setuptools.Distribution()).run()
"""


def test_prebuilt_wheel_is_not_downloaded():
    env = {name: value for name, value in os.environ.items() if not name.startswith("CAUSAL_CONV1D_")}
    run = subprocess.run([sys.executable, "-c", BDIST_WHEEL], cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "built from source" in run.stdout
