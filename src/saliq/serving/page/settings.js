// The panel with the system prompt and the sampling settings.

import { byId } from "./dom.js";
import { loadText, save } from "./storage.js";

const NUMBERS = {
  temperature: {
    parse: (text) => Number(text.replace(",", ".")),
    isValid: (value) => value >= 0 && value <= 2,
    rule: "The temperature must be a number from 0 to 2, or empty.",
  },
  "max-tokens": {
    parse: (text) => Number(text.replace(/[ ,.](?=\d{3}\b)/g, "")),
    isValid: (value) => Number.isSafeInteger(value) && value >= 1,
    rule: "The longest reply must be a whole number above 0, or empty.",
  },
};

function numberIn(id) {
  const text = byId(id).value.trim();
  return text ? NUMBERS[id].parse(text) : undefined;
}

// Returns the first field that is wrong, if any.
function markMistakes() {
  const ids = Object.keys(NUMBERS);
  const wrong = ids.filter(
    (id) => numberIn(id) !== undefined && !NUMBERS[id].isValid(numberIn(id)),
  );
  for (const id of ids) byId(id).ariaInvalid = String(wrong.includes(id));
  byId("settings-problem").textContent = wrong.map((id) => NUMBERS[id].rule).join(" ");
  return wrong.map(byId)[0];
}

function setOpen(isOpen) {
  byId("settings").hidden = !isOpen;
  byId("show-settings").ariaExpanded = String(isOpen);
}

// Returns null after taking the user to a mistake.
export function checkedSettings() {
  const wrong = markMistakes();
  if (wrong) {
    setOpen(true);
    wrong.focus();
    return null;
  }
  const system = byId("system").value;
  return { system, temperature: numberIn("temperature"), maxTokens: numberIn("max-tokens") };
}

for (const id of ["system", ...Object.keys(NUMBERS)]) {
  byId(id).value = loadText(id);
  byId(id).oninput = () => {
    save(id, byId(id).value);
    markMistakes();
  };
}
markMistakes();
byId("show-settings").onclick = () => setOpen(byId("settings").hidden);
