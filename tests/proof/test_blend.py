import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.proof.patch.blend import blend_versions

FILES = {
    "pyproject.toml": '[tool.pytest.ini_options]\nx = [\n  "{tests}",\n]\n[project]\n'
    'y = "{source}"\n',
    "setup.cfg": "[options]\r\nx = {source}\r\n[tool:pytest]\r\ny = {tests}\r\n",
    "Makefile": "test: build\n\t{tests}\n\nbuild:\n\t{source}\n",
    "package.json": '{{"scripts": {{"test": "{tests}", "build": "{source}"}}}}',
    "src/lib.rs": "mod inner {{\n#[test]\nfn {tests}() {{}}\n}}\n"
    "#[cfg(not(test))]\nfn {source}() {{}}\n"
    "#[cfg(all(unix, test))]\nmod tests {{ use {tests}; }}\n",
}
versions = st.tuples(st.sampled_from(["s1", "s2"]), st.sampled_from(["t1", "t2"]))


@pytest.mark.parametrize("path", FILES)
@given(versions, versions)
def test_source_comes_from_one_version_and_tests_from_the_other(path, first, second):
    def format_file(source, tests):
        return FILES[path].format(source=source, tests=tests).encode()

    blended = blend_versions(path, format_file(*first), format_file(*second))
    expected = format_file(first[0], second[1])
    if path == "package.json":
        assert json.loads(blended) == json.loads(expected)
    else:
        assert sorted(blended.split()) == sorted(expected.split())
    if first[0] == second[0] or first[1] == second[1]:
        assert blended == expected


def test_other_files_are_source():
    assert blend_versions("calc.py", b"source", b"tests") == b"source"
