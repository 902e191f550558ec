"""The HTTP API of the annotation server."""
