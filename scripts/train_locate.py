"""Train the ranker of `patchloop locate`, and evaluate it on held-out repositories.

    .venv/bin/python scripts/train_locate.py ISSUES.jsonl --mirrors DIR --work DIR [--save]

docs/locate.md describes the inputs. Features are cached in `features` under the work directory:
delete it after changing how a signal is computed.
"""

import argparse
import asyncio
import json
import pickle
import re
import subprocess
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from patchloop.context import ranker
from patchloop.context.cache import SegmentCache
from patchloop.context.candidates import CandidateSet
from patchloop.context.checkout import CheckoutSnapshot
from patchloop.context.index import RepositoryIndex
from patchloop.context.query import IssueQuery
from patchloop.context.roles import FileRole, classify_role
from patchloop.text import decode_text

SIGNALS = """
    text title prose rare title_coverage passage passage_next passage_title quoted names
    names_title defines defines_best defines_title path path_title name_title name_prose
    mentioned mentioned_title module frame frame_depth history history_title history_words
    changes fixes recent test_name test_history referenced imported rare_code rare_title
    non_code_cochange cochange language called size functions issue_length is_package_index
    is_declaration is_example is_test is_docs is_data
""".split()  # noqa: SIM905
MINED_EXAMPLES_PER_SNAPSHOT = 40
MINED_EXAMPLE_WEIGHT = 0.7
ENSEMBLE_SIZE = 3
HIDDEN_UNITS = 8
TRAINING_STEPS = 400
BATCH_SIZE = 64
WEIGHT_DECAY = 0.04
CUTOFFS = (1, 3, 5, 10)


def run_git(repo, *args):
    return subprocess.run(["git", "-C", repo, *args], capture_output=True, check=True).stdout


def find_mirror(mirrors_directory, repo):
    names = (repo.replace("/", "+"), "swe-bench+" + repo.replace("/", "__"))
    paths = [mirrors_directory / name / subpath for name in names for subpath in ("repo", ".")]
    return next(path for path in paths if path.is_dir())


def get_commit_time(repo, commit):
    return int(run_git(repo, "log", "-1", "--format=%ct", commit))


def mine_commits(mirror, issue):
    """Turn the commits after an issue's base into more issues for that base. They have no id."""
    revision_range = f"{issue['base_commit']}..HEAD"
    listing = run_git(mirror, "rev-list", "--no-merges", "--reverse", revision_range)
    if not (commit_ids := listing.decode().split()[:250]):
        return []
    options = ("--no-walk", "--no-renames", "--diff-filter=M", "--name-only", "--format=%x00%B%x00")
    fields = decode_text(run_git(mirror, "log", *options, *commit_ids)).split("\0")
    mined = []
    for message, names in zip(fields[1::2], fields[2::2], strict=True):
        # A scope prefix in the subject leaks the location, which a real issue would not.
        text = re.sub(r"^\S+: ", "", re.sub(r"(?im)^[\w-]+-by: .*", "", message)).strip()
        paths = names.split()
        gold_files = [path for path in paths if classify_role(path) is FileRole.CODE] or paths
        if len(text) > 30 and 1 <= len(gold_files) <= 3:
            mined.append({**issue, "id": None, "issue": text, "gold_files": gold_files})
    # Long messages about code resemble issues most. A few others cover non-code targets.
    mined.sort(key=lambda row: -len(row["issue"]))
    code_rows = [row for row in mined if classify_role(row["gold_files"][0]) is FileRole.CODE]
    other_rows = [row for row in mined if row not in code_rows]
    return code_rows[:MINED_EXAMPLES_PER_SNAPSHOT] + other_rows[::8][:8]


async def extract_examples(mirror, issues, cache):
    """Return each issue and mined commit with its candidates' `paths` and `features`."""
    issues = sorted(issues, key=lambda issue: get_commit_time(mirror, issue["base_commit"]))
    mined_issue_ids = {issues[position]["id"] for position in (0, len(issues) // 2, -1)}
    examples = []
    for issue in issues:
        commit = issue["base_commit"]
        # The format of `git ls-files --stage -t`, so that no checkout is needed.
        listing_format = "--format=H %(objectmode) %(objectname) 0%x09%(path)"
        listing = run_git(mirror, "ls-tree", "-rz", listing_format, commit)
        checkout = CheckoutSnapshot(mirror, commit, listing)
        index = await RepositoryIndex.from_checkout(checkout, cache)
        mined = mine_commits(mirror, issue) if issue["id"] in mined_issue_ids else []
        for row in [issue, *mined]:
            candidates = await CandidateSet.from_query(index, IssueQuery.from_text(row["issue"]))
            paths = [index.paths[file_id] for file_id in candidates.file_ids]
            features = np.array(ranker.build_features(candidates, SIGNALS), np.float32)
            examples.append({**row, "paths": paths, "features": features})
    return examples


def load_examples(issues_path, mirrors_directory, work_directory):
    issues_by_repo = defaultdict(list)
    for line in issues_path.read_bytes().splitlines():
        issue = json.loads(line)
        issues_by_repo[issue["repo"]].append(issue)
    (work_directory / "features").mkdir(parents=True, exist_ok=True)
    examples = []
    for repo, issues in issues_by_repo.items():
        cache_path = work_directory / "features" / repo.replace("/", "+")
        if not cache_path.exists():
            print("reading", repo, flush=True)
            operation = partial(extract_examples, find_mirror(mirrors_directory, repo), issues)
            extracted = asyncio.run(SegmentCache.run_with_recovery(work_directory, operation))
            cache_path.write_bytes(pickle.dumps(extracted))
        examples += pickle.loads(cache_path.read_bytes())
    return examples


def train_ranker(examples, seed):
    """Train an ensemble on standardized features, and merge it into one network."""
    examples = [each for each in examples if set(each["gold_files"]) & set(each["paths"])]
    all_features = np.concatenate([example["features"] for example in examples])
    mean, deviation = all_features.mean(0), all_features.std(0) + 0.1
    # Padded to the largest candidate count. Padding is in neither mask.
    max_candidates = max(len(example["paths"]) for example in examples)
    features = np.zeros((len(examples), max_candidates, len(mean) + 1), np.float32)
    positive_mask = np.zeros(features.shape[:2], np.float32)
    negative_mask = np.zeros(features.shape[:2], np.float32)
    for index, example in enumerate(examples):
        count = len(example["paths"])
        features[index, :count] = np.c_[(example["features"] - mean) / deviation, np.ones(count)]
        positive_mask[index, :count] = [path in example["gold_files"] for path in example["paths"]]
        negative_mask[index, :count] = 1 - positive_mask[index, :count]
    # Down-weight large repositories, so that none dominates by its number of issues.
    groups = [(example["repo"], bool(example["id"])) for example in examples]
    group_sizes = Counter(groups)
    sample_weights = np.array(
        [
            (1 if is_issue else MINED_EXAMPLE_WEIGHT) / group_sizes[repo, is_issue] ** 0.3
            for repo, is_issue in groups
        ]
    )
    sample_weights /= sample_weights.sum()
    networks = [
        fit_network(features, positive_mask, negative_mask, sample_weights, network_seed)
        for network_seed in range(seed * ENSEMBLE_SIZE, (seed + 1) * ENSEMBLE_SIZE)
    ]

    def undo_standardization(row):
        weights = row[:-1] / deviation
        return np.r_[weights, row[-1] - weights @ mean].astype(float).round(4).tolist()

    direct, hidden, output = zip(*networks, strict=True)
    return ranker.Ranker(
        signals=SIGNALS,
        direct=undo_standardization(np.mean(direct, axis=0)),
        hidden=[undo_standardization(row) for row in np.concatenate(hidden)],
        output=(np.concatenate(output) / ENSEMBLE_SIZE).astype(float).round(4).tolist(),
    )


def fit_network(features, positive_mask, negative_mask, sample_weights, seed):
    """Fit one network with Adam."""
    rng = np.random.default_rng(seed)
    feature_count = features.shape[2]
    shapes = [feature_count, (HIDDEN_UNITS, feature_count), HIDDEN_UNITS]
    parameters = [rng.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]
    first_moments, second_moments = [0, 0, 0], [0, 0, 0]
    for step in range(1, TRAINING_STEPS + 1):
        batch = rng.choice(len(features), BATCH_SIZE, p=sample_weights)
        inputs = features[batch].reshape(-1, feature_count)
        positives, negatives = positive_mask[batch], negative_mask[batch]
        gradients = compute_gradients(parameters, inputs, positives, negatives)
        learning_rate = 0.02 * min(step / 20, 1 - step / TRAINING_STEPS)
        for index, loss_gradient in enumerate(gradients):
            gradient = loss_gradient + WEIGHT_DECAY * parameters[index]
            first_moments[index] = 0.9 * first_moments[index] + 0.1 * gradient
            second_moments[index] = 0.99 * second_moments[index] + 0.01 * gradient**2
            scale = np.sqrt(second_moments[index] / (1 - 0.99**step)) + 1e-8
            parameters[index] -= learning_rate * first_moments[index] / scale
    return parameters


def compute_gradients(parameters, inputs, positives, negatives):
    """The loss is the softmax cross-entropy of each gold file against all non-gold candidates."""
    direct, hidden, output = parameters
    activations = np.maximum(inputs @ hidden.T, 0)
    logits = (inputs @ direct + activations @ output).reshape(BATCH_SIZE, -1)
    odds = np.exp(logits - logits.max(1, keepdims=True)) + 1e-20
    negative_odds = (odds * negatives).sum(1, keepdims=True) + 1e-20
    errors = positives * negative_odds / (odds + negative_odds) / positives.sum(1, keepdims=True)
    negative_gradient = errors.sum(1, keepdims=True) * odds * negatives / negative_odds
    logit_gradient = (negative_gradient - errors).ravel() / BATCH_SIZE
    hidden_gradient = (np.outer(logit_gradient, output) * (activations > 0)).T @ inputs
    return [logit_gradient @ inputs, hidden_gradient, logit_gradient @ activations]


def rank_paths(model, example):
    inputs = np.c_[example["features"], np.ones(len(example["features"]))]
    logits = inputs @ model.direct + np.maximum(inputs @ np.array(model.hidden).T, 0) @ model.output
    roles = [classify_role(path) for path in example["paths"]]
    probabilities = ranker.convert_to_probabilities(logits.tolist(), roles)
    order = np.argsort(np.negative(probabilities), kind="stable")
    return [example["paths"][index] for index in order]


def cross_validate(examples, seed):
    """Yield each issue with its ranking by a model trained on the other repositories."""
    for repo in sorted({example["repo"] for example in examples}):
        model = train_ranker([example for example in examples if example["repo"] != repo], seed)
        for example in examples:
            if example["repo"] == repo and example["id"]:
                yield example, rank_paths(model, example)


def print_report(results):
    hits_by_group = defaultdict(list)
    for example, paths in results:
        gold_files = set(example["gold_files"])
        hits = [gold_files <= set(paths[:cutoff]) for cutoff in (*CUTOFFS, len(paths))]
        groups = [example["repo"], f" {example['language']}"]  # the space sorts languages first
        if example["language"] != "python":
            groups.append(" not python")
        for group in groups:
            hits_by_group[group].append(hits)
    print(f"{'':28}{'n':>5}", *(f"{f'top {cutoff}':>7}" for cutoff in CUTOFFS), "in candidates")
    for group, hits in sorted(hits_by_group.items()):
        print(f"{group:28}{len(hits):5}", *(f"{100 * rate:7.1f}" for rate in np.mean(hits, 0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("issues", type=Path)
    parser.add_argument("--mirrors", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--save", action="store_true", help="train on all data; write ranker.json")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    examples = load_examples(args.issues, args.mirrors, args.work)
    if args.save:
        model = train_ranker(examples, args.seed)
        ranker.WEIGHTS_PATH.write_bytes(msgspec.json.encode(model) + b"\n")
    mined_count = sum(not example["id"] for example in examples)
    print(f"{mined_count} mined commits. Each repository held out in turn:")
    print_report(cross_validate(examples, args.seed))


if __name__ == "__main__":
    main()
