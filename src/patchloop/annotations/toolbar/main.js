// The dock, keyboard shortcuts and start-up.

const CONNECTION_LABELS = { offline: "Offline · notes are kept", unauthorized: "Log in" };
const LAYOUT_POLL_INTERVAL_MS = 500;
// These events do not propagate from the toolbar, so that they trigger none of the page's
// shortcuts, focus traps and outside-click handlers.
const ISOLATED_EVENT_TYPES = [
  "keydown",
  "keyup",
  "keypress",
  "focusin",
  "pointerdown",
  "mousedown",
  "click",
  "paste",
  "wheel",
];

const liveRegion = createElement(".live-region", { role: "status" });
const openCountLabel = createElement("span");
const connectionLink = createElement("a.connection-status", { target: "_blank" });
const annotateButton = createElement(
  "button.annotate",
  { "aria-keyshortcuts": "Alt+A", title: "Annotate (Alt+A)", onclick: togglePicker },
  createIcon("pointer"),
  "Annotate",
);
const listButton = createElement(
  "button.count",
  { "aria-keyshortcuts": "Alt+N", title: "Notes (Alt+N)", onclick: toggleAnnotationList },
  createIcon("comment"),
  openCountLabel,
);
const pickerHint = createElement(".hint", {}, [
  createElement("b", {}, "Click an element or select text"),
  createElement(
    "span",
    {},
    ["↑", "↓", "←", "→", "Enter", "Esc"].map((key) => createElement("kbd", {}, key)),
  ),
]);
const dock = createElement(".dock", { role: "toolbar", "aria-label": "patchloop" }, [
  connectionLink,
  annotateButton,
  listButton,
]);
const overlay = createElement(".overlay", {}, outline, pinContainer, pickerHint, dock, liveRegion);
const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");

function toggleSide() {
  persistentStorage.setItem("side", overlay.dataset.side === "left" ? "right" : "left");
  renderToolbar();
}

function toggleTheme() {
  persistentStorage.setItem("theme", overlay.dataset.theme === "dark" ? "light" : "dark");
  renderToolbar();
}

// Announces a new status or message to screen readers.
function announceUpdate(previous, current) {
  if (!previous) return;
  if (previous.status === current.status && previous.thread?.length === current.thread?.length)
    return;
  const lastMessage = current.thread?.at(-1);
  const detail =
    lastMessage?.role === "agent"
      ? truncateText(lastMessage.content, 200)
      : STATE_LABELS[current.status];
  liveRegion.textContent = `${truncateText(current.comment, 40)}: ${detail}`;
}

function renderConnectionStatus() {
  const label = CONNECTION_LABELS[connection.status];
  shadowHost.dataset.connection = connection.status;
  setChildren(connectionLink, label);
  connectionLink.hidden = !label;
  if (connection.status === "unauthorized") connectionLink.href = `${SERVER_URL}/login`;
  else connectionLink.removeAttribute("href");
}

function renderListButton(openAnnotations) {
  openCountLabel.textContent = openAnnotations.length;
  listButton.setAttribute("aria-label", `Notes, ${openAnnotations.length} open`);
  listButton.setAttribute("aria-expanded", activeCard.kind === "list");
  const hasQuestion = openAnnotations.some(({ state }) => state === "question");
  listButton.classList.toggle("question", hasQuestion);
}

function renderToolbar() {
  const annotations = listPageAnnotations();
  const systemTheme = darkSchemeQuery.matches ? "dark" : "light";
  overlay.dataset.theme =
    persistentStorage.getItem("theme") ?? SCRIPT_ELEMENT.dataset.theme ?? systemTheme;
  overlay.dataset.side = persistentStorage.getItem("side") ?? "right";
  overlay.classList.toggle("picking", picker.isActive);
  pickerHint.hidden = !picker.isActive;
  annotateButton.setAttribute("aria-pressed", picker.isActive);
  renderConnectionStatus();
  renderListButton(annotations.filter(isAnnotationOpen));
  renderPins(annotations);
  activeCard.updateContent?.(annotations);
  scheduleLayout();
}

// Everything outside an open modal dialog is inert, so the toolbar moves into the last one.
function attachShadowHost() {
  const parent = [...document.querySelectorAll("dialog:modal")].at(-1) ?? document.documentElement;
  if (shadowHost.parentNode === parent) return;
  parent.append(shadowHost);
  shadowHost.showPopover?.();
}

// Switches to the new page's session after client-side navigation.
function handleNavigation() {
  if (connection.pageKey === getPageKey()) return;
  if (activeCard.kind !== "composer") closeCard();
  connectToServer();
  renderToolbar();
}

function handleKeyDown(event) {
  const eventPath = event.composedPath();
  const isInToolbar = eventPath.includes(shadowHost);
  // On macOS, Alt with a letter types another character, which a text field must receive.
  const typesCharacter =
    eventPath[0].matches?.("input, textarea, [contenteditable]") && !/^[an]$/i.test(event.key);
  const isShortcut = event.altKey && !event.ctrlKey && !event.metaKey && !typesCharacter;
  const isEscape = event.key === "Escape";
  if (isShortcut && event.code === "KeyA") togglePicker();
  else if (isShortcut && event.code === "KeyN") toggleAnnotationList();
  else if (isEscape && picker.isActive) setPickerActive(false);
  else if (isEscape && isInToolbar && activeCard.kind && !event.isComposing) closeCard();
  else if (!picker.isActive || !handlePickerKey(event)) return;
  event.preventDefault();
  event.stopImmediatePropagation();
}

function isolateToolbarEvents() {
  for (const type of ISOLATED_EVENT_TYPES) {
    shadowHost.addEventListener(type, (event) => event.stopPropagation(), { passive: true });
  }
  const handleFocusOut = (event) => {
    if (event.relatedTarget === shadowHost) event.stopImmediatePropagation();
  };
  addEventListener("focusout", handleFocusOut, { capture: true });
}

function observePageLayout() {
  for (const type of ["scroll", "resize", "popstate", "transitionend"]) {
    addEventListener(type, scheduleLayout, { capture: true, passive: true });
  }
  shadowRoot.addEventListener("load", scheduleLayout, { capture: true });
  new MutationObserver(scheduleLayout).observe(document, {
    subtree: true,
    childList: true,
    attributes: true,
  });
  // Some movement and navigation, such as `history.pushState`, dispatches no event.
  setInterval(scheduleLayout, LAYOUT_POLL_INTERVAL_MS);
}

function startToolbar() {
  shadowRoot.append(overlay);
  shadowHost.popover = "manual";
  attachShadowHost();
  connectToServer();
  restoreActiveCard();
  renderToolbar();
  isolateToolbarEvents();
  addEventListener("keydown", handleKeyDown, { capture: true });
  observePageLayout();
  document.addEventListener("visibilitychange", () => connectToServer());
  darkSchemeQuery.addEventListener("change", renderToolbar);
}

if (document.body) startToolbar();
else document.addEventListener("DOMContentLoaded", startToolbar);
