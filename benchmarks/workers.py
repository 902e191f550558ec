"""Measure the queue with real workers and a real Postgres, against a fake model and a fake GitHub.

    python benchmarks/workers.py [chaos] [takeover] [throughput] [index] [--runs 200] [--seed 1]

chaos       4 workers are killed at random, and Postgres crashes once. Exits 1 on any failure.
takeover    time from killing a worker to its run's next model call on an idle worker
throughput  runs per minute and memory with 1, 2 and 4 workers, at 2 s per model call
index       the dashboard's queries with 100,000 runs
"""

import argparse
import asyncio
import itertools
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.old_runs import add_old_runs
from patchloop.runs import RunRequest, RunStore
from patchloop.settings import Settings
from tests.support.github_server import GitHubServer
from tests.support.model_server import ModelServer
from tests.support.polling import wait_until
from tests.support.postgres import PostgresServer
from tests.support.runs import MODEL_STEPS, SHELL_PROJECT, BackgroundProcess, StatelessModel

REPOSITORY_COUNT = 10
CONCURRENCY = 4
TAKEOVER_PATTERN = re.compile(r"Worker (\S+) stopped sending heartbeats")


class DelayedModel(StatelessModel):
    def __init__(self, delay_seconds):
        super().__init__()
        self.delay_seconds = delay_seconds
        self.requests_by_task = defaultdict(list)  # each item is (timestamp, step)

    def __call__(self, request):
        task_name, step = self.identify_request(request)
        self.requests_by_task[task_name].append((time.time(), step))
        return replace(super().__call__(request), delay=self.delay_seconds)


class Cluster:
    """A database, a fake GitHub, a fake model, and workers with one PATCHLOOP_HOME each."""

    def __init__(self, stack, postgres, model_delay_seconds):
        self.stack = stack
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.model = DelayedModel(model_delay_seconds)
        model_server = stack.enter_context(ModelServer(default=self.model))
        github = stack.enter_context(GitHubServer(self.directory / "github", checked=False))
        self.repos = [
            github.add_repo(f"acme/r{index}", SHELL_PROJECT) for index in range(REPOSITORY_COUNT)
        ]
        url = postgres.create_database()
        self.env = github.env | {
            "PATCHLOOP_DATABASE_URL": url,
            "PATCHLOOP_MODEL": "openai/gpt-4o",
            "OPENAI_BASE_URL": model_server.base_url,
            "OPENAI_API_KEY": "none",
            "XDG_CONFIG_HOME": self.directory / "config",
        }
        settings = Settings(database_url=url, home=self.directory, github_server_url=github.url)
        self.store = stack.enter_context(RunStore(settings))
        self.host_counter = itertools.count()

    def start_worker(self):
        home = self.directory / f"host-{next(self.host_counter)}"
        env = self.env | {"PATCHLOOP_HOME": home}
        process = BackgroundProcess(home, "worker", "--concurrency", CONCURRENCY, env=env)
        self.stack.callback(process.kill)
        process.name = process.wait_for_stderr(r"Worker (\S+) is ready")[1]
        return process

    def submit_runs(self, run_count):
        for index, repo in zip(range(run_count), itertools.cycle(self.repos)):
            issue = repo.add_issue(f"task-{index}")["number"]
            request = RunRequest(repo=repo.name, issue=issue, create_pr=True)
            asyncio.run(self.store.submit_run(request))

    def count_active_runs(self):
        counts = asyncio.run(self.store.count_runs_by_status())
        return counts.get("queued", 0) + counts.get("running", 0)


@contextmanager
def start_cluster(postgres, model_delay_seconds):
    with ExitStack() as stack:
        yield Cluster(stack, postgres, model_delay_seconds)


def run_chaos_test(postgres, run_count, seed):
    """Return whether any run failed, was published twice or repeated a completed model call."""
    with start_cluster(postgres, model_delay_seconds=0.5) as cluster:
        workers = [cluster.start_worker() for _ in range(4)]
        started_at = time.time()
        cluster.submit_runs(run_count)
        kill_times, outage = inject_faults(cluster, postgres, workers, run_count, seed)
        elapsed_seconds = time.time() - started_at
        runs = asyncio.run(cluster.store.list_runs(limit=None))
        timelines = {run.title: asyncio.run(cluster.store.get_timeline(run.run_id)) for run in runs}
        pr_urls = [pull["html_url"] for repo in cluster.repos for pull in repo.pulls]

    failures = [
        f"{run.title} is {run.status}: {run.reason}" for run in runs if run.status != "approved"
    ]
    if sorted(pr_urls) != sorted(run.pr_url or "" for run in runs):
        failures.append(f"{len(pr_urls)} pull requests for {len(runs)} runs")
    takeover_durations, repeated_call_count, lost_reply_ages = [], 0, [0.0]
    for title, timeline in timelines.items():
        takeovers = list(find_takeovers(timeline, kill_times))
        takeover_durations += [
            resumed_at - killed_at
            for killed_at, resumed_at in takeovers
            if not overlaps_outage(outage, killed_at, resumed_at)
        ]
        requests = cluster.model.requests_by_task[title.removeprefix("task-")]
        for (sent_at, step), (next_sent_at, next_step) in itertools.pairwise(requests):
            # Compare with the resume time: the server may read a request after its sender died.
            kills_between = [
                killed_at
                for killed_at, resumed_at in takeovers
                if sent_at < resumed_at < next_sent_at
            ]
            if next_step == step and kills_between:  # the call was in flight
                repeated_call_count += 1
                if not overlaps_outage(outage, sent_at, kills_between[0]):
                    lost_reply_ages.append(kills_between[0] - sent_at - cluster.model.delay_seconds)
            elif MODEL_STEPS.index(next_step) != MODEL_STEPS.index(step) + 1:
                history = format_history(timeline, takeovers, origin=sent_at)
                failures.append(f"{title} requested {next_step} after {step}; {history}")

    timed_out_workers = {
        name
        for timeline in timelines.values()
        for entry in timeline
        for name in TAKEOVER_PATTERN.findall(entry.text)
    }
    print(f"{len(runs)} runs in {elapsed_seconds:.0f} s, {len(kill_times)} kills,", end=" ")
    print(f"{int(bool(outage))} outage")
    print(f"{len(pr_urls)} pull requests, {cluster.model.call_counts.total()} model calls")
    print(f"{len(timed_out_workers - kill_times.keys())} live workers timed out")
    print(f"{repeated_call_count} calls in flight were repeated")
    print(f"Longest time from such a call's reply to the kill: {max(lost_reply_ages):.2f} s")
    if takeover_durations:
        median = statistics.median(takeover_durations)
        print(f"{len(takeover_durations)} takeovers, including the wait for a slot:", end=" ")
        print(f"median {median:.1f} s, longest {max(takeover_durations):.1f} s")
    print("\n".join(failures) or "No failures.")
    return bool(failures)


def inject_faults(cluster, postgres, workers, run_count, seed):
    """Kill and replace workers until all runs have ended, and crash Postgres once.

    Return the kill times by worker name, and the outage as `(start, end)` or None.
    """
    rng, kill_times, outage = random.Random(seed), {}, None
    deadline = time.time() + 300 + 10 * run_count
    while (active_count := cluster.count_active_runs()) and time.time() < deadline:
        time.sleep(rng.uniform(4, 12))
        if outage is None and active_count < run_count * 2 // 3:
            stopped_at = time.time()
            postgres.stop()
            time.sleep(8)
            postgres.start()
            outage = (stopped_at, time.time())
        elif active_count > 4:
            worker = workers.pop(rng.randrange(len(workers)))
            kill_times[worker.name] = time.time()
            worker.kill()
            workers.append(cluster.start_worker())
    return kill_times, outage


def find_takeovers(timeline, kill_times):
    """Yield `(killed_at, resumed_at)` for each time that the run's worker was killed."""
    status_entries = [entry for entry in timeline if entry.kind == "status"]
    for entry, next_entry in itertools.pairwise(status_entries):
        if (match := TAKEOVER_PATTERN.search(entry.text)) and match[1] in kill_times:
            yield kill_times[match[1]], next_entry.at


def overlaps_outage(outage, start, end):
    return outage and start < outage[1] and end > outage[0]


def format_history(timeline, takeovers, origin):
    """Format a run's kills and timeline, with times relative to `origin`."""
    kill_offsets = ", ".join(f"{killed_at - origin:+.1f} s" for killed_at, _ in takeovers)
    lines = "".join(f"\n  {entry.at - origin:+.1f} s {entry.text}" for entry in timeline)
    return f"killed {kill_offsets or 'never'}{lines}"


def measure_takeover(postgres, seed):
    """Return the takeover durations, the repeated model steps and the number of pull requests."""
    rng, durations = random.Random(seed), []
    with start_cluster(postgres, model_delay_seconds=0) as cluster:
        model = cluster.model
        model.blocked_step = "coder/2"
        active_worker = cluster.start_worker()
        cluster.submit_runs(1)
        wait_until(lambda: model.blocked_count)
        for _ in range(5):
            standby_worker = cluster.start_worker()
            time.sleep(rng.uniform(1, 2))
            killed_at = time.time()
            active_worker.kill()
            wait_until(lambda: model.blocked_count == len(durations) + 2)
            last_sent_at, _ = model.requests_by_task["0"][-1]
            durations.append(last_sent_at - killed_at)
            active_worker = standby_worker
        model.unblock_requests()
        wait_until(lambda: not cluster.count_active_runs())
        pull_count = len(cluster.repos[0].pulls)
        print(f"Seconds to take over: {', '.join(f'{seconds:.1f}' for seconds in durations)}")
        print(f"Repeated calls: {model.repeated_steps}. Pull requests: {pull_count}")
        return durations, model.repeated_steps, pull_count


def measure_throughput(postgres):
    print(f"workers  runs/min  ideal  CPU s/run  MiB/worker   (concurrency {CONCURRENCY} each)")
    model_delay_seconds = 2
    for worker_count in (1, 2, 4):
        with start_cluster(postgres, model_delay_seconds) as cluster:
            workers = [cluster.start_worker() for _ in range(worker_count)]
            run_count, started_at = 4 * worker_count * CONCURRENCY, time.time()
            cluster.submit_runs(run_count)
            while cluster.count_active_runs():
                time.sleep(0.5)
            rate = 60 * run_count / (time.time() - started_at)
            assert asyncio.run(cluster.store.count_runs_by_status()) == {"approved": run_count}
            usages = []
            for worker in workers:
                worker.send_signal(signal.SIGTERM)
                usages.append(os.wait4(worker.popen.pid, 0)[2])
        ideal_rate = 60 * worker_count * CONCURRENCY / (model_delay_seconds * len(MODEL_STEPS))
        cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages) / run_count
        peak_mib = max(usage.ru_maxrss for usage in usages) / 1024
        row = f"{worker_count:7}  {rate:8.0f}  {ideal_rate:5.0f}"
        print(f"{row}  {cpu_seconds:9.2f}  {peak_mib:10.0f}")


def measure_queries(postgres, seed):
    for database_name, url in [("SQLite", None), ("Postgres", postgres.create_database())]:
        with (
            tempfile.TemporaryDirectory() as home,
            RunStore(Settings(database_url=url, home=Path(home))) as store,
        ):
            old_run_id = add_old_runs(store.database, 100_000, days=60, seed=seed)[1000]
            queries = {
                "first page": store.list_runs,
                "last page": partial(store.list_runs, before=old_run_id),
                "by status": partial(store.list_runs, status="interrupted"),
                "by repository": partial(store.list_runs, repo="acme/r7"),
                "one run": partial(store.get_run, old_run_id),
                "by id prefix": partial(store.get_run, old_run_id[:13]),
                "counts": store.count_runs_by_status,
                "30 days": store.list_daily_totals,
            }
            results = [
                f"{label} {asyncio.run(measure_best_ms(query)):.0f}"
                for label, query in queries.items()
            ]
            print(f"{database_name}, ms: {', '.join(results)}")


async def measure_best_ms(query):
    durations = []
    for _ in range(5):
        started_at = time.perf_counter()
        await query()
        durations.append(time.perf_counter() - started_at)
    return 1000 * min(durations)


def main():
    benchmarks = {
        "chaos": lambda: run_chaos_test(postgres, args.runs, args.seed),
        "takeover": lambda: measure_takeover(postgres, args.seed),
        "throughput": lambda: measure_throughput(postgres),
        "index": lambda: measure_queries(postgres, args.seed),
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=list(benchmarks))
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-up runs
    with PostgresServer() as postgres:
        results = {name: benchmarks[name]() for name in args.parts}
    sys.exit(results.get("chaos", False))


if __name__ == "__main__":
    main()
