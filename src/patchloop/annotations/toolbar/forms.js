// Form controls for the cards. Each one writes its value to a `draft` object, which is saved
// with the active card.

const MAX_TEXT_LENGTH = 20_000;
const MAX_PICTURE_COUNT = 8;

function createGallery(pictures) {
  const createFigure = ({ url, label }) => {
    const src = SERVER_URL + url;
    const image = createElement("img", {
      crossorigin: "use-credentials",
      src,
      alt: label || "Picture",
    });
    const link = createElement("a", { href: src, target: "_blank", rel: "noreferrer" }, image);
    return createElement("figure", {}, link, label && createElement("figcaption", {}, label));
  };
  return pictures?.length ? createElement(".gallery", {}, pictures.map(createFigure)) : null;
}

// The textarea submits its form on Enter, and uploads pasted pictures into `attachments`.
function createEditor(draft, label, placeholder) {
  const attachments = createElement("div", {}, createGallery(draft.pictures));
  const textarea = createElement("textarea", {
    "aria-label": label,
    placeholder,
    rows: 1,
    maxlength: MAX_TEXT_LENGTH,
    oninput() {
      draft.text = textarea.value;
      saveActiveCard();
      scheduleLayout();
    },
    onkeydown(event) {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      textarea.form.requestSubmit();
    },
    async onpaste({ clipboardData }) {
      const file = [...clipboardData.files].find(({ type }) => type.startsWith("image/"));
      const picture = file && (await sendCardRequest("POST", "/pictures", file));
      if (!picture) return;
      draft.pictures = [...(draft.pictures ?? []), picture].slice(-MAX_PICTURE_COUNT);
      setChildren(attachments, createGallery(draft.pictures));
      saveActiveCard();
      scheduleLayout();
    },
  });
  textarea.value = draft.text ?? "";
  return { textarea, attachments };
}

// Submitting calls `submitText` with the draft's trimmed text, unless that is empty.
function createForm(className, draft, submitText, children) {
  const onsubmit = (event) => {
    event.preventDefault();
    if (draft.text?.trim()) submitText(draft.text.trim());
  };
  return createElement(`form.${className}`, { onsubmit }, children);
}

function createRadioGroup(draft, name, values) {
  const createOption = (value) => {
    const onchange = () => {
      draft[name] = value;
      saveActiveCard();
    };
    const input = createElement("input", {
      type: "radio",
      name,
      value,
      checked: draft[name] === value,
      onchange,
    });
    const caption = createElement("span", {}, value[0].toUpperCase() + value.slice(1));
    return createElement(`label.${value}`, {}, input, caption);
  };
  return createElement(
    ".radio-group",
    { role: "radiogroup", "aria-label": name },
    values.map(createOption),
  );
}
