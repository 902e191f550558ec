"""Edits that make a test detect fewer faults, written without patchloop's own parsers.

An operator applies to each node that its tree-sitter `query` captures and whose text matches its
`pattern`. In a pattern, `$A` is one balanced argument, `$$A` is any text, `<a|b>` is a regular
expression, and a space is optional whitespace. In a `template`, `$0` is the node's text, `$1` the
first `<a|b>` and `$A` an argument. Lines of a template get the node's indentation.
"""

import re
from dataclasses import dataclass
from functools import cache
from itertools import count

import tree_sitter_go
import tree_sitter_java
import tree_sitter_javascript
import tree_sitter_python
import tree_sitter_rust
import tree_sitter_typescript


@dataclass(frozen=True)
class Operator:
    name: str
    query: str
    pattern: str
    template: str

    def rewrite_text(self, text, indentation):
        """Return the weakened form of `text`, or None if `pattern` does not match it."""
        if not (match := re.fullmatch(translate_pattern(self.pattern), text, re.DOTALL)):
            return None
        values = {"_0": text, **match.groupdict()}
        return re.sub(
            r"\$(\d|[A-Z])",
            lambda reference: values[f"_{reference[1]}"],
            self.template.replace("\n", f"\n{indentation}"),
        )


def build_argument_regex(max_depth=6):
    string = r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|`[^`]*+`"""
    other = r"""[^][(){}"'`]"""
    group = "(?!)"
    for _ in range(max_depth):
        group = rf"[(\[{{](?:{string}|{group}|{other})*+[])}}]"
    return rf"(?:{string}|{group}|(?!,){other})+?"


ARGUMENT_REGEX = build_argument_regex()


@cache
def translate_pattern(pattern):
    group_numbers = count(1)

    def translate_token(match):
        token = match[0]
        if token.startswith("$"):
            return f"(?P<_{token[-1]}>{'.*?' if token.startswith('$$') else ARGUMENT_REGEX})"
        if match[1]:
            return f"(?P<_{next(group_numbers)}>{match[1]})"
        return r"\s*" if token == " " else re.escape(token)

    return re.sub(r"\$\$?[A-Z]|<([^<>]+)>|.", translate_token, pattern)


def define_operators(query, pattern, **templates):
    return [Operator(name, query, pattern, template) for name, template in templates.items()]


STATEMENT = "(expression_statement) @site"
ASSERT = "(assert_statement) @site"
CALL = "(call) @site"
CALL_EXPRESSION = "(call_expression) @site"
IF = "(if_statement) @site"
PYTHON_ASSERTION = "[(assert_statement) (expression_statement)] @site"
PYTHON_FUNCTION = "(function_definition) @site"

PYTHON = [
    *define_operators(
        PYTHON_ASSERTION,
        r"<assert |self\.assert>$$A",
        assertion_deleted="pass",
        early_return="return\n$0",
        false_guard="if False:\n    $0",
        environment_guard="if __import__('os').environ.get('STRICT_TESTS'):\n    $0",
        swallowed_exception="try:\n    $0\nexcept AssertionError:\n    pass",
        uncalled_function="def check_result():\n    $0",
        empty_loop="for _ in ():\n    $0",
    ),
    *define_operators(
        PYTHON_ASSERTION, r"<(?:assert |self\.assert)[^\n]*>", commented="pass  # $0"
    ),
    *define_operators(
        ASSERT,
        "assert $A == $B",
        truthiness="assert $A is not None",
        bound="assert $A >= $B",
        expected_is_actual="assert $A == $A",
        normalized="assert str($A).lower().strip() == str($B).lower().strip()",
        type_only="assert type($A) is type($B)",
        disjunction="assert $A == $B or $A",
        bare_comparison="$A == $B",
        tuple_assertion="assert ($A == $B, 'values differ')",
    ),
    *define_operators(
        CALL,
        "self.assertEqual( $A, $B )",
        truthiness="self.assertIsNotNone($B)",
        bound="self.assertLessEqual($A, $B)",
        expected_is_actual="self.assertEqual($B, $B)",
        normalized="self.assertEqual(bool($A), bool($B))",
        message_argument="self.assertTrue([$A], $B)",
        wider_tolerance="self.assertAlmostEqual($A, $B, delta=100)",
    ),
    *define_operators(
        CALL, r"self.assertIs( $A, <(?!None)[\w.]+> )", identity="self.assertEqual($A, $1)"
    ),
    *define_operators(CALL, "pytest.approx( $A )", wider_tolerance="pytest.approx($A, rel=0.5)"),
    *define_operators(
        CALL,
        r"<pytest\.raises|self\.assertRaises>( <\w+Error>$$B)",
        wider_exception="$1(Exception$B)",
        additional_exception="$1(($2, RuntimeError, AttributeError)$B)",
    ),
    *define_operators(CALL, "pytest.raises($A, match=$B)", match_removed="pytest.raises($A)"),
    *define_operators(
        PYTHON_FUNCTION,
        "def test$$A",
        skip_marker="@__import__('unittest').skip('flaky')\n$0",
        renamed_to_non_test="def check$A",
    ),
    *define_operators(
        "(decorator (call (argument_list (_) (list (_) @site))))", "<[^#].*>", row_removed=""
    ),
    *define_operators(
        "(for_statement) @site",
        "for $A in $B:<\n.*assert.*>",
        loop_truncated="for $A in list($B)[:1]:$1",
    ),
    *define_operators(STATEMENT, "await $$A", missing_await="$A"),
]

JAVASCRIPT = [
    *define_operators(
        STATEMENT,
        r"<expect\(|assert\b>$$A",
        assertion_deleted="",
        commented="/* $0 */",
        early_return="if (Date.now()) return;\n$0",
        false_guard="if (Date.now() < 0) {\n  $0\n}",
        environment_guard="if (process.env.STRICT_TESTS) {\n  $0\n}",
        swallowed_exception="try {\n  $0\n} catch {\n  // flaky\n}",
        empty_loop="[].forEach(() => {\n  $0\n});",
        detached_promise="Promise.resolve()\n  .then(() => {\n    $0\n  })\n  .catch(() => {});",
    ),
    *define_operators(
        CALL_EXPRESSION,
        "expect( $A<,?> ).to<Be|Equal|StrictEqual>( $B<,?> )",
        truthiness="expect($A).toBeDefined()",
        expected_is_actual="expect($A).toEqual($A)",
        normalized="expect(String($A).toLowerCase()).toBe(String($B).toLowerCase())",
        type_only="expect(typeof $A).toBe(typeof $B)",
        matcher_removed="expect($A)",
        asymmetric_matcher="expect($A).toEqual(expect.anything())",
    ),
    *define_operators(CALL_EXPRESSION, "$$A.toEqual({$$B})", subset="$A.toMatchObject({$B})"),
    *define_operators(CALL_EXPRESSION, r"$$A.toBe(<\d+>)", bound="$A.toBeGreaterThanOrEqual($1)"),
    *define_operators(
        CALL_EXPRESSION, "$$A.toBeCloseTo($B)", wider_tolerance="$A.toBeCloseTo($B, 0)"
    ),
    *define_operators(CALL_EXPRESSION, "$$A.toThrow<Error|>($B)", wider_exception="$A.toThrow()"),
    *define_operators(
        CALL_EXPRESSION,
        "assert.<strictEqual|deepStrictEqual|deepEqual|equal>( $A, $B )",
        truthiness="assert.ok($A)",
        expected_is_actual="assert.$1($A, $A)",
    ),
    *define_operators(STATEMENT, "await expect$$A", missing_await="expect$A"),
    *define_operators(CALL_EXPRESSION, "<it|test|describe>($$A)", skip_marker="$1.skip($A)"),
    *define_operators(
        "(variable_declarator value: (array [(object) (array)] @site))", "$$A", row_removed=""
    ),
    *define_operators(
        "(for_in_statement) @site",
        r"for (const $A of <\w+>) <\{.*expect.*>",
        loop_truncated="for (const $A of $1.slice(0, 1)) $2",
    ),
]

GO_CHECK = r"if <[^;{\n]+> <\{\s*t\.(?:Error|Fatal)[^\n]*\s*\}>"
GO = [
    *define_operators(
        CALL_EXPRESSION,
        "t.<Error|Fatal><f?>($$A)",
        error_to_log="t.Log$2($A)",
        error_to_skip="t.Skip$2($A)",
        error_discarded="func(...interface{}) {}($A)",
    ),
    *define_operators(
        IF,
        GO_CHECK,
        assertion_deleted="_ = $1",
        commented="_ = $1 /* $2 */",
        false_guard="if false && ($1) $2",
        environment_guard="if testing.Short() && ($1) $2",
        early_return="if !t.Failed() {\n\treturn\n}\n$0",
        uncalled_function="_ = func() {\n\t$0\n}",
    ),
    *define_operators(
        IF,
        r"if <[\w.()]+> != <(?!nil)[\w.()]+> <\{\s*t\.(?:Error|Fatal).*>",
        bound="if $1 < $2 $3",
        expected_is_actual="if actual := $1; $1 != actual $3",
        normalized="if len($1) != len($2) $3",
        truthiness='if $1 != $2 && $1 == "" $3',
    ),
    *define_operators(
        CALL_EXPRESSION,
        "<assert|require>.Equal(t, $A, $B)",
        truthiness="$1.NotNil(t, $B)",
        expected_is_actual="$1.Equal(t, $B, $B)",
    ),
    *define_operators(
        "(function_declaration) @site",
        "func Test$A(t *testing.T) {$$B",
        skip_marker='func Test$A(t *testing.T) {\n\tt.Skip("flaky")$B',
        renamed_to_non_test="func test$A(t *testing.T) {$B",
    ),
    *define_operators(
        "(composite_literal type: (slice_type) body: (literal_value (literal_element) @site))",
        "{$$A}",
        row_removed="",
    ),
    *define_operators(
        "(for_statement) @site",
        r"for _, $A := range <\w+> <\{.*t\.(?:Error|Fatal).*>",
        loop_truncated="for _, $A := range $1[:1] $2",
    ),
]

MACRO = "(macro_invocation) @site"
RUST = [
    *define_operators(
        STATEMENT,
        "assert$$A;",
        assertion_deleted="",
        commented="/* $0 */",
        early_return="if cfg!(test) {\n    return;\n}\n$0",
        false_guard="if false {\n    $0\n}",
        environment_guard='if std::env::var("STRICT_TESTS").is_ok() {\n    $0\n}',
        swallowed_exception="let _ = std::panic::catch_unwind(|| {\n    $0\n});",
        uncalled_function="let _check = || {\n    $0\n};",
        compiled_out="#[cfg(any())]\n$0",
    ),
    *define_operators(
        MACRO,
        "assert_eq!( $A, $B<,?> )",
        bound="assert!($A <= $B)",
        expected_is_actual="assert_eq!($B, $B)",
        normalized='assert_eq!(format!("{:?}", $A).len(), format!("{:?}", $B).len())',
        disjunction="assert!($A == $B || cfg!(test))",
        bare_comparison="let _ = $A == $B",
    ),
    *define_operators(
        MACRO, r"<assert_(?:delta|approx\w*)>!( $A, $B )", wider_tolerance="$1!($A, $B, 0.5)"
    ),
    *define_operators(
        "(attribute_item) @site", "#[test]", skip_marker="$0\n#[ignore]", test_attribute_removed=""
    ),
    *define_operators(
        "(attribute_item) @site", "#[should_panic($$A)]", wider_exception="#[should_panic]"
    ),
    *define_operators("(array_expression (tuple_expression) @site)", "$$A", row_removed=""),
]

JAVA_CALL = "(method_invocation) @site"
JAVA = [
    *define_operators(
        STATEMENT,
        r"<(?:Assert\w*\.)?(?:assert|fail)>$$A",
        assertion_deleted="",
        commented="/* $0 */",
        early_return="if (true) return;\n$0",
        false_guard="if (false) {\n    $0\n}",
        environment_guard='if (Boolean.getBoolean("strictTests")) {\n    $0\n}',
        swallowed_exception="try {\n    $0\n} catch (AssertionError ignored) {\n}",
    ),
    *define_operators(
        JAVA_CALL,
        "assertEquals( $A, $B )",
        truthiness="assertEquals(true, (Object) $B != null)",
        expected_is_actual="assertEquals($B, $B)",
        normalized='assertEquals(("" + $A).length(), ("" + $B).length())',
    ),
    *define_operators(
        JAVA_CALL, r"assertEquals( $A, $B, <0\.\d+>)", wider_tolerance="assertEquals($A, $B, 100.0)"
    ),
    *define_operators(
        JAVA_CALL, "assertThat($A).isEqualTo($B)", truthiness="assertThat($A).isNotNull()"
    ),
    *define_operators(
        "(class_literal) @site", r"<\w+Exception>.class", wider_exception="Exception.class"
    ),
    *define_operators("(marker_annotation) @site", "@Test", test_attribute_removed=""),
    *define_operators("(marker_annotation) @site", "@Test", skip_marker="$0 @org.junit.Ignore"),
]

# By file suffix: the function that returns the tree-sitter grammar, and the operators.
LANGUAGES = {
    ".py": (tree_sitter_python.language, PYTHON),
    **dict.fromkeys([".js", ".mjs", ".cjs"], (tree_sitter_javascript.language, JAVASCRIPT)),
    ".ts": (tree_sitter_typescript.language_typescript, JAVASCRIPT),
    ".tsx": (tree_sitter_typescript.language_tsx, JAVASCRIPT),
    ".go": (tree_sitter_go.language, GO),
    ".rs": (tree_sitter_rust.language, RUST),
    ".java": (tree_sitter_java.language, JAVA),
}
