// Which model the server has now, and the form for its key.

import { fetchModel, useKey } from "./api.js";
import { byId } from "./dom.js";
import { notify, withdraw } from "./notices.js";

const PRINTABLE_ASCII = /^[ -~]+$/;

export let model = null;

// Called before every reply, since the server may have come back with another model or key.
export async function refreshModel(signal) {
  try {
    model = await fetchModel(signal);
  } catch (failure) {
    if (failure.needsKey) askForKey("");
    throw failure;
  }
  byId("model").textContent = model.id;
  byId("attach").hidden = !model.sees;
  if (!byId("login").hidden) byId("draft").focus();
  byId("login").hidden = true;
  withdraw("connection");
  return model;
}

export async function connect() {
  try {
    await refreshModel();
  } catch (failure) {
    if (!failure.needsKey) notify("connection", failure.message, { actions: { Retry: connect } });
    else if (byId("key").value) askForKey(failure.message);
  }
}

function askForKey(problem) {
  withdraw("connection");
  byId("login").hidden = false;
  byId("key-problem").textContent = problem;
  byId("key").focus();
  byId("key").select();
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!PRINTABLE_ASCII.test(key)) {
    askForKey("A key has only Latin letters, digits and punctuation. Check the keyboard's layout.");
    return;
  }
  useKey(key);
  connect();
};
