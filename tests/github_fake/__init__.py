"""A stateful stand-in for GitHub on loopback: its REST API and git over HTTP, on real bare repositories."""

from github_fake.server import FakeGitHub

__all__ = ["FakeGitHub"]
