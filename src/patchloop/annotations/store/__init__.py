"""Persistence of sessions, annotations and events, and subscriptions to them."""
