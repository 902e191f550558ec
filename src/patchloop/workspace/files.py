"""Read, search and edit the files of one directory for the model, which reads every message."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from patchloop.languages.validity import find_syntax_problem
from patchloop.settings import Settings
from patchloop.text import encode_text
from patchloop.workspace.atomic import write_atomically
from patchloop.workspace.edits import Refused, replace_once
from patchloop.workspace.git import GitError, build_git_env, run_git
from patchloop.workspace.ignore_rules import CACHE_DIRECTORIES, is_secret_path
from patchloop.workspace.process import run_process
from patchloop.workspace.syntax_check import SandboxProvider, find_new_syntax_error
from patchloop.workspace.text import decode_for_editing, encode_edited_text

MAX_FILE_BYTES = 20_000_000
_DEFAULT_READ_LINES = 250
_MAX_LINE_CHARS = 1000
_MAX_DIRECTORY_ENTRIES = 500
# A comment such as `# ... rest of the file`, which a model writes in place of unchanged code.
_ELISION_COMMENT = re.compile(
    r"^[ \t]*(#|//|/\*) *+(\.\.\.|…)? *\(?(rest|remainder) of (the )?\w.*$"
    r"|^[ \t]*(#|//|/\*) *(\.\.\.|…) *\(?(existing|other|previous|unchanged|same)\b.*$",
    re.MULTILINE | re.IGNORECASE,
)
_SUBMODULE_PATH = re.compile(r"(?m)^[ \t]*path[ \t]*=[ \t]*(\S(?:.*\S)?)")


@dataclass(frozen=True)
class FileAccess:
    root: Path  # with symlinks resolved
    settings: Settings
    # Provides the project's toolchain. Without it, no edit is refused for its syntax.
    get_sandbox: SandboxProvider | None = None

    def resolve_relative_path(self, path: str) -> str:
        """Resolve symlinks in `path`. Refuse a target outside `root` or inside `.git`."""
        if "\0" in path:
            raise Refused("A path cannot hold a null character.")
        target = Path(os.path.realpath(self.root / path))
        if not target.is_relative_to(self.root):
            raise Refused(f"{path} is outside the working folder. Give a path relative to it.")
        relative_path = target.relative_to(self.root)
        if ".git" in (part.lower() for part in relative_path.parts):
            raise Refused(f"{path} is inside .git, which is off limits. Use git's commands.")
        return relative_path.as_posix()

    async def resolve_readable_path(self, path: str) -> Path:
        """Return the absolute path. Also refuse an untracked file that may contain secrets."""
        relative_path = self.resolve_relative_path(path)
        if is_secret_path(relative_path) and (self.root / relative_path).is_file():
            pathspec = f":(literal){relative_path}"
            try:
                await run_git(self.root, "ls-files", "--error-unmatch", pathspec)
            except GitError:
                raise Refused(f"{path} may hold secrets, so it is off limits.") from None
        return self.root / relative_path

    async def resolve_writable_path(self, path: str) -> Path:
        """Return the absolute path. Also refuse a file in a submodule."""
        file = await self.resolve_readable_path(path)
        gitmodules = self.root / ".gitmodules"
        config = decode_for_editing(gitmodules.read_bytes()) if gitmodules.is_file() else ""
        for submodule in _SUBMODULE_PATH.findall(config):
            if file.is_relative_to(self.root / submodule):
                raise Refused(f"{path} is in the submodule {submodule}, another repository.")
        return file

    async def read_file(self, path: str, start: int | None = None, end: int | None = None) -> str:
        """Return the numbered lines from `start` to `end`, or the entries of a directory."""
        file = await self.resolve_readable_path(path)
        if file.is_dir():
            return _list_directory(file)
        text = decode_for_editing(await self._read_text_bytes(file, path))
        if not text:
            return "(empty file)"
        lines = text.removesuffix("\n").split("\n")
        first = max(start or 1, 1)
        if first > len(lines) or (end is not None and 0 < end < first):
            raise Refused(f"{path} has {len(lines)} lines. Give `start` and `end` within them.")
        last = min(end if end and end > 0 else first + _DEFAULT_READ_LINES - 1, len(lines))
        output_lines, remaining_chars = [], self.settings.coder_max_file_chars
        for line_number in range(first, last + 1):
            output_lines.append(f"{line_number}\t{_truncate_line(lines[line_number - 1])}")
            remaining_chars -= len(output_lines[-1])
            if remaining_chars <= 0:
                break
        if len(output_lines) < len(lines):
            output_lines.append(f"[lines {first}-{first + len(output_lines) - 1} of {len(lines)}]")
        return "\n".join(output_lines)

    async def search_files(self, pattern: str, path: str | None = None) -> str:
        if not (await self.resolve_readable_path(path or ".")).exists():
            raise Refused(f"{path} does not exist.")
        pathspecs = [f":(literal){self.resolve_relative_path(path or '.')}"]
        pathspecs += [f":(exclude,glob)**/{directory}/**" for directory in CACHE_DIRECTORIES]
        command = ["git", "grep", "--no-index", "--exclude-standard", "--no-color", "-nIz"]
        for syntax_option in ("-P", "-E", "-F"):  # an invalid regex is searched for literally
            process = await run_process(
                [*command, syntax_option, "-e", pattern, "--", *pathspecs],
                cwd=self.root,
                env=build_git_env(),
                timeout=self.settings.ripgrep_timeout,
                output_limit=4_000_000,
                kills_descendants=True,
            )
            if process.exit_code <= 1:
                break
        rows = (line.split("\0", 2) for line in process.output.split("\n"))
        matches = [row for row in rows if len(row) == 3 and not is_secret_path(row[0])]
        max_results = self.settings.ripgrep_max_results
        output_lines = [
            f"{name}:{line_number}: {text.strip()[:200]}"
            for name, line_number, text in matches[:max_results]
        ]
        if len(matches) > max_results or process.timed_out:
            output_lines.append("[there are more; narrow the pattern or the path]")
        return "\n".join(output_lines) or "No match."

    async def edit_file(self, path: str, old: str, new: str) -> str:
        file = await self.resolve_writable_path(path)
        if not old and not file.exists():
            return await self.write_file(path, new)
        old_data = await self._read_text_bytes(file, path)
        text = replace_once(
            decode_for_editing(old_data),
            old,
            new,
            is_valid_syntax=lambda source: not find_syntax_problem(file.name, source),
        )
        return await self._save_file(file, old_data, text)

    async def write_file(self, path: str, content: str) -> str:
        file = await self.resolve_writable_path(path)
        if not file.exists():
            return await self._save_file(file, None, content)
        old_data = await self._read_text_bytes(file, path)
        elision = _ELISION_COMMENT.search(content)
        if elision and (comment := elision[0].strip()) not in decode_for_editing(old_data):
            raise Refused(f"`{comment}` would lose code. Give the whole file, or use `edit`.")
        text = content.replace("\r\n", "\n").removeprefix("\ufeff")
        return await self._save_file(file, old_data, text)

    async def _read_text_bytes(self, file: Path, path: str) -> bytes:
        """Return the bytes of a text file. `path` is its name in error messages."""
        if not file.exists():
            raise Refused(f"{path} does not exist. {await self._suggest_similar_paths(path)}")
        if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
            raise Refused(f"{path} is not a regular file of at most {MAX_FILE_BYTES:,} bytes.")
        data = file.read_bytes()
        if b"\0" in data[:8000]:  # git's test for a binary file
            raise Refused(f"{path} is a binary file.")
        return data

    async def _suggest_similar_paths(self, path: str) -> str:
        try:
            tracked_paths = (await run_git(self.root, "ls-files", "-z")).split("\0")
        except GitError:
            tracked_paths = []
        matches = [name for name in tracked_paths if name.endswith(f"/{Path(path).name}")][:3]
        matches = matches or get_close_matches(path, tracked_paths[:5000], cutoff=0.5)
        return f"Did you mean {' or '.join(matches)}?" if matches else "Read `.` to list the files."

    async def _save_file(self, file: Path, old_data: bytes | None, text: str) -> str:
        name = file.relative_to(self.root).as_posix()
        new_data = encode_text(text)
        text = new_data.decode()  # without lone surrogates, which `encode_edited_text` reserves
        old_text = None
        if old_data is not None:
            old_text, new_data = decode_for_editing(old_data), encode_edited_text(old_data, text)
        if new_data == old_data:
            raise Refused(f"{name} already has this content, so nothing changed.")
        finding = await find_new_syntax_error(name, old_text, text, self.get_sandbox)
        if finding and finding.is_confirmed:
            raise Refused(f"Not saved: {name} would have a syntax error. {finding.message}")
        if old_data is not None and file.read_bytes() != old_data:  # the check can take seconds
            raise Refused(f"{name} changed during the edit. Read it and try again.")
        write_atomically(file, new_data)
        result = f"{'Created' if old_data is None else 'Changed'} {name}."
        if finding:
            result += (
                f" It now seems to have a syntax error. {finding.message}\n"
                "This check can be wrong about recent language features."
            )
        return result


def _list_directory(directory: Path) -> str:
    names = sorted(f"{path.name}/" if path.is_dir() else path.name for path in directory.iterdir())
    visible_names = [name for name in names[:_MAX_DIRECTORY_ENTRIES] if name != ".git/"]
    return "\n".join(visible_names) or "(empty folder)"


def _truncate_line(line: str) -> str:
    return line if len(line) <= _MAX_LINE_CHARS else f"{line[:_MAX_LINE_CHARS]}[… line cut]"
