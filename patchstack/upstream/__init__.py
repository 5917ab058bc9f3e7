"""Upstream's sources: sdists and git remotes, their verification and cache."""
