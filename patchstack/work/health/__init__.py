"""Examining an installed copy of the patched package."""
