"""Locate and clone a repository: `owner/name`, a URL or a local path. Remotes are mirrored."""

import hashlib
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from patchloop.errors import Interruption, PatchloopError
from patchloop.settings import Settings
from patchloop.workspace.discovery import find_repository
from patchloop.workspace.git import GitError, build_token_env, run_git, strip_credentials
from patchloop.workspace.locks import hold_cache_lock
from patchloop.workspace.tree import WorkTree, clone_without_checkout

_SHORT_NAME = re.compile(r"(?!\.)[\w.-]+/(?!\.\.?$)[\w.-]+")
_REMOTE_URL = re.compile(r"(https?|ssh|git|file)://|[\w.-]+@[\w.-]+:")
# Git has one exit code for all fetch errors, so only its stderr identifies a transient one.
_NETWORK_ERROR = re.compile(
    r"Could not resolve|Failed to connect|timed out|error: (5\d\d|429)|hung up"
)
_FETCHED_BASE_REF = "refs/patchloop/base"


@dataclass(frozen=True)
class Repository:
    location: str  # an absolute path, or a URL without credentials
    name: str | None = None  # `owner/name`, if it is on `settings.github_server_url`
    credentials: str | None = field(default=None, repr=False, compare=False)  # from the URL

    @classmethod
    def parse_location(cls, text: str, settings: Settings) -> Repository:
        text = text.strip()
        # Raised by a path that is too long, by `~unknown-user` and by a malformed host.
        with suppress(OSError, RuntimeError, ValueError):
            if _REMOTE_URL.match(text) and text.isprintable():
                url = strip_credentials(text).rstrip("/")
                user_info = urlsplit(text).netloc.rpartition("@")[0] if "@" in text else ""
                return cls(url, parse_github_name(url, settings), unquote(user_info) or None)
            if text and (path := Path(text).expanduser()).is_dir():
                return cls(str(path.resolve()))
        if _SHORT_NAME.fullmatch(text):
            name = text.removesuffix(".git")
            return cls(f"{settings.github_server_url.rstrip('/')}/{name}.git", name)
        raise PatchloopError(
            f"There is no repository at `{strip_credentials(text)[:200]}`. "
            "Pass owner/name, a git URL or a directory."
        )

    @property
    def is_local(self) -> bool:
        return self.location.startswith("/")

    @property
    def cache_key(self) -> str:
        """The directory name of this repository's caches."""
        identity = self.name.lower() if self.name else self.location
        label = re.sub(r"[^\w.-]+", "-", identity.rpartition("/")[2])[:40]
        return f"{label}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"

    def __str__(self) -> str:
        return self.name or self.location

    def check_allowed(self, settings: Settings) -> None:
        globs = settings.allowed_repos
        if globs and not any(fnmatchcase(str(self).lower(), glob.lower()) for glob in globs):
            raise PatchloopError(f"{self} is not in PATCHLOOP_ALLOWED_REPOS. Add it there.")


def parse_github_name(url: str, settings: Settings) -> str | None:
    """Return `owner/name` if `url` is a repository on `settings.github_server_url`."""
    server_url = settings.github_server_url.rstrip("/")
    host = re.escape(urlsplit(server_url).hostname or "")
    prefix = rf"{re.escape(server_url)}/|ssh://git@{host}/|git@{host}:"
    match = re.fullmatch(rf"(?:{prefix})({_SHORT_NAME.pattern}?)(?:\.git)?/?", url, re.IGNORECASE)
    return match[1] if match else None


async def clone_repository(
    repository: Repository,
    root: Path,
    settings: Settings,
    *,
    base: str | None = None,
    branch: str | None = None,
    token: str | None = None,
) -> WorkTree:
    """Clone to `root` and check out `base` (default: HEAD). `token` is sent only to GitHub."""
    async with open_local_repository(repository, settings, base=base, token=token) as origin:
        commit = await resolve_commit(origin, base or "HEAD")
        await clone_without_checkout(origin, root)
        try:
            return await WorkTree.checkout_base(root, commit, branch)
        except GitError:  # cloning a shallow repository copies only commits that are on a branch
            await run_git(root, "fetch", "-q", "--update-shallow", "origin", commit, as_user=True)
            return await WorkTree.checkout_base(root, commit, branch)


@asynccontextmanager
async def open_local_repository(
    repository: Repository, settings: Settings, *, base: str | None = None, token: str | None = None
) -> AsyncIterator[Path]:
    """Yield the root of a local repository, or the updated and locked mirror of a remote one."""
    repository.check_allowed(settings)
    if repository.is_local:
        yield find_repository(Path(repository.location)).root
        return
    mirror = settings.caches / "mirrors" / f"{repository.cache_key}.git"
    async with hold_cache_lock(mirror.with_suffix(".lock")):
        await _update_mirror(mirror, repository, base, token)
        yield mirror


async def find_project_root(directory: Path) -> Path:
    """Return the root of the repository that tracks files in `directory`, else `directory`."""
    with suppress(PatchloopError):
        if await run_git(directory, "ls-tree", "HEAD", ".", as_user=True):
            return find_repository(directory).root
    return directory


async def clone_working_directory(directory: Path, root: Path) -> WorkTree:
    """Clone to `root`, with the current files of `directory` as the base, committed or not."""
    directory, head = await find_project_root(directory), None
    if (directory / ".git").exists():
        with suppress(PatchloopError):
            head = await resolve_commit(directory, "HEAD")
    if head is None:
        root.mkdir(parents=True)
        await run_git(root, "init", "-q", "--template=")
        clone = WorkTree(root, await run_git(root, "mktree"))  # the base is the empty tree
        base = await clone.commit_tree(await clone.write_tree(directory))
    else:
        await clone_without_checkout(directory, root)
        await inherit_excludes(directory, root)
        clone = WorkTree(root, head)
        tree_id = await clone.write_tree(directory)
        is_dirty = bool(await clone.list_changed_paths(tree_id))
        base = await clone.commit_tree(tree_id, head) if is_dirty else head
    return await WorkTree.checkout_base(root, base)


async def inherit_excludes(directory: Path, root: Path) -> None:
    """Copy the exclude patterns that apply in `directory` to the clone at `root`."""
    query = ("rev-parse", "--path-format=absolute", "--git-path", "info/exclude")
    sources = [Path(await run_git(directory, *query, as_user=True))]
    with suppress(GitError):
        config_query = ("config", "--path", "core.excludesFile")
        sources.append(Path(await run_git(directory, *config_query, as_user=True)))
    exclude_file = root / ".git/info/exclude"
    exclude_file.parent.mkdir(exist_ok=True)
    exclude_file.write_bytes(b"\n".join(path.read_bytes() for path in sources if path.is_file()))


async def resolve_commit(origin: Path, revision: str) -> str:
    """Return the id of the commit that `revision` names in the local repository `origin`."""
    try:
        query = ("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        return await run_git(origin, *query, as_user=True)
    except GitError as error:
        remedy = "Commit something first" if revision == "HEAD" else "Name a branch, tag or commit"
        raise PatchloopError(f"The repository has no commit `{revision}`. {remedy}.") from error


async def _update_mirror(
    mirror: Path, repository: Repository, base: str | None, token: str | None
) -> None:
    url = repository.location
    env = build_token_env(url, repository.credentials or (token if repository.name else None))
    run_remote_git = partial(run_git, env=env, as_user=True)
    try:
        if mirror.exists():
            refspecs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            await run_remote_git(mirror, "fetch", "-q", "--prune", "--", url, *refspecs)
            remote_head = await run_remote_git(mirror, "ls-remote", "--symref", "--", url, "HEAD")
            if default_branch := re.match(r"ref: (\S+)", remote_head):
                await run_git(mirror, "symbolic-ref", "HEAD", default_branch[1])
        else:
            partial_mirror = mirror.with_suffix(".part")
            shutil.rmtree(partial_mirror, ignore_errors=True)
            options = ("-q", "--bare", "--template=")
            await run_remote_git(mirror.parent, "clone", *options, "--", url, partial_mirror)
            partial_mirror.rename(mirror)
    except GitError as error:
        if _NETWORK_ERROR.search(error.stderr):
            raise Interruption(f"Cannot reach {url} ({error.reason}). Try again later.") from error
        raise PatchloopError(
            f"Cannot clone {repository} ({error.reason}). "
            "Check the name, and set GITHUB_TOKEN if it is private."
        ) from error
    if base and re.fullmatch(r"[0-9a-f]{40}|refs/pull/\d+/head", base):
        # Such a commit may be on no branch. If it is missing, `resolve_commit` reports that.
        with suppress(GitError):
            await run_remote_git(mirror, "fetch", "-q", "--", url, f"+{base}:{_FETCHED_BASE_REF}")
            if base.startswith("refs/"):
                await run_git(mirror, "update-ref", base, _FETCHED_BASE_REF)
