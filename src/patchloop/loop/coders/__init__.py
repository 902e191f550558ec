"""Strategies for writing a patch. Each implements `protocol.Coder`, and `registry` lists them."""
