"""Enqueue runs."""

import logging
import uuid
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer

from patchloop.runs.database import RunDatabase, runs
from patchloop.runs.transitions import set_run_status

# DBOS stores these values with each workflow: changing one strands the runs that are queued.
APPLICATION_NAME = "patchloop"
APPLICATION_VERSION = "1"  # the default is a hash of the code, which changes with each release
QUEUE_NAME = "runs"
WORKFLOW_NAME = "work_on_run"


class RunQueue:
    def __init__(self, database: RunDatabase) -> None:
        """Create or migrate DBOS's tables. This blocks."""
        # If its logger has no handler, DBOS adds one that prints.
        logging.getLogger("dbos").addHandler(logging.NullHandler())
        self.database_url = database.url.render_as_string(hide_password=False)
        with database.ensure_ready():
            DBOS.migrate(self.database_url)
            self._client = DBOSClient(
                system_database_engine=database.engine,
                serializer=DBOSPortableJSONSerializer(),
                application_name=APPLICATION_NAME,
                retry_connection_errors=False,
            )

    def enqueue_run(
        self,
        connection: sa.Connection,
        run_id: str,
        reason: str = "",
        *conditions: sa.ColumnElement[bool],
        **columns: Any,
    ) -> bool:
        """Enqueue the run and set `columns` if `conditions` hold. Return whether they did."""
        ticket = str(uuid.uuid4())
        columns["ticket"] = ticket
        if not set_run_status(connection, run_id, "queued", reason, *conditions, **columns):
            return False
        query = sa.select(runs.c.number, runs.c.repo).where(runs.c.run_id == run_id)
        run_number, repo = connection.execute(query).one()
        self._client.enqueue_in_transaction(
            connection,
            {
                "workflow_name": WORKFLOW_NAME,
                "queue_name": QUEUE_NAME,
                "workflow_id": ticket,
                "app_version": APPLICATION_VERSION,
                "priority": run_number,  # a requeued run keeps its position in the queue
                "queue_partition_key": repo.lower(),
            },
            run_id,
            ticket,
        )
        return True
