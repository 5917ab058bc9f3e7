"""Audits a whole library through its own tests: the work behind `pytest --triton-audit`."""
