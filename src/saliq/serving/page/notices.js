// The lines above the message box: at most one for each topic.

import { button, byId, element } from "./dom.js";

export function notify(topic, text, { actions = {}, isAlarm = true } = {}) {
  withdraw(topic);
  const buttons = Object.entries(actions).map(([label, action]) => button(label, action));
  const close = button("×", () => withdraw(topic), { ariaLabel: "Dismiss", className: "quiet" });
  const properties = { id: `${topic}-notice`, className: isAlarm ? "notice alarm" : "notice" };
  byId("notices").append(element("div", properties, element("p", {}, text), ...buttons, close));
}

export function withdraw(topic) {
  byId(`${topic}-notice`)?.remove();
}
