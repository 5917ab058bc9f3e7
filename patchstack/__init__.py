"""Carry, prove and upstream a stack of patches.

The public surface is the command line and the names listed in docs/reference/commands.md. Everything else is internal.
"""
