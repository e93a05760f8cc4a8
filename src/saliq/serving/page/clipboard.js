import { button, element } from "./dom.js";

const CONFIRMATION_MS = 1500;

export function copyButton(currentText, title) {
  const made = button("Copy", confirmCopy, { className: "quiet", title });
  async function confirmCopy() {
    made.textContent = (await copy(currentText())) ? "Copied" : "Not copied";
    setTimeout(() => (made.textContent = "Copy"), CONFIRMATION_MS);
  }
  return made;
}

async function copy(text) {
  if (navigator.clipboard)
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  // A page that came from another machine without TLS has no `navigator.clipboard`.
  const focused = document.activeElement;
  const holder = element("textarea", { value: text, readOnly: true, className: "offscreen" });
  document.body.append(holder);
  holder.select();
  const isCopied = document.execCommand("copy");
  holder.remove();
  focused?.focus();
  return isCopied;
}
