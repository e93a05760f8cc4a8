// A model's Markdown as elements that run nothing and load nothing. The parser takes HTML for text;
// behind it stand a sanitizer with a short list of tags, and the page's Content-Security-Policy.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";

const { DOMPurify, hljs, markdownit } = window;

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const MAX_HIGHLIGHTED_CHARACTERS = 20_000;
const MAX_FORMULA_CHARACTERS = 1000;
const FORMULA_ENDS = { "\\(": "\\)", "\\[": "\\]", $$: "$$" };
const BLOCK_TAGS = "p hr h1 h2 h3 h4 h5 h6 blockquote ul ol li pre table thead tbody tr th td";
const INLINE_TAGS = "a br em strong s code span";

DOMPurify.setConfig({
  ALLOWED_TAGS: `${BLOCK_TAGS} ${INLINE_TAGS}`.split(" "),
  ALLOWED_ATTR: ["href", "class", "start", "align"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: SAFE_LINK,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
});

const parser = markdownit({ html: false, breaks: true, linkify: true });
const { escapeHtml } = parser.utils;
parser.validateLink = (url) => SAFE_LINK.test(url);
// File names such as main.py look like domains.
parser.linkify.set({ fuzzyLink: false });
// A list of sources such as "[1]: https://..." would vanish as definitions.
parser.disable("reference");
parser.inline.ruler.before("escape", "formula", keepFormula);
Object.assign(parser.renderer.rules, {
  image: imageAsLink,
  th_open: alignedCell,
  td_open: alignedCell,
});

// Markdown would eat the backslashes and asterisks of TeX.
function keepFormula(state, isSilent) {
  const closing = FORMULA_ENDS[state.src.slice(state.pos, state.pos + 2)];
  if (!closing) return false;
  const rest = state.src.slice(
    state.pos,
    Math.min(state.posMax, state.pos + MAX_FORMULA_CHARACTERS),
  );
  const end = rest.indexOf(closing, 2);
  const formula = rest.slice(0, end + closing.length);
  if (end < 0 || formula.includes("`")) return false;
  if (!isSilent) state.push("code_inline", "code", 0).content = formula;
  state.pos += formula.length;
  return true;
}

// Fetching it would hand whatever the model put in its address to a stranger.
function imageAsLink(tokens, index) {
  const image = tokens[index];
  const label = image.content ? `Picture: ${image.content}` : "Picture";
  return `<a href="${escapeHtml(image.attrGet("src"))}">${escapeHtml(label)}</a>`;
}

// The parser aligns by a style attribute, which the CSP forbids.
function alignedCell(tokens, index) {
  const side = tokens[index].attrGet("style")?.replace("text-align:", "");
  return side ? `<${tokens[index].tag} align="${side}">` : `<${tokens[index].tag}>`;
}

// The HTML of each top-level block.
function blocksOf(text) {
  const tokens = parser.parse(text, {});
  const blocks = [];
  let start = 0;
  tokens.forEach((token, index) => {
    if (token.level > 0 || token.nesting > 0) return;
    blocks.push(parser.renderer.render(tokens.slice(start, index + 1), parser.options, {}));
    start = index + 1;
  });
  return blocks;
}

function blockView(html) {
  const block = element("div", { dir: "auto" }, DOMPurify.sanitize(html));
  block.querySelectorAll("a[href]").forEach(dressLink);
  block.querySelectorAll("pre > code").forEach(dressCode);
  return block;
}

function dressLink(link) {
  Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  // The words of a link cannot hide where it leads.
  const isSpelledOut = [link.href, link.href.replace(/\/$/, "")].includes(link.textContent);
  if (link.host && !isSpelledOut) link.dataset.host = link.host;
}

function dressCode(code) {
  const source = code.textContent;
  const language = code.className.replace("language-", "");
  code.removeAttribute("class");
  if (hljs.getLanguage(language) && source.length <= MAX_HIGHLIGHTED_CHARACTERS) {
    const { value } = hljs.highlight(source, { language, ignoreIllegals: true });
    code.replaceChildren(DOMPurify.sanitize(value));
  }
  // Without the last line's end, a terminal does not run what is pasted.
  const copy = copyButton(() => source.replace(/\n$/, ""), "Copy the code");
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  const figure = element("figure", { dir: "ltr" }, caption);
  code.parentElement.replaceWith(figure);
  figure.append(code.parentElement);
}

export class MarkdownView {
  #blocks = [];

  constructor(className) {
    this.root = element("div", { className: `markdown ${className}` });
  }

  // Blocks that have not changed stay, and with them the reader's selection.
  show(text) {
    const blocks = blocksOf(text);
    const views = [...this.root.children];
    blocks.forEach((html, index) => {
      if (index >= views.length) this.root.append(blockView(html));
      else if (html !== this.#blocks[index]) views[index].replaceWith(blockView(html));
    });
    for (const view of views.slice(blocks.length)) view.remove();
    this.#blocks = blocks;
  }
}
