"""Parse `.patchloop.toml`, in which a repository declares how it is set up, tested and linted."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypedDict, cast

from patchloop.errors import PatchloopError

PROJECT_CONFIG_FILE = ".patchloop.toml"


class ProjectCommands(TypedDict, total=False):
    """The keys that one file sets. An empty value still overrides a file of lower precedence."""

    setup_command: str | None
    test_command: str | None
    junit: str | None
    lint_commands: tuple[str, ...]
    source_paths: tuple[str, ...]
    test_paths: tuple[str, ...]


_COMMAND_KEYS = tuple(ProjectCommands.__annotations__)


def parse_project_config(text: str) -> ProjectCommands:
    """Parse the content of `.patchloop.toml`. An unknown key is an error."""
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise PatchloopError(
            f"{PROJECT_CONFIG_FILE} in the base commit is not valid TOML: {error}. Commit a fix."
        ) from error
    return parse_commands(table, PROJECT_CONFIG_FILE, allow_unknown_keys=False)


def parse_commands(
    table: Mapping[Any, Any], source_name: str, *, allow_unknown_keys: bool
) -> ProjectCommands:
    """Validate the commands in `table`. `source_name` identifies the file in error messages.

    `allow_unknown_keys` skips the keys of other tools, such as `name` and `description`.
    A near match of a known key is always reported, because it is probably a typo.
    """
    commands: dict[str, object] = {}
    for raw_key, value in table.items():
        normalized_key = str(raw_key).lower().replace("-", "_")
        key = _match_command_key(normalized_key)
        if key is None:
            is_typo = get_close_matches(normalized_key, _COMMAND_KEYS, cutoff=0.8)
            if is_typo or not allow_unknown_keys:
                raise PatchloopError(
                    f"{source_name} has an unknown key `{raw_key}`. Use {', '.join(_COMMAND_KEYS)}."
                )
            continue
        items = _parse_string_list(value, f"`{raw_key}` in {source_name}")
        if key == "junit" and len(items) > 1:
            raise PatchloopError(f"`{raw_key}` in {source_name} must be one path.")
        commands[key] = tuple(items) if key.endswith("s") else _join_commands(key, items)
    return cast(ProjectCommands, commands)


def _match_command_key(name: str) -> str | None:
    """Accept the singular and the plural of each key."""
    return next((key for key in _COMMAND_KEYS if key.rstrip("s") == name.rstrip("s")), None)


def _parse_string_list(value: object, location: str) -> list[str]:
    if value is None:
        return []
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise PatchloopError(f"{location} must be a string or a list of strings. Quote it.")
    return [item.strip() for item in items if item.strip()]


def _join_commands(key: str, commands: list[str]) -> str | None:
    if key == "test_command" and len(commands) > 1:
        # Every test command runs, even after a failure. The exit code is 1 if any of them fails.
        return "; ".join(["red=0", *(f"({command}) || red=1" for command in commands), "exit $red"])
    return " && ".join(commands) or None
