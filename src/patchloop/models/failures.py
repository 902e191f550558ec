"""Classify a failed model call as retryable, a context overflow or a permanent error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic_ai import exceptions as ai_errors

from patchloop.errors import ModelError
from patchloop.models import MAX_RETRY_WAIT, names
from patchloop.settings import Settings

# Providers report these conditions only in their message text, with no error code.
_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"(?i)context[ _](size|length|window|limit)|prompt is too long"
)
# OpenAI's 429 for a single request above the account's tokens per minute. It is not retryable.
_REQUEST_TOO_LARGE_PATTERN = re.compile(r"(?i)request too large")
_OUTPUT_LIMIT_PATTERN = re.compile(r"max_(completion_|output_)?tokens")
_RETRY_DELAY_PATTERN = re.compile(
    r"(?i)try again in (?:(\d+)h)?(?:(\d+)m(?!s))?(?:(\d+(?:\.\d+)?)s)?"
)


class ContextOverflow(ModelError):
    """The request exceeds the model's context window."""


@contextmanager
def translate_malformed_response(name: str) -> Iterator[None]:
    """Raise `ModelAPIError` for the arbitrary exceptions that SDKs raise on malformed chunks."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, AssertionError) as error:
        problem = f"the response is malformed ({type(error).__name__}: {error})"
        raise ai_errors.ModelAPIError(name, problem) from error


def is_output_limit_error(error: Exception) -> bool:
    is_rejected = isinstance(error, ai_errors.ModelRequestRejectedError)
    return is_rejected and bool(_OUTPUT_LIMIT_PATTERN.search(str(error)))


def get_retry_delay(error: Exception, attempt: int, name: str, settings: Settings) -> float:
    """Return the seconds to wait before a retry, or raise `ModelError` if no retry can help."""
    provider, model = names.split_model_name(name)
    url = names.get_endpoint(provider, settings).display_url
    delay = getattr(error, "retry_after", None) or _parse_retry_delay(str(error))
    is_rejected = isinstance(error, ai_errors.ModelRequestRejectedError | ai_errors.UserError)
    problem = f"{name}: {format_cause(error, settings)}."
    if (
        isinstance(error, ai_errors.ModelContextWindowExceededError)
        or (is_rejected and _CONTEXT_OVERFLOW_PATTERN.search(str(error)))
        or _REQUEST_TOO_LARGE_PATTERN.search(str(error))
    ):
        remedy = "Lower PATCHLOOP_CONTEXT_MAX_CHARS or use a model with a larger context."
        raise ContextOverflow(f"{problem} The prompt exceeds its context. {remedy}") from error
    if isinstance(error, ai_errors.ModelAuthenticationError):
        is_ollama = provider == "ollama"
        remedy = "Run `ollama signin`." if is_ollama else f"Check {provider.upper()}_API_KEY."
    elif isinstance(error, ai_errors.ModelNotFoundError):
        pull_hint = f", or run `ollama pull {model}`" if provider == "ollama" else ""
        remedy = f"Check the model's name (PATCHLOOP_MODEL) and the URL {url}{pull_hint}."
    elif isinstance(error, ai_errors.ModelQuotaExceededError):
        remedy = "Add credit to the account."
    elif is_rejected or isinstance(error, ai_errors.ContentFilterError):
        remedy = "The request was refused; reword it or try another model."
    elif delay > MAX_RETRY_WAIT:
        remedy = f"It asks for a wait of {delay / 60:,.0f} minutes; try again then."
    elif attempt >= settings.llm_max_retries:
        remedy = f"Gave up after {attempt + 1} attempts; check the server at {url} and try again."
    else:
        return float(delay or min(settings.llm_retry_base_delay * 2**attempt, MAX_RETRY_WAIT))
    raise ModelError(f"{problem} {remedy}") from error


def format_cause(error: Exception, settings: Settings) -> str:
    body = getattr(error, "body", None)
    body = body.get("error", body) if isinstance(body, dict) else body
    message = body.get("message", body) if isinstance(body, dict) else body
    text = " ".join(str(message or getattr(error, "message", error)).split())
    text = settings.redact_secrets(text)[:300].rstrip(".")
    status = getattr(error, "status_code", None)
    return f"HTTP {status}, {text}" if status else text


def _parse_retry_delay(message: str) -> float:
    """OpenAI may give the delay only in its message: "Please try again in 1m2.5s"."""
    match = _RETRY_DELAY_PATTERN.search(message)
    hours, minutes, seconds = map(float, match.groups("0")) if match else (0, 0, 0)
    return 3600 * hours + 60 * minutes + seconds
