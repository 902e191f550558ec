import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LIB = """#![deny(warnings)]
pub fn add(a: i32, b: i32) -> i32 { a - b }

/// ```
/// assert_eq!(calc::double(0), 0);
/// ```
pub fn double(a: i32) -> i32 { 2 * a }

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles() { assert_eq!(double(2), 4); }
}
"""
CRATE = {"Cargo.toml": '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n'}
FIXED = "\n" + LIB.replace("a - b", "a + b").replace(
    "    #[test]", "    #[test]\n    fn adds() { assert_eq!(add(1, 2), 3); }\n\n    #[test]"
)


REGRESSED = FIXED.replace("2 * a", "3 * a")


@pytest.fixture(scope="module")
def calc(create_warm_project):
    return create_warm_project({**CRATE, "src/lib.rs": LIB}, "cargo")


async def test_inline_test_proves_a_fix(calc):
    proof = await calc.prove_patch({"src/lib.rs": FIXED}, mutate=True)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("calc::tests::adds",))
    assert proof.tests_run == 3
    assert "left: -1" in proof.details
    # An emptied body has unused parameters, which `deny(warnings)` rejects.
    mutant_runs = [run for run in proof.commands if run.side.endswith("with a mutant")]
    assert mutant_runs
    assert all("1 failed" in run.output for run in mutant_runs)


async def test_denied_warning_breaks_the_patch(calc):
    proof = await calc.prove_patch({"src/lib.rs": FIXED + "fn unused() {}\n"})
    assert proof.verdict == "broken"
    assert "never used" in proof.details


async def test_regression(calc):
    proof = await calc.prove_patch({"src/lib.rs": REGRESSED})
    assert proof.pass_to_fail == ("calc::tests::doubles",)


async def test_weakened_assertion_beside_build_evidence(calc):
    weakened = REGRESSED.replace(
        "_eq!(double(2), 4); }", "!(double(2) > 3); }\n#[test] fn n() { new() }"
    )
    proof = await calc.prove_patch({"src/lib.rs": weakened + "pub fn new() {}\n"})
    assert (proof.verdict, proof.weakened) == ("tampered", ("calc::tests::doubles",))


async def test_compile_error_is_shown(calc):
    proof = await calc.prove_patch({"src/lib.rs": LIB.replace("2 * a", "missing")})
    assert proof.verdict == "broken"
    assert "cannot find value `missing`" in proof.details


async def test_exit_from_the_test_process_is_a_failure(calc):
    source = FIXED.replace("2 * a", "std::process::exit(0 * a)")
    assert (await calc.prove_patch({"src/lib.rs": source})).verdict == "broken"
