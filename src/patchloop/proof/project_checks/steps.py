"""Turn the steps of a test script into checks."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from patchloop.proof.project_checks.model import Check, Project, SkipReason
from patchloop.proof.toolchains.shell_steps import LAUNCHER, Step, is_linter

_GIT_STATE = r"\bgit (--\S+ )*(diff|status|diff-index|diff-files)\b"
_NOT_CHECK_MODE = r"(?!.*( --?(check|diff|list-different)| -[cld]\b))"
_SKIPPED_STEPS: dict[SkipReason, str] = {
    "publishes": (
        r"\b(npm|pnpm|yarn|cargo|poetry|uv|flit|hatch|lerna|changeset) publish\b"
        r"|\b(git|docker) (push|commit|tag)\b|\btwine upload\b|\bmvn\b.* deploy\b"
        r"|(^|[|(] *)LAUNCHER(\S*/)?(codecov|coveralls|goveralls|semantic-release|release-it"
        r"|gh-pages|goreleaser|gh|aws|gcloud|kubectl|terraform|vercel|netlify|scp|ssh|rsync)( |$)"
        r"|^LAUNCHER((ba)?sh |\S+ run |make |\S+ (?=deploy))?(\S*/)?(deploy|publish|release|upload)"
        r"(?![\w.-]*(test|check|lint|/))\b"
    ),
    "installs": (
        r"\b(pip3?|pipx|npm|pnpm|yarn|uv|poetry|pdm|pipenv|go|cargo|gem|bundle|apt|apt-get|brew"
        r"|playwright|pre-commit)( -\S+)* (install|ci|i|add|get|sync|update|link|mod download)( |$)"
        r"|^(yarn|pnpm)$| -m (venv|virtualenv)\b|\bsetup\.py (install|develop)\b|\bgo run \S+@"
        r"|(^|\()LAUNCHER(tox|nox|docker|docker-compose|podman|curl|wget|sudo|virtualenv)( |$)"
    ),
    "rewrites_files": (
        r" --(fix|write|apply|in-place|update(Snapshot|-snapshots?)?)(?![\w=-])|\bsed -i"
        r"|\b(gofmt|gofumpt|goimports|prettier|shfmt)\b.* -l?w\b|\bgo (fmt|fix|generate)\b"
        rf"|^LAUNCHER(black|isort|ruff format|cargo fmt|dprint fmt|go mod tidy)\b{_NOT_CHECK_MODE}"
        r"|\bgit (add|checkout|clean|reset|restore|stash|submodule)\b"
    ),
    "needs_test_output": (
        r"\b(c8|nyc|istanbul|coverage) (report|check-coverage|html|xml|json|lcov|combine)\b"
        r"|\bgo tool cover\b"
    ),
    # The patch is uncommitted in the checkout, so such a step would always fail with it.
    "needs_commit": _GIT_STATE,
}
_NO_EFFECT = re.compile(
    rf"{LAUNCHER}(echo|printf|true|:|exit|date|sleep|clear|rm|rimraf|del-cli|shx rm)( [^|>]*)?$"
    r"|(go|cargo) clean\b|\$\((info|warning) "
)
_PREPARATION = re.compile(rf"{LAUNCHER}(shx )?(mkdir|mkdirp|cp|mv|ln|touch|chmod|echo|printf) ")
_VERIFICATION = re.compile(r"lint\b|\b(karma|ava|tape?|unittest|smoke)\b| --(check|workspaces)\b")


def find_skip_reason(project: Project, directory: str, command: str) -> SkipReason | None:
    for reason, pattern in _SKIPPED_STEPS.items():
        is_argument = reason == "publishes" and is_linter(command)  # as in `mypy deploy`
        if re.search(pattern.replace("LAUNCHER", LAUNCHER), command) and not is_argument:
            return reason
    scripts = () if is_linter(command) else _list_named_paths(directory, command)
    if any(re.search(_GIT_STATE, project.read_file(path)) for path in scripts):
        return "needs_commit"
    return None


def has_effect(command: str) -> bool:
    """A clean-up has none, because each check starts from a clean checkout."""
    return not _NO_EFFECT.match(command)


def is_check(step: Step) -> bool:
    return not (step.is_optional or _PREPARATION.match(step.command))


def is_prerequisite(command: str) -> bool:
    """Whether later steps can need what `command` writes."""
    return not (is_linter(command) or _VERIFICATION.search(command))


def join_scripts(prerequisites: Sequence[str], script: str) -> str:
    """A prerequisite that fails is a check of its own, and must not hide the result of `script`."""
    return "".join(f"(\n{each}\n) >/dev/null 2>&1\n" for each in prerequisites) + script


def attach_replacements(
    project: Project, directory: str, old: Sequence[Check], new: Sequence[Check]
) -> Iterator[Check]:
    """Pair each check that names a moved file with the form that the patch gives it."""
    change = project.change
    deleted = {path for path, file in change.new.items() if not file}
    added = {path for path, file in change.old.items() if not file}
    old_names, new_names = ({check.name for check in checks} for checks in (old, new))

    def names_any(check: Check, paths: set[str]) -> bool:
        named = _list_named_paths(directory, check.name)
        return any(f"{path}/".startswith(f"{name}/") for name in named for path in paths)

    candidates = [c for c in new if c.name not in old_names and names_any(c, added)]
    for check in old:
        has_moved = candidates and check.name not in new_names and names_any(check, deleted)
        yield replace(check, replacement=candidates.pop(0)) if has_moved else check


def _list_named_paths(directory: str, command: str) -> list[str]:
    words = re.findall(r"[\w./@-]+", command.removeprefix(f"cd {directory} && "))
    return [posixpath.normpath(posixpath.join(directory, word)) for word in words]
