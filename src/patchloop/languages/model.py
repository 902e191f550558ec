"""What a language module reports about a file, and the edits that it can make to one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from patchloop.languages.terms import Term

if TYPE_CHECKING:
    from tree_sitter import Node


class Edit(NamedTuple):
    """Replaces the bytes from `start` to `end`. With `start == end` it is an insertion."""

    start: int
    end: int
    text: bytes


class Probe(NamedTuple):
    """Code that appends one byte to the file `directory/identifier` when it runs."""

    directory: str
    identifier: int
    is_counter: bool  # otherwise it writes only once in each process

    @property
    def path(self) -> str:
        return f"{self.directory}/{self.identifier}"


@dataclass(frozen=True, eq=False)
class Function:
    """A function of the product. An anonymous callback belongs to the function around it."""

    name: str
    qualified_name: str
    node: Node
    body: Node
    digest: int  # of its code without its name, comments, annotations and nested functions
    signature: int  # a digest of its parameters and its result type
    is_stub: bool  # the body is empty or abstract

    @property
    def lines(self) -> range:
        return range(self.node.start_point.row + 1, self.node.end_point.row + 2)


class Mutant(NamedTuple):
    line: int
    description: str
    edits: tuple[Edit, ...]


@dataclass(frozen=True, eq=False)
class ParsedFile:
    path: str
    source: bytes
    root: Node
    language: Language
    is_test: bool  # otherwise it is source, which can hold inline tests and doctests

    @property
    def has_errors(self) -> bool:
        """Whether our grammar rejects the file. The grammar can be older than the language."""
        return self.root.has_error


class Language(Protocol):
    name: str
    shares_directory_scope: bool  # files of one directory use each other's names with no import

    def __hash__(self) -> int: ...

    def list_functions(self, file: ParsedFile) -> list[Function]:
        """List the functions of the product, without inline tests."""

    def digest_top_level(self, file: ParsedFile) -> list[int]:
        """Digest each declaration outside of function bodies that can affect behaviour."""

    def digest_imports(self, file: ParsedFile) -> list[int]: ...

    def list_statements(self, function: Function) -> Iterator[Node]: ...

    def convert_tests(self, file: ParsedFile) -> Term:
        """Convert a test file, or the inline tests of a source file, to a block."""

    def convert_doctests(self, file: ParsedFile) -> Term: ...

    def probe_function(self, function: Function, probe: Probe) -> list[Edit]:
        """Record entry to `function`. The result is empty if it cannot hold a probe."""

    def probe_statement(self, node: Node, probe: Probe) -> list[Edit]:
        """Record that `node` is reached. The result is empty if that is not possible."""

    def declare_probes(self, file: ParsedFile, probes: list[Probe]) -> list[Edit]:
        """Add the imports and variables that `probes` need."""

    def trap_function(self, function: Function) -> list[Edit]:
        """Make `function` fail on entry."""

    def force_failure(self, assertion: Term) -> list[Edit]:
        """Make `assertion` fail whenever it is reached."""

    def disable_statement(self, node: Node) -> list[Edit]: ...

    def create_empty_body_mutant(self, function: Function) -> Mutant | None: ...

    def list_result_mutants(self, function: Function) -> Iterator[Mutant]:
        """Alter the value that `function` returns."""

    def list_line_mutants(self, function: Function) -> Iterator[Mutant]:
        """Alter single operators, conditions, literals and calls, except in logging."""


def apply_edits(source: bytes, edits: Iterable[Edit]) -> bytes:
    """Insertions at one offset keep their order. An edit inside a replaced span is dropped."""
    pieces, offset = [], 0
    for start, end, text in sorted(edits, key=lambda edit: (edit.start, edit.end > edit.start)):
        if start >= offset:
            pieces += [source[offset:start], text]
            offset = end
    return b"".join([*pieces, source[offset:]])
