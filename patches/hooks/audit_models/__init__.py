"""The parts of audit_model.py: the layers, how a config becomes one, and stand-ins for what is not Triton."""
