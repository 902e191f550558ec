"""The built-in back end: an in-process loop of model requests and tool calls."""
