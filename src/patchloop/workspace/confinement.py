"""Build the command that confines a process: bubblewrap on Linux, sandbox-exec on macOS."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from patchloop.workspace.toolchain_paths import SYSTEM_DIRECTORIES

type PathAccess = Literal["read", "write", "hide"]

_READABLE_ETC_GLOBS = (
    "alternatives ld.so.cache ld.so.conf ld.so.conf.d passwd group hosts nsswitch.conf localtime "
    "timezone os-release services protocols mime.types fonts java* maven/m2.conf maven/logging "
    "ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/ca-trust ca-certificates "
    "crypto-policies"
)
_MACOS_DIRECTORIES = (
    "/System /Library /Applications /dev /private/etc /private/var/db /private/var/select"
)


@dataclass(frozen=True, kw_only=True)
class SandboxLayout:
    """The paths that a process can access. The rule with the longest matching path applies."""

    root: Path
    readable: tuple[Path, ...]
    writable: tuple[Path, ...]
    hidden: tuple[Path, ...]
    tmp: Path
    empty_file: Path  # mounted over each hidden file
    network: bool

    def resolve_rules(self, system_paths: list[Path]) -> list[tuple[Path, PathAccess]]:
        """Return the rules that change the access inherited from a parent, parents first."""
        rules: dict[Path, PathAccess] = dict.fromkeys(system_paths, "read")
        rules.update((path, "hide") for path in self.hidden)
        rules.update((path, "read") for path in self.readable)
        rules.update((path, "write") for path in (*self.writable, self.root))
        rules[self.root / ".git"] = "read"
        resolved: dict[Path, PathAccess] = {}
        for path in sorted(filter(Path.exists, rules), key=lambda path: len(path.parts)):
            inherited = next((resolved[p] for p in path.parents if p in resolved), "hide")
            # For example, a PATH entry inside the work tree. Only `.git` becomes read-only.
            stays_writable = inherited == "write" and rules[path] == "read" and path.name != ".git"
            if rules[path] != inherited and not stays_writable:
                resolved[path] = rules[path]
        return list(resolved.items())


def build_bubblewrap_command(layout: SandboxLayout) -> list[str]:
    etc_globs = _READABLE_ETC_GLOBS.split() + (["resolv.conf"] if layout.network else [])
    etc_paths = [path for pattern in etc_globs for path in Path("/etc").glob(pattern)]
    rules = layout.resolve_rules([*SYSTEM_DIRECTORIES, *etc_paths])
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--cap-drop", "ALL"]
    command += ["--die-with-parent", "--new-session", *(["--share-net"] if layout.network else [])]
    command += ["--proc", "/proc", "--dev", "/dev", "--dir", "/var/tmp"]
    command += ["--bind", str(layout.tmp), "/tmp"]
    # /tmp persists between commands. A tmpfs over each parent of a mount point stops one command
    # from replacing that parent with a symlink, which would redirect the next command's mount.
    for name in {path.parts[2] for path, _ in rules if Path("/tmp") in path.parents[1:]}:
        command += ["--tmpfs", f"/tmp/{name}"]
    for path, access in rules:
        if access != "hide":
            command += ["--bind" if access == "write" else "--ro-bind", str(path), str(path)]
        elif path.is_dir():
            command += ["--tmpfs", str(path)]
        else:
            command += ["--ro-bind", str(layout.empty_file), str(path)]
    return [*command, "--chdir", str(layout.root), "--"]


def build_seatbelt_command(layout: SandboxLayout) -> list[str]:
    """macOS has no network namespaces, so `network=False` also blocks the loopback interface."""
    profile = [
        "(version 1) (deny default)",
        "(allow process-exec process-fork sysctl-read file-read-metadata ipc-posix* pseudo-tty)",
        "(allow signal process-info* (target same-sandbox))",
        '(allow mach-lookup (global-name-prefix "com.apple.system.")'
        ' (global-name "com.apple.FSEvents") (global-name "com.apple.bsd.dirhelper"))',
        '(allow file-read* (literal "/"))',
        '(allow file-write* file-ioctl (regex #"^/dev/(null|zero|fd/|std|dtracehelper)"))',
        f"(allow file-read* file-write* network* {_format_subpath(layout.tmp)})",
    ]
    if layout.network:
        profile += [
            '(allow system-socket) (allow network* (local ip "*:*") (remote ip "*:*"))',
            '(allow network-outbound (literal "/private/var/run/mDNSResponder"))',
            '(allow mach-lookup (global-name-prefix "com.apple.trustd")'
            ' (global-name-prefix "com.apple.SystemConfiguration."))',
        ]
    system_paths = [*SYSTEM_DIRECTORIES, *map(Path, _MACOS_DIRECTORIES.split())]
    for path, access in layout.resolve_rules(system_paths):
        if access == "hide":
            profile.append(f"(deny file-read-data file-write* {_format_subpath(path)})")
        else:
            profile.append(f"(allow file-read* file-read-data {_format_subpath(path)})")
            if access == "write":
                profile.append(f"(allow file-write* {_format_subpath(path)})")
    profile.append(f"(deny file-write* {_format_subpath(layout.root / '.git')})")
    return ["/usr/bin/sandbox-exec", "-p", "\n".join(profile)]


def _format_subpath(path: Path) -> str:
    return f"(subpath {json.dumps(str(path.resolve()), ensure_ascii=False)})"
