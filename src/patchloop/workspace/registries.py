"""The sandbox for set-up, with the network and the user's registry, proxy and TLS settings."""

import os
import re
from dataclasses import replace
from pathlib import Path

from patchloop.settings import Settings
from patchloop.text import encode_text, read_text_file
from patchloop.workspace.sandbox import Sandbox, ScratchDirectories

_REGISTRY_VARIABLE = re.compile(
    r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CAINFO"
    r"|(PIP|UV)_(\w*INDEX\w*|FIND_LINKS|\w*CERT|PROXY|\w+_HOST|\w*TIMEOUT|CONFIG_FILE|NATIVE_TLS)"
    r"|NPM_CONFIG_(\w*REGISTRY|\w*PROXY|CAFILE|STRICT_SSL|USERCONFIG)|NPM_TOKEN|NODE_AUTH_TOKEN"
    r"|COREPACK_(?!HOME)\w+|YARN_(NPM_)?REGISTRY\w*"
    r"|GO(PROXY|PRIVATE|NOPROXY|NOSUMDB|SUMDB|INSECURE|TOOLCHAIN)"
    r"|CARGO_(REGISTRIES|HTTP|NET)_\w+",
    re.IGNORECASE,
)
_USER_CONFIG_FILES = (
    *(".config/pip/pip.conf", ".pip/pip.conf", "Library/Application Support/pip/pip.conf"),
    *(".config/uv/uv.toml", ".npmrc", ".yarnrc", ".yarnrc.yml", ".cargo/config.toml"),
    *(".config/go/env", "Library/Application Support/go/env", ".m2/settings.xml"),
)
_SYSTEM_CONFIG_PATHS = ("/etc/pip.conf", "/etc/npmrc", "/etc/uv/uv.toml", "/etc/maven")
_SETTING_WITH_PATH = re.compile(
    r"(?:cert|cafile|cainfo|find-links)\W*[=:]\s*\"?(?:file://)?(/[^\s\"]+)", re.IGNORECASE
)
_GITHUB_TOKEN = re.compile(r"\b(gh[opsur]_|github_pat_)\w{20,}")


def create_setup_sandbox(sandbox: Sandbox, settings: Settings) -> Sandbox:
    """Copy `sandbox`, adding the network and a new HOME with redacted registry settings."""

    def redact_tokens(text: str) -> str:
        return _GITHUB_TOKEN.sub("[secret]", settings.redact_secrets(text))

    scratch = ScratchDirectories()
    env = {
        name: redact_tokens(os.environ[name])
        for name in filter(_REGISTRY_VARIABLE.fullmatch, os.environ)
    }
    referenced_paths = [
        word.removeprefix("file://") for value in env.values() for word in value.split()
    ]
    for name in (*_USER_CONFIG_FILES, *_SYSTEM_CONFIG_PATHS):
        if (file := Path.home() / name).is_file():
            text = read_text_file(file)
            referenced_paths += _SETTING_WITH_PATH.findall(text)
            if name in _USER_CONFIG_FILES:
                (scratch.home / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch.home / name).write_bytes(encode_text(redact_tokens(text)))
    paths = [
        Path(word) for word in (*referenced_paths, *_SYSTEM_CONFIG_PATHS) if word.startswith("/")
    ]
    readable_paths = [path for path in paths if not Path.home().is_relative_to(path)]
    return replace(
        sandbox,
        env={**env, **sandbox.env},
        readable=(*sandbox.readable, *readable_paths),
        network=True,
        scratch=scratch,
    )
