"""The checks that a project declares in its CI, task runners and tool settings."""
