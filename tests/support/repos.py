"""Real git repositories for tests."""

import subprocess

CALC = {
    "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = ["."]\n',
    "calc.py": "def add(a, b):\n    return a - b\n\n\ndef double(a):\n    return 2 * a\n",
    "tests/test_calc.py": "from calc import double\n\n\ndef test_double():\n"
    "    assert double(2) == 4\n",
}
ADD_TEST = "from calc import add\n\n\ndef test_add():\n    assert add(1, 2) == 3\n"


def run_git(repo, *args, stdin=None):
    identity = ["-c", "user.name=Tess Ter", "-c", "user.email=tess@example.invalid"]
    process = subprocess.run(["git", *identity, *args], cwd=repo, input=stdin, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout.decode(errors="surrogateescape").strip()


def write_files(root, files):
    """`files` maps paths to text, to bytes, or to None for a deletion."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def commit_files(repo, files, message="Change"):
    write_files(repo, files)
    run_git(repo, "add", "--all")
    run_git(repo, "commit", "--quiet", "--allow-empty", "--message", message)
    return run_git(repo, "rev-parse", "HEAD")


def make_repo(root, files):
    root.mkdir(parents=True, exist_ok=True)
    run_git(root, "init", "--quiet", "--initial-branch=main")
    commit_files(root, files, "Start")
    return root
