"""What `patchstack doctor` checks in a mamba-ssm environment. This runs in the user's Python, without patchstack."""

from doctor_checks import entry_points, fine_tuning, packages, probes, protocol, routes

if __name__ == "__main__":
    protocol.look_as_a_script_here_would()
    checks = {
        "import": entry_points.check_import,
        "torch": packages.check_torch,
        "triton": packages.check_triton,
        "mamba2-scan": entry_points.check_fast_scan,
        "cuda-extension": packages.check_scan_extension,
        "causal-conv1d": packages.check_conv,
        **routes.routes(),
        "fine-tuning": fine_tuning.check_fine_tuning,
    }
    on_gpu = {**probes.MAMBA, **probes.CONV, "fine-tuning-kernels": fine_tuning.probe_fine_tuning, **probes.CDIST}
    protocol.serve(checks, on_gpu, advisory=list(probes.CDIST))
