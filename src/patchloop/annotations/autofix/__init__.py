"""The server's own agent: the hands-free, critique and self-driving modes."""
