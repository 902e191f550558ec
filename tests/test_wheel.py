"""The built wheel, installed outside the checkout on the newest supported Python."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.support.repos import run_git
from tests.support.server import run_server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
NEWEST_PYTHON = "python3.15"


def run_uv(*args):
    process = subprocess.run([sys.executable, "-m", "uv", *args], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.fixture
def wheel(tmp_path):
    run_uv("build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    return next(tmp_path.glob("*.whl"))


def test_wheel_contains_every_source_file(wheel):
    tracked = run_git(ROOT / "src", "ls-files").splitlines()
    assert set(ZipFile(wheel).namelist()) >= {n for n in tracked if (ROOT / "src" / n).exists()}


def test_wheel_runs_on_newest_python_with_only_its_own_dependencies(wheel, tmp_path):
    if not (python := shutil.which(NEWEST_PYTHON)):
        pytest.skip(f"{NEWEST_PYTHON} is not installed")
    bin_directory = tmp_path / "environment/bin"
    run_uv("venv", "--python", python, bin_directory.parent)
    pinned = ("--constraint", ROOT / "constraints.txt")
    run_uv("pip", "install", "--python", bin_directory / "python", *pinned, wheel)

    demo = subprocess.run([bin_directory / "patchloop", "demo", "--json"], capture_output=True)
    assert demo.returncode == 0, demo.stderr.decode()
    run = json.loads(demo.stdout)
    assert run["verdict"] == "proven"

    with run_server(program=[bin_directory / "patchloop"]) as server:
        server.create_annotation()
        assert "patchloop-toolbar" in server.http.get("/toolbar.js").text
        assert "Make it green" in server.http.get("/notes").text
        assert "median" in server.http.get(f"/runs/{run['run_id']}").text
