// One pin button for each annotation on the page.

// After this time, a closed annotation loses its pin and appears only in the list.
const CLOSED_PIN_LIFETIME_MS = 15 * 60_000;

const pinContainer = createElement(".pins");
const pinsById = new Map();

// Renders the annotation's state into `element`, and returns `element`.
function renderBadge(element, { state, number }) {
  const symbol = { resolved: createIcon("check"), dismissed: createIcon("dash"), question: "?" }[
    state
  ];
  element.className = `pin ${state}`;
  return setChildren(element, symbol ?? number);
}

function isPinExpired({ id, resolvedAt }) {
  return id !== activeCard.id && Date.now() - Date.parse(resolvedAt) > CLOSED_PIN_LIFETIME_MS;
}

function createPinButton(id) {
  const onclick = () => (activeCard.id === id ? closeCard() : showThread(id));
  return pinContainer.appendChild(createElement("button", { onclick }));
}

function renderPins(annotations) {
  const pinnedAnnotations = annotations.filter((annotation) => !isPinExpired(annotation));
  const pinnedIds = new Set(pinnedAnnotations.map(({ id }) => id));
  for (const [id, { button }] of pinsById) {
    if (pinnedIds.has(id)) continue;
    button.remove();
    pinsById.delete(id);
  }
  for (const annotation of pinnedAnnotations) {
    const { id, number, state, comment } = annotation;
    const button = pinsById.get(id)?.button ?? createPinButton(id);
    const label = `Note ${number}, ${STATE_LABELS[state]}: ${truncateText(comment, 80)}`;
    if (button.title !== label) {
      renderBadge(button, annotation);
      button.title = label;
      button.setAttribute("aria-label", label);
    }
    pinsById.set(id, { button, annotation });
  }
}
