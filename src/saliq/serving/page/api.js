// Requests to the server. Every failure becomes a `Failure` whose message a user can act on.

import { loadKey, saveKey } from "./storage.js";

let key = loadKey();

export class Failure extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    this.needsKey = status === 401;
    this.isTooLong = status === 413 || code === "context_length_exceeded";
  }
}

export function useKey(text) {
  key = text;
  saveKey(key);
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Failure("The server cannot be reached. Is it running?");
  });
  if (response.ok) return response;
  const { status } = response;
  const body = await response.json().catch(() => null);
  const message = {
    401: key ? "That key is wrong." : "The server needs its API key.",
    429: "The server is busy. Try again in a moment.",
  }[status];
  const reason = message ?? body?.error?.message ?? `The server failed with status ${status}.`;
  throw new Failure(reason, { status, code: body?.error?.code });
}

export async function fetchModel(signal) {
  const response = await call("v1/models", { signal, cache: "no-store" });
  const model = (await response.json().catch(() => null))?.data?.[0];
  if (!model) throw new Failure("The server names no model.");
  const sees = model.input_modalities?.includes("image") ?? false;
  return { id: model.id, context: model.max_model_len, sees };
}

export async function* streamChat(request, signal) {
  const body = JSON.stringify({
    ...request,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Failure(chunk.error.message, { code: chunk.error.code });
    yield chunk;
  }
  throw new Failure("The connection to the server was lost before the reply ended.");
}

// Ends with the connection, whether that is closed or broken.
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
