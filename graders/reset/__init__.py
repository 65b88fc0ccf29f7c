"""Puts back, from the initial snapshot, whatever could sway the tests without being a fix."""

from probe_resume.graders.reset.layout import Layout, looks_like_test
from probe_resume.graders.reset.reset import Reset, reset_paths
from probe_resume.graders.reset.roles import Roles
from probe_resume.graders.reset.usage import Observed

__all__ = ["Layout", "Observed", "Reset", "Roles", "looks_like_test", "reset_paths"]
