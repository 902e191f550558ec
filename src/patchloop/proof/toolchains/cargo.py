"""Rust: `cargo test`, whose tests may sit inside source files, and rustfmt."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from shlex import join, quote

from patchloop.proof.observations import (
    EVERY_GROUP,
    EVERYTHING,
    Outcome,
    Report,
    Selection,
    Status,
    Test,
)
from patchloop.proof.toolchains.suite import (
    OUTPUT_PER_TEST,
    Layout,
    Linter,
    Place,
    Suite,
    is_under,
    shim,
    text_of,
)
from patchloop.workspace.process import ProcessResult

_TARGET = re.compile(
    r"(?m)^ +(?:Running (?:unittests )?(\S+) \((?:.*/)?([\w-]+?)(?:-[0-9a-f]{16})?\)"
    r"|Doc-tests (\S+))$"
)
_RESULT = re.compile(r"(?m)^test (.+?)(?: - (?:should panic|compile(?: fail)?))? \.\.\. (.*)$")
_MAX_FILTERS = 100_000  # bytes, which go on a command line
_STATUSES: dict[str, Status] = {"ok": "passed", "FAILED": "failed", "ignored": "skipped"}


class Cargo(Suite):
    """One broken target stops all the others, so the whole workspace is one group."""

    tool = "cargo"
    languages = ("rust",)
    spans_files = True
    state = r"(?<!')\bstatic |\b(env|fs)::"

    @classmethod
    def detect(cls, layout: Layout) -> list[Cargo]:
        found: list[str] = []
        for folder in layout.folders_with("Cargo.toml"):
            outer = [other for other in found if is_under(folder, other)]
            if not any("[workspace" in layout.text(other, "Cargo.toml") for other in outer):
                found.append(folder)
        return [cls(folder) for folder in found]

    def environment(self, place: Place) -> dict[str, str]:
        return {
            "CARGO_HOME": str(place.downloads / "cargo"),
            "CARGO_TARGET_DIR": str(place.build / "cargo"),
            # Debug information and incremental state make up most of a target folder.
            "CARGO_PROFILE_DEV_DEBUG": "0",
            "CARGO_PROFILE_TEST_DEBUG": "0",
            "CARGO_RESOLVER_INCOMPATIBLE_RUST_VERSIONS": "fallback",
            "RUSTUP_AUTO_INSTALL": "0",
        }

    def offline(self, place: Place) -> dict[str, str]:
        return {"CARGO_NET_OFFLINE": "true"}

    def prepare(self, place: Place) -> str:
        # A mirror that is set there names the folders of its downloads, so later runs need it too.
        config = "sed '/^ *token *=/d' ~/.cargo/config.toml >\"$CARGO_HOME/config.toml\""
        return f'mkdir -p "$CARGO_HOME"; [ ! -f ~/.cargo/config.toml ] || {config}'

    def install(self, place: Place) -> str:
        host = "\"$(rustc -vV | sed -n 's/^host: //p')\""
        return f"[ ! -f Cargo.toml ] || cargo fetch --quiet --target {host}"

    def warm(self, place: Place) -> str:
        return self._shim(place, ["--list"]) + (self.command or self.repeat([]))

    def narrowed(self, selection: Selection) -> Selection:
        has_filter = re.search(r" -- |cargo test +[^- ]", self.command or "")
        if selection.groups or (selection and has_filter):
            return replace(EVERYTHING, skip=selection.skip)
        names = [*(name for _, name in selection.functions), *(t.name for t in selection.skip)]
        return EVERYTHING if sum(map(len, names)) > _MAX_FILTERS else selection

    def listen(self, place: Place, selection: Selection) -> str:
        if selection.skip:
            paths = {test.name.partition("::")[2] for test in selection.skip if "::" in test.name}
            return self._shim(place, ["--exact", *(f"--skip={path}" for path in sorted(paths))])
        words = {function.rpartition(" ")[2] for _, function in selection.functions}
        return self._shim(place, sorted(filter(None, words)))

    def _shim(self, place: Place, options: list[str]) -> str:
        log = quote(str(place.out / "cargo.jsonl"))
        config = _cap_lints(place) if place.skips_linters else ""
        return shim(
            place,
            "cargo",
            '[[ $1 = +* ]] && { first=$1; shift; }\n[ "$1" = test ] || exec "$real" $first "$@"\n'
            'shift; dashes=--; for a; do [ "$a" != -- ] || dashes=\n'
            '[[ $a =~ ^(-q|--quiet|--no-fail-fast|--no-?capture)$ ]] || args+=("$a"); done\n'
            f'"$real" $first test {config} --no-fail-fast "${{args[@]}}" '
            f"$dashes {join(options)} >>{log} 2>&1",
        )

    def read(self, place: Place, done: ProcessResult) -> Report:
        report, group = Report(), self.folder or "."
        build, *rest = _TARGET.split(text_of(place.out / "cargo.jsonl"))
        for path, binary, crate, text in zip(*[iter(rest)] * 4, strict=True):
            target = f"{crate} doc" if crate else binary
            target += " bin" if path and re.search(r"main\.rs$|/bin/", path) else ""

            def identify(name: str, target: str = target) -> Test:
                name = re.sub(r" ?\(line \d+\)", "", name).removesuffix(" -")  # lines move
                return Test(self.from_top(f"{target}::{name}"), group, name.rpartition("::")[2])

            report.listed |= set(map(identify, re.findall(r"(?m)^(.+): test$", text)))
            test_outputs = _outputs(text)
            failures = set(re.findall(r"(?m)^    (.+)$", text.rpartition("\nfailures:\n")[2]))
            results = _RESULT.findall(text)
            total = re.search(r"(?m)^test result: .* finished in (\d+(?:\.\d+)?)s", text)
            seconds = float(total[1]) / max(len(results), 1) if total else 0.0
            for name, ending in sorted(results, key=lambda result: _in_line_order(result[0])):
                status = _STATUSES.get(re.split(r"\W", ending)[0], "passed" if total else "failed")
                status = "failed" if name in test_outputs or name in failures else status
                output = re.sub(
                    r"(?m)^note: run with `RUST_BACK.*| \(\d+\)(?= panicked)",
                    "",
                    test_outputs.get(name, ""),
                )
                report.add(identify(name), Outcome(status, output[:OUTPUT_PER_TEST], seconds))
            if not total and re.search(r"(?m)^running [1-9]", text):
                ended = f"The tests of {target} ended their process.\n{text[-1500:]}"
                report.unbuilt[group] = ended
        if not rest and re.search(r"(?m)^error", build):
            errors = re.findall(r"(?ms)^error.*?(?=\n\n|\Z)", build)
            report.unbuilt[EVERY_GROUP] = "\n\n".join(dict.fromkeys(errors))[:OUTPUT_PER_TEST]
        return report

    def group_of(self, path: str) -> str | None:
        is_sample = re.search(r"(^|/)(ui|fixtures|testdata|data|compile-fail)/", path)
        return self.folder or "." if self.owns(path) and not is_sample else None

    def is_doctest(self, test: Test) -> bool:
        return " doc::" in test.name

    def repeat(self, tests: Sequence[Test]) -> str:
        names = sorted({test.function.rpartition(" ")[2] for test in tests})
        only = f" -- {join(names)}" if names else ""
        return self.command or f"cargo test --workspace{only}"

    def linters(self, place: Place, changed: Sequence[str]) -> list[Linter]:
        folders = (place.root, place.root / self.folder)
        if not any(map(self.owns, changed)) or not any(
            any(f.glob("*rustfmt.toml")) for f in folders
        ):
            return []
        findings = (
            r"s/^Diff in \(.*\)\(:\| at line \)\([0-9]*\):$/\1:\3: not formatted as rustfmt would/p"
        )
        top = quote(f"s|{Path(place.root, self.folder)}/||")
        return [Linter("rustfmt", f"cargo fmt --all --check | sed -n -e {top} -e '{findings}'")]


def _cap_lints(place: Place) -> str:
    """Return cargo's options for a rustc wrapper that turns denied lints into warnings.

    Unlike RUSTFLAGS, a wrapper is not part of cargo's fingerprints, so nothing is rebuilt. Unlike
    a variable, an option does not reach a cargo that a test starts.
    """
    wrapper = place.out / "cap-lints"
    wrapper.write_text(
        '#!/bin/sh\ncase "$*" in *--cap-lints*) exec "$@";; esac\nexec "$@" --cap-lints=warn\n'
    )
    wrapper.chmod(0o755)
    return join(["--config", f"build.rustc-wrapper={json.dumps(str(wrapper), ensure_ascii=False)}"])


def _outputs(text: str) -> dict[str, str]:
    """What each failed test printed."""
    sections = (section.partition("\n") for section in re.split(r"(?m)^(?=----|failures:)", text))
    return {
        title.removeprefix("---- ").removesuffix(" stdout ----"): body
        for title, _, body in sections
        if title.endswith(" stdout ----")
    }


def _in_line_order(name: str) -> str:
    return re.sub(r"(?<=\(line )\d+", lambda number: number[0].zfill(9), name)
