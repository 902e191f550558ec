"""Coding with a model that is too small to use tools.

Each request opens a new session and asks for one thing: a fix or a test. The code in the reply is
spliced into the files, and the proof selects a fix that passes the generated tests.
"""

from patchloop.loop.coders.small_model.coder import SmallModelCoder

__all__ = ["SmallModelCoder"]
