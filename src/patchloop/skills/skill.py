"""Build a repository's skill from the shipped skills, its own files and the user's skills."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from patchloop.errors import PatchloopError
from patchloop.project_config import (
    PROJECT_CONFIG_FILE,
    ProjectCommands,
    parse_commands,
    parse_project_config,
)
from patchloop.settings import Settings, get_config_directory
from patchloop.skills.documents import RepositoryDocuments
from patchloop.skills.notes import read_notes
from patchloop.text import read_text_file
from patchloop.workspace.git import GitError, run_git, strip_credentials
from patchloop.workspace.repository import Repository, parse_github_name
from patchloop.workspace.tree import WorkTree

SHIPPED_SKILLS_DIRECTORY = Path(__file__).parent / "shipped"
_MAX_DOCUMENT_CHARS = {"agents": 8000, "claude": 8000, "contributing": 4000}  # by file stem
_MAX_NOTES_CHARS = 10_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_COMMAND_KEY = re.compile(r"^((setup|test|lint)[-_]commands?):", re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    guidance: str = ""
    setup_command: str | None = None
    test_command: str | None = None
    junit: str | None = None
    lint_commands: tuple[str, ...] = ()
    source_paths: tuple[str, ...] = ()  # globs that override what a file's path suggests
    test_paths: tuple[str, ...] = ()
    pr_template: str | None = None


async def load_skill(repository: Repository, tree: WorkTree, settings: Settings) -> Skill:
    """Precedence: the user's skill, the repository's files, then a shipped or default skill."""
    if settings.skills_dir and not settings.skills_dir.is_dir():
        raise PatchloopError(
            f"PATCHLOOP_SKILLS_DIR, {settings.skills_dir}, is not a directory. Create it."
        )
    user_directory = settings.skills_dir or get_config_directory() / "skills"
    names = await _list_skill_names(repository, settings)
    user_skill_path = _find_skill_file(user_directory, names)
    skill_commands, skill_text = _read_skill_file(
        user_skill_path
        or _find_skill_file(SHIPPED_SKILLS_DIRECTORY, names)
        or _find_skill_file(user_directory, ["_default"])
        or SHIPPED_SKILLS_DIRECTORY / "_default/SKILL.md"
    )
    documents = await RepositoryDocuments.load_from_base(tree)
    project_commands = parse_project_config(await documents.read_file(PROJECT_CONFIG_FILE) or "")
    if user_skill_path:
        commands = project_commands | skill_commands
    else:
        commands = skill_commands | project_commands
    guidance = await _build_guidance(skill_text, documents, read_notes(repository, settings))
    template = await documents.find_document("pull_request_template")
    return Skill(
        guidance=settings.redact_secrets(guidance),
        pr_template=template.text if template else None,
        **commands,
    )


async def _build_guidance(skill_text: str, documents: RepositoryDocuments, notes: str) -> str:
    # Keyed by text, so that a text that two files share appears once.
    headings = {_clean_markdown(skill_text): ""}
    for stem, max_chars in _MAX_DOCUMENT_CHARS.items():
        if document := await documents.find_document(stem):
            heading = f"From the repository's {document.path}:\n\n"
            headings.setdefault(_clean_markdown(document.text, max_chars), heading)
    headings.setdefault(_clean_markdown(notes, _MAX_NOTES_CHARS), "Notes from earlier runs:\n\n")
    return "\n\n".join(heading + text for text, heading in headings.items() if text)


async def _list_skill_names(repository: Repository, settings: Settings) -> list[str]:
    """Return the matching skill directory names: `owner__name`, then the location's basename."""
    github_name = repository.name
    if repository.is_local:
        with suppress(GitError):
            root = Path(repository.location)
            url = await run_git(root, "config", "remote.origin.url", as_user=True)
            github_name = parse_github_name(strip_credentials(url), settings)
    basename = repository.location.rpartition("/")[2].removesuffix(".git")
    return [github_name.replace("/", "__"), basename] if github_name else [basename]


def _find_skill_file(directory: Path, names: list[str]) -> Path | None:
    """Return `NAME/SKILL.md` for the first of `names` that has one, ignoring letter case."""
    paths = {
        path.parent.name.lower(): path
        for path in directory.glob("*/*")
        if path.name.lower() == "skill.md" and path.is_file()
    }
    return next((paths[name.lower()] for name in names if name.lower() in paths), None)


def _read_skill_file(path: Path) -> tuple[ProjectCommands, str]:
    """Return the commands in the front matter, and the text that follows it."""
    text = read_text_file(path)
    if "\0" in text:
        raise PatchloopError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not (front_matter := _FRONT_MATTER.match(text)):
        if misplaced_key := _COMMAND_KEY.search(text.partition("```")[0]):
            raise PatchloopError(
                f"`{misplaced_key[1]}` in {path} is outside the front matter. "
                "Start the file with it, between two lines of `---`."
            )
        return {}, text
    import yaml  # slow to import, and most skills have no front matter

    try:
        table = yaml.safe_load(front_matter[1]) or {}
    except Exception as error:  # an invalid date or tag raises a built-in exception
        raise PatchloopError(f"The front matter of {path} is not valid YAML: {error}") from error
    if not isinstance(table, dict):
        raise PatchloopError(f"The front matter of {path} must be lines of `key: value`.")
    return parse_commands(table, str(path), allow_unknown_keys=True), text[front_matter.end() :]


def _clean_markdown(text: str, max_chars: int | None = None) -> str:
    """Remove HTML comments, which the rendered page hides, and truncate at a line boundary."""
    text = re.sub(r"[ \t]?<!--.*?(-->|\Z)", "", text, flags=re.DOTALL).strip()
    if max_chars and len(text) > max_chars:
        return text[:max_chars].rsplit("\n", 1)[0] + "\n[…]"
    return text
