// Functions that autofix evaluates in its own browser. They are not part of the toolbar script.

const REVIEWABLE_SELECTOR =
  "a, button, input, select, textarea, img, svg, nav, header, footer, form, table, section, ul";
const SCREENSHOT_MARGIN = 24;
const MIN_SCREENSHOT_SIZE = 2 * SCREENSHOT_MARGIN;

function hasOwnText(element) {
  return [...element.childNodes].some(
    (node) => node.nodeType === Node.TEXT_NODE && node.data.trim(),
  );
}

// Returns the annotation fields of the first `limit` elements that a critique may refer to.
function inspectVisibleElements(limit) {
  return [document.body, ...document.body.querySelectorAll("*")]
    .filter(
      (element) =>
        element === document.body || element.matches(REVIEWABLE_SELECTOR) || hasOwnText(element),
    )
    .filter((element) => element.checkVisibility() && element.getClientRects().length)
    .slice(0, limit)
    .map((element) => inspectElement(element));
}

// Adds the margin to a range on one axis and clamps it to the viewport. Returns [start, size].
function padRange(start, size, viewportSize) {
  const paddedStart = Math.max(
    0,
    Math.min(start - SCREENSHOT_MARGIN, viewportSize - MIN_SCREENSHOT_SIZE),
  );
  const paddedEnd = Math.min(start + size + SCREENSHOT_MARGIN, viewportSize);
  return [paddedStart, Math.max(MIN_SCREENSHOT_SIZE, paddedEnd - paddedStart)];
}

// Scrolls to the annotated element, or to its recorded position if it is not rendered.
// Returns the screenshot's `clip` rectangle, and whether it contains the annotation's target.
function scrollToAnnotation(annotation) {
  const element = findAnnotatedElement(annotation);
  const isRendered = Boolean(element?.getClientRects().length);
  let rect;
  if (isRendered) {
    element.scrollIntoView({ block: "center", behavior: "instant" });
    rect = element.getBoundingClientRect();
  } else {
    rect = annotation.boundingBox ?? {
      x: (annotation.x / 100) * innerWidth,
      y: annotation.y,
      width: 0,
      height: 0,
    };
    if (!annotation.isFixed) {
      scrollTo({ top: rect.y - innerHeight / 2, behavior: "instant" });
      rect = { ...rect, y: rect.y - scrollY };
    }
  }
  const [x, width] = padRange(rect.x, rect.width, innerWidth);
  const [y, height] = padRange(rect.y, rect.height, innerHeight);
  const targetsRegion =
    annotation.isMultiSelect || annotation.frame || annotation.placement || annotation.rearrange;
  return { clip: { x, y, width, height }, containsTarget: isRendered || Boolean(targetsRegion) };
}
