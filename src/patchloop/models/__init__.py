"""Model clients: name resolution, retries and pricing."""

# In seconds. If a server requests a longer delay, the run stops and can be resumed later.
MAX_RETRY_WAIT = 300
