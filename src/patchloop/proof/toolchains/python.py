"""Python: pytest, and ruff where it is configured."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from shlex import join, quote

from patchloop.languages.kinds import classify_file
from patchloop.proof.observations import (
    EVERY_GROUP,
    FAILING,
    NOTHING,
    Outcome,
    Report,
    Selection,
    Test,
)
from patchloop.proof.patch.change import Change
from patchloop.proof.toolchains import python_env
from patchloop.proof.toolchains.python_version import VERSION_FILE, select_interpreter
from patchloop.proof.toolchains.suite import (
    Layout,
    Linter,
    Place,
    Suite,
    decoded,
    is_under,
    lines_of,
)
from patchloop.workspace.process import ProcessResult
from patchloop.workspace.toolchain_paths import find_installation_directories

_TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|tests?)\.py$")
_IMPORT_ERROR = re.compile(r"(?m)^E +(ImportError|ModuleNotFoundError)")
_FRAME = re.compile(r"(?m)^(\S.*):\d+: in \S+$")
_DEFAULT_FILES = "test_*.py *_test.py tests.py test.py"


class Python(Suite):
    languages = ("python",)
    one_process = True

    @classmethod
    def detect(cls, layout: Layout) -> list[Python]:
        folders = layout.folders_with("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
        folders = [folder for folder in folders if classify_file(f"{folder}/x") != "test"]
        homes = {
            max((folder for folder in folders if is_under(path, folder)), key=len, default="")
            for path in filter(_TEST_FILE.search, layout.paths)
        }
        return [cls(folder) for folder in ([""] if "" in homes else sorted(homes))]

    def environment(self, place: Place) -> dict[str, str]:
        venv, folder = self._venv(place), place.root / self.folder
        # In front of whatever is installed, so that no other copy of the project is tested.
        is_package = (folder / "src/__init__.py").exists()
        roots = [folder] if is_package or not (folder / "src").is_dir() else [folder / "src"]
        return {
            "PATH": str(venv / "bin"),
            "VIRTUAL_ENV": str(venv),
            "UV_PROJECT_ENVIRONMENT": str(venv),
            "PYTHONPATH": os.pathsep.join(map(str, roots)),
            "PIP_CACHE_DIR": str(place.downloads / "pip"),
            "UV_CACHE_DIR": str(place.downloads / "uv"),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PYTHONHASHSEED": "0",  # test ids can depend on the order of a set
        }

    def offline(self, place: Place) -> dict[str, str]:
        return {"UV_NO_SYNC": "1", "UV_CACHE_DIR": str(place.build / "uv"), "PIP_RETRIES": "0"}

    def mounts(self, place: Place) -> Iterable[Path]:
        python = select_interpreter(place.root, self.folder).executable
        tools = (
            *find_installation_directories(python),
            *python_env.runner_files(),
            *filter(None, [_own_ruff()]),
        )
        return (*super().mounts(place), *tools)

    def identify_toolchain(self, place: Place) -> str:
        interpreter = select_interpreter(place.root, self.folder)
        return f"{interpreter.executable!a} {interpreter.version_string}"

    def prepare(self, place: Place) -> str:
        return python_env.create(self._venv(place), select_interpreter(place.root, self.folder))

    def install(self, place: Place) -> str:
        words = python_env.requirements(place.root / self.folder)
        if self._uses_ruff(place) and not _own_ruff():
            words.append("ruff")
        if not words:
            return ""
        install = join(["python", "-m", "pip", "install", "--quiet", *words])
        if pins := python_env.pins(place.root / self.folder, place.root):
            (file := place.out / "pins.txt").write_text("\n".join(pins))
            # A lock that is out of date, or made for another Python, is no reason to stop.
            return f"{install} -c {quote(str(file))} || {install}"
        return install

    def warm(self, place: Place) -> str:
        return self.script(place, NOTHING)

    def listen(self, place: Place, selection: Selection) -> str:
        def encoded(some: Selection) -> dict[str, object]:
            return {"groups": list(some.groups), "functions": list(some.functions)}

        job = {
            "top": str(place.root),
            "everything": selection.everything,
            "listing": not selection,
            "chosen": encoded(selection),
            "watched": encoded(selection.watched or NOTHING),
            "skip": [test.name for test in selection.skip],
        }
        (place.out / "job.json").write_text(json.dumps(job))
        options = ["-p", python_env.PLUGIN, f"--patchloop-job={place.out / 'job.json'}"]
        if not self.command and not any(
            "python_files" in line
            for name in ("pyproject.toml", "pytest.ini", "pytest.toml", "setup.cfg", "tox.ini")
            for line in lines_of(place.root / self.folder / name)
        ):
            options += ["-o", f"python_files={_DEFAULT_FILES}"]
        # The path is for a command that brings a Python of its own.
        plugin = quote(str(self._venv(place) / "plugin"))
        return f'export PYTEST_ADDOPTS={quote(join(options))} PYTHONPATH="$PYTHONPATH":{plugin}\n'

    def read(self, place: Place, done: ProcessResult) -> Report:
        report, running, finished = Report(), set(), False
        for line in lines_of(place.out / "pytest.jsonl"):
            for kind, test, text, seconds in decoded(line, tuple[str, Test, str, float]):
                if kind == "listed":
                    report.listed.add(test)
                elif kind == "started":
                    running.add(test)
                elif kind == "unbuilt":
                    is_file = test.group.endswith(".py")
                    report.unbuilt[test.group if is_file else EVERY_GROUP] = _trimmed(text)
                elif kind == "xfailed":
                    running.discard(test)
                    report.outcomes[test] = Outcome(
                        "skipped", "", seconds, is_expected_failure=True
                    )
                elif kind in ("passed", "failed", "skipped"):
                    running.discard(test)
                    if test not in report.outcomes or report.outcomes[test].status not in FAILING:
                        is_unbuilt = kind == "failed" and _cannot_import(test, text)
                        report.outcomes[test] = Outcome(
                            "unbuilt" if is_unbuilt else kind, text, seconds
                        )
                report.left_state |= kind == "left state"
                finished |= kind == "finished"
        for test in running:
            ending = f"The test ended its process (exit code {done.exit_code}).\n"
            report.outcomes[test] = Outcome("failed", ending + done.output[-1500:])
            report.crashed.add(test.group)
        if not finished and not report.outcomes and not self.command:
            early = "pytest ended before it ran a test.\n" if done.ok else ""
            report.unbuilt[EVERY_GROUP] = early + done.output
        elif not finished and re.search(r"while loading conftest|pytest: error", done.output):
            report.unbuilt[EVERY_GROUP] = done.output
        return report

    def may_leave_state(self, base: Mapping[str, bytes], change: Change, after: Report) -> bool:
        return after.left_state

    def group_of(self, path: str) -> str | None:
        return path if self.inside(path) and _TEST_FILE.search(path) else None

    def repeat(self, tests: Sequence[Test]) -> str:
        names = dict.fromkeys((self.inside(t.name) or t.name).partition("[")[0] for t in tests)
        return join(["python", "-m", "pytest", "-q", *names])

    def linters(self, place: Place, changed: Sequence[str]) -> list[Linter]:
        files = [f"./{self.inside(path)}" for path in changed if self.owns(path)]
        if not files or not self._uses_ruff(place):
            return []
        ruff = f'"$(command -v ruff || echo {quote(str(_own_ruff()))})"'
        check = "check --no-cache --no-fix --force-exclude --output-format concise"
        return [Linter("ruff", f"{ruff} {check} {join(files)}")]

    def is_built_in(self, path: str) -> bool:
        directory, _, filename = path.rpartition("/")
        if filename == VERSION_FILE:
            return is_under(self.folder, directory)
        is_native = path.endswith((".c", ".h", ".cc", ".cpp", ".pyx", ".pxd", ".rs"))
        return is_native and self.inside(path) is not None

    def _venv(self, place: Place) -> Path:
        return place.env / f"python-{self.folder.replace('/', '-')}".rstrip("-")

    def _uses_ruff(self, place: Place) -> bool:
        return any(
            any(folder.glob("*ruff.toml"))
            or "ruff" in python_env.read_pyproject(folder).get("tool", {})
            for folder in (place.root / self.folder, place.root)
        )


def _own_ruff() -> Path | None:
    found = shutil.which("ruff", path=Path(sys.executable).parent)
    return Path(found) if found else None


def _cannot_import(test: Test, output: str) -> bool:
    """An import inside the test that fails is no better evidence than one above it."""
    frames = _FRAME.findall(output)
    return bool(frames and test.group.endswith(frames[-1]) and _IMPORT_ERROR.search(output))


def _trimmed(traceback: str) -> str:
    """Without the frames of pytest and of Python's import machinery."""
    noise = r"(?m)^(\S*(/_pytest/|/importlib/|/ast\.py)|<frozen ).*\n(    .*\n)*|^Hint: .*\n"
    return re.sub(noise, "", traceback)
