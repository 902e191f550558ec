// Picks an element or a text selection by pointer or keyboard. While the picker is active, these
// events do not reach the page's handlers.

const CLICK_SUPPRESSION_MS = 400;

const picker = { isActive: false, target: null, suppressesClick: false };
const outlineLabel = createElement("span");
const outline = createElement(".outline", { hidden: true }, outlineLabel);
const pickerStyleSheet = createStyleSheet(
  "* { cursor: crosshair !important } iframe { pointer-events: none !important }",
);

function setPickerActive(isActive) {
  const textSelection = isActive && getTextSelection();
  if (textSelection) return pickElement(textSelection);
  picker.isActive = isActive;
  const pageStyleSheets = document.adoptedStyleSheets.filter(
    (styleSheet) => styleSheet !== pickerStyleSheet,
  );
  document.adoptedStyleSheets = isActive ? [...pageStyleSheets, pickerStyleSheet] : pageStyleSheets;
  if (isActive) closeCard();
  const focused = document.activeElement;
  setPickerTarget(isActive && focused !== shadowHost && focused !== document.body ? focused : null);
  renderToolbar();
}

function togglePicker() {
  setPickerActive(!picker.isActive);
}

function setPickerTarget(element) {
  picker.target = element;
  if (element) {
    const { reactComponents, components } = getComponentFields(element);
    const componentName = (reactComponents ?? components)?.split(" ").at(-1);
    setChildren(
      outlineLabel,
      componentName && createElement("b", {}, componentName),
      formatElementLabel(element),
    );
  }
  scheduleLayout();
}

// Returns null if no text of the page is selected, or if the selection is in a form field.
function getTextSelection() {
  const selection = getSelection();
  const isInField = document.activeElement?.matches("input, textarea");
  if (isInField || selection.isCollapsed || !selection.toString().trim()) return null;
  const range = selection.getRangeAt(0);
  const container = range.commonAncestorContainer;
  const element = container instanceof Element ? container : container.parentElement;
  const lastRect = [...range.getClientRects()].at(-1);
  if (!element || !lastRect || element.getRootNode() === shadowRoot) return null;
  return {
    element,
    position: { x: lastRect.right, y: lastRect.top },
    selectedText: selection.toString(),
  };
}

function pickElement({ element, position, selectedText }) {
  const annotation = inspectElement(element, position, selectedText);
  setPickerActive(false);
  getSelection().removeAllRanges();
  showComposer(annotation);
}

// An iframe or an SVG is picked as a whole. Iframes get no pointer events while picking.
function findPointerTarget(event) {
  const target = event.composedPath()[0];
  const containsPointer = (iframe) => {
    const { left, right, top, bottom } = iframe.getBoundingClientRect();
    return (
      left <= event.clientX &&
      event.clientX <= right &&
      top <= event.clientY &&
      event.clientY <= bottom
    );
  };
  return (
    [...target.querySelectorAll("iframe")].find(containsPointer) ?? target.closest("svg") ?? target
  );
}

function handlePointerEvent(event) {
  const { type } = event;
  if (type === "pointerdown") picker.suppressesClick = false;
  // A pick ends on `pointerup`, but the browser still dispatches `mouseup` and `click` after it.
  const followsPick = picker.suppressesClick && ["mouseup", "click"].includes(type);
  if (!followsPick && (!picker.isActive || event.composedPath().includes(shadowHost))) return;
  if (!(event.composedPath()[0] instanceof Element)) return;
  event.stopImmediatePropagation();
  const target = findPointerTarget(event);
  // Outside form fields, `mousedown` keeps its default action, which starts a text selection.
  if (type === "click" || (type === "mousedown" && target.closest("input, textarea, select"))) {
    event.preventDefault();
  }
  if (type === "click") picker.suppressesClick = false;
  if (type === "pointermove" && target !== picker.target) setPickerTarget(target);
  if (type === "pointerup" && event.button === 0) {
    picker.suppressesClick = true;
    setTimeout(() => (picker.suppressesClick = false), CLICK_SUPPRESSION_MS);
    const position = { x: event.clientX, y: event.clientY };
    pickElement(getTextSelection() ?? { element: target, position });
  }
}

function findAdjacentElement(element, arrowKey) {
  const isPickable = (candidate) =>
    candidate !== shadowHost && candidate.getClientRects().length > 0;
  if (!element) return [...document.body.children].find(isPickable);
  if (arrowKey === "ArrowUp") return element === document.body ? element : getParent(element);
  if (arrowKey === "ArrowDown")
    return [...(element.shadowRoot ?? element).children].find(isPickable);
  const siblings = [...element.parentNode.children].filter(isPickable);
  return siblings[siblings.indexOf(element) + (arrowKey === "ArrowLeft" ? -1 : 1)];
}

// Returns whether the picker handled the key.
function handlePickerKey({ key }) {
  const target = picker.target?.isConnected ? picker.target : null;
  if (key.startsWith("Arrow")) {
    setPickerTarget(findAdjacentElement(target, key) ?? target);
    picker.target?.scrollIntoView({ block: "nearest" });
    if (picker.target) liveRegion.textContent = formatElementLabel(picker.target);
    return true;
  }
  if ((key !== "Enter" && key !== " ") || !target) return false;
  pickElement({ element: target });
  return true;
}

for (const type of ["pointermove", "pointerdown", "pointerup", "mousedown", "mouseup", "click"]) {
  addEventListener(type, handlePointerEvent, { capture: true });
}
addEventListener("focusin", (event) => {
  if (picker.isActive && event.target !== shadowHost) setPickerTarget(event.composedPath()[0]);
});
