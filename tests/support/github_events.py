"""Webhook events for the fake GitHub server. An event is a pair of its name and its payload."""

import hmac
import uuid


def _build_payload(repo, action, sender, **fields):
    return {
        "action": action,
        "repository": {"full_name": repo.name},
        "sender": {"login": sender},
        **fields,
    }


def build_label_event(repo, number, label="patchloop", sender="tess"):
    fields = {"issue": repo.issues[number], "label": {"name": label}}
    return "issues", _build_payload(repo, "labeled", sender, **fields)


def build_comment_event(repo, number, text, sender="tess"):
    """Also add the comment to the issue."""
    fields = {"issue": repo.issues[number], "comment": repo.add_comment(number, text, sender)}
    return "issue_comment", _build_payload(repo, "created", sender, **fields)


def build_review_event(repo, pull, state="changes_requested", sender="tess"):
    fields = {"pull_request": pull, "review": {"state": state, "body": None}}
    return "pull_request_review", _build_payload(repo, "submitted", sender, **fields)


def build_signed_headers(event_name, body, secret, delivery_id=None):
    return {
        "X-GitHub-Event": event_name,
        "X-GitHub-Delivery": delivery_id or str(uuid.uuid4()),
        "X-Hub-Signature-256": "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest(),
    }
