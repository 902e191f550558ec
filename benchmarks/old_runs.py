"""Populate a database with finished runs, for the query and dashboard benchmarks."""

import random
import time
import uuid

from patchloop.runs.database import SECONDS_PER_DAY, runs


def add_old_runs(database, count, days, seed=1):
    """Insert `count` runs of 200 repositories over the last `days`. Return ids, oldest first."""
    rng, now = random.Random(seed), time.time()
    rows = [
        {
            "run_id": str(uuid.uuid4()),
            "status": rng.choice(["approved", "approved", "failed", "unproven", "declined"]),
            "repo": f"acme/r{rng.randrange(200)}",
            "title": f"Issue {index}",
            "artifacts_dir": "/data/artifacts",
            "created_at": (timestamp := now - days * SECONDS_PER_DAY * (1 - index / count)),
            "updated_at": timestamp,
        }
        for index in range(count)
    ]
    database.execute_sync(lambda connection: connection.execute(runs.insert(), rows))
    if not database.is_sqlite:  # autovacuum would do this within a minute
        database.execute_sync(lambda connection: connection.exec_driver_sql("ANALYZE"))
    return [row["run_id"] for row in rows]
