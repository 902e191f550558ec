"""A small syntax tree that all languages share, so that tests are analysed once for all of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from tree_sitter import Node

type TermKind = Literal[
    # Expressions
    "name",  # text: the identifier
    "literal",  # text: a number, `true`, `false`, `null`, or a string after one leading quote
    "member",  # text: the member; children: the object
    "index",  # children: the object, the index
    "call",  # children: the callee, then the arguments
    "list",  # text: the type, if the syntax names one; children: items or pairs
    "pair",  # text: the key or keyword; children: the value
    "operator",  # text: the operator or matcher; children: the operands
    "function",  # text: the name; children: a list of parameters, the body
    "other",  # text: the node type and its punctuation; children: the named children
    # Statements
    "block",
    "bind",  # children: the target, the value
    "loop",  # children: the target, the iterable, the body
    "if",  # children: the condition, the consequence, the alternative
    "guard",  # text: the construct, such as `try`; children: its header, its body
    "exit",  # text: `return`, `yield`, `break`, `continue` or `skip`; children: an optional value
    "assertion",  # children: the condition that must hold
    "failure",  # fails the test when it is reached
    # Declarations
    "container",  # text: the name of a class, suite or module; children: a list of bases, the body
    "test",  # children: the name, the function
    "hook",  # runs around each test of its container; children: the function
    "fixture",  # text: the parameter name that requests it; children: the function
    "import",  # text: the local name; children: the module, the imported name
]


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """Terms are equal if their `kind`, `text` and `children` are. The comparison takes O(1)."""

    kind: TermKind
    text: str = ""
    children: tuple[Term, ...] = ()
    node: Node | None = field(default=None, repr=False)
    variable: str = ""  # the local variable from which this value was read
    digest: int = field(init=False, repr=False)
    # Like `digest`, but with each local variable in place of its value.
    surface_digest: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        digest = hash((self.kind, self.text, *[child.digest for child in self.children]))
        surface = self.variable or (
            self.kind,
            self.text,
            *[child.surface_digest for child in self.children],
        )
        object.__setattr__(self, "digest", digest)
        object.__setattr__(self, "surface_digest", hash(surface))

    def __hash__(self) -> int:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.digest == other.digest

    def walk(self) -> Iterator[Term]:
        """Yield each distinct subterm once, this term first."""
        visited, pending = {self.digest}, [self]
        while pending:
            yield (term := pending.pop())
            for child in reversed(term.children):
                if child.digest not in visited:
                    visited.add(child.digest)
                    pending.append(child)

    @property
    def name(self) -> str:
        """The last identifier of a name, a member or a callee."""
        if self.kind == "call":
            return self.children[0].name
        return self.text if self.kind in ("name", "member") else ""

    @property
    def dotted_name(self) -> str:
        """`a.b.c` for a chain of members. A call in the chain is followed by `()`."""
        if self.kind == "member":
            return f"{self.children[0].dotted_name}.{self.text}"
        return f"{self.children[0].dotted_name}()" if self.kind == "call" else self.name

    @property
    def arguments(self) -> tuple[Term, ...]:
        return self.children[1:] if self.kind == "call" else ()

    @property
    def string(self) -> str | None:
        """The content of a string literal."""
        return self.text[1:] if self.kind == "literal" and self.text.startswith('"') else None

    def get_value(self, key: str) -> Term | None:
        """Return the value of the pair or keyword argument `key`."""
        pairs = (child for child in self.children if child.kind == "pair" and child.text == key)
        return next((pair.children[0] for pair in pairs), None)

    def collect_literals(self) -> set[str]:
        return {term.text for term in self.walk() if term.kind == "literal"}

    def collect_names(self) -> set[str]:
        return {term.text for term in self.walk() if term.kind in ("name", "member", "pair")}


TRUE, FALSE, NULL = (Term("literal", text) for text in ("true", "false", "null"))
EMPTY_BLOCK, EMPTY_LIST = Term("block"), Term("list")


def create_string(content: str) -> Term:
    return Term("literal", f'"{content}')


def create_operator(operator: str, *operands: Term) -> Term:
    return Term("operator", operator, operands)


def create_block(*statements: Term) -> Term:
    return Term("block", "", statements)


def create_list(*items: Term) -> Term:
    return Term("list", "", items)


def create_function(name: str, parameters: Term, body: Term, node: Node | None = None) -> Term:
    return Term("function", name, (parameters, body), node)


def create_guard(construct: str, header: Term, body: Term) -> Term:
    return Term("guard", construct, (header, body))
