// Markdown within a paragraph: code, emphasis and links.

import { element, wrap } from "./dom.js";

const MAX_DEPTH = 6;

// Spans have a bounded length, or a reply full of unclosed marks would take quadratic time.
const RULES = [
  [/\\([!-/:-@[-`{-~])/, ([character]) => character],
  [/(?<!`)(`{1,3})(?!`)(.{1,1000}?)(?<!`)\1(?!`)/, ([, code]) => element("code", code.replace(/^ (.+) $/, "$1"))],
  // A picture becomes a link to it, so that a reply cannot make the browser fetch anything.
  [/!?\[([^[\]\n]{0,500})\]\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/, labelledLink],
  [/<(https?:\/\/[^\s<>]{1,2000})>/, ([url]) => link(url, [url])],
  [/\b(https?:\/\/(?:[^\s<>()`]|\([^\s()]{0,200}\)){0,2000}(?:[^\s<>()`.,;:!?"'*_~\]]|\(\w{1,200}\)))/, ([url]) => link(url, [url])],
  [/\*\*\*(?![\s*])(.{1,1000}?)(?<!\s)\*\*\*/, ([text], depth) => wrap("strong", [wrap("em", inline(text, depth))])],
  [/\*\*(?![\s*])(.{1,1000}?)(?<!\s)\*\*(?!\*)/, styled("strong")],
  [/(?<![\w*])\*(?![\s*])(.{1,1000}?)(?<![\s*])\*(?![\w*])/, styled("em")],
  [/(?<![\p{L}\p{N}_])_(?![\s_])(.{1,1000}?)(?<![\s_])_(?![\p{L}\p{N}_])/u, styled("em")],
  [/~~(?![\s~])(.{1,1000}?)(?<!\s)~~/, styled("del")],
];

function styled(tag) {
  return ([text], depth) => wrap(tag, inline(text, depth));
}

function labelledLink([label, url], depth, source) {
  return link(url, label ? inline(label, depth) : [url]) ?? source;
}

// Returns null for anything but an absolute http(s) address.
function link(url, children) {
  if (!/^https?:\/\//i.test(url) || !URL.canParse(url)) return null;
  return Object.assign(wrap("a", children), { href: url, title: url, target: "_blank", rel: "noopener noreferrer" });
}

// Returns strings and elements. The earliest match wins, and on a tie the earlier rule.
export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const searches = RULES.map(([pattern, build]) => ({ pattern: new RegExp(pattern, `g${pattern.flags}`), build }));
  const nodes = [];
  let at = 0;
  for (let found; (found = earliest(searches, text, at)); ) {
    const [source, ...groups] = found.match;
    nodes.push(text.slice(at, found.match.index), found.build(groups, depth + 1, source) ?? source);
    at = found.match.index + source.length;
  }
  return [...nodes, text.slice(at)].filter(Boolean);
}

// Each search keeps its match until the text is read past it, so that none covers a stretch twice.
function earliest(searches, text, at) {
  let first = null;
  for (const search of searches) {
    if (search.match === undefined || search.match?.index < at) {
      search.pattern.lastIndex = at;
      search.match = search.pattern.exec(text);
    }
    if (search.match && (!first || search.match.index < first.match.index)) first = search;
  }
  return first;
}
