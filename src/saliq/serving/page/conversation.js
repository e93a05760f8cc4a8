// A conversation is a list of exchanges, each `{ question: { text, pictures }, reply }`.

import { arePictures, MAX_PICTURES } from "./pictures.js";
import { load, save } from "./storage.js";

const [OPEN, CLOSE] = ["<think>", "</think>"];

export function emptyReply() {
  return {
    content: "",
    reasoning: "",
    isRunning: true,
    note: "",
    problem: "",
    model: null,
    // How many exchanges from the start were left out to fit the context.
    forgotten: 0,
    filledContext: false,
  };
}

// Thinking comes in `reasoning_content`, or in a leading <think> block.
export function partsOf({ content, reasoning, isRunning }) {
  const text = content.trimStart();
  if (isRunning && OPEN.startsWith(text)) return { thinking: reasoning, answer: "" };
  if (!text.startsWith(OPEN)) {
    // A first space belongs to the chat template, which writes it again.
    return { thinking: reasoning, answer: content.replace(/^ (?! )/, "") };
  }
  const [thought, ...rest] = text.slice(OPEN.length).split(CLOSE);
  return { thinking: reasoning + thought, answer: rest.join(CLOSE).trimStart() };
}

// One without an answer is not sent again: it may be the very thing that the server refuses.
export const isAnswered = ({ reply }) => partsOf(reply).answer.trim() !== "";

// The messages that ask for a reply to the last exchange, with the newest pictures that are allowed.
export function messagesOf(exchanges, system, sees) {
  const last = exchanges.at(-1);
  const sent = exchanges.filter((exchange) => exchange === last || isAnswered(exchange));
  const pictures = sent.flatMap(({ question }) => question.pictures);
  const shown = sees ? pictures.filter(({ url }) => url).slice(-MAX_PICTURES) : [];
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const { question, reply } of sent) {
    const parts = question.pictures
      .filter((picture) => shown.includes(picture))
      .map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const { text } = question;
    messages.push({
      role: "user",
      content: parts.length ? [...parts, { type: "text", text }] : text,
    });
    if (reply !== last.reply) messages.push({ role: "assistant", content: partsOf(reply).answer });
  }
  return { messages, unseenPictures: pictures.length - shown.length };
}

function isExchange(value) {
  const texts = [value?.question?.text, value?.reply?.content, value?.reply?.reasoning];
  return texts.every((text) => typeof text === "string") && arePictures(value.question.pictures);
}

export function loadConversation() {
  const exchanges = load(
    "conversation",
    [],
    (list) => Array.isArray(list) && list.every(isExchange),
  );
  for (const { reply } of exchanges.filter(({ reply }) => reply.isRunning)) {
    Object.assign(reply, {
      isRunning: false,
      problem: "The page was left before the reply ended.",
    });
  }
  return exchanges;
}

export function saveConversation(exchanges) {
  const withoutPictures = exchanges.map(({ question, reply }) => {
    const pictures = question.pictures.map(({ name }) => ({ name, url: null }));
    return { question: { ...question, pictures }, reply };
  });
  save("conversation", exchanges, withoutPictures);
}
