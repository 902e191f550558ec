// Collects the annotation fields that describe an element. Form field values are never read.

const TEST_ID_ATTRIBUTES = ["data-testid", "data-test", "data-cy", "data-qa"];
const RECORDED_STYLES = `color background-color font-family font-size font-weight line-height
  text-align display position gap margin padding border border-radius box-shadow
  opacity`.split(/\s+/);
const SHADOW_COMBINATOR = " >>> ";

// Collapses whitespace and truncates to `maxLength` code points.
function truncateText(text, maxLength) {
  const normalized = (text ?? "")
    .slice(0, maxLength * 20)
    .replace(/\s+/g, " ")
    .trim();
  const codePoints = [...normalized];
  return codePoints.slice(0, maxLength).join("") + (codePoints.length > maxLength ? "…" : "");
}

function getParent(element) {
  return element.parentElement ?? element.getRootNode().host;
}

function getVisibleText(element, maxLength) {
  if (!element || element.matches("input, textarea, select, script, style")) return "";
  return truncateText(element.innerText ?? element.textContent, maxLength);
}

// Returns `element` and its ancestors, innermost first, across shadow roots.
function listSelfAndAncestors(element) {
  const elements = [];
  for (let current = element; current; current = getParent(current)) elements.push(current);
  return elements;
}

function getTestIds(element) {
  return TEST_ID_ATTRIBUTES.filter((name) => element.hasAttribute(name)).map((name) => [
    name,
    element.getAttribute(name),
  ]);
}

function findUniqueSelector(element) {
  const candidates = getTestIds(element).map(([name, value]) => `[${name}="${CSS.escape(value)}"]`);
  const id = element.getAttribute("id") ?? "";
  const isGeneratedId = /\d{4}|_r_/.test(id);
  if (/^[a-z][\w-]*$/i.test(id) && !isGeneratedId) candidates.unshift(`#${id}`);
  if (element === document.body) candidates.push("body");
  const rootNode = element.getRootNode();
  return candidates.find((selector) => rootNode.querySelectorAll(selector).length === 1);
}

function buildTypeSelector(element) {
  const sameTypeSiblings = [...element.parentNode.children].filter(
    (sibling) => sibling.localName === element.localName,
  );
  const position = sameTypeSiblings.indexOf(element) + 1;
  return (
    CSS.escape(element.localName) + (sameTypeSiblings.length > 1 ? `:nth-of-type(${position})` : "")
  );
}

// The selector uses no class names, because a fix is likely to change them.
function buildSelector(element) {
  const rootNode = element.getRootNode();
  const segments = [];
  for (let current = element; current; current = current.parentElement) {
    const uniqueSelector = findUniqueSelector(current);
    segments.unshift(uniqueSelector ?? buildTypeSelector(current));
    if (uniqueSelector) break;
    if (current.parentNode === rootNode && rootNode.host) segments.unshift(":host");
  }
  const hostSelector = rootNode.host ? buildSelector(rootNode.host) + SHADOW_COMBINATOR : "";
  return hostSelector + segments.join(" > ");
}

function findAnnotatedElement(annotation) {
  try {
    return annotation.elementPath
      .split(SHADOW_COMBINATOR)
      .reduce(
        (parent, selector) => (parent.shadowRoot ?? parent).querySelector(selector),
        document,
      );
  } catch {
    return null; // The `elementPath` of another toolbar may not be a valid selector.
  }
}

function formatElementLabel(element) {
  const attributeText = ["aria-label", "alt", "placeholder", "title"]
    .map((name) => element.getAttribute(name))
    .find(Boolean);
  const text = getVisibleText(element, 32) || truncateText(attributeText, 32);
  return element.localName + (text ? ` "${text}"` : "");
}

function findReactSourceFile(fiber) {
  const source = fiber._debugSource;
  if (source) return `${source.fileName}:${source.lineNumber}`;
  // React 19 keeps only a stack trace, whose line numbers refer to the compiled file.
  const stackFiles =
    fiber._debugStack?.stack?.match(/(?<=\/\/[^/]*\/)[^\s?):]+\.\w+(?=[?:])/g) ?? [];
  const projectFile = stackFiles.find((file) => !/node_modules|_next\//.test(file));
  // React 19.0 keeps neither, but the component's compiled code contains its file name.
  return (
    projectFile?.replace(/^(@fs|\.\/)/, "") ??
    String(fiber._debugOwner?.type).match(/fileName: "([^"]+)"/)?.[1]
  );
}

function inspectReactComponents(element) {
  const fiberKey = Object.keys(element).find((key) => key.startsWith("__reactFiber$"));
  if (!fiberKey) return null;
  const components = { names: [], fieldName: "reactComponents" };
  for (let fiber = element[fiberKey]; fiber; fiber = fiber.return) {
    const type = fiber.type?.render ?? fiber.type?.type ?? fiber.type;
    if (typeof type === "function") components.names.push(type.displayName ?? type.name);
    components.sourceFile ??= findReactSourceFile(fiber);
  }
  return components;
}

function inspectVueComponents(element) {
  const components = { names: [], fieldName: "components" };
  let instance = element.__vueParentComponent ?? element.__vue__;
  for (; instance; instance = instance.parent ?? instance.$parent) {
    const { name, __name, __file } = instance.$options ?? instance.type;
    components.names.push(name ?? __name ?? __file?.match(/([^/]+)\.vue$/)?.[1]);
    if (!__file?.includes("node_modules")) components.sourceFile ??= __file;
  }
  return components.names.length ? components : null;
}

function inspectSvelteComponents(element) {
  const metadata = element.__svelte_meta;
  if (!metadata?.loc) return null;
  const files = [metadata.loc.file];
  for (let parent = metadata.parent; parent; parent = parent.parent) files.push(parent.file);
  return {
    names: [...new Set(files)].map((file) => file?.match(/([^/]+)\.svelte$/)?.[1]),
    fieldName: "components",
    sourceFile: `${metadata.loc.file}:${metadata.loc.line}`,
  };
}

// Returns `sourceFile` and either `reactComponents` or `components`, in development builds.
function getComponentFields(element) {
  for (const current of listSelfAndAncestors(element)) {
    const components =
      inspectReactComponents(current) ??
      inspectVueComponents(current) ??
      inspectSvelteComponents(current);
    if (!components) continue;
    const hierarchy = components.names
      .filter((name) => name?.length > 2) // Shorter names are minified.
      .slice(0, 6)
      .reverse()
      .map((name) => `<${name}>`)
      .join(" ");
    return { [components.fieldName]: hierarchy || undefined, sourceFile: components.sourceFile };
  }
  return {};
}

function formatAccessibility(element) {
  const properties = [...element.attributes]
    .filter(({ name }) => /^(role|alt|type|disabled|aria-(?!value).*)$/.test(name))
    .map(({ name, value }) => `${name}="${truncateText(value, 80)}"`);
  if (element.labels?.length) properties.push(`label="${getVisibleText(element.labels[0], 80)}"`);
  if (element.tabIndex >= 0) properties.push("focusable");
  return properties.join(", ");
}

function formatNearbyText(element) {
  const before = getVisibleText(element.previousElementSibling, 60);
  const after = getVisibleText(element.nextElementSibling, 60);
  return [
    before && `[before: "${before}"]`,
    getVisibleText(element, 300),
    after && `[after: "${after}"]`,
  ]
    .filter(Boolean)
    .join(" ");
}

function formatFullPath(element) {
  const formatSegment = (current) => {
    const id = current.getAttribute("id");
    return current.localName + (id ? `#${id}` : "");
  };
  return listSelfAndAncestors(element).slice(0, -1).reverse().map(formatSegment).join(" > ");
}

function inspectElement(element, pointerPosition, selectedText) {
  const rect = element.getBoundingClientRect();
  const style = getComputedStyle(element);
  // A pin at the pointer would cover a small element, so it goes to the top right corner.
  const pinsAtPointer = pointerPosition && (selectedText || rect.width > 320 || rect.height > 120);
  const { x, y } = pinsAtPointer ? pointerPosition : { x: rect.right - 4, y: rect.top + 4 };
  const isFixed = listSelfAndAncestors(element).some(
    (current) => getComputedStyle(current).position === "fixed",
  );
  const scrollOffset = isFixed ? 0 : scrollY;
  return {
    element: formatElementLabel(element),
    elementPath: buildSelector(element),
    fullPath: formatFullPath(element),
    url: location.href,
    x: (x / innerWidth) * 100,
    y: y + scrollOffset,
    isFixed,
    anchor: [(x - rect.left) / (rect.width || 1), (y - rect.top) / (rect.height || 1)],
    boundingBox: {
      x: rect.left,
      y: rect.top + scrollOffset,
      width: rect.width,
      height: rect.height,
    },
    viewport: { x: scrollX, y: scrollY, width: innerWidth, height: innerHeight },
    colorScheme: matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light",
    cssClasses: [...element.classList].join(", "),
    computedStyles: RECORDED_STYLES.map((name) => `${name}: ${style.getPropertyValue(name)}`).join(
      "; ",
    ),
    accessibility: formatAccessibility(element),
    nearbyText: formatNearbyText(element),
    selectedText: truncateText(selectedText, 2000) || undefined,
    attributes: Object.fromEntries(getTestIds(element)),
    ...getComponentFields(element),
  };
}
