// Polls the server's workers and queues, which also fills the model menus and asks for a key.

import { explain, key, request } from "./api.js";
import { byId, counted, element } from "./dom.js";

const dialog = byId("key-dialog");
const field = dialog.querySelector("input");
const complaint = dialog.querySelector(".error");
let refused = false;

const short = (model) => model.split("/").findLast(Boolean) ?? model;

function describe({ model, workers, running, waiting }) {
  const state = workers.length ? (running ? "busy" : "idle") : "absent";
  const load = `${counted(workers.length, "worker")} · ${running} running · ${waiting} waiting`;
  const title = workers.map((each) => `${each.name}: ${each.running} of ${each.capacity}`);
  return element(
    "li",
    { className: state, title: [model, ...title].join("\n") },
    element("b", {}, short(model)),
    element("span", {}, load),
  );
}

// A model that has had no worker yet may be of either kind, so both menus offer it, last.
function offer(form, kind, pools) {
  const menu = form.elements.model;
  const fitting = [kind, null].flatMap((each) => pools.filter((pool) => pool.kind === each));
  const names = fitting.flatMap((pool) => [pool.model, ...pool.adapters]);
  if (names.join() === Array.from(menu.options, (option) => option.value).join()) return;
  const chosen = menu.value;
  const label = new Set(names.map(short)).size === names.length ? short : String;
  const options = names.map((name) => new Option(label(name), name, false, name === chosen));
  menu.replaceChildren(...options);
}

async function refresh() {
  try {
    const { pools } = await (await request("v1/status")).json();
    byId("pools").replaceChildren(...pools.map(describe));
    offer(byId("chat"), "text", pools);
    offer(byId("image"), "image", pools);
    byId("notice").textContent = pools.length ? "" : "No model yet: start a worker.";
  } catch (error) {
    refused = error.status === 401;
    byId("pools").replaceChildren();
    byId("notice").textContent = refused ? "This server needs a key." : explain(error);
    if (refused) ask(key.get() ? "That key was refused." : "");
  }
}

function ask(message) {
  complaint.textContent = message;
  dialog.showModal();
  field.select();
}

export async function watch() {
  if (!document.hidden && !refused) await refresh();
  setTimeout(watch, 1000);
}

byId("change-key").addEventListener("click", () => ask(""));
dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = field.value.trim().replace(/^bearer\s+/i, "");
  if (/[^ -~]/.test(typed)) return ask("A key has only ASCII characters.");
  key.set(typed);
  refused = false;
  dialog.close();
  refresh();
});
