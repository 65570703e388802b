// Text reaches the page only as text nodes, so nothing that a model says becomes markup.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, text = "", className = "") {
  const node = document.createElement(tag);
  node.textContent = text;
  if (className) node.className = className;
  return node;
}

export function wrap(tag, children, className = "") {
  const node = element(tag, "", className);
  for (const child of children) node.append(child);
  return node;
}

export function button(text, onclick) {
  return Object.assign(element("button", text), { type: "button", onclick });
}

// Writing the same text again would end a selection, and a screen reader would repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Replace only the children that differ, so that a selection or a click in the others survives.
export function setChildren(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// The focus goes here when its button goes away. On a phone, the text box would raise the keyboard.
export function focusComposer() {
  byId(matchMedia("(pointer: coarse)").matches ? "composer" : "message").focus({ preventScroll: true });
}
