// Writes the last exchange's reply, forgetting old exchanges if the context is full.

import { Failure, streamChat } from "./api.js";
import { refreshModel } from "./connection.js";
import { emptyReply, isAnswered, messagesOf } from "./conversation.js";

// A reply that arrives in one burst says nothing of the model's speed.
const SHORTEST_TIMED_MS = 50;

// Never fails: whatever happens ends up in the reply.
export async function writeReply(exchanges, settings, signal, onChange) {
  const exchange = exchanges.at(-1);
  const replaced = exchange.reply;
  const reply = (exchange.reply = emptyReply());
  onChange();
  try {
    const model = await refreshModel(signal);
    reply.model = model.id;
    let forgotten = forgottenBefore(exchanges, model);
    if (replaced.filledContext && replaced.model === model.id) {
      forgotten = halved(exchanges, replaced.forgotten) ?? replaced.forgotten;
    }
    await streamWhatFits({ exchanges, settings, model, signal, onChange }, forgotten);
  } catch (failure) {
    if (signal.aborted) reply.note = "Stopped.";
    else if (failure instanceof Failure) reply.problem = failure.message;
    else reply.problem = "The server sent something that this page cannot read.";
    // A retry that brings nothing must not cost the text that was there.
    if (!reply.content && !reply.reasoning) {
      Object.assign(reply, { content: replaced.content, reasoning: replaced.reasoning });
    }
  }
  reply.isRunning = false;
}

// What was forgotten stays so, which lets the server reuse its cache. Another model may hold more.
function forgottenBefore(exchanges, model) {
  const previous = exchanges.slice(0, -1).findLast(isAnswered)?.reply;
  return previous?.model === model.id ? previous.forgotten : 0;
}

// Returns null if only the last exchange is left.
function halved(exchanges, forgotten) {
  const remembered = exchanges.length - 1 - forgotten;
  return remembered > 0 ? forgotten + Math.ceil(remembered / 2) : null;
}

async function streamWhatFits(turn, forgotten) {
  try {
    await stream(turn, forgotten);
  } catch (failure) {
    if (!failure.isTooLong) throw failure;
    const more = halved(turn.exchanges, forgotten);
    if (more === null) throw tooLong(turn);
    await streamWhatFits(turn, more);
  }
}

function tooLong({ model, settings }) {
  const cures = ["Shorten it"];
  if (settings.system.trim()) cures.push("shorten the system prompt");
  if (settings.maxTokens) cures.push("lower the longest reply in Settings");
  const context = `the model's context of ${count(model.context, "token")}`;
  return new Failure(`This message and its reply do not fit ${context}. ${cures.join(", or ")}.`);
}

async function stream({ exchanges, settings, model, signal, onChange }, forgotten) {
  const { reply } = exchanges.at(-1);
  const { system, temperature, maxTokens } = settings;
  const { messages, unseenPictures } = messagesOf(exchanges.slice(forgotten), system, model.sees);
  const request = { model: model.id, messages, temperature, max_tokens: maxTokens };
  let start, usage, finishReason;
  for await (const chunk of streamChat(request, signal)) {
    const [choice] = chunk.choices;
    start ??= performance.now();
    reply.forgotten = forgotten;
    reply.content += choice?.delta.content ?? "";
    reply.reasoning += choice?.delta.reasoning_content ?? "";
    finishReason = choice?.finish_reason ?? finishReason;
    usage = chunk.usage ?? usage;
    onChange();
  }
  const isCut = finishReason === "length";
  reply.filledContext = isCut && usage?.total_tokens >= model.context;
  const notes = usage ? [speed(usage.completion_tokens, performance.now() - start)] : [];
  if (reply.filledContext) notes.push("Cut off: the context is full.");
  else if (isCut) notes.push("Cut off at the longest reply, which Settings can raise.");
  if (forgotten)
    notes.push(`To fit the context, the model forgot the first ${count(forgotten, "exchange")}.`);
  if (unseenPictures) notes.push(`The model did not see ${count(unseenPictures, "picture")}.`);
  reply.note = notes.join(" ");
}

function speed(tokens, milliseconds) {
  if (tokens < 2 || milliseconds < SHORTEST_TIMED_MS) return `${count(tokens, "token")}.`;
  const rate = (1000 * (tokens - 1)) / milliseconds;
  return `${count(tokens, "token")}, ${rate.toFixed(1)} tokens/s.`;
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
