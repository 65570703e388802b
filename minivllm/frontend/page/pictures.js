// Turn a picture's file into a data URL that is small enough to send with every later turn.

import { element } from "./dom.js";

const SERVER_READS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const SMALL_FILE = 400_000; // bytes
const LONGEST_SIDE = 1600; // pixels
const JPEG_QUALITY = 0.85;

// Rejects if the browser cannot decode the file.
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const unchanged = scale === 1 && file.size <= SMALL_FILE && SERVER_READS.includes(file.type);
  const url = unchanged ? await asDataUrl(file) : asJpeg(bitmap, scale);
  bitmap.close();
  return url;
}

// A null URL stands for a picture that a full store could not keep.
export function thumbnail(url) {
  if (!url) return element("small", "(a picture that was not saved)");
  return Object.assign(element("img"), { src: url, alt: "An attached picture" });
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function asJpeg(bitmap, scale) {
  const canvas = element("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // as the server shows transparent parts; JPEG would make them black
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}
