"""Translates paths between this host and an agent server that runs in a container."""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from patchloop.errors import PatchloopError


class PathMap:
    def __init__(self, host_to_server: Mapping[str | Path, str | Path]) -> None:
        self._prefixes = [
            (PurePosixPath(Path(host_path).expanduser().resolve()), PurePosixPath(server_path))
            for host_path, server_path in host_to_server.items()
        ]
        for _, server_path in self._prefixes:
            if not server_path.is_absolute():
                raise PatchloopError(
                    f"`path_map` has the relative server path {server_path}. Give an absolute path."
                )

    def to_server_path(self, host_path: str | Path) -> str:
        return _replace_longest_prefix(host_path, self._prefixes)

    def to_host_path(self, server_path: str) -> str:
        inverse_prefixes = ((server, host) for host, server in self._prefixes)
        return _replace_longest_prefix(server_path, inverse_prefixes)


def _replace_longest_prefix(
    path: str | Path, prefixes: Iterable[tuple[PurePosixPath, PurePosixPath]]
) -> str:
    posix_path = PurePosixPath(path)
    for old_prefix, new_prefix in sorted(prefixes, key=lambda pair: -len(pair[0].parts)):
        if posix_path.is_relative_to(old_prefix):
            return str(new_prefix / posix_path.relative_to(old_prefix))
    return str(path)
