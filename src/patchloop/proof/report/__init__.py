"""Format a proof for a terminal, as Markdown and as GitHub Actions annotations."""

from patchloop.proof.report.markdown import format_markdown
from patchloop.proof.report.terminal import format_text
from patchloop.proof.report.workflow_commands import escape_workflow_commands, format_annotations

__all__ = ["escape_workflow_commands", "format_annotations", "format_markdown", "format_text"]
