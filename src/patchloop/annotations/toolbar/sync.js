// Synchronizes this page's annotations with the server. New annotations and replies go through an
// outbox in localStorage, so they survive a reload and server downtime.

const REQUEST_TIMEOUT_MS = 15_000;
const MIN_RETRY_DELAY_MS = 250;
const MAX_RETRY_DELAY_MS = 3000;
const OUTBOX_KEY_PREFIX = "out:";

const connection = {
  status: "connecting", // or "online", "offline", "unauthorized"
  pageKey: null,
  sessionId: null,
  eventSource: null,
  annotations: new Map(),
  attemptNumber: 0,
};
let isFlushingOutbox = false;

// A page is identified by its path and hash route, without the query.
function getPageKey() {
  return location.pathname + (location.hash.match(/^#!?\/[^?]*/)?.[0] ?? "");
}

// Returns the JSON response. For an HTTP error, throws an Error that has `status`.
async function sendRequest(method, path, body) {
  const isBlob = body instanceof Blob;
  const response = await fetch(SERVER_URL + path, {
    method,
    credentials: "include",
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    headers: body && { "Content-Type": isBlob ? body.type : "application/json" },
    body: isBlob ? body : JSON.stringify(body),
  });
  const result = await response.json();
  if (!response.ok) throw Object.assign(new Error(result.error), { status: response.status });
  return result;
}

async function fetchSessionId(url) {
  const body = { url, projectId: SCRIPT_ELEMENT.dataset.project, reuse: true };
  return (await sendRequest("POST", "/sessions", body)).id;
}

function setConnectionStatus(status) {
  connection.status = status;
  renderToolbar();
}

function closeConnection() {
  connection.eventSource?.close();
  connection.sessionId = null;
}

function applyEvent({ type, payload }) {
  if (type === "annotation.deleted") connection.annotations.delete(payload.id);
  else connection.annotations.set(payload.id, payload);
}

async function connectToServer(retryDelay = MIN_RETRY_DELAY_MS) {
  const attemptNumber = ++connection.attemptNumber;
  const isLatestAttempt = () => attemptNumber === connection.attemptNumber;
  const scheduleRetry = (error) => {
    if (!isLatestAttempt()) return;
    closeConnection();
    setConnectionStatus(error.status === 401 ? "unauthorized" : "offline");
    const nextDelay = Math.min(retryDelay * 2, MAX_RETRY_DELAY_MS);
    setTimeout(() => isLatestAttempt() && connectToServer(nextDelay), retryDelay);
  };

  closeConnection();
  if (connection.pageKey !== getPageKey()) {
    connection.pageKey = getPageKey();
    connection.annotations = new Map();
  }
  // A browser allows six connections per server across all tabs, so hidden tabs disconnect.
  if (document.hidden) return;
  try {
    const sessionId = await fetchSessionId(location.href);
    if (!isLatestAttempt()) return;
    const eventSource = new EventSource(`${SERVER_URL}/sessions/${sessionId}/events`, {
      withCredentials: true,
    });
    let eventsBeforeSnapshot = [];
    const handleEvent = ({ data }) => {
      const event = JSON.parse(data);
      eventsBeforeSnapshot?.push(event);
      announceUpdate(connection.annotations.get(event.payload.id), event.payload);
      applyEvent(event);
      renderToolbar();
    };
    const applySnapshot = ({ annotations }) => {
      if (!isLatestAttempt()) return;
      connection.annotations = new Map(
        annotations.map((annotation) => [annotation.id, annotation]),
      );
      eventsBeforeSnapshot.forEach(applyEvent);
      eventsBeforeSnapshot = null;
      retryDelay = MIN_RETRY_DELAY_MS;
      setConnectionStatus("online");
      flushOutbox();
    };
    for (const action of ["created", "updated", "deleted"]) {
      eventSource.addEventListener(`annotation.${action}`, handleEvent);
    }
    // Fetch the snapshot after the stream has opened, so that no update is missed in between.
    eventSource.onopen = () =>
      sendRequest("GET", `/sessions/${sessionId}`).then(applySnapshot, scheduleRetry);
    eventSource.onerror = scheduleRetry;
    Object.assign(connection, { eventSource, sessionId });
  } catch (error) {
    scheduleRetry(error);
  }
}

function listOutboxEntries() {
  return persistentStorage
    .listKeys(OUTBOX_KEY_PREFIX)
    .map((key) => ({ ...persistentStorage.getItem(key), key }));
}

// Queues `body` as a new annotation, or as a message for the annotation with the id `replyTo`.
function addToOutbox(body, replyTo) {
  const timestamp = Date.now();
  const id = timestamp.toString(36) + Math.random().toString(36).slice(2, 10);
  const entry = { replyTo, page: connection.pageKey, body: { ...body, id, timestamp } };
  persistentStorage.setItem(OUTBOX_KEY_PREFIX + id, entry);
  flushOutbox();
  renderToolbar();
}

async function sendOutboxEntry({ page, body, replyTo }) {
  if (replyTo) return sendRequest("POST", `/annotations/${replyTo}/thread`, body);
  const sessionId =
    (page === connection.pageKey && connection.sessionId) || (await fetchSessionId(body.url));
  return sendRequest("POST", `/sessions/${sessionId}/annotations`, body);
}

// Sends entries in order. An entry that the server rejects stays in the outbox with its `error`.
async function flushOutbox() {
  if (isFlushingOutbox) return;
  isFlushingOutbox = true;
  let entry;
  while ((entry = listOutboxEntries().find(({ error }) => !error))) {
    try {
      const saved = await sendOutboxEntry(entry);
      if (entry.page === connection.pageKey && !connection.annotations.has(saved.id)) {
        connection.annotations.set(saved.id, saved);
      }
      persistentStorage.removeItem(entry.key);
      if (activeCard.id === entry.body.id) showThread(saved.id);
    } catch (error) {
      const isRetryable = !error.status || error.status === 401 || error.status >= 500;
      if (isRetryable) {
        if (connection.status === "online") setTimeout(flushOutbox, MAX_RETRY_DELAY_MS);
        break;
      }
      persistentStorage.setItem(entry.key, { ...entry, error: error.message });
    }
    renderToolbar();
  }
  isFlushingOutbox = false;
}

// Returns this page's annotations, oldest first, merged with the outbox. Each one also has its
// display `number` and `state`, which is its status, "unsent" or "question".
function listPageAnnotations() {
  const saved = [...connection.annotations.values()];
  const entries = listOutboxEntries().filter(({ page }) => page === connection.pageKey);
  const unsent = entries
    .filter(
      ({ replyTo, body }) =>
        !replyTo && !saved.some(({ timestamp }) => timestamp === body.timestamp),
    )
    .map(({ body, key, error }) => ({ ...body, status: "unsent", outboxKey: key, error }));
  return [...saved, ...unsent]
    .sort((first, second) => first.timestamp - second.timestamp)
    .map((annotation, index) => {
      const thread = annotation.thread ?? [];
      const unsentReplies = entries
        .filter(
          ({ replyTo, body }) =>
            replyTo === annotation.id && !thread.some(({ id }) => id === body.id),
        )
        .map(({ body, error }) => ({ ...body, deliveryStatus: error ?? "Not sent yet" }));
      const isActive = annotation.status === "pending" || annotation.status === "acknowledged";
      const awaitsAnswer = isActive && thread.at(-1)?.question && !unsentReplies.length;
      return {
        ...annotation,
        number: index + 1,
        state: awaitsAnswer ? "question" : annotation.status,
        thread: [...thread, ...unsentReplies],
      };
    });
}

function isAnnotationOpen({ state }) {
  return state !== "resolved" && state !== "dismissed";
}
