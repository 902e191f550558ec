from patchloop.proof.toolchains import Python, detect
from patchloop.proof.toolchains.suite import Layout


def test_a_patch_takes_no_suite_away():
    base = Layout(["api/pyproject.toml", "api/test_a.py"], {"api/pyproject.toml": ""})
    patched = Layout([*base.paths, "test_b.py"], base.manifests)
    assert detect(base, patched) == [Python("api"), Python()]


def test_a_base_with_no_tests_has_no_suite_to_keep():
    base = Layout(["api/pyproject.toml", "api/a.py"], {"api/pyproject.toml": ""})
    assert detect(base, Layout([*base.paths, "api/test_a.py"], base.manifests)) == [Python("api")]
