// The format in which chats and settings outlive a reload.

import { browserStore } from "./storage.js";

const VERSION = 1;
const KEY = "chats";
const PICTURE = /^data:image\/\w+;base64,/;

export const NEW_SETTINGS = { system: "", maxTokens: "1024" };
export const NEW_CHAT = { model: "", temperature: "0.7", seed: "" };
// A state is "streaming", "done", "stopped" or "failed". A turn also has `pictures`, as data URLs.
export const NEW_TURN = { text: "", state: "stopped", reply: "", reasoning: "", facts: "", error: "" };

// Returns {settings, chats, problem}. Only `problem` is there if nothing could be read.
export function load() {
  const text = browserStore.get(KEY);
  try {
    const saved = JSON.parse(text);
    if (saved?.version > VERSION) return { problem: "A newer page saved chats here, so this one saves none." };
    return text === null ? {} : decode(saved);
  } catch {
    return { problem: "The saved chats were damaged, and could not be read." };
  }
}

// Returns a warning if anything was left out. A full store loses old pictures first, then old turns.
export function save(settings, chats) {
  if (savedByNewerPage()) return "";
  const pictures = newestPictures(chats);
  const longest = Math.max(...chats.map((chat) => chat.turns.length));
  const write = (pictureCount, turnCount) =>
    browserStore.set(KEY, encode(settings, chats, pictures.slice(0, pictureCount), turnCount));
  if (write(pictures.length, longest)) return "";
  if (fewer(pictures.length).some((count) => write(count, longest))) {
    return "The browser's storage is full, so a reload will lose the oldest pictures.";
  }
  if (fewer(longest).some((count) => write(0, count))) {
    return "The browser's storage is full, so a reload will lose the oldest messages.";
  }
  return "The browser's storage is full or blocked, so a reload will lose these chats.";
}

export function onSavedElsewhere(listener) {
  addEventListener("storage", (event) => event.key === `minivllm-${KEY}` && listener());
}

const savedByNewerPage = () => Number(/^\{"version":\s*(\d+)/.exec(browserStore.get(KEY))?.[1]) > VERSION;
const fewer = (count) => (count ? [count >> 1, ...fewer(count >> 1)] : []);

function newestPictures(chats) {
  const aged = chats.flatMap(({ turns }) => turns.map((turn, index) => ({ turn, age: turns.length - index })));
  const urls = aged.sort((a, b) => a.age - b.age).flatMap(({ turn }) => turn.pictures);
  return [...new Set(urls.filter(Boolean))];
}

// Chats share their pictures, so each is written once, and turns refer to it by its index.
function encode(settings, chats, pictures, turnCount) {
  const encodeTurn = (turn) => ({ ...turn, pictures: turn.pictures.map((url) => pictures.indexOf(url)) });
  const encodeChat = (chat) => ({
    ...chat,
    turns: chat.turns.slice(Math.max(0, chat.turns.length - turnCount)).map(encodeTurn),
  });
  return JSON.stringify({ version: VERSION, settings, chats: chats.map(encodeChat), pictures });
}

function decode(saved) {
  if (saved.version !== VERSION) throw new TypeError("unknown version");
  const picture = (index) => (PICTURE.test(saved.pictures[index]) ? String(saved.pictures[index]) : null);
  const decodeTurn = (turn) => ({
    ...textFields(turn, NEW_TURN),
    state: ["done", "failed"].includes(turn.state) ? turn.state : "stopped",
    pictures: turn.pictures.map(picture),
  });
  const decodeChat = (chat) => ({ ...textFields(chat, NEW_CHAT), turns: chat.turns.map(decodeTurn) });
  return { settings: textFields(saved.settings, NEW_SETTINGS), chats: saved.chats.map(decodeChat) };
}

function textFields(saved, defaults) {
  const field = ([name, otherwise]) => [name, typeof saved[name] === "string" ? saved[name] : otherwise];
  return Object.fromEntries(Object.entries(defaults).map(field));
}
