"""Annotations (notes) on a running page: their store, HTTP API, toolbar and automatic fixes."""

from patchloop.annotations.client import Client, ServerDown
from patchloop.annotations.schema import (
    Annotation,
    Event,
    Message,
    Refused,
    Session,
    sort_by_priority,
)

__all__ = [
    "Annotation",
    "Client",
    "Event",
    "Message",
    "Refused",
    "ServerDown",
    "Session",
    "sort_by_priority",
]
