"""What a person has to set up for the job. Each is checked before the work that needs it starts."""

import os
import shutil
import sysconfig
from pathlib import Path

from patchstack.errors import PatchstackError
from patchstack.forge import access, model
from patchstack.forge.github import GitHub
from patchstack.forge.model import Repository
from patchstack.forge.transport import Refused
from patchstack.weekly import command

_TOKEN_HINT = (
    "Make a classic token with the scopes public_repo and workflow, and store it as the secret FORK_TOKEN"
    " of the environment `weekly`. Or remove the fork from the variable WEEKLY_FORK."
)


def forks(text: str | None) -> dict[str, str]:
    """Each stack's fork, from words such as `me/mamba causal-conv1d=me/causal-conv1d`. The main stack has no name."""
    words = (word.rpartition("=") for word in (text or "").replace(",", " ").split())
    return {stack: access.repository_name(name) for stack, _, name in words}


def fork_access(fork: str) -> tuple[GitHub, Repository]:
    """A client whose token may push upstream's commits to the fork."""
    given = os.environ.get("FORK_TOKEN", "").strip()
    missing = PatchstackError(f"FORK_TOKEN is not set, and no other token here may push to {fork}", _TOKEN_HINT)
    if not (token := given or access.find_token()):
        raise missing
    github = GitHub(token)
    try:
        if not given:
            github.login()  # A job's own token is nobody's, and cannot push to another repository.
        repository = github.repository(fork)
    except Refused as error:
        raise (
            PatchstackError(f"FORK_TOKEN does not work: {error.problem}", _TOKEN_HINT) if given else missing
        ) from None
    if not repository:
        raise PatchstackError(f"GitHub has no repository {fork} that the token can see", "Check WEEKLY_FORK.")
    if repository.permissions and not repository.permissions.push:
        raise PatchstackError(f"FORK_TOKEN may not push to {fork}", _TOKEN_HINT) if given else missing
    if (scopes := model.scopes(repository)) is not None:
        lacking = [name for name in ("public_repo", "workflow") if name not in scopes]
        if lacking := [name for name in lacking if not (name == "public_repo" and "repo" in scopes)]:
            raise PatchstackError(f"the token for {fork} lacks the scope {' and '.join(lacking)}", _TOKEN_HINT)
    return github, repository


def gpu_runner() -> None:
    """Raise unless this machine can compile and run Triton kernels on a GPU."""
    headers = Path(sysconfig.get_paths()["include"], "Python.h")
    has_driver = shutil.which("nvidia-smi")
    sees_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    wanted = {
        "NVIDIA's driver (nvidia-smi is not on the PATH)": has_driver,
        "a CUDA build of torch that sees the GPU": not has_driver or not command.python("-c", sees_gpu).returncode,
        "a C compiler, for Triton's launchers": any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))),
        f"Python's headers, for Triton's launchers ({headers})": headers.exists(),
    }
    if lacking := [what for what, there in wanted.items() if not there]:
        raise PatchstackError(
            f"the GPU runner lacks {'; '.join(lacking)}",
            "Install that, or remove the variable WEEKLY_GPU_RUNNER to skip the GPU tests.",
        )
