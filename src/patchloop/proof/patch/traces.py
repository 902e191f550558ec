"""What a test asserts once its variables, helpers, fixtures and tables are resolved."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from patchloop.languages.model import ParsedFile
from patchloop.languages.nodes import get_line
from patchloop.languages.terms import Term
from patchloop.proof.patch.conditions import EQUALITIES, Condition
from patchloop.text import decode_text

if TYPE_CHECKING:
    from tree_sitter import Node

# A helper is a function that no visible test calls. A script is the top level of a file.
type TraceKind = Literal["test", "doctest", "helper", "script"]

_MAX_CODE_LENGTH = 200
_TRIVIAL_LITERALS = frozenset(("true", "false", "null", '"'))


class Site(NamedTuple):
    """A statement or a table row in a test file."""

    file: ParsedFile
    node: Node

    @property
    def line(self) -> int:
        return get_line(self.node)

    def format_code(self) -> str:
        source = self.file.source[self.node.start_byte : self.node.end_byte]
        code = " ".join(decode_text(source[: 10 * _MAX_CODE_LENGTH]).split())
        return code if len(code) <= _MAX_CODE_LENGTH else f"{code[: _MAX_CODE_LENGTH - 1]}…"


@dataclass(eq=False)
class TestTrace:
    __test__ = False

    kind: TraceKind
    site: Site | None
    path: str
    containers: tuple[str, ...] = ()  # the classes, suites or modules around it
    name: str | None = ""  # `None` if it is computed at run time
    assertions: list[Assertion] = field(default_factory=list)
    effects: list[Term] = field(default_factory=list)  # statements that are not assertions
    exits: set[int] = field(default_factory=set)  # digests of its conditional exits
    imports: dict[str, str] = field(default_factory=dict)  # the module of each name that it uses

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for the old and the new form of a test that was neither moved nor renamed."""
        return self.kind, self.path, self.containers, self.name

    @property
    def display_name(self) -> str:
        return "::".join(filter(None, [self.path, *self.containers, self.name]))

    def list_terms(self) -> list[Term]:
        return [*self.effects, *(term for each in self.assertions for term in each.terms)]

    def collect_literals(self) -> set[str]:
        return Term("list", "", tuple(self.list_terms())).collect_literals() - _TRIVIAL_LITERALS

    def collect_names(self) -> set[str]:
        return Term("list", "", tuple(self.list_terms())).collect_names()


@dataclass(frozen=True, eq=False)
class Assertion:
    """One execution of an assertion statement: a statement in a table has one for each row."""

    condition: Condition
    trace: TestTrace
    site: Site
    term: Term  # the statement as it is written
    call: Site  # the statement of the test itself, which may call a helper
    row: Site | None
    guards: frozenset[tuple[str, int]]  # the conditions, loops and handlers around it
    history: int  # a digest of the effects before it
    state: int  # a digest of all calls up to it, also of those in assertions and assignments
    row_inputs: frozenset[str]  # literals of `row` that reach the product through effects
    is_implicit: bool = False  # it only requires that a call completes, or that code is unreachable

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.condition.actual, *self.condition.expected

    @property
    def location(self) -> Site:
        """The most specific code: the table row, or the call of a helper."""
        return self.row or self.call

    @functools.cached_property
    def identity(self) -> int:
        digests = [term.digest for term in self.terms]
        is_symmetric = self.condition.relation.removeprefix("not ") in EQUALITIES
        ordered = sorted(digests) if is_symmetric else digests
        return hash((self.condition.relation, *ordered, self.row_inputs))

    @functools.cached_property
    def inputs(self) -> frozenset[str]:
        return collect_direct_literals(self.condition.actual) | self.row_inputs

    @functools.cached_property
    def expected_literals(self) -> frozenset[str]:
        return collect_direct_literals(Term("list", "", self.condition.expected))

    @functools.cached_property
    def has_unresolved_input(self) -> bool:
        """Whether it can stand for several cases, as in a loop over a table from a file."""
        terms = Term("list", "", self.terms).walk()
        return any(term.text in ("element", "self", "this", "request") for term in terms)

    @functools.cached_property
    def tokens(self) -> frozenset[str]:
        """All names and literals that its value depends on."""
        whole = Term("list", "", self.terms)
        names = whole.collect_names()
        # In Go, `MustParse(x)` is the result of `Parse(x)` with index 0.
        wrapped = {token for n in names if n.startswith("Must") for token in (n[4:], "0")}
        return frozenset(whole.collect_literals() | names | wrapped | self.row_inputs)


def collect_direct_literals(root: Term) -> frozenset[str]:
    """Collect the literals of an expression and of its variables, but not of their variables."""
    literals, visited = set(), set()
    pending = [(root, False)]
    while pending:
        term, is_in_variable = pending.pop()
        if term.kind == "literal":
            literals.add(term.text)
        is_indirect = term.kind in ("function", "container") or (is_in_variable and term.variable)
        if not is_indirect and (key := (term.digest, is_in_variable)) not in visited:
            visited.add(key)
            pending += [(child, is_in_variable or bool(term.variable)) for child in term.children]
    return frozenset(literals - _TRIVIAL_LITERALS)
