"""What `patchstack doctor` checks in a mamba-ssm environment. This runs in the user's Python, without patchstack."""

from doctor_checks import entry_points, packages, probes, protocol, routes

if __name__ == "__main__":
    protocol.look_as_a_script_here_would()
    checks = {
        "import": entry_points.check_import,
        "torch": packages.check_torch,
        "triton": packages.check_triton,
        "cuda-extension": packages.check_scan_extension,
        "causal-conv1d": packages.check_conv,
        **routes.routes(),
    }
    protocol.serve(checks, {**probes.MAMBA, **probes.CONV, **probes.CDIST}, advisory=list(probes.CDIST))
