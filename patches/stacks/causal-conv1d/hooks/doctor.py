"""What `patchstack --stack causal-conv1d doctor` checks: those of the main stack's checks that concern it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[3] / "hooks")
    from doctor_checks import packages, probes, protocol, routes

    protocol.look_as_a_script_here_would()
    checks = {"torch": packages.check_torch, "triton": packages.check_triton, "causal-conv1d": packages.check_conv}
    protocol.serve({**checks, **routes.routes(["causal_conv1d"])}, probes.CONV)
