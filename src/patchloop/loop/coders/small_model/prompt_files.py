"""Select the source files for a small model's prompts, and the test files for its new tests."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

from patchloop.languages.kinds import classify_file
from patchloop.languages.syntax import detect_language
from patchloop.workspace.text import decode_for_editing

type FileContents = dict[str, str]  # path → text

_MAX_SOURCE_FILES = 6


@dataclass
class PromptFiles:
    sources: FileContents = field(default_factory=dict)  # most relevant first
    tests: FileContents = field(default_factory=dict)
    _test_paths_by_source: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read_files(cls, root: Path, paths: Sequence[str]) -> Self:
        files = cls()
        for path in paths:
            if not (text := _read_regular_file(root / path)).strip():
                continue
            if classify_file(path) != "test":
                if len(files.sources) < _MAX_SOURCE_FILES:
                    files.sources[path] = text
            elif detect_language(path) and "conftest" not in path:
                files.tests[path] = text
        for path in files.sources:
            files._assign_test_file(root, PurePosixPath(path))
        return files

    def get_test_path(self, source_path: str | None) -> str | None:
        """Return the file for tests of `source_path`. With None, return the first test file."""
        if source_path is None:
            return next(iter(self.tests), None)
        return self._test_paths_by_source.get(source_path)

    def _assign_test_file(self, root: Path, source: PurePosixPath) -> None:
        """Prefer a test file that is named after `source`. For Go and Python, add one if needed."""
        language = detect_language(str(source))
        test_paths = [path for path in self.tests if detect_language(path) == language]
        if source.suffix == ".go":  # a test must be in the directory of its package
            test_paths = [
                path for path in test_paths if PurePosixPath(path).parent == source.parent
            ]
        test_paths.sort(key=lambda path: source.stem not in PurePosixPath(path).stem)
        if not test_paths and source.suffix in (".go", ".py"):
            path, initial_text = f"tests/test_{source.stem}.py", ""
            if package_clause := re.search(r"^package \w+", self.sources[str(source)], re.M):
                path = str(source.with_name(f"{source.stem}_test.go"))
                initial_text = f"{package_clause[0]}\n"
            self.tests[path] = _read_regular_file(root / path) or initial_text
            test_paths = [path]
        if test_paths:
            self._test_paths_by_source[str(source)] = test_paths[0]


def _read_regular_file(path: Path) -> str:
    """Return an empty string for a missing file or a symlink."""
    return decode_for_editing(path.read_bytes()) if path.is_file() and not path.is_symlink() else ""
