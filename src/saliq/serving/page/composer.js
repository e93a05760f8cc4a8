// The message box, with its pictures and its buttons.

import { model } from "./connection.js";
import { byId, fitHeight, hasScreenKeyboard, onEnter } from "./dom.js";
import { notify, withdraw } from "./notices.js";
import { arePictures, MAX_PICTURES, readPicture, thumbnail } from "./pictures.js";
import { load, loadText, save } from "./storage.js";

const draft = byId("draft");
let pictures = load("attachments", [], arePictures);
let reading = 0;

export function startComposer({ send, stop }) {
  onEnter(draft, send);
  for (const [id, action] of Object.entries({ send, stop })) {
    byId(id).onclick = (event) => {
      // The two buttons take turns in one place, so a double click would press both.
      if (event.detail <= 1) action();
      focusDraft();
    };
  }
  draft.value = loadText("draft");
  fitHeight(draft);
  showPictures();
}

export const hasQuestion = () => !reading && Boolean(draft.value.trim() || pictures.length);

export function takeQuestion() {
  const question = { text: draft.value, pictures };
  draft.value = "";
  onDraftChange();
  setPictures([]);
  withdraw("pictures");
  return question;
}

export function setRunning(isRunning) {
  byId("send").hidden = isRunning;
  byId("stop").hidden = !isRunning;
}

export function focusDraft() {
  if (!hasScreenKeyboard() && byId("login").hidden && !document.activeElement?.ariaInvalid) {
    draft.focus();
  }
}

function onDraftChange() {
  fitHeight(draft);
  save("draft", draft.value);
}

function setPictures(changed) {
  pictures = changed;
  save("attachments", pictures, []);
  showPictures();
}

function showPictures() {
  const remove = (picture) => setPictures(pictures.filter((other) => other !== picture));
  byId("attachments").replaceChildren(...pictures.map((one) => thumbnail(one, () => remove(one))));
}

async function attach(files) {
  if (model && !model.sees) {
    notify("pictures", "This model reads only text.");
    return;
  }
  const problems = [];
  reading += 1;
  for (const file of files) {
    if (pictures.length >= MAX_PICTURES) {
      problems.push(
        `A message holds ${MAX_PICTURES} pictures. Those from ${file.name} on are left out.`,
      );
      break;
    }
    try {
      const picture = await readPicture(file);
      setPictures([...pictures, picture]);
    } catch (error) {
      problems.push(error.message);
    }
  }
  reading -= 1;
  if (problems.length) notify("pictures", problems.join(" "));
  else withdraw("pictures");
}

function takeFiles(event) {
  const files = [...(event.clipboardData ?? event.dataTransfer).files];
  // Office programs copy a picture of the text along with the text.
  if (!files.length || event.clipboardData?.getData("text/plain")) return;
  event.preventDefault();
  attach(files);
}

draft.oninput = onDraftChange;
draft.onpaste = takeFiles;
addEventListener("resize", () => fitHeight(draft));
document.ondrop = takeFiles;
document.ondragover = (event) => event.preventDefault();
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
