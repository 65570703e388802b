// The blocks of Markdown, built as DOM nodes. HTML in the source stays text.

import { button, element, wrap } from "./dom.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 12; // of quotes and lists; what lies deeper stays text
const COPIED_MS = 1500;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const ALIGNMENT = /^:?-+:?$/;

// A reader takes the lines and an index. If its block starts there, it returns [node, next index].
const READERS = [codeBlock, heading, rule, quote, list, table];

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", lines.join("\n"))];
  const nodes = [];
  for (let at = skipBlank(lines, 0); at < lines.length; ) {
    const [node, next] = readBlock(lines, at, depth);
    nodes.push(node);
    at = skipBlank(lines, next);
  }
  return nodes;
}

function readBlock(lines, at, depth) {
  for (const read of READERS) {
    const block = read(lines, at, depth);
    if (block) return block;
  }
  const end = scan(lines, at + 1, (line, index) => line.trim() && !startsBlock(lines, index));
  return [wrap("p", inline(lines.slice(at, end).join("\n").trim())), end];
}

// The index of the first line from `at` that does not belong.
function scan(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const skipBlank = (lines, at) => scan(lines, at, (line) => !line.trim());
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function startsBlock(lines, at) {
  return [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(lines[at])) || startsTable(lines, at);
}

// A fence that is still open runs to the end, so that code is monospace while it streams.
function codeBlock(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.startsWith(fence) && !line.replaceAll(fence[0], "");
  const end = scan(lines, at + 1, (line) => !closes(line.trim()));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  // Browsers offer the clipboard only over HTTPS and on localhost.
  const bar = wrap("div", [element("small", language), ...(navigator.clipboard ? [copyButton(code)] : [])]);
  return [wrap("div", [bar, wrap("pre", [element("code", code)])], "code"), end + 1];
}

function copyButton(code) {
  return button("Copy", async ({ target }) => {
    target.textContent = await navigator.clipboard.writeText(code).then(() => "Copied", () => "Not copied");
    setTimeout(() => (target.textContent = "Copy"), COPIED_MS);
  });
}

// The page's own headings take the first two levels.
function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [wrap(`h${Math.min(6, marks.length + 2)}`, inline(text)), at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [element("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = scan(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [wrap("blockquote", blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const node = first[2] ? Object.assign(element("ol"), { start: first[2] }) : element("ul");
  let item = first;
  while (item && Boolean(item[2]) === Boolean(first[2]) && !RULE.test(lines[at])) {
    const [marker, indent] = item;
    const end = scan(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    node.append(wrap("li", blocks([lines[at].slice(marker.length), ...rest], depth + 1)));
    at = end;
    item = ITEM.exec(lines[at] ?? "");
  }
  return [node, at];
}

function cells(line) {
  const parts = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return parts.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  const [head, below = ""] = lines.slice(at, at + 2);
  return head.includes("|") && below.includes("|") && cells(below).every((cell) => ALIGNMENT.test(cell));
}

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const sides = cells(lines[at + 1]).map((cell) => (cell.endsWith(":") ? (cell[0] === ":" ? "center" : "right") : ""));
  const row = (tag, line) => wrap("tr", cells(line).map((cell, column) => wrap(tag, inline(cell), sides[column])));
  const end = scan(lines, at + 2, (line) => line.includes("|"));
  const body = wrap("tbody", lines.slice(at + 2, end).map((line) => row("td", line)));
  return [wrap("div", [wrap("table", [wrap("thead", [row("th", lines[at])]), body])], "table"), end];
}
