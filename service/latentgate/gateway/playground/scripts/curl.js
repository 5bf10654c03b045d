// Shows a request as a shell command, and copies it.

import { encode, key } from "./api.js";
import { byId } from "./dom.js";

const LONGEST_ARGUMENT = 40_000; // characters of up to 3 bytes; Linux passes a program 128 KiB
const dialog = byId("curl-dialog");
const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

function formField([name, value]) {
  if (!(value instanceof File)) return `--form-string ${quoted(`${name}=${value}`)}`;
  return `-F ${quoted(`${name}=@"${value.name.replace(/["\\]/g, "\\$&")}"`)}`;
}

function options(body) {
  if (body instanceof FormData) return Array.from(body, formField);
  const data = body.length > LONGEST_ARGUMENT ? `@- <<'END'\n${body}\nEND` : quoted(body);
  return ["-H 'Content-Type: application/json'", `-d ${data}`];
}

export async function copyAsCurl({ path, body }) {
  const field = dialog.querySelector("textarea");
  const note = dialog.querySelector("[role=status]");
  field.value = [
    `curl -N ${quoted(new URL(path, document.baseURI).href)}`,
    // Commands get pasted in public, so the key is named and not spelled out.
    ...(key.get() ? ['-H "Authorization: Bearer $LATENTGATE_API_KEY"'] : []),
    ...options(encode(body)),
  ].join(" \\\n  ");
  dialog.showModal();
  field.select();
  try {
    await navigator.clipboard.writeText(field.value);
    note.textContent = "Copied to the clipboard.";
  } catch {
    note.textContent = "Copy it by hand: the browser keeps this page from the clipboard.";
  }
}
