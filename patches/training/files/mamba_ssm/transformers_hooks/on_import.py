"""Importing this module turns the hooks on."""

from mamba_ssm.transformers_hooks import falcon_copy, families, hub, mixers, models, norm_groups, on_cpu

families.before_first_model(mixers.prepare, models.prepare, norm_groups.prepare, hub.prepare, on_cpu.prepare)
falcon_copy.replace()
