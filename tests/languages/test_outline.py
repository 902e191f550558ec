import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.languages.outline import extract_outline
from patchloop.languages.syntax import parse_source

SCRIPT = """import a from "./a";
export { b } from "../b";
const c = require("c");
export class Cart { total() { const sum = 1; } }
export const pay = () => { function check() {} };
Cart.prototype.empty = function () {};
export default (o, proto) => { proto.week = function () {}; };
"""
SCRIPT_NAMES = ["c", "Cart", "Cart.total", "pay", "pay.check", "Cart.empty", "proto.week"]
CASES = {
    "a.py": (
        "import os.path as p\nfrom ..shop import cart\nfrom . import *\nLIMIT = 1\n"
        "class Cart:\n    size = 0\n    @property\n    def total(self):\n        x = 1\n",
        ["LIMIT", "Cart", "Cart.size", "Cart.total"],
        ["os/path", "./../shop/cart", "."],
    ),
    "a.go": (
        'package a\nimport (\n"fmt"\n)\nconst Limit = 1\ntype Cart[T any] struct{}\n'
        "func (c *Cart[T]) Total() { x := 1 }\nfunc New() {}\n",
        ["Limit", "Cart", "Cart.Total", "New"],
        ["fmt"],
    ),
    "a.js": (SCRIPT, SCRIPT_NAMES, ["./a", "../b", "c"]),
    "a.ts": (SCRIPT + "interface Item {}\n", [*SCRIPT_NAMES, "Item"], ["./a", "../b", "c"]),
    "a.tsx": ("export function Page() { return <p />; }\n", ["Page"], []),
    "a.rs": (
        "use crate::shop::{cart, till as t};\nmod tax;\nstruct Cart;\n"
        "impl<T> Show for Cart<T> { fn total() {} }\ncfg_io! {\n pub fn read() {}\n}\n",
        ["Cart", "Cart.total", "read"],
        ["shop/cart", "shop/till", "tax"],
    ),
    "A.java": (
        "import shop.Till;\nclass Cart { int size = 0; int total() { int x = 1; return x; } }\n",
        ["Cart", "Cart.size", "Cart.total"],
        ["shop/Till"],
    ),
    "a.c": (
        '#include "till.h"\n#define LIMIT 1\nstruct cart { int n; };\nchar *total(void) { }\n',
        ["LIMIT", "cart", "total"],
        ["till.h"],
    ),
    "a.cpp": (
        "namespace shop {\nclass Cart { void add() {} };\nint Cart::total(int n) {}\n}\n",
        ["Cart", "Cart.add", "Cart.total"],
        [],
    ),
}


@pytest.mark.parametrize("path", CASES)
@pytest.mark.parametrize("convert_text", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_extracts_definitions_and_imports(path, convert_text):
    source, names, imports = CASES[path]
    outline = extract_outline(path, convert_text(source).encode())
    assert [definition.full_name for definition in outline.definitions] == names
    assert outline.imports == imports


@pytest.mark.parametrize(
    ("path", "expected_range"), [("a.py", (7, 9)), ("a.rs", (6, 6))], ids=["decorator", "macro"]
)
def test_line_range_accounts_for_enclosing_syntax(path, expected_range):
    definition = extract_outline(path, CASES[path][0].encode()).definitions[-1]
    assert (definition.start, definition.end) == expected_range


@pytest.mark.parametrize("path", ["notes.txt", "go"])
def test_file_without_grammar_has_no_syntax_tree(path):
    assert parse_source(path, b"package a") is None


def test_deep_nesting_does_not_overflow_the_stack():
    assert extract_outline("a.js", b"(" * 5000 + b")" * 5000).definitions == []


@given(st.sampled_from(list(CASES)), st.integers(0, 200), st.binary(max_size=20))
def test_corrupt_source_gives_line_numbers_inside_the_file(path, offset, noise):
    source = CASES[path][0].encode()
    source = source[:offset] + noise + source[offset + 3 :]
    for definition in extract_outline(path, source).definitions:
        assert 1 <= definition.start <= definition.end <= source.count(b"\n") + 1
