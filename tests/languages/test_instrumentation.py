"""Probes, traps and mutants keep a file valid, and Python's do what they claim."""

import pytest

from patchloop.languages.model import apply_edits
from patchloop.languages.registry import parse_file
from patchloop.proof.patch.traces import Site
from patchloop.proof.queries.instrumentation import ProbeSet

PYTHON = '''def one_line(a): return a + 1
def branch(a):
    """Docs."""
    if a > 1:
        for _ in range(2):
            log.debug(a + 1)
        return "big"
    elif a: return [a]
    raise ValueError(a)
anonymous = lambda a: a - 1
'''
SOURCES = {
    "a.py": PYTHON,
    "tabs.py": PYTHON.replace("    ", "\t"),
    "a.ts": "const f = (a: number) => ({ a })\n"
    "class C extends B { constructor() { super()\n g(1) } }\n"
    "function g(a) { 'use strict'\n let b = a\n if (a > 1) return b\n else h()\n return a && 2 }",
    "a.go": 'package a\nimport "fmt"\nfunc F(a int) (int, error) {\n'
    "\tif a > 1 {\n\t\treturn a, nil\n"
    '\t} else if a < 0 {\n\t\tfmt.Sprint(a)\n\t}\n\treturn G()\n}\nfunc S() string { return "a" }',
    "a.rs": "fn f(a: u8) -> u8 { let b = match a { 0 => g(), _ => 1 }; if b > 1 { h(); } b + 1 }\n"
    "const fn c() -> bool { true }",
    "A.java": "class A extends B { A() { super(); f(1); } int f(int a) { if (a > 1) return 2; "
    "Runnable r = () -> g(); return a; } }",
}


def create_probed_source(file, directory):
    probes = ProbeSet(str(directory))
    for function in file.language.list_functions(file):
        probes.add_function(file, function)
        for node in file.language.list_statements(function):
            probes.add_statement(Site(file, node), is_counter=True)
    return apply_edits(file.source, probes.list_edits()[file])


def list_mutants(file):
    language = file.language
    for function in language.list_functions(file):
        yield from filter(None, [language.create_empty_body_mutant(function)])
        yield from language.list_result_mutants(function)
        yield from language.list_line_mutants(function)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("path", SOURCES)
def test_instrumented_source_parses(path, line_ending):
    file = parse_file(path, SOURCES[path].replace("\n", line_ending).encode())
    traps = map(file.language.trap_function, file.language.list_functions(file))
    edited = [apply_edits(file.source, e) for e in (*traps, *(m.edits for m in list_mutants(file)))]
    assert len(set(edited)) > 8
    for source in (*edited, create_probed_source(file, "/probes")):
        assert source != file.source
        assert not parse_file(path, source).has_errors, source.decode()
        if path.endswith(".py"):
            compile(source, path, "exec")


def test_python_probes_count_executions(tmp_path):
    module = {}
    source = b"def f():\n    for _ in range(3):\n        pass\ndef unused():\n    return 1\n"
    exec(
        create_probed_source(parse_file("a.py", source), tmp_path).replace(
            b"_probe_", tmp_path.name.encode()
        ),
        module,
    )
    module["f"]()
    module["f"]()
    assert {file.name: file.stat().st_size for file in tmp_path.iterdir()} == {
        "0": 1,
        "1": 2,
        "2": 6,
    }


def test_python_mutants_change_the_result():
    file, results = parse_file("a.py", b"def f(a): return a + 1"), {}
    for mutant in list_mutants(file):
        exec(apply_edits(file.source, mutant.edits), module := {})
        results[mutant.description] = module["f"](5)
    assert results == {
        "empty the body of `f`": None,
        "increase the result of `f`": 7,
        "decrease the result of `f`": 5,
        "replace `+` with `-`": 4,
        "replace `1` with `2`": 7,
    }


def test_logging_is_not_mutated():
    logging_line = PYTHON[: PYTHON.index("log.debug")].count("\n") + 1
    lines = {mutant.line for mutant in list_mutants(parse_file("a.py", PYTHON.encode()))}
    assert logging_line - 1 in lines
    assert logging_line not in lines
