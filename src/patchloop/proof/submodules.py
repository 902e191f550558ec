"""Put the files of submodules into a checkout. They get no `.git`, and so stay plain files."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from shlex import join

from patchloop.proof.patch.change import SUBMODULE, Files
from patchloop.workspace.git import GitError, run_git, strip_credentials

# `.gitmodules` is a stranger's text, so its addresses are only followed in the set-up sandbox.
_SCRIPT = r"""
store=$1; git init -q --bare --template= "$store"
export GIT_ALTERNATE_OBJECT_DIRECTORIES=$PWD/.git/objects GIT_ALLOW_PROTOCOL=https:http:git
stored() { git --git-dir="$store" "$@"; }
address() {  # of the path $2 in the .gitmodules of the folder $1, whose own address is $3
  local key url above=$3
  key=$(git config -f "$1/.gitmodules" --name-only --fixed-value --get-regexp '\.path$' "$2")
  url=$(git config -f "$1/.gitmodules" "${key%.path}.url")
  if [[ $url = .* ]]; then
    while [[ $url = ../* ]]; do above=${above%/*}; url=${url#../}; done
    url=$above/${url#./}
  fi
  sed -E 's#^(ssh://)?git@([^:/]+)[:/]#https://\2/#' <<<"$url"
}
put() {  # in the folder $1, whose address is $2, the path $3 at the commit $4
  local url path=$1/$3 mode commit name
  url=$(address "$1" "$3" "$2")
  stored cat-file -e "$4" 2>/dev/null || stored fetch -q --depth 1 -- "$url" "$4" || return
  rm -rf "$path" && mkdir -p "$path" || return
  GIT_INDEX_FILE=$(mktemp -u) stored --work-tree="$path" read-tree --reset -u "$4" || return
  while read -r -d '' mode _ commit name; do
    [ "$mode" != 160000 ] || put "$path" "$url" "$name" "$commit" </dev/null || return
  done < <(stored ls-tree -r -z "$4")
}
put . "$2" "$3" "$4"
"""


async def pointers(root: Path, base: str, files: Files) -> dict[str, str]:
    """The commit of each submodule, at `base` plus `files`, which `root` has checked out."""
    if not (root / ".gitmodules").is_file():
        return {}
    rows = (row.split("\t", 1) for row in (await run_git(root, "ls-tree", "-rz", base)).split("\0"))
    found = {row[1]: row[0].split()[2] for row in rows if row[0].startswith(f"{SUBMODULE:o}")}
    found = {path: commit for path, commit in found.items() if path not in files}
    return found | {p: f.data.decode() for p, f in files.items() if f and f.mode == SUBMODULE}


async def borrow(root: Path, location: str, commits: Mapping[str, str]) -> str:
    """Fetch what the user's own checkout has into `root`. Returns the repository's address."""
    if not location.startswith("/"):
        return location
    for path, commit in commits.items():
        if (theirs := Path(location, path)).resolve() == theirs and (theirs / ".git").exists():
            with suppress(GitError):
                await run_git(
                    root, "fetch", "-q", "--update-shallow", "--", theirs, commit, as_user=True
                )
    with suppress(GitError):
        url = await run_git(Path(location), "config", "remote.origin.url", as_user=True)
        return strip_credentials(url)
    return location


def script(store: Path, address: str, path: str, commit: str) -> str:
    """For the top of the checkout. `store` keeps what is downloaded."""
    return join(["bash", "-c", _SCRIPT, "-", str(store), address.rstrip("/"), path, commit])
