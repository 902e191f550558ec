"""`/metrics` for Prometheus. The values are read from the database, so they cover all workers."""

import asyncio
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from patchloop.runs import RunStatus, RunStore


@dataclass
class SnapshotCollector:
    """A collector of metrics that were read in advance, because `collect` cannot await."""

    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


async def serve_metrics(store: RunStore, _: Request) -> Response:
    collector = SnapshotCollector(await _read_metrics(store))
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _read_metrics(store: RunStore) -> list[Metric]:
    run_counts, total_spend, (today,), workers = await asyncio.gather(
        store.count_runs_by_status(),
        store.get_total_spend(),
        store.list_daily_totals(1),
        store.list_workers(),
    )
    runs = GaugeMetricFamily("patchloop_runs", "Runs by current status.", labels=["status"])
    for status in get_args(RunStatus):
        runs.add_metric([status], run_counts.get(status, 0))
    spend = CounterMetricFamily(
        "patchloop_spend_usd_total", "Dollars spent on models with a known price.", total_spend
    )
    gauges = [
        ("spend_today_usd", "Dollars spent since 00:00 UTC.", today.cost_usd),
        ("daily_budget_usd", "Daily budget in dollars.", store.settings.daily_budget_usd),
        ("workers", "Live workers.", len(workers)),
        ("worker_slots", "Total concurrency.", sum(worker.concurrency for worker in workers)),
        ("worker_slots_busy", "Slots in use.", sum(worker.busy for worker in workers)),
    ]
    return [
        runs,
        spend,
        *(
            GaugeMetricFamily(f"patchloop_{name}", description, value)
            for name, description, value in gauges
            if value is not None
        ),
    ]
