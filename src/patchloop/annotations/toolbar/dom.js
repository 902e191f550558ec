// The toolbar's shadow root and DOM helpers. Text is never parsed as HTML.

const SCRIPT_ELEMENT =
  document.currentScript ?? document.querySelector('script[src$="/toolbar.js"]');
const SERVER_URL =
  SCRIPT_ELEMENT.dataset.server ?? SCRIPT_ELEMENT.src.replace(/\/toolbar\.js.*/, "");
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const ICON_PATHS = {
  pointer: "M4.5 4.5l6 15 2.3-6.7 6.7-2.3z",
  comment:
    "M5 5h14a1.5 1.5 0 011.5 1.5v9A1.5 1.5 0 0119 17h-7l-4.5 3.5V17H5a1.5 1.5 0 01-1.5-1.5v-9A1.5 1.5 0 015 5z",
  close: "M6.5 6.5l11 11m0-11l-11 11",
  check: "M5.5 12.5l4.5 4.5 8.5-9.5",
  dash: "M7 12h10",
  send: "M12 19V5m-6 6l6-6 6 6",
  undo: "M9 14L4 9l5-5M4 9h10.5a5.5 5.5 0 010 11H11",
  trash: "M4.5 7h15M9.5 7V4.5h5V7m-8 0l1 12.5h9l1-12.5",
  edit: "M4.5 19.5l1-4.5L16 4.5 19.5 8 9 18.5z",
  copy: "M9 9h10.5v10.5H9zM15 9V4.5H4.5V15H9",
  theme: "M20 14.5A8.5 8.5 0 019.5 4 8.5 8.5 0 1020 14.5z",
  side: "M8 7l-4.5 5L8 17m8-10l4.5 5-4.5 5",
};

const shadowHost = document.createElement("patchloop-toolbar");
const shadowRoot = shadowHost.attachShadow({ mode: "open" });
shadowRoot.adoptedStyleSheets = [createStyleSheet(TOOLBAR_CSS)];

function createStyleSheet(css) {
  const styleSheet = new CSSStyleSheet();
  styleSheet.replaceSync(css);
  return styleSheet;
}

// Example: createElement("button.primary", { onclick }, "Save"). The tag defaults to `div`.
function createElement(selector, attributes = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName || "div");
  element.classList.add(...classNames);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return setChildren(element, children);
}

// Flattens nested arrays and skips falsy children other than 0. Returns `element`.
function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function createIcon(iconName) {
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  const path = document.createElementNS(SVG_NAMESPACE, "path");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICON_PATHS[iconName]);
  return setChildren(svg, path);
}

function createIconButton(iconName, label, onclick) {
  const attributes = { type: "button", "aria-label": label, title: label, onclick };
  return createElement("button.icon", attributes, createIcon(iconName));
}
