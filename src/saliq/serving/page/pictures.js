// A picture is `{ name, url }`. Its URL is null if the browser had no room to keep it.

import { button, element } from "./dom.js";

// The server's limit for one request.
export const MAX_PICTURES = 16;
const MAX_FILE_BYTES = 128 * 2 ** 20;
// Others are redrawn, so that a chat with photographs fits a request and the browser's storage.
const UNCHANGED = { bytes: 2 ** 20, pixels: 4e6, types: /^image\/(jpeg|png|gif|webp)$/ };
const JPEG_QUALITY = 0.85;

export async function readPicture(file) {
  const { name } = file;
  if (file.size > MAX_FILE_BYTES) throw new Error(`${name} is larger than 128 MiB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${name} is not a picture that this browser can read.`);
  });
  const scale = Math.min(1, Math.sqrt(UNCHANGED.pixels / (bitmap.width * bitmap.height)));
  const isUnchanged =
    scale === 1 && file.size <= UNCHANGED.bytes && UNCHANGED.types.test(file.type);
  const url = isUnchanged ? await dataUrlOf(file) : redrawn(bitmap, scale);
  bitmap.close();
  return { name, url };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function redrawn(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

export function arePictures(value) {
  return Array.isArray(value) && value.every((picture) => typeof picture?.name === "string");
}

export function pictureView({ name, url }) {
  if (!url) return element("span", { className: "note" }, `${name} was not kept.`);
  return element("img", { src: url, alt: name });
}

export function thumbnail(picture, remove) {
  const title = `Remove ${picture.name}`;
  const close = button("×", remove, { title, ariaLabel: title });
  return element("div", { className: "thumbnail" }, pictureView(picture), close);
}
