// Polls the current page, and replaces each `data-section` element whose HTML has changed.
const FETCH_TIMEOUT_MS = 30000;

const findSections = (root) => [...root.querySelectorAll("[data-section]")];
const findFocusable = (root) => [...root.querySelectorAll("a, summary")];

const renderedHtmlById = new Map(findSections(document).map(({ id, outerHTML }) => [id, outerHTML]));
const openStateById = new Map(); // the <details> elements that the user has toggled
let pollUrl = document.body.dataset.pollUrl || location.href;
let pollSeconds = Number(document.body.dataset.pollSeconds);

document.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details?.id) openStateById.set(details.id, !details.open);
});

// Replacing an element between pointerdown and pointerup would lose the click.
let isPointerDown = false;
for (const eventName of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  document.addEventListener(eventName, () => (isPointerDown = eventName === "pointerdown"));
}

// Returns false if the update is postponed because the user has selected text in the section.
function updateSection(section) {
  const oldSection = document.getElementById(section.id);
  if (!oldSection || renderedHtmlById.get(section.id) === section.outerHTML) return true;
  const selection = getSelection();
  if (!selection.isCollapsed && selection.containsNode(oldSection, true)) return false;
  renderedHtmlById.set(section.id, section.outerHTML);
  for (const details of section.querySelectorAll("details")) {
    details.open = openStateById.get(details.id) ?? details.open;
  }
  const focusIndex = findFocusable(oldSection).indexOf(document.activeElement);
  oldSection.replaceWith(section);
  findFocusable(section)[focusIndex]?.focus({ preventScroll: true });
  return true;
}

async function refreshPage() {
  const response = await fetch(pollUrl, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (isPointerDown) return;
  document.title = page.title;
  pollSeconds = Number(page.body.dataset.pollSeconds);
  // The URL has the version that is displayed, so it advances only if every section was updated.
  const isUpToDate = findSections(page).map(updateSection).every(Boolean);
  if (isUpToDate) pollUrl = page.body.dataset.pollUrl || pollUrl;
}

async function pollServer() {
  const offlineNotice = document.getElementById("offline");
  if (!document.hidden) offlineNotice.hidden = await refreshPage().then(() => true, () => false);
  setTimeout(pollServer, pollSeconds * 1000);
}

if (pollSeconds) setTimeout(pollServer, pollSeconds * 1000);
