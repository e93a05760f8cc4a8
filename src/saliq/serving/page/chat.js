// What the user can do with the conversation.

import { focusDraft, hasQuestion, setRunning, startComposer, takeQuestion } from "./composer.js";
import { connect } from "./connection.js";
import { emptyReply, loadConversation, saveConversation } from "./conversation.js";
import { byId } from "./dom.js";
import { notify, withdraw } from "./notices.js";
import { writeReply } from "./replying.js";
import { checkedSettings } from "./settings.js";
import { Transcript } from "./transcript.js";

const transcript = new Transcript({ retry, resend });
let exchanges = loadConversation();
let running = null;

function send() {
  if (hasQuestion()) ask(() => [...exchanges, { question: takeQuestion(), reply: emptyReply() }]);
}

function resend(exchange, question) {
  // An editor may have stayed open while the chat went on.
  if (exchange !== exchanges.at(-1)) return;
  ask(() => [...exchanges.slice(0, -1), { question, reply: emptyReply() }]);
}

function retry() {
  ask(() => exchanges);
}

// `changedExchanges` is called only once it is certain that the question will be asked.
async function ask(changedExchanges) {
  const settings = running ? null : checkedSettings();
  if (!settings) return;
  withdraw("undo");
  exchanges = changedExchanges();
  running = new AbortController();
  setRunning(true);
  const writing = writeReply(exchanges, settings, running.signal, () =>
    transcript.redrawLastSoon(),
  );
  showAndSave();
  focusDraft();
  await writing;
  running = null;
  setRunning(false);
  transcript.redrawLast();
  saveConversation(exchanges);
}

function stop() {
  running?.abort();
}

function showAndSave() {
  transcript.show(exchanges);
  saveConversation(exchanges);
}

function startNewChat() {
  focusDraft();
  if (!exchanges.length) return;
  stop();
  const cleared = exchanges;
  const undo = () => {
    withdraw("undo");
    exchanges = cleared;
    showAndSave();
    focusDraft();
  };
  exchanges = [];
  showAndSave();
  notify("undo", "The chat was cleared.", { actions: { Undo: undo }, isAlarm: false });
}

// A phone may discard a hidden page without any further event.
function saveUnfinishedReply() {
  if (running) saveConversation(exchanges);
}

addEventListener("pagehide", saveUnfinishedReply);
document.addEventListener("visibilitychange", saveUnfinishedReply);
byId("reset").onclick = startNewChat;
startComposer({ send, stop });
transcript.show(exchanges);
connect();
