// Polls the server's workers and queues, which also fills the model menus and asks for a key.

import { get, key } from "./api.js";
import { byId, counted, element } from "./dom.js";
import { offer, short } from "./menus.js";

const TIMEOUT = 5000; // ms
const [chat, image] = ["chat", "image"].map(byId);
const dialog = byId("key-dialog");
const field = dialog.querySelector("input");
const complaint = dialog.querySelector(".error");
let models = [];
let failure = null; // of the last poll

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

function offerAttaching() {
  const model = models.find(({ id }) => id === chat.elements.model.value);
  chat.elements.attach.hidden = !model?.input_modalities?.includes("image");
}

async function refresh() {
  let pools;
  try {
    ({ pools } = await get("v1/status", TIMEOUT));
    ({ data: models } = await get("v1/models", TIMEOUT));
  } catch (error) {
    failure = error;
    byId("pools").replaceChildren();
    byId("notice").textContent = error.status === 401 ? "This server needs a key." : error.message;
    if (error.status === 401) ask(key.get() ? "That key was refused." : "");
    return;
  }
  byId("pools").replaceChildren(...pools.map(describe));
  byId("notice").textContent = pools.length ? "" : "No model yet: start a worker.";
  for (const form of [chat, image]) {
    offer(form, models);
    if (failure) form.querySelector(".error").textContent = "";
  }
  offerAttaching();
  failure = null;
}

function ask(message) {
  complaint.textContent = message;
  dialog.showModal();
  field.select();
}

export async function watch() {
  if (!document.hidden && failure?.status !== 401) await refresh();
  setTimeout(watch, 1000);
}

chat.elements.model.addEventListener("change", offerAttaching);
byId("change-key").addEventListener("click", () => ask(""));
dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = field.value.trim().replace(/^bearer\s+/i, "");
  if (/[^ -~]/.test(typed)) return ask("A key has only ASCII characters.");
  if (typed) key.set(typed);
  dialog.close();
  refresh();
});
