"""Runs a library's host code with no GPU, and records the kernels that it launches."""
