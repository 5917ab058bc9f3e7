"""What `patchstack --stack causal-conv1d doctor` checks: those of the main stack's checks that concern it."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # In a stack that extends this one, the main stack does not lie above this file.
    tops = Path(__file__).parents[3], os.environ.get("PATCHSTACK_BUNDLED", "")
    sys.path[0] = str(next(Path(top, "hooks") for top in tops if Path(top, "hooks/doctor_checks").is_dir()))
    from doctor_checks import packages, probes, protocol, routes

    protocol.look_as_a_script_here_would()
    checks = {"torch": packages.check_torch, "triton": packages.check_triton, "causal-conv1d": packages.check_conv}
    protocol.serve({**checks, **routes.routes(["causal_conv1d"])}, probes.CONV)
