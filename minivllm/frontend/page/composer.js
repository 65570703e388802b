// The draft: its text, and the pictures that are attached, pasted or dropped.

import { button, byId, focusComposer, wrap } from "./dom.js";
import { notify } from "./notice.js";
import { readPicture, thumbnail } from "./pictures.js";
import { tabStore } from "./storage.js";

const MAX_PICTURES = 8;
const message = byId("message");
let pictures = [];
let attaching = Promise.resolve(); // files are read one by one, to keep their order

function setPictures(urls) {
  pictures = urls;
  byId("attached").replaceChildren(...urls.map(removable));
}

function removable(url, index) {
  const remove = button("×", () => {
    setPictures(pictures.toSpliced(index, 1));
    focusComposer();
  });
  remove.setAttribute("aria-label", "Remove this picture");
  return wrap("span", [thumbnail(url), remove]);
}

async function attachOne(file) {
  if (pictures.length >= MAX_PICTURES) return notify(`A message can have ${MAX_PICTURES} pictures.`);
  try {
    const url = await readPicture(file);
    setPictures([...pictures, url]);
  } catch {
    notify(`${file.name} is not a picture that this browser can read.`);
  }
}

function attach(files) {
  for (const file of files) attaching = attaching.then(() => attachOne(file));
}

function acceptDrops() {
  const forFiles = (handle) => (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    byId("composer").classList.toggle("dropping", event.type === "dragover");
    handle?.(event);
  };
  document.ondragover = forFiles();
  document.ondragleave = forFiles();
  document.ondrop = forFiles((event) => attach(event.dataTransfer.files));
}

function acceptPictures() {
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = ({ target }) => {
    attach(target.files);
    target.value = ""; // so that the same file can be picked again
    focusComposer();
  };
  document.onpaste = (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  };
  acceptDrops();
}

// `send` gets {text, pictures}, and returns whether it took them.
export function startComposer(send) {
  message.value = tabStore.get("draft") ?? "";
  message.oninput = () => tabStore.set("draft", message.value);
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    await attaching;
    const text = message.value.trim();
    if (!(text || pictures.length) || !send({ text, pictures })) return;
    message.value = "";
    tabStore.set("draft", null);
    setPictures([]);
    if (document.activeElement !== message) focusComposer();
  };
  acceptPictures();
}
