import pytest

from patchloop.proof.toolchains.python_env import pins

LOCKS = {
    "uv.lock": """package = [
  { name = "own", version = "0.1", source = { editable = "." } },
  { name = "six", version = "1.15.0", source = { registry = "r" } },
  { name = "np", version = "1", source = { registry = "r" }, resolution-markers = ["a"] },
  { name = "np", version = "2", source = { registry = "r" }, resolution-markers = ["b"] },
]""",
    "poetry.lock": """package = [
  { name = "own", version = "0.1", source = { type = "git", url = "u" } },
  { name = "six", version = "1.15.0" },
  { name = "np", version = "1", markers = "a" },
  { name = "np", version = "2", markers = "b", source = { type = "legacy", url = "u" } },
]""",
}


@pytest.mark.parametrize("name", LOCKS)
def test_a_lock_file_pins_what_comes_from_a_registry(tmp_path, name):
    (tmp_path / name).write_text(LOCKS[name])
    assert pins(tmp_path / "member", tmp_path) == ["six==1.15.0", "np==1; a", "np==2; b"]
