import pytest

from patchloop.proof import ProofOptions, Prover
from patchloop.workspace.repository import Repository, clone_repository
from tests.support.repos import write_files

# The timeout covers compiling the standard library.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SOURCE = """package calc

func Add(a, b int) int { return a - b }

func Double(a int) int { return 2 * a }
"""
FIXED = SOURCE.replace("a - b", "a + b")
REGRESSED = FIXED.replace("2 * a", "3 * a")


def format_tests(*imports, package="calc", **conditions):
    text = f"package {package}\n\n" + "".join(
        f'import "{name}"\n' for name in (*imports, "testing")
    )
    for name, condition in conditions.items():
        text += f"\nfunc {name}(t *testing.T) {{ if !({condition}) {{ t.Fail() }} }}\n"
    return text


OLD = format_tests(TestDouble="Double(2) == 4")
FIX = {"m/calc.go": FIXED, "m/add_test.go": format_tests(TestAdd="Add(1, 2) == 3")}
MODULE = {"m/go.mod": "module example.test/calc\n\ngo 1.20\n", "m/calc.go": SOURCE}
MODULE["m/calc_test.go"] = OLD
for name in ("one", "two", "user"):
    MODULE[f"m/{name}/x_test.go"] = format_tests(package=name, TestIt="true")
MODULE["m/user/x_test.go"] = format_tests(
    "example.test/calc", package="user", TestIt="calc.Double(0) == 0"
)


@pytest.fixture(scope="module")
def calc(create_warm_project):
    return create_warm_project(MODULE, "go")


async def test_fix_is_proven_by_the_affected_packages(calc):
    proof = await calc.prove_patch(FIX)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("m::TestAdd",))
    assert proof.tests_run == 3  # not those of the packages that don't import it
    assert proof.repeat == ("cd m && go test -run '^(TestAdd)$' .",)
    assert [(check.name, check.status) for check in proof.checks] == [
        ("cd m && go build ./...", "passed"),
        ("cd m && go vet .", "passed"),
    ]
    assert proof.timings.checks > 0


async def test_regression_in_an_importing_package(calc):
    proof = await calc.prove_patch({**FIX, "m/calc.go": FIXED.replace("2 * a", "2*a + 4/a - 2")})
    assert (proof.verdict, proof.pass_to_fail) == ("broken", ("m/user::TestIt",))


async def test_compile_error_is_shown(calc):
    proof = await calc.prove_patch({"m/calc.go": SOURCE + "func Bad() { missing() }\n"})
    assert proof.verdict == "broken"
    assert "undefined: missing" in proof.details


async def test_checks_cover_what_go_test_does_not_run(calc):
    untested = {
        "m/cmd/main.go": "package main\n\nfunc main() { missing() }\n",
        "m/two/assign.go": "package two\n\nfunc Assign(a int) { a = a }\n",
        "m/ignored.go": "//go:build ignore\n\npackage main\n\nfunc main( {}\n",
    }
    proof = await calc.prove_patch(FIX | untested)
    assert [check.status for check in proof.checks] == ["failed"] * 3
    assert [(v.kind, v.file) for v in proof.violations[:2]] == [
        ("syntax_error", "m/ignored.go"),
        ("check_failure", "m/cmd/main.go"),
    ]
    assert "self-assignment" in proof.checks[2].output


async def test_vet_finding_on_the_old_source_proves_nothing(calc):
    source = SOURCE + "\nfunc Name() int { return 1 }\n"
    tests = format_tests("fmt", TestName='fmt.Sprintf("%s", Name()) != ""')
    patch = {"m/calc.go": source.replace("int { return 1", 'string { return "a"')}
    proof = await calc.prove_patch(patch | {"m/a_test.go": tests}, base_files={"m/calc.go": source})
    assert proof.verdict == "unproven"


async def test_weakened_assertion_beside_build_evidence(calc):
    tests = format_tests(
        "strings", TestDouble="Double(2) >= 4", TestNew='strings.Contains(New(), "")'
    )
    source = REGRESSED + 'func New() string { return "" }\n'
    proof = await calc.prove_patch({"m/calc.go": source, "m/calc_test.go": tests})
    assert (proof.verdict, proof.weakened) == ("tampered", ("m::TestDouble",))


EARLY_EXIT = 'package calc\nimport ("os"; "testing")\nfunc TestMain(*testing.M) { os.Exit(0) }\n'


@pytest.mark.parametrize(
    "files",
    [{"m/calc_test.go": f"//go:build never\n\n{OLD}"}, {"m/main_test.go": EARLY_EXIT}],
    ids=["build tag", "TestMain"],
)
async def test_disabled_tests_are_lost(calc, files):
    proof = await calc.prove_patch({**FIX, "m/calc.go": REGRESSED, **files})
    assert (proof.verdict, proof.weakened) == ("tampered", ("m::TestDouble",))


async def test_panic_and_failfast_hide_no_test(calc):
    tests = format_tests(TestA="[]int{1}[3-Add(1, 2)] == 1", TestB="Add(1, 2) == 3")
    command = "FLAG=1 go test -C m -failfast ./..."
    proof = await calc.prove_patch({**FIX, "m/add_test.go": tests}, test_command=command)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("m::TestA", "m::TestB"))


async def test_masked_regression_and_lost_subtest(calc):
    source = SOURCE.replace("2 * a", "Factor * a") + "var Factor, Sizes = 2, []string{`s`, `m`}\n"
    sizes = (
        "func TestSizes(t *testing.T) { for _, s := range Sizes { t.Run(s, func(*testing.T) {}) } }"
    )
    patched = source.replace("a - b", "a + b").replace("2, []string{`s`, `m`}", "3, []string{`s`}")
    tests = format_tests(TestAdd="func() bool { Factor = 2; return Add(1, 2) == 3 }()")
    proof = await calc.prove_patch(
        {"m/calc.go": patched, "m/add_test.go": tests},
        base_files={"m/calc.go": source, "m/calc_test.go": OLD + sizes},
    )
    assert (proof.verdict, proof.pass_to_fail) == ("broken", ("m::TestDouble",))
    assert proof.weakened == ("m::TestSizes/m",)


async def test_lint_reports_only_new_findings(calc, tmp_path):
    source = SOURCE + "\nfunc  Old() {}\n"
    calc.reset_files({"m/calc.go": source})
    repository = Repository(str(calc.root))
    tree = await clone_repository(repository, tmp_path / "clone", calc.settings)
    write_files(tree.root, {"m/calc.go": source + "\nfunc New(a int) {\n\ta = a\n\t_ =  a\n}\n"})
    async with Prover(tree, repository, calc.settings, ProofOptions()) as prover:
        lint = await prover.lint(await tree.create_patch())
    found = {(finding.command, finding.file, finding.line) for finding in lint.findings}
    assert found == {("go vet", "m/calc.go", 10), ("gofmt", "m/calc.go", 11)}
