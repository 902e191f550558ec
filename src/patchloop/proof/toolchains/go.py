"""Go: `go test`, gofmt, vet, and golangci-lint where the repository uses it."""

import functools
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from shlex import join, quote

import msgspec

from patchloop.proof.observations import (
    EVERYTHING,
    NOTHING,
    Outcome,
    Report,
    Selection,
    Status,
    Test,
)
from patchloop.proof.patch.change import Change
from patchloop.proof.toolchains.go_imports import affected_packages
from patchloop.proof.toolchains.suite import (
    OUTPUT_PER_TEST,
    Layout,
    Linter,
    Place,
    Suite,
    is_under,
    lines_of,
    shim,
    text_of,
)
from patchloop.text import encode_text
from patchloop.workspace.process import BoundedOutput, ProcessResult

_ENDINGS: dict[str, Status] = {"pass": "passed", "fail": "failed", "skip": "skipped"}
_MAX_PATTERN = 100_000  # Linux takes 128 kB in one argument
# With this the compiler takes a third less time. The tests get the usual setting back.
_LAZY_COLLECTOR = '[ -n "$GOGC" ] || { export GOGC=400; lazy=("-exec=env -u GOGC"); }\n'
_NOISE = re.compile(r"=== (RUN|PAUSE|CONT|NAME)|\s*--- (PASS|FAIL|SKIP)")
# Turns the hunks of `gofmt -d` into findings.
_HUNKS = """awk '/^\\+\\+\\+ /{file=$2; next} /^--- /{next} /^@@/{line=substr($2,2)+0; open=0; next}
/^[-+]/{if(!open) print file ":" line ": not formatted as gofmt would"; open=1}
/^ /{open=0} /^[- ]/{line++}'"""


class _Event(msgspec.Struct, rename="pascal"):
    action: str = "output"
    package: str = ""
    test: str = ""
    output: str = ""
    elapsed: float = 0.0
    import_path: str = ""
    failed_build: str = ""


def _event(line: str) -> _Event:
    try:
        return msgspec.json.decode(line, type=_Event)
    except msgspec.DecodeError, RecursionError:  # the go command's own words
        return _Event(output=line)


class Go(Suite):
    tool = "go"
    languages = ("go",)
    spans_files = True
    state = r"(?m)^var\b|\b(os|flag|log|syscall|ioutil)\.[A-Z]|\.(Default|Local|Register|Set)"

    @classmethod
    def detect(cls, layout: Layout) -> list[Go]:
        modules = layout.folders_with("go.mod")
        homes = {
            max((module for module in modules if is_under(path, module)), key=len, default=None)
            for path in layout.paths
            if path.endswith("_test.go")
        }
        return [cls(module) for module in modules if module in homes]

    def environment(self, place: Place) -> dict[str, str]:
        return {
            "PATH": str(place.env / "go-bin"),
            "GOBIN": str(place.env / "go-bin"),
            "GOMODCACHE": str(place.downloads / "go"),
            "GOCACHE": str(place.build / "go"),
            "GOFLAGS": "-modcacherw -buildvcs=false",
        }

    def offline(self, place: Place) -> dict[str, str]:
        return {
            "GOPROXY": "off",
            "GOBIN": "",
            "GOENV": str(place.env / "go.env"),
            "GOLANGCI_LINT_CACHE": str(place.build / "golangci"),
        }

    def prepare(self, place: Place) -> str:
        # Tests have to choose the same toolchain as set-up, which has the user's settings.
        return f'echo "GOTOOLCHAIN=$(cd /; go env GOTOOLCHAIN)" >{quote(str(place.env / "go.env"))}'

    def install(self, place: Place) -> str:
        # Unlike `go mod download`, this fetches only what is imported. Bad code is no failure here.
        return (
            "[ -f go.mod ] || exit 0\n"
            "errors=$(go list -e -deps -test -f '{{with .Error}}{{.}}{{end}}' ./...)\n"
            '! grep -E \'Get "|reading [a-z]+://|verifying \' <<<"$errors"'
        )

    def warm(self, place: Place) -> str:
        # The first `go vet` analyses every imported package, so the saved cache should hold that.
        start = "go vet ./... >/dev/null 2>&1\nexport PATCHLOOP_GO='-run=^$ -exec=true'\n"
        return start + self.script(place, EVERYTHING)

    def narrowed(self, selection: Selection) -> Selection:
        if self.command and (not self.command.endswith(" ./...") or " -C" in self.command):
            selection = replace(EVERYTHING, skip=selection.skip)
        if len(_pattern(name for _, name in selection.functions)) > _MAX_PATTERN:
            selection = Selection(groups=frozenset(selection.all_groups), skip=selection.skip)
        if len(_pattern(test.function for test in selection.skip)) > _MAX_PATTERN:
            selection = replace(selection, skip=frozenset())
        return selection

    def listen(self, place: Place, selection: Selection) -> str:
        log = quote(str(place.out / "go.jsonl"))
        skip = ["-skip", _pattern(t.function for t in selection.skip)] if selection.skip else []
        vet, dropped = ("-vet=off", "failfast|vet=") if place.skips_linters else ("", "failfast")
        options = f'-json -count=1 {vet} {join(skip)} "${{lazy[@]}}" $only "${{args[@]}}"'
        test = f'"$real" test {options} >>{log} 2>&1'
        return shim(
            place,
            "go",
            '[ "$1" = test ] || exec "$real" "$@"\nshift; only=$PATCHLOOP_GO; unset PATCHLOOP_GO\n'
            '[ "$1" != -C ] || { cd "$2" || exit; shift 2; }\n'
            f'for a; do [[ $a =~ ^--?({dropped}) ]] || args+=("$a"); done\n{_LAZY_COLLECTOR}{test}',
        )

    def script(self, place: Place, selection: Selection) -> str:
        start = self.listen(place, selection)
        if selection.everything:
            return start + (self.command or "go test ./...")
        command = (self.command or "go test").removesuffix(" ./...")
        present = [g for g in selection.all_groups if self._has_package(place.root, g)]
        whole = [group for group in present if group in selection.groups]
        part = [group for group in present if group not in whole]
        # The run of whole packages is the one that vets them.
        only = quote(f"-vet=off -run={_pattern(name for _, name in selection.functions)}")
        for groups, variable in ((whole, ""), (part, f"export PATCHLOOP_GO={only}; ")):
            words = [self._package(group) for group in groups]
            if len(groups) == 1 and not self.command:  # a binary that is kept is not linked again
                words = ["-o", str(place.build / "last.test"), "-ldflags=-w", *words]
            start += f"({variable}{command} {join(words)}) || code=$?\n" if groups else ""
        return f"{start}exit $code"

    def read(self, place: Place, done: ProcessResult) -> Report:
        report, folders = Report(), self._modules(place.root)
        outputs: dict[object, BoundedOutput] = defaultdict(lambda: BoundedOutput(OUTPUT_PER_TEST))
        running: set[Test] = set()
        troubled: set[str] = set()  # groups in which a test failed

        @functools.cache
        def group_of(package: str) -> str:
            module = max((m for m in folders if is_under(package, m)), key=len, default="")
            return os.path.normpath(f"{folders.get(module, '.')}/{package[len(module) :]}")

        for line in lines_of(place.out / "go.jsonl"):
            event = _event(line)
            action, package, name = event.action, event.package, event.test
            group = group_of(package)
            test = Test(name if group == "." else f"{group}::{name}", group, name.split("/")[0])
            if text := event.output:
                if not _NOISE.match(text):
                    outputs[test if name else event.import_path or package].append_bytes(
                        encode_text(text)
                    )
                if failed := re.match(r"FAIL\t(\S+) \[\w+ failed\]", text):  # before Go 1.24
                    report.unbuilt[group_of(failed[1])] = outputs[""].get_text()
                if name and text.startswith(("panic:", "fatal error:")):
                    report.crashed.add(group)
            elif name and action == "run":
                running.add(test)
            elif name and action in _ENDINGS:
                running.discard(test)
                failure_output = (
                    outputs.pop(test).get_text() if test in outputs and action == "fail" else ""
                )
                outputs.pop(test, None)
                if report.get_outcome(test).status != "failed":  # -count may repeat it
                    report.outcomes[test] = Outcome(_ENDINGS[action], failure_output, event.elapsed)
                troubled |= {group} if action == "fail" else set()
            elif action == "fail" and (build := event.failed_build):
                # A package that build tags leave empty is one that `./...` passes over.
                if not re.search(r"(?m)^package \S+: build constraints", outputs[build].get_text()):
                    report.unbuilt[group] = outputs[build].get_text()
            elif action == "fail" and group not in troubled.union(t.group for t in running):
                report.unbuilt.setdefault(
                    group, outputs[package].get_text()
                )  # in `init` or `TestMain`
        for test in running:
            report.outcomes[test] = Outcome(
                "failed", f"It ended its process.\n{outputs[test].get_text()}"
            )
            report.crashed.add(test.group)
        if not done.ok and not report.outcomes and not report.unbuilt and "" in outputs:
            report.unbuilt["*"] = outputs[""].get_text()
        return report

    def affected(self, place: Place, change: Change) -> Selection:
        module = {folder: name for name, folder in self._modules(place.root).items()}
        can_choose = not self.narrowed(NOTHING).everything
        if not can_choose or len(module) != 1 or (self.folder or ".") not in module:
            return EVERYTHING
        groups = affected_packages(place.root, self.folder, module[self.folder or "."], change)
        return EVERYTHING if groups is None else Selection(groups=frozenset(groups))

    def group_of(self, path: str) -> str | None:
        is_test = path.endswith("_test.go") and not re.search(r"(^|/)(testdata/|[_.])", path)
        return str(PurePosixPath(path).parent) if is_test and self.inside(path) else None

    def repeat(self, tests: Sequence[Test]) -> str:
        packages = sorted({self._package(test.group) for test in tests}) or ["./..."]
        only = ["-run", _pattern(test.function for test in tests)] if tests else []
        command = (self.command or "go test").removesuffix(" ./...")
        is_plain = not self.command or command != self.command
        return f"{command} {join([*only, *packages])}" if is_plain else command

    def linters(self, place: Place, changed: Sequence[str]) -> list[Linter]:
        files = [
            p for p in changed if self.owns(p) and not re.search(r"(^|/)(testdata|vendor)/", p)
        ]
        if not files:
            return []
        packages = join(sorted({self._package(str(PurePosixPath(path).parent)) for path in files}))
        gofmt = f'"$(go env GOROOT)/bin/gofmt" -d {join(f"./{self.inside(p)}" for p in files)}'
        linters = [Linter("gofmt", f"{gofmt} | {_HUNKS}"), Linter("go vet", f"go vet {packages}")]
        configs = [*place.root.glob(".golangci.*"), *(place.root / self.folder).glob(".golangci.*")]
        if configs and shutil.which("golangci-lint"):
            every = "--max-same-issues 0 --max-issues-per-linter 0"
            linters.append(Linter("golangci-lint", f"golangci-lint run {every} {packages}"))
        return linters

    def _has_package(self, root: Path, group: str) -> bool:
        folders = map(str, (Path(group), *Path(group).parents))
        module = next((folder for folder in folders if (root / folder / "go.mod").exists()), ".")
        return module == (self.folder or ".") and any((root / group).glob("*.go"))

    def _package(self, group: str) -> str:
        return f"./{os.path.relpath(group, self.folder or '.')}".removesuffix("/.")

    def _modules(self, root: Path) -> dict[str, str]:
        """The folder of each module whose tests we may hear of."""
        files = root.glob("**/go.mod") if self.command else [root / self.folder / "go.mod"]
        return {
            name[1]: str(file.parent.relative_to(root))
            for file in sorted(files, key=lambda file: -len(file.parts))
            if (name := re.search(r'(?m)^module\s+"?([^\s"]+)', text_of(file)))
        }


def _pattern(names: Iterable[str]) -> str:
    return f"^({'|'.join(sorted({name for name in names if name.isidentifier()}))})$"
