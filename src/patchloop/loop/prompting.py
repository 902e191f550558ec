"""Render the loop's prompts. A file in the user's `prompts` directory overrides the shipped one."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, TemplateError

from patchloop.errors import PatchloopError
from patchloop.loop.feedback import format_reviewer_findings
from patchloop.settings import get_config_directory
from patchloop.workspace.process import truncate_middle

_SHIPPED_DIRECTORY = Path(__file__).with_name("prompts")
# Every template may test these. Each is None until a stage provides it.
_OPTIONAL_VARIABLES = ("bundle", "diff", "plan", "own_step", "approach", "test_hint")


class PromptRenderer:
    """Template names and variable names are public, because users' templates depend on them."""

    def __init__(self, **shared_variables: object) -> None:
        self._user_directory = get_config_directory() / "prompts"
        directories = [self._user_directory, _SHIPPED_DIRECTORY]
        self._environment = Environment(
            loader=FileSystemLoader(directories, encoding="utf-8-sig"),  # Jinja reads the files
            undefined=StrictUndefined,
            trim_blocks=True,
        )
        self._environment.filters.update(clip=truncate_middle, findings=format_reviewer_findings)
        self._shared_variables = dict.fromkeys(_OPTIONAL_VARIABLES) | shared_variables

    def share_variables(self, **variables: object) -> None:
        """Make `variables` available to every later prompt."""
        self._shared_variables |= variables

    def render_prompt(self, name: str, **variables: object) -> str:
        try:
            template = self._environment.get_template(f"{name}.md")
            return template.render(self._shared_variables | variables).strip()
        except TemplateError as error:
            raise PatchloopError(
                f"The prompt {name}.md is invalid: {error}. See {self._user_directory}."
            ) from error
