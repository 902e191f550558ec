"""Git, file edits, processes and the sandbox."""
