"""OpenTelemetry spans. They are no-ops until the user sets a tracer provider."""

from contextlib import AbstractContextManager

from opentelemetry import trace

_TRACER = trace.get_tracer("patchloop")


def start_span(operation: str, subject: str) -> AbstractContextManager[trace.Span]:
    attributes = {"gen_ai.operation.name": operation}
    return _TRACER.start_as_current_span(f"{operation} {subject}", attributes=attributes)
