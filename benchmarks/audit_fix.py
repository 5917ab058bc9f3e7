"""Holds `audit --fix` against the stack's own offset tests, which run the kernels in Triton's interpreter.

python benchmarks/audit_fix.py [PATCH]

Stock mamba-ssm gets the audit's patch (or PATCH, from an earlier run) and nothing else of the stack but its tests.
Exits 1 unless every test passes whose kernels the audit launched. It takes a few minutes.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from patchstack.commands.audit_model import release
from patchstack.stack import store

# Nemotron 3 Ultra's widths in mamba-ssm's own form, which has a fused norm before the layer too.
CONFIG = {"d_model": 8192, "ssm_cfg": {"layer": "Mamba2", "ngroups": 8, "chunk_size": 128}}
# For each file of tests, the cases whose kernels a Mamba2 layer does not launch, or that are not about offsets.
NOT_LAUNCHED = {
    "ssd_chunk_state": ["state_bwd_dx", "state_bwd_ddAcs"],
    "ssd_chunk_scan": ["fwd_wip", "dz", "[dx-", "ddAcs_unstable", "ddAcs_stable_old", "ddAcs_prev", "register_caps"],
    "ssd_bmm": [],
    "ssd_state_passing": [],
    "layer_norm": [],
    "layernorm_gated": [],
    "selective_state_update": ["test_grid_fits"],
}


def write_patch(folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shape = ["--batch", "4", "--seqlen", "40960"]
    command = ["audit", "--model", folder / "config.json", "--stock", *shape, "--fix", folder / "fix.patch"]
    done = subprocess.run([sys.executable, "-m", "patchstack", *command], stdout=subprocess.PIPE, text=True)
    print(done.stdout.rpartition("\n\n")[2], flush=True)
    return folder / "fix.patch"


def passes(tree: Path, name: str) -> bool:
    [file] = (tree / "tests").rglob(f"test_{name}_offsets.py")
    chosen = " and ".join(f"not {word}" for word in ["gpu", *NOT_LAUNCHED[name]])
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", file, "-k", chosen]
    return subprocess.run(command, cwd=tree, env=env).returncode == 0


def main() -> int:
    stack = store.load()
    with TemporaryDirectory() as scratch, release(stack, None, stock=True) as (_, tree):
        patch = Path(sys.argv[1]).resolve() if sys.argv[1:] else write_patch(Path(scratch))
        subprocess.run(["git", "apply", patch], cwd=tree, check=True)
        with release(stack, None, stock=False) as (_, patched):
            shutil.copytree(patched / "tests", tree / "tests", dirs_exist_ok=True)
        return sum(not passes(tree, name) for name in NOT_LAUNCHED) > 0


if __name__ == "__main__":
    sys.exit(main())
