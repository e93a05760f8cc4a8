// What the user said, exactly as it was typed, and the form that edits it.

import { copyButton } from "./clipboard.js";
import { button, element, fitHeight, onEnter } from "./dom.js";
import { pictureView, thumbnail } from "./pictures.js";

export function questionView(question, resend) {
  const words = element("p", { className: "text", dir: "auto" }, question.text);
  const bubble = element(
    "div",
    { className: "bubble" },
    ...question.pictures.map(pictureView),
    words,
  );
  const copy = copyButton(() => question.text, "Copy the message");
  const edit = button("Edit", openEditor, { className: "quiet last-only" });
  const actions = element("div", { className: "actions" }, copy, edit);
  const root = element("article", { className: "user", ariaLabel: "You" }, bubble, actions);

  function openEditor() {
    root.replaceChildren(editor(question, resend, closeEditor));
    fitHeight(root.querySelector("textarea"));
    root.querySelector("textarea").focus();
  }
  function closeEditor() {
    root.replaceChildren(bubble, actions);
    edit.focus();
  }
  return root;
}

function editor(question, resend, cancel) {
  const kept = new Set(question.pictures);
  const thumbnails = question.pictures.map((picture) => {
    const view = thumbnail(picture, () => {
      kept.delete(picture);
      view.remove();
    });
    return view;
  });
  const box = element("textarea", {
    value: question.text,
    rows: 1,
    dir: "auto",
    ariaLabel: "Edited message",
  });
  const submit = () => {
    if (box.value.trim() || kept.size) resend({ text: box.value, pictures: [...kept] });
  };
  box.oninput = () => fitHeight(box);
  box.onkeydown = ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing) cancel();
  };
  onEnter(box, submit);
  const buttons = [
    button("Cancel", cancel),
    button("Send again", submit, { className: "primary last-only" }),
  ];
  return element(
    "div",
    { className: "editor" },
    element("div", { className: "thumbnails" }, ...thumbnails),
    box,
    element("div", { className: "actions" }, ...buttons),
  );
}
