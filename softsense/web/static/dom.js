// DOM helpers. They create only elements and text nodes, so that no tag name or comment is parsed as markup.

const NOTICE_DURATION_MS = 4000;
const ERROR_NOTICE_DURATION_MS = 12000;
let noticeTimer;

/** Flattens nested arrays, and drops the null, undefined and false of conditional children. */
const flattenChildren = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/**
 * Creates an element, in the hyperscript convention: h("td.number", { title }, ...children).
 * The attributes are optional. Those that start with "on" are event handlers.
 */
export function h(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const node = document.createElement(tagName);
  node.classList.add(...classNames.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...flattenChildren(children));
  return node;
}

/** Replaces the children of `node` only if they differ, so that a refresh loses neither the focus nor a click. */
export function updateChildren(node, ...children) {
  const updatedNode = node.cloneNode();
  updatedNode.append(...flattenChildren(children));
  if (!updatedNode.isEqualNode(node)) node.replaceChildren(...updatedNode.childNodes);
}

export const renderPanel = (title, ...children) => h("section.panel", h("h2", title), ...children);

/** A heading that starts with ">" marks a numeric column. Without rows, the result is `emptyText`. */
export function renderTable(headings, rows, emptyText) {
  if (!rows.length) return h("p.muted", emptyText);
  const columnClasses = headings.map((heading) => (heading.startsWith(">") ? ".number" : ""));
  return h("div.scroll", h("table",
    h("tr", headings.map((heading, index) => h(`th${columnClasses[index]}`, heading.replace(">", "")))),
    rows.map((cells) => h("tr", cells.map((cell, index) => h(`td${columnClasses[index]}`, cell)))),
  ));
}

export const renderField = (label, control) => h("label", h("span", label), control);

export function renderCommentField(required = false) {
  const input = h("input", { name: "comment", maxlength: 1000, required, autocomplete: "off" });
  return renderField(required ? "Comment" : "Comment (optional)", input);
}

/** `options` are [value, label] pairs. */
export const renderSelect = (name, options, selectedValue) =>
  h("select", { name }, options.map(([value, label]) => h("option", { value, selected: value === selectedValue }, label)));

/** The style sheet hides this button from users who lack the `act` permission. */
export const renderActionButton = (label, onclick, attributes = {}) =>
  h("button.action", { type: "button", onclick, ...attributes }, label);

/** `options` are [value, label] pairs. */
export const renderToggleButtons = (options, selectedValue, onSelect) =>
  options.map(([value, label]) =>
    h("button", { "aria-pressed": String(value === selectedValue), onclick: () => onSelect(value) }, label));

/** If `onSubmit(values)` rejects, the form keeps its values and shows the error message. */
export function renderForm(children, buttons, onSubmit) {
  const errorNode = h("p.form-error", { role: "alert" });
  const fieldset = h("fieldset", children, errorNode, h("div.buttons", buttons));
  async function handleSubmit(event) {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target));
    fieldset.disabled = true;
    errorNode.textContent = "";
    await onSubmit(values).catch((error) => (errorNode.textContent = error.message));
    fieldset.disabled = false;
  }
  return h("form", { onsubmit: handleSubmit }, fieldset);
}

/** Opens a modal form, which closes once `onSubmit(values)` has resolved. */
export function openDialog(title, children, submitLabel, onSubmit) {
  const dialog = document.querySelector("dialog");
  const buttons = [
    h("button.primary", submitLabel),
    h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
  ];
  const form = renderForm(children, buttons, (values) => onSubmit(values).then(() => dialog.close()));
  dialog.replaceChildren(h("h2", title), form);
  dialog.showModal();
}

export function showNotice(text, isError = false) {
  const notice = document.getElementById("notice");
  Object.assign(notice, { textContent: text, className: isError ? "error" : "", hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.hidden = true), isError ? ERROR_NOTICE_DURATION_MS : NOTICE_DURATION_MS);
}

export const showError = (error) => showNotice(error.message, true);
