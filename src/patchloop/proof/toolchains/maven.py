"""Java: Maven with Surefire."""

import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from shlex import join, quote
from xml.etree.ElementTree import Element

from patchloop.proof.observations import EVERY_GROUP, EVERYTHING, Report, Selection, Test
from patchloop.proof.toolchains.junit import read_junit
from patchloop.proof.toolchains.suite import OUTPUT_PER_TEST, Layout, Place, Suite, is_under
from patchloop.workspace.process import ProcessResult

_TEST_CLASS = re.compile(r"src/test/java/((?:.*/)?(?:Test\w*|\w*(?:Tests?|TestCase)))\.java$")
_FRAMEWORK_FRAMES = re.compile(
    r"(?m)^[ \t]+at (java\.base/|org\.(junit|apache\.maven|opentest4j)).*\n?"
)
# Maven 3.10 creates lock files in its local repository, which is read-only after set-up.
# In-process locks suffice, because set-up already holds a lock on that directory.
_IN_PROCESS_LOCKS = (
    "-Daether.syncContext.named.factory=rwlock-local",
    "-Daether.syncContext.named.nameMapper=gav",
)
_LINTER_PROPERTIES = (
    "checkstyle.skip spotless.check.skip spotless.apply.skip rat.skip enforcer.skip jacoco.skip "
    "pmd.skip cpd.skip spotbugs.skip license.skip fmt.skip formatter.skip impsort.skip "
    "spring-javaformat.skip animal.sniffer.skip forbiddenapis.skip modernizer.skip"
)
# No property overrides what a POM sets literally. The checkout is restored before the next run.
_ALLOW_WARNINGS = (
    "find . -name pom.xml -exec sed -i.orig -e 's/<failOnWarning>true/<failOnWarning>false/' "
    "-e 's/-Werror[^ <]*/-nowarn/' "
    "-e 's/-Xplugin:ErrorProne/& -XepAllErrorsAsWarnings/' {} +\n"
)


class Maven(Suite):
    tool = "mvn"
    languages = ("java",)
    selects_functions = False
    one_process = True
    exits_on_failure = False  # so that later modules still run
    state = r"(?<!import )\bstatic [^(;={]{1,200}[=;]|\.set[A-Z]"

    @classmethod
    def detect(cls, layout: Layout) -> list[Maven]:
        found: list[str] = []
        for folder in layout.folders_with("pom.xml"):
            if not any(is_under(folder, outer) for outer in found):
                found.append(folder)
        return [cls(folder) for folder in found]

    def environment(self, place: Place) -> dict[str, str]:
        return {"PATH": str(place.env / "maven")}

    def offline(self, place: Place) -> dict[str, str]:
        return {"PATCHLOOP_MAVEN": "--offline"}

    def prepare(self, place: Place) -> str:
        """A wrapper, since Maven splits its own variables at spaces and ignores HOME."""
        wrapper = place.env / "maven/mvn"
        wrapper.parent.mkdir(exist_ok=True)
        real = [shutil.which("mvn") or "", "-B", f"-Dmaven.repo.local={place.downloads}/maven"]
        wrapper.write_text(
            "#!/bin/sh -f\n"
            # With the default stack size, javac overflows on long call chains.
            'export MAVEN_OPTS="-Xss16m $MAVEN_OPTS -Duser.home=$HOME -XX:TieredStopAtLevel=1"\n'
            f'exec {join([*real, *_IN_PROCESS_LOCKS])} $PATCHLOOP_MAVEN "$@"\n'
        )
        wrapper.chmod(0o755)
        return ""

    def mounts(self, place: Place) -> Iterable[Path]:
        # Debian's Maven links to its settings.
        return [*super().mounts(place), Path("/etc/maven/settings.xml")]

    def install(self, place: Place) -> str:
        # Surefire fetches the part that drives JUnit only when it has tests to run.
        tests = (
            "-Dtest='*#noSuchTest' -Dsurefire.failIfNoSpecifiedTests=false -DfailIfNoTests=false"
        )
        return (
            f"[ ! -f pom.xml ] || mvn -q test {tests} ||\n"
            "mvn -q dependency:go-offline\n"
            # Offline there is no mirror, so it must not matter where a download came from.
            f"find {quote(str(place.downloads / 'maven'))} -name _remote.repositories -delete\n"
            "find . -name pom.xml -execdir rm -rf target \\;"
        )

    def narrowed(self, selection: Selection) -> Selection:
        if selection.everything or "-Dtest=" in (self.command or ""):
            return EVERYTHING
        return Selection(groups=frozenset(selection.all_groups))

    def listen(self, place: Place, selection: Selection) -> str:
        options = ["--offline", "-Dmaven.test.failure.ignore=true", *_only(selection.all_groups)]
        if place.skips_linters:
            options += [f"-D{name}=true" for name in _LINTER_PROPERTIES.split()]
            options.append("-Dmaven.compiler.failOnWarning=false")
        start = _ALLOW_WARNINGS if place.skips_linters else ""
        return f"{start}export PATCHLOOP_MAVEN={quote(' '.join(options))}\n"

    def read(self, place: Place, done: ProcessResult) -> Report:
        files = (place.root / self.folder).glob("**/target/surefire-reports/TEST-*.xml")
        report = read_junit(files, place.root, _identify)
        for test in report.list_tests("failed"):
            outcome = report.outcomes[test]
            report.outcomes[test] = outcome._replace(
                output=_FRAMEWORK_FRAMES.sub("", outcome.output)
            )
        if re.search(r"COMPILATION ERROR|forked VM terminated", done.output):
            errors = dict.fromkeys(re.findall(r"(?m)^\[ERROR\] (.*\w.*)", done.output))
            report.unbuilt[EVERY_GROUP] = "\n".join(list(errors)[:12])[:OUTPUT_PER_TEST]
        return report

    def group_of(self, path: str) -> str | None:
        match = _TEST_CLASS.search(self.inside(path) or "")
        return match[1].replace("/", ".") if match else None

    def repeat(self, tests: Sequence[Test]) -> str:
        only = _only(sorted({test.group for test in tests}))
        return self.command or join(["mvn", "-q", "test", *only])


def _only(classes: Sequence[str]) -> list[str]:
    names = ",".join(f"{name},{name}$*" for name in classes)
    return [f"-Dtest={names}", "-Dsurefire.failIfNoSpecifiedTests=false"] if classes else []


def _identify(case: Element, suites: tuple[str, ...]) -> Test:
    owner, name = case.get("classname", ""), case.get("name", "")
    return Test(f"{owner}::{name}", owner.partition("$")[0], re.split(r"[(\[{]", name)[0])
