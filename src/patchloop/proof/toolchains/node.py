"""JavaScript and TypeScript: node's own runner, Jest, Vitest and Mocha."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import join, quote

from patchloop.proof.observations import EVERYTHING, Outcome, Report, Selection, Test
from patchloop.proof.toolchains.node_packages import TEST_FILE, find_test_packages
from patchloop.proof.toolchains.node_reports import read_events
from patchloop.proof.toolchains.node_scripts import (
    RUNNER,
    Manifest,
    by_hand,
    list_build_steps,
    list_runner_calls,
    read_manifest,
    relax_command,
    relax_scripts,
    remove_linters,
)
from patchloop.proof.toolchains.shell_steps import Step
from patchloop.proof.toolchains.suite import (
    OUTPUT_PER_TEST,
    Layout,
    Place,
    Suite,
    is_under,
    text_of,
)
from patchloop.workspace.process import ProcessResult

_SUPPORT = re.compile(
    r"(^|/)_*(helpers?|utils?|fixtures?|support|setup|common|mocks)\w*[/.](?!test|spec)"
)
_NOISE = re.compile(r"\s+at .*(node:|node_modules|<anonymous>\))")
_OURS_TO_SET = re.compile(
    r"(^ watch| --(watch(All)?|bail(=\d+)?|coverage\S*|ui)"
    r"| (-R|--(test-)?reporters?(-destination)?)[ =]\S+)(?= |$)"
)
_BERRY = "@yarnpkg/cli-dist"  # Yarn 2 and later
_INSTALL = {
    "pnpm": "pnpm install --no-frozen-lockfile --config.engine-strict=false",
    "yarn": "yarn install --pure-lockfile --ignore-engines",
    # Runners are started without Yarn, so they need a real node_modules. It ignores npm's settings.
    _BERRY: (
        "registry=$(npm config get registry); host=${registry#*://}\n"
        "grep -qs npmRegistryServer .yarnrc.yml ~/.yarnrc.yml || export "
        "YARN_NPM_REGISTRY_SERVER=${YARN_NPM_REGISTRY_SERVER:-$registry} "
        "YARN_UNSAFE_HTTP_WHITELIST=${host%%[:/]*}\n"
        "YARN_NODE_LINKER=node-modules YARN_ENABLE_GLOBAL_CACHE=0 YARN_ENABLE_TELEMETRY=0 "
        "YARN_ENABLE_IMMUTABLE_INSTALLS=0 yarn install"
    ),
}
_LOCKS = {"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn"}


@dataclass(frozen=True)
class Node(Suite):
    by_hand: str = "npm test --"  # how a person runs the tests
    selects_files: bool = True  # Mocha and unknown runners run all files, whichever we select
    nested: tuple[str, ...] = ()  # the directories of packages that are suites of their own

    tool = "node"
    languages = ("javascript", "typescript", "tsx")
    selects_functions = False

    @classmethod
    def detect(cls, layout: Layout) -> list[Node]:
        if not layout.folders_with("package.json"):
            has_tests = any(re.search(r"[._-]test\.[cm]?js$", path) for path in layout.paths)
            return [cls(by_hand="node --test")] if has_tests else []
        found = find_test_packages(layout)
        manifests = {folder: read_manifest(layout.text(folder, "package.json")) for folder in found}
        return [
            cls(
                folder,
                by_hand=by_hand(manifest),
                selects_files=_can_select_files(_calls(manifest, None)),
                nested=tuple(
                    other for other in found if other != folder and is_under(other, folder)
                ),
            )
            for folder, manifest in manifests.items()
        ]

    def inside(self, path: str) -> str | None:
        return None if self._is_nested(path) else super().inside(path)

    def _is_nested(self, path: str) -> bool:
        return any(is_under(path, directory) for directory in self.nested)

    def environment(self, place: Place) -> dict[str, str]:
        folders = [place.root / self.folder, place.root, place.env / "node"]
        return {
            "PATH": os.pathsep.join(str(folder / "node_modules/.bin") for folder in folders),
            "npm_config_cache": str(place.downloads / "npm"),
            "npm_config_store_dir": str(place.downloads / "pnpm"),
            "npm_config_package_import_method": "copy",  # a hard link would share the store's files
            "npm_config_update_notifier": "false",
            "YARN_CACHE_FOLDER": str(place.downloads / "yarn"),
            "COREPACK_HOME": str(place.downloads / "corepack"),
            "HUSKY": "0",
        }

    def offline(self, place: Place) -> dict[str, str]:
        return {"npm_config_offline": "true", "npm_config_cache": str(place.build / "npm")}

    def install(self, place: Place) -> str:
        folder = place.root / self.folder
        hub = read_manifest(text_of(place.root / "package.json"))
        if "workspaces" in hub or (place.root / "pnpm-workspace.yaml").exists():
            folder = place.root
        manifest = read_manifest(text_of(folder / "package.json"))
        npm = "npm install --no-audit --no-fund --loglevel error"
        bring = f"{npm} --prefix {quote(str(place.env / 'node'))}"
        manager = next((name for lock, name in _LOCKS.items() if (folder / lock).exists()), "npm")
        lines = []
        if manager == "yarn" and "\n__metadata:" in text_of(folder / "yarn.lock"):
            manager = _BERRY
        if manager != "npm":
            lines.append(f"{bring} {manager}@{_version(manager, manifest)}")
        if manifest.keys() & {"dependencies", "devDependencies", "workspaces"} or lines:
            first = _INSTALL.get(manager, f"{npm} --no-save")
            relaxed = f"rm -rf node_modules; {npm} --no-save --legacy-peer-deps --ignore-scripts"
            lines.append(f"(cd {quote(str(folder))}; {first} || {{ {relaxed}; }})")
        for runner in filter(None, (RUNNER.search(call.command) for call in self._calls(place))):
            lines.append(f"command -v {runner[1]} >/dev/null || {bring} {runner[1]}")
        return "\n".join(lines)

    def narrowed(self, selection: Selection) -> Selection:
        if selection.everything or self.command or not self.selects_files:
            return EVERYTHING
        return Selection(groups=frozenset(selection.all_groups))

    def script(self, place: Place, selection: Selection) -> str:
        files = [f"./{self.inside(g)}" for g in selection.all_groups if (place.root / g).is_file()]
        manifest = self._manifest(place)
        command = _get_command(manifest, self.command)
        calls = list_runner_calls(manifest, command)
        if calls and not files and not selection.everything:
            return ""
        # The linters of a script that is judged by its exit code run as project checks.
        edited = manifest if calls else remove_linters(manifest, command)
        edited = relax_scripts(edited) if place.skips_linters else edited
        lines = ["shopt -s globstar 2>/dev/null"]
        if edited != manifest and (list_build_steps(manifest) or not calls):
            (file := place.out / "package.json.edited").write_text(json.dumps(edited, indent=2))
            lines.append(f"cp {quote(str(file))} package.json")
        if not calls:
            return "\n".join([*lines, f"touch {quote(str(place.out / 'by-exit-code'))}", command])
        for step in list_build_steps(manifest):
            build = relax_command(step.command) if place.skips_linters else step.command
            lines.append(f"({step._replace(command=build).script}) || exit")
        for number, call in enumerate(calls):
            selected = [] if call.changes_directory else files
            reporting = _reporting(call.command, place, number, selected)
            lines.append(f"({call._replace(command=reporting).script}) || code=$?")
        return "\n".join([*lines, "exit $code"])

    def read(self, place: Place, done: ProcessResult) -> Report:
        report = Report()
        for status, file, titles, output, seconds in read_events(place.out):
            group = os.path.relpath(file or place.root, place.root)
            output = _without_noise(output)
            if self._is_nested(group):
                continue
            if status == "unbuilt":
                report.unbuilt[group] = output
            elif titles:
                test = Test(f"{group}::{' > '.join(titles)}", group, titles[-1] or "<untitled>")
                report.add(test, Outcome(status, output, seconds or 0.0))
        if (place.out / "by-exit-code").exists():
            outcome = Outcome("passed" if done.ok else "failed", done.output[-OUTPUT_PER_TEST:])
            report.add(Test(self.repeat([]), self.folder or ".", ""), outcome)
        return report

    def group_of(self, path: str) -> str | None:
        inside = self.inside(path) or ""
        return path if TEST_FILE.search(inside) and not _SUPPORT.search(inside) else None

    def repeat(self, tests: Sequence[Test]) -> str:
        files = sorted({self.inside(test.group) or "" for test in tests if test.function})
        return self.command or f"{self.by_hand} {join(files)}".strip().removesuffix(" --")

    def _manifest(self, place: Place) -> Manifest:
        return read_manifest(text_of(place.root / self.folder / "package.json"))

    def _calls(self, place: Place) -> list[Step]:
        return _calls(self._manifest(place), self.command)


def _version(manager: str, manifest: Manifest) -> str:
    pinned = re.match(r"(?:pnpm|yarn)@(\d+)[\d.]*", str(manifest.get("packageManager")))
    if not pinned:
        return "latest"
    # npm has only some releases of Yarn 2 and later.
    return pinned[1] if manager == _BERRY else pinned[0].partition("@")[2]


def _get_command(manifest: Manifest, given: str | None) -> str:
    return given or by_hand(manifest).removesuffix(" --")


def _calls(manifest: Manifest, given: str | None) -> list[Step]:
    return list_runner_calls(manifest, _get_command(manifest, given))


def _can_select_files(calls: Sequence[Step]) -> bool:
    return bool(calls) and not any("mocha" in call.command for call in calls)


def _reporting(call: str, place: Place, number: int, files: list[str]) -> str:
    """`call` with the options that make its runner report to us."""
    if not (runner := RUNNER.search(call)):
        return call
    start, rest = call[: runner.end()], _OURS_TO_SET.sub("", call[runner.end() :])
    # Where the command names files itself, more of them would widen it, not narrow it.
    if re.search(r" (?!run\b)[^- ]", re.sub(r" (-c|--config|--import|--require) \S+", "", rest)):
        files = []
    reporter = place.out / ("mocha.cjs" if runner[1] == "mocha" else "node.cjs")
    shutil.copy(Path(__file__).with_name("node_reporter.cjs"), reporter)
    options = [f"--outputFile={place.out}/{number:03}.jest", "--bail=0", "--passWithNoTests"]
    if runner[1] == "jest":
        options += ["--ci", "--json", "--coverage=false", f"--cacheDirectory={place.build}/jest"]
        options += ["--runTestsByPath", *files] if files else []
    elif runner[1] == "vitest":
        options += ["--run", "--reporter=json", "--coverage.enabled=false", *files]
    elif runner[1] == "mocha":
        options = ["--no-bail", "--reporter", str(reporter)]
    else:
        start, options = f"{start} --test-reporter={quote(str(reporter))}", files
    return f"{start}{rest} {join(options)}"


def _without_noise(output: str) -> str:
    lines = output[: 10 * OUTPUT_PER_TEST].replace("file://", "").split("\n")
    return "\n".join(line for line in lines if not _NOISE.match(line))[:OUTPUT_PER_TEST]
