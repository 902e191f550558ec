"""The run queue and its workers. No other package imports DBOS.

Each queued DBOS workflow is a *ticket*: permission to start one run. A run's `ticket` column holds
the id of its only valid ticket, so cancelling or requeuing a run invalidates the older ones.
"""
