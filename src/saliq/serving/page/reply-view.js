// A reply: its folded thinking, its answer, and how it ended.

import { copyButton } from "./clipboard.js";
import { partsOf } from "./conversation.js";
import { button, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const UNANSWERED = "If you go on, the model will not see this message.";

export class ReplyView {
  #parts = { thinking: "", answer: "" };
  #thinking = new MarkdownView("thinking");
  #answer = new MarkdownView("text");
  #summary = element("summary", {});
  #fold = element("details", {}, this.#summary, this.#thinking.root);
  #mark = element("div", { className: "waiting", role: "img", ariaLabel: "Waiting for the reply" });
  #problem = element("p", { className: "problem alarm", role: "alert" });
  #note = element("span", { className: "note" });
  #copy = copyButton(() => this.#parts.answer, "Copy the reply");
  #actions = element("div", { className: "actions" });

  constructor(retry) {
    this.#actions.append(
      this.#copy,
      button("Retry", retry, { className: "quiet last-only retry" }),
      this.#note,
    );
    this.#fold.ontoggle = () => this.#showThinking();
    const children = [this.#fold, this.#answer.root, this.#mark, this.#problem, this.#actions];
    this.root = element("article", { className: "assistant", ariaLabel: "The model" }, ...children);
  }

  show(reply) {
    this.#parts = partsOf(reply);
    const hasAnswer = this.#parts.answer.trim() !== "";
    this.#fold.hidden = !this.#parts.thinking.trim();
    this.#summary.textContent = reply.isRunning && !hasAnswer ? "Thinking…" : "Thinking";
    this.#showThinking();
    this.#answer.show(this.#parts.answer);
    this.#mark.hidden = !reply.isRunning || hasAnswer;
    this.#problem.textContent = reply.problem;
    this.#note.textContent = hasAnswer ? reply.note : `${reply.note} ${UNANSWERED}`.trim();
    this.#copy.hidden = !hasAnswer;
    this.#actions.hidden = reply.isRunning;
  }

  // Thinking is long and seldom read, so it is parsed only while it is open.
  #showThinking() {
    if (this.#fold.open) this.#thinking.show(this.#parts.thinking);
  }
}
