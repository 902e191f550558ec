"""Measure the speed of `patchloop locate`, and its accuracy against BM25. See docs/locate.md.

benchmarks/locate.py                    peak memory on 50,000 synthetic files
benchmarks/locate.py --checkout DIR     cold and warm calls on a real repository
benchmarks/locate.py --issues FILE --mirrors DIR [--only OWNER/NAME ...] [--rag]
"""

import argparse
import functools
import itertools
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from patchloop.context.roles import FileRole, classify_role
from patchloop.text import decode_text, encode_text, read_text_file

CUTOFFS = (1, 3, 5, 10)
SPEED_QUERY_COUNT = 21  # one cold call and 20 warm calls


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float  # of the largest process


def run_git(repo, *args):
    process = subprocess.run(["git", "-C", repo, *args], capture_output=True, check=True)
    return decode_text(process.stdout)


def run_locate(repo, issue, home, *options):
    """Run the command in a new process. Return the ranked paths and a `ResourceUsage`."""
    (home / "issue.md").write_bytes(encode_text(issue))
    command = [sys.executable, "-m", "patchloop", "locate", "--repo", repo, "--json", *options]
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*command, "--issue-file", home / "issue.md"],
        stdout=subprocess.PIPE,
        env={**os.environ, "PATCHLOOP_HOME": str(home)},
    ) as process:
        paths = [file["path"] for file in json.load(process.stdout)["files"]]
        rusage = os.wait4(process.pid, 0)[2]
    wall_seconds = time.perf_counter() - start_time
    megabytes = rusage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return paths, ResourceUsage(wall_seconds, rusage.ru_utime + rusage.ru_stime, megabytes)


@contextmanager
def sample_memory():
    """Yield a list that receives the total RSS of children and grandchildren, in MB, at 10 Hz."""
    samples, stop_event = [], threading.Event()

    def collect_samples():
        while not stop_event.wait(0.1):
            listing = subprocess.check_output(["ps", "-Ao", "pid=,ppid=,rss="])
            rows = [list(map(int, line.split())) for line in listing.splitlines()]
            parent_pids = {os.getpid()} | {pid for pid, ppid, _ in rows if ppid == os.getpid()}
            samples.append(sum(rss for _, ppid, rss in rows if ppid in parent_pids) * 1024 / 1e6)

    with ThreadPoolExecutor() as executor:
        sampler = executor.submit(collect_samples)
        try:
            yield samples
        finally:
            stop_event.set()
            sampler.result()


def measure_speed(repo, issues, home):
    """Print the resource usage. Return the cold and the median warm wall time, in seconds."""
    print(f"{len(run_git(repo, 'ls-files').splitlines()):,} files")
    cold, *warm = [run_locate(repo, issue, home)[1] for issue in issues]
    warm_median = ResourceUsage(*map(statistics.median, zip(*warm, strict=True)))
    row_format = "{:32}{:6.2f} s {:6.2f} s of CPU {:5.0f} MB in the largest process"
    print(row_format.format("first call", *cold))
    print(row_format.format(f"later calls, median of {len(warm)}", *warm_median))
    return cold.wall_seconds, warm_median.wall_seconds


def list_longest_messages(repo):
    """Return commit messages to use as issues, so that each call has a different query."""
    messages = run_git(repo, "log", "-3000", "--format=%B%x00").split("\0")
    return sorted(messages, key=len, reverse=True)[:SPEED_QUERY_COUNT]


def create_synthetic_repository(root, file_count):
    """Commit files of about 5 kB with Zipf-distributed words. Return queries for them."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdeilmnoprstu", k=6)) for _ in range(30_000)]
    cumulative_weights = list(itertools.accumulate(1 / (rank + 10) for rank in range(len(words))))
    sample_words = functools.partial(rng.choices, words, cum_weights=cumulative_weights)
    function_template = "def {}_{}({}, {}):\n    # {} {} {} {}\n    return {}.{}_{}({})\n\n\n"
    for index in range(file_count):
        path = root / words[index % 50] / words[index % 999] / f"{words[index % 9973]}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text((function_template * 40).format(*sample_words(k=480)))
    identity = ("-c", "user.name=A", "-c", "user.email=a@example.invalid")
    run_git(root, "init", "-q")
    run_git(root, "add", ".")
    run_git(root, *identity, "commit", "-qm", "Start")
    return [" ".join(sample_words(k=100)) for _ in range(6)]


@functools.lru_cache(maxsize=5000)
def count_terms(text):
    """Return the frequency of each term, and their total."""
    term_counts = Counter()
    for word, count in Counter(re.findall(r"[A-Za-z_]\w*", text)).items():
        for term in {word.lower(), *map(str.lower, re.findall(r"[A-Z]?[a-z]+", word))}:
            term_counts[term] += count
    return term_counts, term_counts.total()


def rank_with_bm25(repo, issue):
    documents = {
        path: count_terms(read_text_file(repo / path))
        for path in run_git(repo, "ls-files", "-z").split("\0")
        if classify_role(path) is FileRole.CODE and (repo / path).is_file()
    }
    mean_length = statistics.mean(length for _, length in documents.values())
    scores = Counter()
    for term, query_count in count_terms(issue)[0].items():
        paths = [path for path, (counts, _) in documents.items() if term in counts]
        idf = math.log(1 + (len(documents) - len(paths) + 0.5) / (len(paths) + 0.5))
        for path in paths:
            counts, length = documents[path]
            length_norm = 0.3 + 0.9 * length / mean_length
            scores[path] += query_count * idf / (1 + length_norm / counts[term])
    return [path for path, _ in scores.most_common(max(CUTOFFS))]


def checkout_base_commit(issue, mirrors_directory, work_directory):
    name = issue["repo"].replace("/", "+")
    if not (clone := work_directory / name).exists():
        mirror_names = (name, "swe-bench+" + issue["repo"].replace("/", "__"))
        paths = [mirrors_directory / each / sub for each in mirror_names for sub in ("repo", ".")]
        mirror = next(filter(Path.is_dir, paths))
        run_git(work_directory, "clone", "--shared", "--no-checkout", mirror, name)
    run_git(clone, "checkout", "--force", "--detach", issue["base_commit"])
    return clone


def measure_accuracy(issues, mirrors_directory, work_directory, rag):
    """Print the hit rates. Return, by language group and method, each issue's hit per cutoff."""
    hits = defaultdict(list)
    for issue in issues:
        repo, text = checkout_base_commit(issue, mirrors_directory, work_directory), issue["issue"]
        rankings = {
            "BM25": rank_with_bm25(repo, text),
            "locate": run_locate(repo, text, work_directory)[0],
        }
        if rag:
            rankings["locate --rag"] = run_locate(repo, text, work_directory, "--rag")[0]
        group = "Python" if issue["language"] == "python" else "others"
        gold_files = set(issue["gold_files"])
        for method, paths in rankings.items():
            hits[group, method].append([gold_files <= set(paths[:cutoff]) for cutoff in CUTOFFS])
    print(f"{'':22}{'n':>5}", *(f"{f'top {cutoff}':>7}" for cutoff in CUTOFFS))
    for (group, method), rows in sorted(hits.items()):
        rates = (f"{100 * statistics.mean(column):7.1f}" for column in zip(*rows, strict=True))
        print(f"{group:8}{method:14}{len(rows):5}", *rates)
    return hits


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    for option in ("--checkout", "--issues", "--mirrors"):
        parser.add_argument(option, type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--rag", action="store_true")
    parser.add_argument("--files", type=int, default=50_000)
    args = parser.parse_args()
    issues = list(map(json.loads, args.issues.read_bytes().splitlines())) if args.issues else []
    issues = [issue for issue in issues if not args.only or issue["repo"] in args.only]
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        if args.checkout:
            queries = [issue["issue"] for issue in issues[:SPEED_QUERY_COUNT]]
            queries = queries or list_longest_messages(args.checkout)
            measure_speed(args.checkout, queries, work_directory)
        elif issues:
            measure_accuracy(issues, args.mirrors, work_directory, args.rag)
        else:
            queries = create_synthetic_repository(work_directory / "large", args.files)
            with sample_memory() as samples:
                measure_speed(work_directory / "large", queries, work_directory)
            print(f"at most {max(samples):.0f} MB in all processes together")


if __name__ == "__main__":
    main()
