// Strings that pass through here become text nodes. Only markdown.js makes markup out of text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

export function fitHeight(textarea) {
  // The parent keeps its height meanwhile, or the conversation above it would jump.
  const parent = textarea.parentElement;
  parent.style.minHeight = `${parent.offsetHeight}px`;
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
  parent.style.minHeight = "";
}

// Such a keyboard has no Shift+Enter, and covers half the page when a field takes the focus.
export const hasScreenKeyboard = () => matchMedia("(pointer: coarse)").matches;

export function onEnter(textarea, action) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (hasScreenKeyboard()) return;
    event.preventDefault();
    action();
  });
}
