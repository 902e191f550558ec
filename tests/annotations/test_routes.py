import json
import socket

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from patchloop.annotations import Annotation, Message, Session
from tests.support.server import PAGE_URL, build_annotation_body

JSON_HEADERS = {"Content-Type": "application/json"}
PNG_HEADERS = {"Content-Type": "image/png"}
RECT = {"x": 1.5, "y": 2, "width": 30.25, "height": 40}
# The kinds of annotation that the Agentation toolbar sends.
FIELDS_BY_KIND = {
    "click": {"id": "1700000000001", "boundingBox": RECT, "cssClasses": "", "attributes": {}},
    "text": {"selectedText": "Größe 緑 🍵", "reactComponents": "<App> <Intro>", "isFixed": False},
    "multi-select": {
        "elementPath": "multi-select",
        "isMultiSelect": True,
        "elementBoundingBoxes": [RECT],
    },
    "area": {"element": "Area selection", "elementPath": "region at (1, 2)", "comment": ""},
    "frame": {"frame": {"path": [{"index": 0, "url": "/inner"}], "x": 1, "y": 2, "fixed": False}},
    "placement": {
        "id": "dp-1-a",
        "url": "/shop?a=1",
        "kind": "placement",
        "placement": {"componentType": "card", "width": 1, "height": 2, "scrollY": 0},
    },
    "rearrange": {"kind": "rearrange", "rearrange": {"selector": "#a", "currentRect": RECT}},
    "nulls": {"id": None, "intent": None, "severity": None, "thread": None, "frame": None},
    "unknown-field": {"unknownField": {"list": [1, None, "two"]}},
}


@pytest.fixture
def annotation_path(shared_server):
    return f"/annotations/{shared_server.create_annotation()['id']}"


def test_health_and_status(shared_server):
    assert shared_server.get_json("/health") == {"status": "ok", "mode": "local"}
    assert shared_server.get_json("/status")["uptime"] > 0


def test_toolbar_script_is_under_30_kb_gzipped(shared_server):
    response = shared_server.http.get("/toolbar.js")
    assert response.headers["content-type"] == "text/javascript; charset=utf-8"
    assert "patchloop-toolbar" in response.text
    assert response.num_bytes_downloaded < 30_000


def test_new_session_is_listed_first(shared_server):
    shared_server.create_session()
    session = shared_server.post_json("/sessions", url=PAGE_URL, projectId="shop")
    assert (session["url"], session["status"], session["projectId"]) == (PAGE_URL, "active", "shop")
    assert shared_server.get_json("/sessions")[0] == session
    assert shared_server.get_json("/sessions?limit=1") == [session]


@pytest.mark.parametrize("fields", FIELDS_BY_KIND.values(), ids=FIELDS_BY_KIND)
def test_annotation_is_stored_with_all_its_fields(shared_server, fields):
    session_id = shared_server.create_session()
    body = build_annotation_body(**fields, status="resolved", sessionId="other")
    response = shared_server.http.post(
        f"/sessions/{session_id}/annotations", json={**body, "_syncedTo": "x"}
    )
    annotation = response.json()
    assert response.status_code == 201
    assert annotation["id"] != body.get("id")
    generated_fields = {"id": annotation["id"], "createdAt": annotation["createdAt"]}
    assert annotation == {**body, **generated_fields, "sessionId": session_id, "status": "pending"}
    assert shared_server.get_json(f"/annotations/{annotation['id']}") == annotation
    pending = shared_server.get_json(f"/sessions/{session_id}/pending")
    assert pending == {"count": 1, "annotations": [annotation]}


def test_patch_ignores_fields_that_are_not_editable(shared_server):
    original = shared_server.create_annotation()
    body = build_annotation_body(id="dp-1", x=70, comment="Darker", element="other", timestamp=99)
    edited = shared_server.http.patch(f"/annotations/{original['id']}", json=body).json()
    assert edited == {**original, "x": 70, "comment": "Darker", "updatedAt": edited["updatedAt"]}


def test_delete_removes_the_annotation(shared_server):
    annotation = shared_server.create_annotation()
    path = f"/annotations/{annotation['id']}"
    assert shared_server.http.delete(path).json() == {
        "deleted": True,
        "annotationId": annotation["id"],
    }
    assert shared_server.http.delete(path).status_code == 404
    assert shared_server.get_json(f"/sessions/{annotation['sessionId']}")["annotations"] == []


def test_session_lists_every_status_by_timestamp(shared_server):
    session_id = shared_server.create_session()
    later, earlier = (
        shared_server.create_annotation(session_id, timestamp=time) for time in (30, 10)
    )
    closed = shared_server.http.patch(
        f"/annotations/{earlier['id']}", json={"status": "resolved"}
    ).json()
    assert shared_server.get_json(f"/sessions/{session_id}")["annotations"] == [closed, later]
    assert shared_server.get_json(f"/sessions/{session_id}/pending")["annotations"] == [later]


def test_unknown_session_has_no_pending_annotations(shared_server):
    assert shared_server.get_json("/sessions/none/pending") == {"count": 0, "annotations": []}


def test_repeated_upload_returns_the_stored_annotation(shared_server):
    session_id = shared_server.create_session()
    stored = shared_server.create_annotation(session_id, id="a", timestamp=1)
    assert shared_server.create_annotation(session_id, id="a", timestamp=1) == stored
    assert shared_server.create_annotation(session_id, **stored) == stored


def test_uploads_that_differ_in_session_id_or_timestamp_are_all_stored(shared_server):
    session_id = shared_server.create_session()
    annotations = [
        shared_server.create_annotation(session_id, id="a", timestamp=1),
        shared_server.create_annotation(session_id, id="a", timestamp=2),
        shared_server.create_annotation(shared_server.create_session(), id="a", timestamp=1),
        shared_server.create_annotation(session_id, timestamp=1),
        shared_server.create_annotation(session_id, timestamp=1),
    ]
    assert len({annotation["id"] for annotation in annotations}) == 5


def test_acknowledge_sets_the_status(shared_server, annotation_path):
    assert (
        shared_server.http.post(f"{annotation_path}/acknowledge").json()["status"] == "acknowledged"
    )


@pytest.mark.parametrize(
    ("action", "body", "expected_status", "expected_message"),
    [
        ("resolve", {"summary": "Now green"}, "resolved", "Resolved: Now green"),
        ("dismiss", {"reason": "Off brand"}, "dismissed", "Dismissed: Off brand"),
    ],
)
def test_closing_adds_an_agent_message(
    shared_server, annotation_path, action, body, expected_status, expected_message
):
    closed = shared_server.post_json(f"{annotation_path}/{action}", **body)
    assert (closed["status"], closed["resolvedBy"]) == (expected_status, "agent")
    assert closed["resolvedAt"].endswith("Z")
    [message] = closed["thread"]
    assert (message["role"], message["content"]) == ("agent", expected_message)


@pytest.mark.parametrize("action", ["acknowledge", "dismiss"])
def test_resolved_annotation_rejects_another_status(shared_server, annotation_path, action):
    resolved = shared_server.post_json(f"{annotation_path}/resolve")
    assert (
        shared_server.http.post(f"{annotation_path}/{action}", json={"reason": "No"}).status_code
        == 409
    )
    assert shared_server.get_json(annotation_path) == resolved


def test_human_message_reopens_a_closed_annotation(shared_server, annotation_path):
    shared_server.post_json(f"{annotation_path}/resolve")
    reopened = shared_server.post_json(
        f"{annotation_path}/thread", role="human", content="Too dark"
    )
    assert reopened["status"] == "pending"
    assert "resolvedAt" not in reopened


def test_repeated_message_id_adds_nothing(shared_server, annotation_path):
    message = {"role": "human", "content": "Too dark", "id": "m1"}
    updated = shared_server.post_json(f"{annotation_path}/thread", **message)
    assert shared_server.post_json(f"{annotation_path}/thread", **message) == updated


def test_pending_with_a_limit_is_paged_by_priority(shared_server):
    session_id = shared_server.create_session()
    for severity in ("suggestion", None, "blocking", "important"):
        shared_server.create_annotation(session_id, severity=severity)
    page = shared_server.get_json(f"/sessions/{session_id}/pending?limit=2&offset=1")
    assert [annotation["severity"] for annotation in page["annotations"]] == [None, "important"]
    assert (page["count"], page["total"]) == (2, 4)


@pytest.mark.parametrize(("limit", "first_index"), [(0, 3), (2, 1), (9, 0)])
def test_session_with_a_limit_has_its_newest_annotations(shared_server, limit, first_index):
    session_id = shared_server.create_session()
    annotations = [
        shared_server.create_annotation(session_id, timestamp=time) for time in (1, 2, 3)
    ]
    session = shared_server.get_json(f"/sessions/{session_id}?limit={limit}")
    assert (session["total"], session["annotations"]) == (3, annotations[first_index:])


def test_project_parameter_selects_a_project_id_or_a_host(shared_server):
    blog = shared_server.create_annotation(shared_server.create_session(PAGE_URL, projectId="blog"))
    wiki = shared_server.create_annotation(shared_server.create_session("http://localhost:8002/a"))
    assert shared_server.get_json("/pending?project=blog")["annotations"] == [blog]
    assert shared_server.post_json("/watch?project=localhost:8002")["annotations"] == [wiki]


FIELD_NAMES = st.sampled_from(
    [*Annotation.__struct_encode_fields__, *Message.__struct_encode_fields__]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(FIELD_NAMES, values, max_size=2),
    max_leaves=4,
)


@pytest.mark.slow
@given(st.dictionaries(FIELD_NAMES, JSON_VALUES, min_size=1, max_size=2))
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
def test_arbitrary_fields_cause_no_server_error_and_leave_the_session_valid(shared_server, fields):
    annotation = shared_server.create_annotation()
    session_path = f"/sessions/{annotation['sessionId']}"
    body = json.dumps(build_annotation_body(role="human", content="More", reason="No") | fields)
    for method, path in [
        ("POST", f"{session_path}/annotations"),
        ("PATCH", f"/annotations/{annotation['id']}"),
        ("POST", f"/annotations/{annotation['id']}/thread"),
        ("POST", f"/annotations/{annotation['id']}/dismiss"),
    ]:
        response = shared_server.http.request(method, path, content=body, headers=JSON_HEADERS)
        assert response.status_code < 500
    msgspec.convert(shared_server.get_json(session_path), Session)


CREATE = "POST {session}/annotations"


@pytest.mark.parametrize(
    ("route", "body", "invalid_field"),
    [
        ("POST /sessions", {}, "url"),
        ("POST /sessions", {"url": 3}, "url"),
        ("POST /sessions", {"url": "http://["}, "url"),
        (CREATE, {"comment": "", "y": 1}, "element"),
        (CREATE, build_annotation_body(x="left"), "x"),
        (CREATE, build_annotation_body(status="banana"), "status"),
        (CREATE, build_annotation_body(timestamp=2**70), "timestamp"),
        (CREATE, build_annotation_body(comment="a" * 100_001), "comment"),
        (CREATE, build_annotation_body(boundingBox={**RECT, "width": "1"}), "boundingBox.width"),
        (CREATE, build_annotation_body(pictures=[{"url": "javascript:1"}]), "pictures[0].url"),
        ("PATCH {annotation}", {"status": "banana"}, "status"),
        ("PATCH {annotation}", {"status": ["pending"]}, "status"),
        ("PATCH {annotation}", {"comment": None}, "comment"),
        ("PATCH {annotation}", {"severity": {}}, "severity"),
        ("PATCH {annotation}", {"thread": [3]}, "thread[0]"),
        ("POST {annotation}/thread", {"role": "robot", "content": "Hi"}, "role"),
        ("POST {annotation}/thread", {"role": "human", "content": " "}, "content"),
        ("POST {annotation}/dismiss", {}, "reason"),
        ("POST {annotation}/resolve", {"summary": 1}, "summary"),
        ("POST /watch", {"timeoutSeconds": -1}, "timeoutSeconds"),
        ("GET /pending?limit=-1", None, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_field_is_named_and_changes_nothing(shared_server, route, body, invalid_field):
    annotation = shared_server.create_annotation()
    session_path = f"/sessions/{annotation['sessionId']}"
    route = route.format(session=session_path, annotation=f"/annotations/{annotation['id']}")
    response = shared_server.http.request(*route.split(), json=body)
    assert response.status_code == 400
    assert f"`{invalid_field}`" in response.json()["error"]
    assert shared_server.get_json(session_path)["annotations"] == [annotation]


def build_nested_body(depth):
    return b'{"url": "a", "nested": %b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        pytest.param(b"{", 400, id="truncated"),
        pytest.param(b"[]", 400, id="array"),
        pytest.param(b'{"url": "\xff"}', 400, id="invalid-utf-8"),
        pytest.param(b'{"url": "a", "n": NaN}', 400, id="nan"),
        pytest.param(build_nested_body(32), 201, id="at-depth-limit"),
        pytest.param(build_nested_body(33), 400, id="over-depth-limit"),
        pytest.param(b"[" * 100_000, 400, id="over-recursion-limit"),
        pytest.param(b'{"url": "%b"}' % (b"a" * 8_000_000), 413, id="over-size-limit"),
        pytest.param(b'\xef\xbb\xbf{\r\n"url": "a"\r\n}\r\n', 201, id="bom-and-crlf"),
        pytest.param(b'{"url": "cut \\ud83d"}', 201, id="lone-surrogate"),
        pytest.param(b'{"url": "a", "wide": [%b[]]}' % (b"[]," * 100), 201, id="many-arrays"),
    ],
)
def test_request_body_validation(shared_server, body, expected_status):
    response = shared_server.http.post("/sessions", content=body, headers=JSON_HEADERS)
    assert response.status_code == expected_status
    assert ("error" in response.json()) == response.is_error


@pytest.mark.parametrize(
    "request_line",
    [
        "GET /sessions/none",
        "GET /sessions/none/events",
        "POST /sessions/none/annotations",
        "GET /annotations/%ff%fe",
        "GET /annotations/1",
        "POST /annotations/none/undo",
        "GET /pictures/..",
        "PUT /sessions",
        # These match no annotation route, so the server loads the dashboard.
        *(
            pytest.param(f"GET {path}", marks=pytest.mark.slow)
            for path in ("//", "/%", "/%00", "/sessions/", "/pictures/..%2fstore.db")
        ),
    ],
)
def test_unknown_path_or_id_is_a_json_404(shared_server, request_line):
    request = f"{request_line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with socket.create_connection(("127.0.0.1", shared_server.port)) as connection:
        connection.sendall(request.encode())
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 404")
    assert json.loads(body)["error"]


def test_character_split_across_chunks_is_decoded(shared_server):
    fields = build_annotation_body(comment="🍵" * 200, padding="🍵" * 100_000)
    body = json.dumps(fields, ensure_ascii=False).encode()
    chunks = (body[start : start + 1001] for start in range(0, len(body), 1001))
    path = f"/sessions/{shared_server.create_session()}/annotations"
    annotation = shared_server.http.post(path, content=chunks, headers=JSON_HEADERS).json()
    assert set(annotation["comment"] + annotation["padding"]) == {"🍵"}


def test_uploaded_picture_can_be_downloaded(shared_server):
    png = b"\x89PNG\r\n\x1a\n and the rest"
    url = shared_server.http.post("/pictures", content=png, headers=PNG_HEADERS).json()["url"]
    response = shared_server.http.get(url)
    assert (response.content, response.headers["content-type"]) == (png, "image/png")


def test_picture_in_another_format_is_rejected(shared_server):
    assert (
        shared_server.http.post("/pictures", content=b"<svg/>", headers=PNG_HEADERS).status_code
        == 415
    )
