// Positions the pins, the outline and the active card at their elements, at most once per frame.

const PIN_SIZE = 26;
const PIN_BORDER = 2;
const PIN_STACK_OFFSET = 20;
const CARD_MARGIN = 12;
const CARD_SIDE_GAP = 14;
const DOCK_CLEARANCE = 72;
const OUTLINE_LABEL_HEIGHT = 34;

let layoutFrameId = 0;

function clampNumber(value, minimum, maximum) {
  return Math.max(minimum, Math.min(value, maximum));
}

// Returns whether a scroll container of `element`, other than <body> and <html>, clips the point.
function isPointClipped(element, x, y) {
  return listSelfAndAncestors(element)
    .slice(1, -2)
    .some((ancestor) => {
      const overflows =
        ancestor.scrollHeight > ancestor.clientHeight ||
        ancestor.scrollWidth > ancestor.clientWidth;
      if (!overflows || getComputedStyle(ancestor).overflow === "visible") return false;
      const { left, right, top, bottom } = ancestor.getBoundingClientRect();
      return x < left - 1 || x > right + 1 || y < top - 1 || y > bottom + 1;
    });
}

// Returns the annotation's viewport position. If its element is not rendered, the annotation is
// detached and keeps its recorded position.
function computePosition(annotation) {
  const element = findAnnotatedElement(annotation);
  if (!element?.getClientRects().length) {
    const scrollOffset = annotation.isFixed ? 0 : scrollY;
    return {
      x: (annotation.x / 100) * innerWidth,
      y: annotation.y - scrollOffset,
      isDetached: true,
      isClipped: false,
    };
  }
  const rect = element.getBoundingClientRect();
  const [xFraction, yFraction] = Array.isArray(annotation.anchor) ? annotation.anchor : [1, 0];
  const x = rect.left + xFraction * rect.width;
  const y = rect.top + yFraction * rect.height;
  const isClipped = !annotation.isFixed && isPointClipped(element, x, y);
  return { x, y, rect, isDetached: false, isClipped };
}

// Keeps the element visible if possible: tries right of it, then left, below and above.
function positionCard({ x, y, rect = { left: x, right: x, top: y, bottom: y } }) {
  const { offsetWidth: width, offsetHeight: height, style } = activeCard.element;
  const maxLeft = overlay.clientWidth - width - CARD_MARGIN;
  const maxTop = overlay.clientHeight - height - DOCK_CLEARANCE;
  const toRight = { left: Math.max(rect.right, x + PIN_SIZE) + CARD_SIDE_GAP, top: y - 32 };
  const toLeft = { left: rect.left - CARD_SIDE_GAP - width, top: y - 32 };
  const below = { left: x - width / 2, top: rect.bottom + CARD_MARGIN };
  const above = { left: x - width / 2, top: Math.min(y - 36, rect.top - CARD_MARGIN) - height };
  let position = above;
  if (toRight.left <= maxLeft) position = toRight;
  else if (toLeft.left >= CARD_MARGIN) position = toLeft;
  else if (below.top <= maxTop) position = below;
  style.left = `${clampNumber(position.left, CARD_MARGIN, maxLeft)}px`;
  style.top = `${clampNumber(position.top, CARD_MARGIN, maxTop)}px`;
}

// Pins at the same coordinates are stacked to the left.
function positionPins(positionedPins) {
  const outerSize = PIN_SIZE + PIN_BORDER;
  const usedCoordinates = new Set();
  for (const { button, x, y, isDetached, isClipped } of positionedPins) {
    let left = Math.round(Math.min(x, overlay.clientWidth - outerSize));
    while (usedCoordinates.has(`${left},${Math.round(y)}`)) left -= PIN_STACK_OFFSET;
    usedCoordinates.add(`${left},${Math.round(y)}`);
    const bottom = y < 0 ? y : Math.max(y, outerSize);
    button.style.translate = `${left}px ${bottom - PIN_SIZE}px`;
    button.toggleAttribute("data-detached", isDetached);
    button.hidden = isClipped;
  }
}

function positionOutline(rect) {
  outline.hidden = !rect;
  outlineLabel.hidden = !picker.target;
  outline.classList.toggle("label-below", rect?.top < OUTLINE_LABEL_HEIGHT);
  if (!rect) return;
  outline.style.transform = `translate(${rect.left}px, ${rect.top}px)`;
  outline.style.width = `${rect.width}px`;
  outline.style.height = `${rect.height}px`;
}

function updateLayout() {
  // Measure the page before writing any style, to avoid one reflow per pin.
  const positionedPins = [...pinsById.values()].map(({ button, annotation }) => ({
    button,
    ...computePosition(annotation),
  }));
  const cardPosition = activeCard.annotation && computePosition(activeCard.annotation);
  const outlineRect = picker.target?.getBoundingClientRect() ?? cardPosition?.rect;
  positionPins(positionedPins);
  positionOutline(outlineRect);
  if (cardPosition) positionCard(cardPosition);
}

function scheduleLayout() {
  layoutFrameId ||= requestAnimationFrame(() => {
    layoutFrameId = 0;
    attachShadowHost();
    handleNavigation();
    updateLayout();
  });
}
