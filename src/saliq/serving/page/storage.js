// Each tab keeps its own state, so that two never overwrite each other's. A new tab starts from
// what was saved last. Even naming a storage throws where the user has blocked it.

import { notify, withdraw } from "./notices.js";

const TAB = "sessionStorage";
const BROWSER = "localStorage";
// A change to the shape of a stored value needs a migration from this prefix.
const PREFIX = "saliq.1.";

const unsaved = new Set();

function read(area, name) {
  try {
    return JSON.parse(window[area].getItem(PREFIX + name));
  } catch {
    return null;
  }
}

function write(area, name, value) {
  try {
    window[area].setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function load(name, empty, isSound) {
  const stored = read(TAB, name) ?? read(BROWSER, name);
  const value = stored !== null && isSound(stored) ? stored : empty;
  write(TAB, name, value);
  return value;
}

// `smaller` is kept where `value` does not fit.
export function save(name, value, smaller = value) {
  const isWhole = write(TAB, name, value);
  if (!isWhole) write(TAB, name, smaller);
  if (!write(BROWSER, name, value)) write(BROWSER, name, smaller);

  const wasAllSaved = unsaved.size === 0;
  if (isWhole) unsaved.delete(name);
  else unsaved.add(name);
  if (unsaved.size === 0) withdraw("storage");
  else if (wasAllSaved) {
    notify(
      "storage",
      "The browser's storage is full or blocked. A reload will lose part of this chat.",
    );
  }
}

export const loadText = (name) => load(name, "", (value) => typeof value === "string");
export const loadKey = () => read(TAB, "key") ?? "";
export const saveKey = (key) => write(TAB, "key", key);
