// The cards: the composer, a thread, and the annotation list. At most one is open. The composer
// or thread and its draft are saved in sessionStorage, so they survive a reload.

const STATE_LABELS = {
  unsent: "Not sent yet",
  pending: "Waiting for an agent",
  acknowledged: "In progress",
  question: "Needs your answer",
  resolved: "Resolved",
  dismissed: "Dismissed",
};
const REPLY_PLACEHOLDERS = { question: "Answer…", resolved: "Not right yet? Reply to reopen" };

// { kind, element, previousFocus, id?, annotation?, draft?, updateContent? }; empty if none is open.
let activeCard = {};

function openCard(card, label, children) {
  const previousFocus =
    activeCard.previousFocus ?? shadowRoot.activeElement ?? document.activeElement;
  activeCard.element?.remove();
  const element = createElement(
    `section.card.${card.kind}`,
    { role: "dialog", "aria-label": label },
    children,
  );
  activeCard = { ...card, element, previousFocus };
  overlay.append(element);
  saveActiveCard();
  renderToolbar();
  updateLayout();
  const initialFocus = element.querySelector("textarea, .row") ?? element.querySelector("button");
  initialFocus.focus({ preventScroll: true });
}

function closeCard() {
  if (activeCard.element?.contains(shadowRoot.activeElement)) {
    activeCard.previousFocus?.focus({ preventScroll: true });
  }
  activeCard.element?.remove();
  activeCard = {};
  tabStorage.removeItem("card");
  renderToolbar();
}

function saveActiveCard() {
  const { kind, id, annotation, draft } = activeCard;
  if (kind)
    tabStorage.setItem("card", { page: connection.pageKey, kind, id, note: annotation, draft });
}

function restoreActiveCard() {
  const saved = tabStorage.getItem("card");
  if (saved?.page !== connection.pageKey) return;
  if (saved.kind === "composer") showComposer(saved.note, saved.draft);
  if (saved.kind === "thread") showThread(saved.id, saved.draft);
}

// Like `sendRequest`, but shows an error in the active card and returns undefined.
async function sendCardRequest(method, path, body) {
  try {
    return await sendRequest(method, path, body);
  } catch (error) {
    const message = error.status ? error.message : "The server is not responding.";
    activeCard.element?.querySelector(".error")?.remove();
    activeCard.element?.append(createElement("p.error", { role: "alert" }, message));
    return undefined;
  }
}

function createCloseButton() {
  return createIconButton("close", "Close", closeCard);
}

function createTargetSummary({ element, elementPath, sourceFile, selectedText }) {
  const filename = sourceFile?.split("/").at(-1);
  return [
    createElement(".target-summary", {}, [
      createElement("code", { title: elementPath }, element),
      filename && createElement("small", {}, filename),
    ]),
    selectedText && createElement("blockquote", {}, truncateText(selectedText, 160)),
  ];
}

// Edits `annotation` if it has an `id`, and otherwise creates it.
function showComposer(annotation, savedDraft) {
  const draft = savedDraft ?? {
    text: annotation.comment,
    intent: annotation.intent ?? "fix",
    severity: annotation.severity ?? "important",
  };
  const { textarea, attachments } = createEditor(draft, "Note", "What should change?");
  const submitComment = async (comment) => {
    const fields = { comment, intent: draft.intent, severity: draft.severity };
    if (!annotation.id) {
      addToOutbox({ ...annotation, ...fields, pictures: draft.pictures });
      closeCard();
    } else if (await sendCardRequest("PATCH", `/annotations/${annotation.id}`, fields)) {
      showThread(annotation.id);
    }
  };
  const title = annotation.id ? "Edit note" : "New note";
  openCard({ kind: "composer", annotation, draft }, title, [
    createElement("header", {}, createElement("h2", {}, title), createCloseButton()),
    createForm("body", draft, submitComment, [
      createTargetSummary(annotation),
      textarea,
      attachments,
      createRadioGroup(draft, "intent", ["fix", "change", "question", "approve"]),
      createRadioGroup(draft, "severity", ["blocking", "important", "suggestion"]),
      createElement("footer", {}, [
        createElement("small", {}, createElement("kbd", {}, "Enter"), " sends · paste a picture"),
        createElement("button.primary", {}, annotation.id ? "Save" : "Add note"),
      ]),
    ]),
  ]);
}

function createMessage({ role, content, pictures, deliveryStatus }) {
  const isAgent = role === "agent";
  const [prefix = "", outcome] = (isAgent && content.match(/^(Resolved|Dismissed): /)) || [];
  const caption = [isAgent ? "Agent" : "You", outcome, deliveryStatus].filter(Boolean).join(" · ");
  return createElement(`.message.${role}`, {}, [
    createElement("small", {}, caption),
    createElement("p", {}, content.slice(prefix.length)),
    createGallery(pictures),
  ]);
}

async function deleteAnnotation({ id, outboxKey }) {
  if (outboxKey) persistentStorage.removeItem(outboxKey);
  if (outboxKey || (await sendCardRequest("DELETE", `/annotations/${id}`))) closeCard();
}

function createThreadHeader(annotation) {
  return [
    createElement(`h2.state.${annotation.state}`, {}, STATE_LABELS[annotation.state]),
    !annotation.outboxKey && createIconButton("edit", "Edit note", () => showComposer(annotation)),
    createIconButton("trash", "Delete note", () => deleteAnnotation(annotation)),
    createCloseButton(),
  ];
}

function createChangeSummary({ id, change }) {
  const undoChange = () => sendCardRequest("POST", `/annotations/${id}/undo`);
  return createElement(".change-summary", {}, [
    createElement("code", { title: change.files.join("\n") }, change.files.join(", ")),
    createElement("button.secondary", { onclick: undoChange }, createIcon("undo"), "Undo"),
  ]);
}

function createThreadBody(annotation) {
  const { authorId, comment, pictures, thread, state, progress, error, change } = annotation;
  return [
    createTargetSummary(annotation),
    createMessage({
      role: authorId === "patchloop" ? "agent" : "human",
      content: comment,
      pictures,
    }),
    thread.map(createMessage),
    state === "acknowledged" && progress && createElement("p.progress", {}, progress),
    error && createElement("p.error", {}, error),
    change && createChangeSummary(annotation),
  ];
}

function showThread(id, draft = {}) {
  const header = createElement("header");
  const body = createElement(".body", { role: "log", tabindex: 0 });
  const { textarea, attachments } = createEditor(draft, "Reply", "Reply…");
  const submitReply = (content) => {
    addToOutbox({ role: "human", content, pictures: draft.pictures }, id);
    showThread(id);
  };
  const sendButton = createElement(
    "button.primary.icon",
    { "aria-label": "Send" },
    createIcon("send"),
  );
  const replyForm = createForm("reply", draft, submitReply, [attachments, textarea, sendButton]);
  let renderedJson;
  const updateContent = (annotations) => {
    const annotation = annotations.find((candidate) => candidate.id === id);
    activeCard.element.hidden = !annotation;
    if (!annotation || renderedJson === JSON.stringify(annotation)) return;
    if (!renderedJson) queueMicrotask(() => textarea.focus({ preventScroll: true }));
    renderedJson = JSON.stringify(annotation);
    activeCard.annotation = annotation;
    replyForm.hidden = Boolean(annotation.outboxKey);
    textarea.placeholder = REPLY_PLACEHOLDERS[annotation.state] ?? "Reply…";
    setChildren(header, createThreadHeader(annotation));
    setChildren(body, createThreadBody(annotation));
    body.scrollTop = body.scrollHeight;
  };
  openCard({ kind: "thread", id, draft, updateContent }, "Thread", [header, body, replyForm]);
}

function formatAsMarkdown(annotation) {
  const fields = {
    Page: annotation.url,
    Element: annotation.element,
    Selector: annotation.elementPath,
    Source: annotation.sourceFile,
    Text: annotation.selectedText,
    Severity: annotation.severity,
  };
  const lines = Object.entries(fields)
    .filter(([, value]) => value)
    .map(([label, value]) => `- ${label}: ${value}`);
  return [`## ${annotation.number}. ${annotation.comment}`, ...lines].join("\n");
}

async function copyOpenAnnotations() {
  const sections = listPageAnnotations().filter(isAnnotationOpen).map(formatAsMarkdown);
  await navigator.clipboard.writeText(sections.join("\n\n"));
  liveRegion.textContent = "Copied.";
}

function createListRow(annotation) {
  const onclick = () => {
    findAnnotatedElement(annotation)?.scrollIntoView({ block: "center" });
    showThread(annotation.id);
  };
  return createElement("button.row", { onclick }, [
    renderBadge(createElement("span"), annotation),
    createElement("span", {}, [
      createElement("b", {}, annotation.comment),
      createElement("small", {}, `${STATE_LABELS[annotation.state]} · ${annotation.element}`),
    ]),
  ]);
}

function showAnnotationList() {
  const header = createElement("header", {}, [
    createElement("h2", {}, "Notes"),
    navigator.clipboard &&
      createIconButton("copy", "Copy open notes as Markdown", copyOpenAnnotations),
    createIconButton("side", "Move to the other side", toggleSide),
    createIconButton("theme", "Switch light and dark", toggleTheme),
    createCloseButton(),
  ]);
  const rows = createElement(".rows");
  const emptyMessage = createElement("p.empty", {}, [
    createElement("b", {}, "No notes on this page"),
    "Press Annotate, then click anything.",
  ]);
  let renderedJson;
  const updateContent = (annotations) => {
    if (renderedJson === JSON.stringify(annotations)) return;
    renderedJson = JSON.stringify(annotations);
    const focusedIndex = [...rows.children].indexOf(shadowRoot.activeElement);
    setChildren(rows, annotations.length ? annotations.map(createListRow) : emptyMessage);
    rows.children[focusedIndex]?.focus();
  };
  openCard({ kind: "list", updateContent }, "Notes", [header, rows]);
}

function toggleAnnotationList() {
  if (activeCard.kind === "list") closeCard();
  else showAnnotationList();
}
