// Shows a request as a shell command, and copies it.

import { encode, key } from "./api.js";
import { byId } from "./dom.js";

const dialog = byId("curl-dialog");
const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

export async function copyAsCurl(path, body) {
  const field = dialog.querySelector("textarea");
  const note = dialog.querySelector("[role=status]");
  field.value = [
    `curl -N ${quoted(new URL(path, document.baseURI).href)}`,
    // Commands get pasted in public, so the key is named and not spelled out.
    ...(key.get() ? ['-H "Authorization: Bearer $LATENTGATE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(encode(body))}`,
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
