"""What a patch changes: files, functions, tests and assertions. Nothing here runs a test."""
