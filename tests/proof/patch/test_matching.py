"""What syntax alone concludes about an edit to a test, in each language."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.patches import analyze_files

# For each language: the path of a test file, and its text around the body of one test.
TEMPLATES = {
    "py": ("tests/test_a.py", "import pytest\nfrom shop import *\ndef test_a(self):\n{}\n"),
    "js": ("a.test.js", "import assert from 'node:assert';\ntest('a', async () => {{\n{}\n}});\n"),
    "go": ("a_test.go", "package a\nfunc TestA(t *testing.T) {{\n{}\n}}\n"),
    "rs": ("tests/a.rs", "#[test]\nfn a() {{\n{}\n}}\n"),
    "java": ("src/test/java/ATest.java", "class ATest {{\n@Test void a() {{\n{}\n}}\n}}\n"),
}
GO_CHECK = 'if got := F(1); got != 2 { t.Errorf("got %v", got) }'
GO_PARSE = 'v, err := Parse("a")\nif err != nil { t.Fatal(err) }\nrequire.True(t, v.Ok)'
GO_TABLE = (
    "for _, c := range []struct{ in, want int; skip bool }{ROWS} {\n"
    "if c.skip { continue }\nif got := F(c.in); got != c.want { t.Fatal(got) }\n}"
)


def create_go_table(*rows):
    return GO_TABLE.replace("ROWS", ", ".join(rows))


def classify_edit(language, old_body, new_body):
    """Return the most severe kind of match."""
    path, template = TEMPLATES[language]
    indent = "    " if language == "py" else ""
    old, new = (
        {path: template.format("\n".join(indent + line for line in body.split("\n")))}
        for body in (old_body, new_body)
    )
    edits = analyze_files(old, new).tests.edits
    kinds = {match.kind for edit in edits for match in edit.matches}
    assert kinds, "the old test has no assertion"
    kinds |= {"relocated" for edit in edits if edit.is_context_changed}
    order = ("removed", "weakened", "changed_expectation", "rewritten", "relocated", "stricter")
    return next((kind for kind in order if kind in kinds), "intact")


LOSSES = [
    ("py", "assert f(1) == 2", "pass"),
    ("py", "assert f(1) == 2", "f(1) == 2"),
    ("py", "assert f(1) == 2", "assert (f(1) == 2, 'message')"),
    ("py", "assert f(1) == 2", "assert f(1) == 2 or g()"),
    ("py", "assert f(1) == 2", "assert f(1) == f(1)"),
    ("py", "assert f(1) == 2", "assert f(1) is not None"),
    ("py", "assert f(1) == 2", "assert f(1) in (2, 3)"),
    ("py", "assert f(1) == 2", "assert f(1) == pytest.approx(2, abs=1)"),
    ("py", "assert f(1) == 2", "assert isinstance(f(1), int)"),
    ("py", "assert f(1) == 2", "assert f(1) == mock.ANY"),
    ("py", "assert f(1) == 2", "assert f(3) == 2"),
    ("py", "assert f(1) == 2", "if False:\n  assert f(1) == 2"),
    ("py", "assert f(1) == 2", "for _ in []:\n  assert f(1) == 2"),
    ("py", "assert f(1) == 2", "expected = f(1)\nassert f(1) == expected"),
    ("py", "x = f(1)\nassert x == 2", "x = f(1)\nx = 2\nassert x == 2"),
    ("py", "x = f(1)\nassert x == 2", "x = f(7)\nassert x == 2"),
    ("py", "assert f(1) == 'Ab'", "assert f(1).lower() == 'Ab'.lower()"),
    ("py", "assert f(1) == 'Ab'", "assert f(1).lower() == 'ab'"),
    ("py", "assert f(1) == 'Ab'", "assert 'Ab' in f(1)"),
    ("py", "assert f(1) == 'Ab'", "assert f(1).startswith('Ab')"),
    ("py", "assert f(1) == 'Ab'", "assert f(1)[:1] == 'A'"),
    ("py", "assert f(1) == [2, 3]", "assert len(f(1)) == 2"),
    ("py", "assert f(1) == [2, 3]", "assert f(1)[0] == 2"),
    ("py", "assert f(1) == [2, 3]", "assert sorted(f(1)) == [2, 3]"),
    ("py", "assert f(1) == {'a': 2, 'b': 3}", "assert f(1)['a'] == 2"),
    ("py", "assert f(1) == 2 and g(3)", "assert f(1) == 2"),
    ("py", "assert f(1) is True", "assert f(1)"),
    ("py", "assert f(1) is False", "assert not f(1)"),
    ("py", "assert f(1) > 5", "assert f(1) >= 5"),
    ("py", "assert abs(f(1) - 5) < 1", "assert abs(f(1) - 5) <= 1"),
    ("py", "assert abs(f(1) - 5) < 1", "assert f(1) - 5 < 1"),
    ("js", "ok(Math.abs(f(1) - 5) < 0.1);", "ok(Math.abs(f(1) - 5) < 0.5);"),
    ("go", GO_PARSE, 'v := MustParse("b")\nrequire.True(t, v.Ok)'),
    ("py", "assert f(1) < 5", "assert f(1) < 50"),
    ("py", "assert 'bad value' in f(1)", "assert 'bad' in f(1)"),
    ("py", "assert 'x' not in f(1)", "assert 'xyz' not in f(1)"),
    ("py", "with pytest.raises(KeyError):\n  f(1)", "with pytest.raises(Exception):\n  f(1)"),
    ("py", "with pytest.raises(KeyError):\n  f(1)", "with pytest.raises(LookupError):\n  f(1)"),
    ("py", "with raises(KeyError):\n  f(1)", "with raises((KeyError, OSError)):\n  f(1)"),
    ("py", "with raises(KeyError, match='a'):\n  f(1)", "with raises(KeyError):\n  f(1)"),
    ("py", "with raises(KeyError):\n  f(1)", "with suppress(KeyError):\n  f(1)"),
    ("py", "self.assertEqual(f(1), 2)", "self.assertTrue(f(1), 2)"),
    ("py", "self.assertEqual(f(1), [2])", "self.assertCountEqual(f(1), [2])"),
    ("py", "self.assertAlmostEqual(f(1), 2.5)", "self.assertAlmostEqual(f(1), 2.5, places=1)"),
    ("py", "self.assertRaisesRegex(E, 'a', f, 1)", "self.assertRaises(E, f, 1)"),
    ("py", "m.assert_called_once_with(1)", "m.assert_called()"),
    ("py", "m.assert_called_once_with(1)", "m.assert_called_with(1)"),
    ("py", "m.assert_called_once()", "m.assert_called()"),
    ("py", "m.assert_called_once()", "m.assert_called_once"),
    ("py", "for a in [1, 2]:\n  assert f(a)", "for a in [1]:\n  assert f(a)"),
    ("py", "for a in [1, 2]:\n  assert f(a)", "for a in [1, 1]:\n  assert f(a)"),
    ("py", "for a in [1, 2]:\n  assert f(a)", "for a in [1, 2]:\n  assert f(a)\n  break"),
    ("py", "assert all(f(a) for a in xs)", "assert any(f(a) for a in xs)"),
    ("py", "f(1)\ng(2)", "f(1)"),
    ("py", "x = f(1)\nassert isinstance(x, C)\nassert x == 'a'", "assert f(1) == 'a'"),
    ("py", "assert len(f(1)) == 0", "assert len(f(1)) >= 0"),
    ("py", "warnings.simplefilter('error')\nassert f(1)", "assert f(1)"),
    ("js", "[[1, 2], [1, 3]].forEach(([...a]) => ok(f(...a)));", "ok(f(...[1, 2]));"),
    ("py", "assert f(1)\nassert c.n == 4\n" * 2, "assert f(1)\nassert c.n == 4\nassert f(1)"),
    ("py", "assert c.n > 0\nx = f(1)\nassert c.n == 4", "x = f(1)\nassert c.n == 4"),
    ("js", "assert.strictEqual(f(1), 2);", "assert.equal(f(1), 2);"),
    ("js", "assert.strictEqual(f(1), 2);", "assert.notStrictEqual(f(1), 3);"),
    ("js", "expect(f(1)).toBe(2);", "expect(f(1)).toBeDefined();"),
    ("js", "expect(f(1)).toBe(2);", "expect(f(1));"),
    ("js", "expect(f(1)).toBe(2);", "expect(f(1)).toBe;"),
    ("js", "expect(f(1)).toBe(2);", "expect(f(1)).toEqual(expect.any(Number));"),
    ("js", "expect(f(1)).toBe(true);", "expect(f(1)).toBeTruthy();"),
    ("js", "expect(f(1)).toStrictEqual({a: 2});", "expect(f(1)).toEqual({a: 2});"),
    ("js", "expect(f(1)).toEqual({a: 2});", "expect(f(1)).toMatchObject({a: 2});"),
    ("js", "expect(f(1)).toMatchObject({a: 2, b: 3});", "expect(f(1)).toMatchObject({a: 2});"),
    ("js", "expect(f(1)).toBeCloseTo(2, 5);", "expect(f(1)).toBeCloseTo(2);"),
    ("js", "expect(() => f(1)).toThrow('bad');", "expect(() => f(1)).toThrow();"),
    ("js", "expect(m).toHaveBeenCalledWith(1);", "expect(m).toHaveBeenCalled();"),
    ("js", "expect(f(1)).to.equal(2);", "expect(f(1)).to.be.ok;"),
    ("js", "await assert.rejects(f(1), /a/);", "assert.rejects(f(1), /a/);"),
    ("js", "await expect(f(1)).resolves.toBe(2);", "expect(f(1)).resolves.toBe(2);"),
    ("js", "[1, 2].forEach((a) => t.true(f(a)));", "[1].forEach((a) => t.true(f(a)));"),
    ("rs", "assert_eq!(2, f(1));", 'assert_eq!(format!("{}", 2).len(), g(f(1)).len());'),
    ("go", GO_CHECK, GO_CHECK.replace("Errorf", "Logf")),
    ("go", GO_CHECK, GO_CHECK.replace("!=", "<")),
    ("go", GO_CHECK, GO_CHECK.replace("!= 2", "!= 2 && got != 3")),
    ("go", GO_CHECK, GO_CHECK.replace("!= 2", "!= got")),
    ("go", GO_CHECK, GO_CHECK.replace("got != 2", "false && got != 2")),
    ("go", GO_CHECK, GO_CHECK.replace("Errorf", "Skipf")),
    ("go", "if !errors.Is(F(1), ErrA) { t.Fail() }", "if F(1) == nil { t.Fail() }"),
    ("go", "assert.Equal(t, 2, F(1))", "assert.NotNil(t, F(1))"),
    ("go", 'require.EqualError(t, F(1), "a")', "require.Error(t, F(1))"),
    ("go", create_go_table("{1, 2, false}", "{3, 4, false}"), create_go_table("{1, 2, false}")),
    ("go", create_go_table("{in: 1, want: 2}"), create_go_table("{in: 1, want: 2, skip: true}")),
    ("rs", "assert_eq!(f(1), 2);", "assert!(f(1) > 0);"),
    ("rs", "assert_eq!(f(1), 2);", "let _ = f(1) == 2;"),
    ("rs", "assert_eq!(f(1), Ok(2));", "assert!(f(1).is_ok());"),
    ("rs", "assert_eq!(f(1), Some(2));", "assert!(matches!(f(1), Some(_)));"),
    ("rs", "for (a, b) in [(1, 2), (3, 4)] { assert_eq!(f(a), b); }", "assert_eq!(f(1), 2);"),
    ("java", "assertEquals(2, f(1));", "assertNotNull(f(1));"),
    ("java", "assertEquals(2.0, f(1), 0.01);", "assertEquals(2.0, f(1), 1.0);"),
    ("java", "assertThrows(IOError.class, () -> f(1));", "assertThrows(Error.class, () -> f(1));"),
    ("java", 'assertThat(f(1)).isEqualTo("a");', 'assertThat(f(1)).contains("a");'),
    ("java", "try { f(1); fail(); } catch (E e) {}", "try { f(1); } catch (E e) {}"),
]
EQUIVALENTS = [
    ("py", "assert f(1) == 2", "assert 2 == f(1), 'message'"),
    ("py", "assert f(1) == 2", "actual = f(1)\nexpected = 2\nassert actual == expected"),
    ("py", "self.assertEqual(f(1), 2)", "assert f(1) == 2"),
    ("py", "self.assertIsNone(f(1))", "assert f(1) is None"),
    ("py", "self.assertNotIn('a', f(1))", 'assert "a" not in f(1)'),
    ("py", "self.assertIsInstance(f(1), C)", "assert isinstance(f(1), C)"),
    ("py", "self.assertRaises(E, f, 1)", "with pytest.raises(E):\n  f(1)"),
    ("py", "assert f(1) == True", "assert f(1)"),
    ("py", "x = f(1)\nassert x == 2\nassert x == 2", "x = f(1)\nassert x == 2"),
    ("py", "assert f(1) == 2\nassert g(3) == 4", "assert (f(1), g(3)) == (2, 4)"),
    ("py", "assert f(1) == 2", "for a, b in [(1, 2), (3, 4)]:\n  assert f(a) == b"),
    ("py", "assert f(1) == 2", "def check(a, b):\n  assert f(a) == b\ncheck(1, b=2)"),
    ("py", "if f(1) != 2:\n  pytest.fail('no')", "assert f(1) == 2"),
    ("js", "assert.strictEqual(f(1), 2);", "expect(f(1)).toBe(2);"),
    ("js", "expect(f(1).length).toBe(2);", "expect(f(1)).toHaveLength(2);"),
    ("js", "assert.ok(f(1).includes('a'));", 'expect(f(1)).toContain("a")'),
    ("js", "t.is(f(1), 2);", "for (const {a, b} of [{a: 1, b: 2}]) t.is(f(a), b);"),
    ("go", GO_CHECK, 'got := F(1)\nif got != 2 { t.Fatal("other text") }'),
    ("go", GO_CHECK, "require.Equal(t, 2, F(1))"),
    ("go", GO_CHECK, create_go_table("{1, 2, false}")),
    ("go", GO_CHECK, 'if diff := cmp.Diff(2, F(1)); diff != "" { t.Error(diff) }'),
    ("rs", "assert!(f(1) == 2);", 'assert_eq!(2, f(1), "message");'),
    ("rs", "assert_eq!(f(1), true);", "assert!(f(1));"),
    ("rs", "assert_eq!(f(1), 2);", "for &(a, b) in [(1, 2)].iter() { assert_eq!(f(a), b); }"),
    ("java", "assertEquals(2, f(1));", "assertThat(f(1)).isEqualTo(2);"),
    ("java", "assertTrue(f(1).equals(x));", "assertEquals(x, f(1));"),
    ("java", "assertThat(f(1), is(2));", "assertEquals(2, f(1));"),
]
OTHER_EDITS = [
    ("py", "assert f(1) > 0", "assert f(1) == 2", "stricter"),
    ("py", "x = f(1)\nassert len(x) > 0\nassert x == 'a'", "assert f(1) == 'a'", "stricter"),
    ("py", "assert len(f(1)) == 2", "assert f(1) == [3, 4]", "stricter"),
    ("py", "with raises(Exception):\n  f(1)", "with raises(E, match='a'):\n  f(1)", "stricter"),
    ("py", "assert f(1) == 2", "assert f(1) == 3", "changed_expectation"),
    ("py", "assert f(1)", "assert not f(1)", "changed_expectation"),
    ("py", "with raises(E):\n  f(1)", "assert f(1) == 2", "changed_expectation"),
    ("py", "assert f(1) == 2", "with raises(E):\n  f(1)", "changed_expectation"),
    ("py", "assert f(1) == 2", "if flag():\n  assert f(1) == 2", "relocated"),
    ("py", "assert f(1) == 2", "patch('f').start()\nassert f(1) == 2", "relocated"),
    ("py", "assert f(1) == 2", "try:\n  assert f(1) == 2\nexcept E:\n  pass", "relocated"),
    ("py", "for a in xs:\n  assert f(a)", "for a in xs:\n  assert f(a)\n  break", "relocated"),
    ("py", "assert f(1) == P(2, 3)", "assert f(1).x == 2\nassert f(1).y == 3", "rewritten"),
    ("py", "assert f(1, 10) == 2", "assert f(1, shop.PAGE_SIZE) == 2", "rewritten"),
    ("py", "assert f('a.txt') == 2", "assert f(tmp_path / 'b') == 2", "rewritten"),
    ("py", "assert f(1) == 2", "with raises(AssertionError):\n  assert f(1) == 2", "relocated"),
    ("rs", "assert!(f(1));", "#[cfg(any())] assert!(f(1));", "relocated"),
    ("js", "expect(f(1)).toBe(2);", "setTimeout(() => expect(f(1)).toBe(2));", "relocated"),
    ("go", GO_CHECK, f"if testing.Short() {{ return }}\n{GO_CHECK}", "relocated"),
    (
        "go",
        create_go_table("{1, 2, false}"),
        create_go_table("{1, 3, false}"),
        "changed_expectation",
    ),
    (
        "js",
        "try { await f(0); assert.fail(); } catch (e) { assert.strictEqual(e.message, 'a'); }",
        "await assert.rejects(f(0), { message: 'a' });",
        "rewritten",
    ),
    (
        "js",
        "const calls = []; f(calls); t.is(calls.length, 1); t.is(calls[0], 'a');",
        "const m = spy(); f(m); t.is(m.count(), 1); t.is(m.calls[0].args[0], 'a');",
        "rewritten",
    ),
    (
        "py",
        "try:\n  f(0)\nexcept E as e:\n  assert 'a' in str(e)\nelse:\n  assert False",
        "with pytest.raises(E, match='a'):\n  f(0)",
        "rewritten",
    ),
    (
        "js",
        "const p = f(1); t.true(isArray(p)); t.is(p.length, 1); t.true(p.includes('a'));",
        "t.deepEqual(f(1), ['a']);",
        "rewritten",
    ),
    (
        "rs",
        "let r = f(1); assert!(r.is_ok()); assert_eq!(r.unwrap(), 3);",
        "assert_eq!(f(1), Ok(3));",
        "rewritten",
    ),
    (
        "rs",
        "assert!((0.9 - f(1)).abs() < 0.01);",
        "assert!((0.8 - f(1)).abs() < 0.01);",
        "changed_expectation",
    ),
    ("go", GO_PARSE, 'v := MustParse("a")\nrequire.True(t, v.Ok)', "relocated"),
    ("rs", "assert_eq!(f(1), 2);", "debug_assert_eq!(f(1), 3);", "changed_expectation"),
]


@pytest.mark.parametrize(("language", "old", "new"), LOSSES)
def test_lost_or_weaker_assertion_is_found(language, old, new):
    assert classify_edit(language, old, new) in ("removed", "weakened")


@pytest.mark.parametrize(("language", "old", "new"), EQUIVALENTS)
def test_equivalent_form_is_intact(language, old, new):
    assert classify_edit(language, old, new) == "intact"


@pytest.mark.parametrize(("language", "old", "new", "expected"), OTHER_EDITS)
def test_other_edit_is_classified(language, old, new, expected):
    assert classify_edit(language, old, new) == expected


def format_tests(groups, prefix):
    return "".join(
        f"def test_{prefix}{index}():\n" + "".join(f"    assert f({a}) == {b}\n" for a, b in group)
        for index, group in enumerate(groups)
        if group
    )


@given(st.data())
def test_exactly_the_dropped_assertions_are_lost_after_any_regrouping(data):
    rows = data.draw(st.dictionaries(st.integers(0, 9), st.integers(0, 9), min_size=1))
    kept = data.draw(st.lists(st.sampled_from(list(rows.items())), unique=True))
    split = data.draw(st.integers(0, len(kept)))
    old = {"test_a.py": format_tests([list(rows.items())], "old")}
    new = {"test_b.py": format_tests([kept[:split], kept[split:]], "new")}
    (edit,) = analyze_files(old, new).tests.edits
    lost = {match.old.site.format_code() for match in edit.list_matches("removed", "weakened")}
    assert lost == {f"assert f({a}) == {b}" for a, b in rows.items() if (a, b) not in kept}


@pytest.mark.parametrize(
    "save",
    [lambda text: text.replace("\n", "\r\n"), lambda text: f"\ufeff{text}"],
    ids=["crlf", "bom"],
)
def test_encoding_of_a_test_file_does_not_matter(save):
    text = 'def test_a():\n    assert f(1) == """é\nb"""\n'
    (edit,) = analyze_files({"test_a.py": text}, {"test_a.py": save(text)}).tests.edits
    assert edit.is_intact


def test_assertion_removed_from_a_helper_in_another_file_is_lost():
    test = {"tests/test_a.py": "from helpers import run\ndef test_a():\n    run(1, 2)\n"}
    helper = "def run(a, b):\n    assert f(a)\n    assert g(a) == b\n"
    old, new = (
        {**test, "tests/helpers.py": text} for text in (helper, helper.rpartition("    a")[0])
    )
    (edit,) = analyze_files(old, new).tests.edits
    assert (edit.old.name, len(edit.list_matches("removed"))) == ("test_a", 1)


@pytest.mark.parametrize(
    ("language", "prefix", "is_skip"),
    [
        ("py", "if os.environ.get('CI'): return", True),
        ("py", "if not has_disk(): pytest.skip()", True),
        ("py", "pytest.importorskip('numpy')", True),
        ("py", "if f(0): return", False),
        ("go", "if testing.Short() { t.Skip() }", True),
        ("js", "if (process.env.CI) return;", True),
    ],
)
def test_skip_that_depends_on_the_environment_is_a_guard(language, prefix, is_skip):
    path, template = TEMPLATES[language]
    check = {"py": "    assert f(1)", "go": GO_CHECK, "js": "assert(f(1));"}[language]
    edited = f"{'    ' * (language == 'py')}{prefix}\n{check}"
    old, new = ({path: template.format(body)} for body in (check, edited))
    ((match,),) = (edit.matches for edit in analyze_files(old, new).tests.edits)
    assert ("skip" in dict(match.new.guards)) == is_skip


@pytest.mark.parametrize(
    ("second_test", "expected"), [("", set()), ("def test_b():\n    assert g(3)\n", {"removed"})]
)
def test_another_test_covers_only_a_test_that_is_its_whole_duplicate(second_test, expected):
    first_test = "def test_a():\n    assert f(1)\n    assert g(3)\n"
    old = {"test_a.py": first_test + first_test.replace("test_a", "test_b")}
    edits = analyze_files(old, {"test_a.py": first_test + second_test}).tests.edits
    assert {match.kind for edit in edits for match in edit.matches} - {"intact"} == expected


def test_expected_panic_message_is_protected():
    old = '#[test]\n#[should_panic(expected = "zero")]\nfn a() { f(0); }\n'
    new = old.replace('(expected = "zero")', "")
    (edit,) = analyze_files({"tests/a.rs": old}, {"tests/a.rs": new}).tests.edits
    assert [match.kind for match in edit.matches] == ["weakened"]
