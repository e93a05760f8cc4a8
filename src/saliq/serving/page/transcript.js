// The list of exchanges, which follows its end unless the user has scrolled up to read.

import { byId, element } from "./dom.js";
import { questionView } from "./question-view.js";
import { ReplyView } from "./reply-view.js";

const REDRAW_MS = 50;
const NEAR_END_PIXELS = 40;

const [log, scroller] = ["log", "scroller"].map(byId);
let isFollowing = true;
let lastScrollTop = 0;

export class Transcript {
  #actions;
  #rows = [];
  #timer = null;

  constructor(actions) {
    this.#actions = actions;
  }

  show(exchanges) {
    for (const row of this.#rows) {
      if (!exchanges.includes(row.exchange)) row.root.remove();
    }
    this.#rows = exchanges.map((exchange) => {
      return this.#rows.find((row) => row.exchange === exchange) ?? this.#append(exchange);
    });
    this.redrawLast();
    scrollToEnd();
  }

  redrawLast() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const row = this.#rows.at(-1);
    row?.replyView.show(row.exchange.reply);
    log.ariaBusy = String(row?.exchange.reply.isRunning ?? false);
  }

  // Tokens can come far faster than a screen shows them.
  redrawLastSoon() {
    this.#timer ??= setTimeout(() => this.redrawLast(), REDRAW_MS);
  }

  #append(exchange) {
    const replyView = new ReplyView(this.#actions.retry);
    replyView.show(exchange.reply);
    const resend = (edited) => this.#actions.resend(exchange, edited);
    const question = questionView(exchange.question, resend);
    const root = element("div", { className: "exchange" }, question, replyView.root);
    log.append(root);
    return { exchange, root, replyView };
  }
}

function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastScrollTop = scroller.scrollTop;
  byId("to-end").hidden = true;
}

function followOrOffer() {
  const distance = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  // Text that shrinks also scrolls up, but stays at the end.
  if (scroller.scrollTop < lastScrollTop && distance > 1) isFollowing = false;
  else if (distance < NEAR_END_PIXELS) isFollowing = true;
  lastScrollTop = scroller.scrollTop;
  byId("to-end").hidden = isFollowing || distance < NEAR_END_PIXELS;
}

const sizes = new ResizeObserver(() => (isFollowing ? scrollToEnd() : followOrOffer()));
sizes.observe(log);
sizes.observe(scroller);
scroller.onscroll = followOrOffer;
byId("to-end").onclick = scrollToEnd;
// Whoever opens the thinking wants to read it from its start.
log.onclick = ({ target }) => {
  if (target.matches("summary")) isFollowing = false;
};
