"""GitHub integration: issues and reviews become tasks, and results become draft pull requests."""

from patchloop.github.client import resolve_github_token
from patchloop.github.publish import GitHubPublisher
from patchloop.github.source import GitHubSource, list_labelled_issues
from patchloop.github.status_comment import StatusCommentReporter
from patchloop.github.triggers import Trigger, parse_event
from patchloop.github.urls import parse_url
from patchloop.runs.ports import RunPorts
from patchloop.settings import Settings

__all__ = [
    "Trigger",
    "create_ports",
    "list_labelled_issues",
    "parse_event",
    "parse_url",
    "resolve_github_token",
]


def create_ports(settings: Settings) -> RunPorts:
    """Create the ports without sending a request. `settings` come from `resolve_github_token`."""
    return RunPorts(
        GitHubSource(settings), GitHubPublisher(settings), StatusCommentReporter(settings)
    )
