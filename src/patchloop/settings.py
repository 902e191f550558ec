"""Settings. The environment overrides `.env`, which overrides the user's `config.toml`."""

import io
import logging
import os
import subprocess
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec
import platformdirs
from dotenv import dotenv_values

from patchloop.errors import PatchloopError
from patchloop.text import read_text_file

# Effectively unlimited, but unlike `inf` valid in every timer, database column and JSON file.
_MAX_VALUE = 10**9
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, le=_MAX_VALUE**2)]
PositiveInt = Annotated[int, msgspec.Meta(ge=1, le=_MAX_VALUE**2)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=_MAX_VALUE)]
StringList = tuple[str, ...]

# Variables with these prefixes keep their conventional names, without `PATCHLOOP_`.
_THIRD_PARTY_PREFIXES = ("openai_", "anthropic_", "ollama_", "github_", "opencode_")

log = logging.getLogger(__name__)


def _create_secret_field() -> Any:
    return field(default=None, repr=False)


def get_config_directory() -> Path:
    return platformdirs.user_config_path("patchloop")


@dataclass(frozen=True, kw_only=True)
class Settings:
    # Models
    model: str | None = None
    model_fast: str | None = None
    model_strong: str | None = None
    openai_api_key: str | None = _create_secret_field()
    openai_base_url: str | None = None
    anthropic_api_key: str | None = _create_secret_field()
    anthropic_base_url: str | None = None
    ollama_base_url: str = "http://127.0.0.1:11434/v1"
    llm_max_retries: NonNegativeInt = 3
    llm_retry_base_delay: Annotated[float, msgspec.Meta(ge=0, le=_MAX_VALUE)] = 1.0
    llm_timeout: PositiveFloat = 600
    max_output_tokens: PositiveInt = 16_000
    context_tokens: PositiveInt = 100_000

    # Limits for one run
    budget_usd: PositiveFloat = 5.0
    max_tokens: PositiveInt = 5_000_000
    max_steps: PositiveInt = 300
    max_fix_iterations: NonNegativeInt = 5
    max_review_rounds: NonNegativeInt = 1
    coder_max_workers: PositiveInt = 4
    coder_max_file_chars: PositiveInt = 60_000
    integrator_max_merge_retries: NonNegativeInt = 1

    # Commands and the sandbox
    command_timeout: PositiveFloat = 120
    setup_timeout: PositiveFloat = 900
    test_timeout: PositiveFloat = 300
    lint_timeout: PositiveFloat = 120
    ripgrep_timeout: PositiveFloat = 30
    ripgrep_max_results: PositiveInt = 50
    sandbox_env: StringList = ()
    sandbox_mounts: StringList = ()

    # Context
    context_max_chars: PositiveInt = 80_000
    context_max_files: PositiveInt = 15
    context_graph_max_hops: NonNegativeInt = 2
    context_snippet_radius: NonNegativeInt = 5
    context_full_file_top_k: NonNegativeInt = 3
    context_summary_top_k: NonNegativeInt = 5
    context_model_hints: bool = False
    repo_map_max_depth: PositiveInt = 4
    skills_dir: Path | None = None
    enable_rag: bool = False
    rag_top_k: PositiveInt = 10
    rag_chunk_lines: PositiveInt = 80
    rag_chunk_overlap: NonNegativeInt = 20
    rag_embed_provider: Literal["local", "openai"] = "local"
    rag_embed_model: str = "all-MiniLM-L6-v2"
    rag_min_score: Annotated[float, msgspec.Meta(ge=-1, le=1)] = 0.3

    # GitHub
    github_token: str | None = _create_secret_field()
    github_api_url: str = "https://api.github.com"
    github_server_url: str = "https://github.com"
    allowed_repos: StringList = ()
    max_issue_comments: NonNegativeInt = 20

    # OpenCode and MCP
    opencode_base_url: str | None = None
    opencode_api_key: str | None = _create_secret_field()
    opencode_model: str | None = None
    opencode_command: str = "opencode"
    mcp_config: Path | None = None
    mcp_servers: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    # The server and the queue
    server_url: str = "http://127.0.0.1:4747"
    server_token: str | None = _create_secret_field()
    allowed_origins: StringList = ()
    annotation_lease: PositiveFloat = 300
    chromium: str | None = None
    webhook_secret: str | None = _create_secret_field()
    trigger_label: str = "patchloop"
    database_url: str | None = _create_secret_field()
    daily_budget_usd: PositiveFloat | None = None
    max_runs_per_repo: PositiveInt | None = None
    max_runs_per_model: PositiveInt | None = None

    # Storage and logs
    home: Path = field(default_factory=lambda: platformdirs.user_data_path("patchloop"))
    artifacts_dir: Path | None = None
    work_dir: Path | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def artifacts(self) -> Path:
        return self.artifacts_dir or self.home / "artifacts"

    @property
    def workspaces(self) -> Path:
        return self.work_dir or self.home / "workspaces"

    @property
    def caches(self) -> Path:
        return self.home / "caches"

    def redact_secrets(self, text: str) -> str:
        """Replace the value of each secret setting in `text` with `[secret]`."""
        for name in _SECRET_NAMES:
            # A placeholder key such as "none" is an ordinary word, not a secret.
            if (value := getattr(self, name)) and len(value) >= 12:
                text = text.replace(value, "[secret]")
        return text

    @classmethod
    def load(cls) -> Settings:
        raw_settings = {raw.name: raw for raw in [*_read_config_file(), *_read_variables()]}
        return cls(**{name: _convert_value(raw) for name, raw in raw_settings.items()})


class _RawSetting(NamedTuple):
    name: str
    value: object
    origin: str
    base_directory: Path = Path()  # for resolving a relative path


_SETTING_TYPES = {setting.name: setting.type for setting in fields(Settings)}
_SECRET_NAMES = [
    setting.name for setting in fields(Settings) if not setting.repr and setting.default is None
]


def get_variable_name(setting: str) -> str:
    prefix = "" if setting.startswith(_THIRD_PARTY_PREFIXES) else "patchloop_"
    return f"{prefix}{setting}".upper()


def _read_config_file() -> Iterator[_RawSetting]:
    path = get_config_directory() / "config.toml"
    if not path.is_file():
        return
    try:
        # Not `read_text_file`: an invalid byte in a path or an API key must be an error.
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise PatchloopError(f"{path} is not valid UTF-8 TOML: {error}.") from error
    for key, value in table.items():
        name = key.lower().replace("-", "_").removeprefix("patchloop_")
        if name not in _SETTING_TYPES:
            close_matches = get_close_matches(name, _SETTING_TYPES, n=1)
            remedy = f"Did you mean `{close_matches[0]}`?" if close_matches else "Remove it."
            raise PatchloopError(f"{path} has an unknown setting `{key}`. {remedy}")
        if value != "":
            # Paths are not relative to the working directory, because any repository could then
            # supply the `mcp_config` file.
            yield _RawSetting(name, value, f"`{key}` in {path}", path.parent)


def _read_variables() -> Iterator[_RawSetting]:
    names = {get_variable_name(name): name for name in _SETTING_TYPES}
    for variables, source in ((_read_dotenv(), ".env"), (os.environ, "the environment")):
        for variable, text in variables.items():
            if variable in names and (value := (text or "").strip()):
                yield _RawSetting(names[variable], value, f"{variable} in {source}")
            elif variable.startswith("PATCHLOOP_") and variable not in names:
                for suggestion in get_close_matches(variable, names, n=1, cutoff=0.9):
                    log.warning(
                        "%s in %s is not a setting. Did you mean %s?", variable, source, suggestion
                    )


def _read_dotenv() -> dict[str, str | None]:
    path = Path(".env")
    if not path.is_file() or _is_tracked(path):
        return {}
    text = read_text_file(path)
    if "\0" in text:
        raise PatchloopError(f"{path.resolve()} is not UTF-8 text. Save it as UTF-8.")
    return {key.upper(): value for key, value in dotenv_values(stream=io.StringIO(text)).items()}


def _is_tracked(path: Path) -> bool:
    """A tracked `.env` comes from the repository, which must not set an endpoint or a key."""
    command = ["git", "-c", "safe.directory=*", "-c", "core.fsmonitor=false", "ls-files"]
    try:
        return bool(subprocess.run([*command, f":(icase){path}"], capture_output=True).stdout)
    except FileNotFoundError as error:
        raise PatchloopError("git is not installed. Install it, and try again.") from error


def _convert_value(raw: _RawSetting) -> Any:
    name, value = raw.name, raw.value
    if isinstance(value, str):
        if _SETTING_TYPES[name] is StringList:
            value = [word.strip() for word in value.split(",") if word.strip()]
        elif _SETTING_TYPES[name] is bool:
            word = value.lower()
            value = {"yes": True, "on": True, "no": False, "off": False}.get(word, word)
        elif name in ("log_level", "rag_embed_provider"):
            value = value.lower()
    try:
        if isinstance(value, str) and name.endswith("_url") and name not in _SECRET_NAMES:
            _check_url(value)
        return msgspec.convert(
            value,
            _SETTING_TYPES[name],
            strict=False,
            dec_hook=lambda _, path: (raw.base_directory / Path(path).expanduser()).resolve(),
        )
    except (ValueError, RuntimeError) as error:
        # A value with `@` may be a URL with credentials.
        is_sensitive = name in (*_SECRET_NAMES, "mcp_servers") or "@" in str(value)
        displayed_value = "that value" if is_sensitive else f"`{value}`"
        reason = str(error).removesuffix(".")
        raise PatchloopError(f"{raw.origin} cannot be {displayed_value}. {reason}.") from error


def _check_url(text: str) -> None:
    with suppress(ValueError):
        if urlsplit(text).port != 0 and text.isprintable():
            return
    raise ValueError("Expected a URL such as https://host:8080/path")
