// Builds elements from markdown-it's tokens, so that no string is ever read as HTML.

import MarkdownIt from "../vendor/markdown-it.mjs";
import { element } from "./dom.js";

const parser = new MarkdownIt({ html: false, linkify: true });
const link = (href, ...text) => element("a", { href, target: "_blank", rel: "noreferrer" }, ...text);

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const made = element(token.tag, {});
  if (token.tag === "ol") made.start = token.attrGet("start") ?? 1;
  made.style.cssText = token.attrGet("style") ?? ""; // a column's alignment
  return made;
}

function leaf(token) {
  // Loading it would tell its host whatever the model had put in its address.
  if (token.tag === "img") return link(token.attrGet("src"), token.content || "picture");
  if (token.children) return build(token.children);
  if (!token.tag) return token.content;
  const made = element(token.tag, {}, token.content);
  return token.block && token.tag === "code" ? element("pre", { dir: "ltr" }, made) : made;
}

function build(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens.filter((each) => !each.hidden)) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

export const markdown = (text) => build(parser.parse(text, {}));
