// A form's menu of models.

import { element } from "./dom.js";

export const short = (model) => model.split("/").findLast(Boolean) ?? model;
const offered = new Map(); // form -> the names in its menu

// A model that has had no worker yet may be of any kind: it can be chosen, but is never the default.
export function offer(form, models) {
  const menu = form.elements.model;
  const [fitting, unknown] = [form.dataset.kind, null].map((kind) =>
    models.filter((model) => model.kind === kind).map(({ id }) => id),
  );
  const names = [...fitting, ...unknown];
  if (offered.get(form) === JSON.stringify([fitting, unknown])) return;
  offered.set(form, JSON.stringify([fitting, unknown]));
  const chosen = names.includes(menu.value) ? menu.value : (fitting[0] ?? "");
  const label = new Set(names.map(short)).size === names.length ? short : String;
  const options = (list) => list.map((name) => new Option(label(name), name));
  const none = new Option(unknown.length ? "the first to load" : "no model", "");
  menu.replaceChildren(
    ...(fitting.length ? options(fitting) : [none]),
    ...(unknown.length ? [element("optgroup", { label: "Not loaded" }, ...options(unknown))] : []),
  );
  menu.value = chosen;
}

// Waits while a model that is loading may turn out to fit.
export async function chosenModel(form, signal) {
  const menu = form.elements.model;
  while (!menu.value && menu.length !== 1) {
    await new Promise((resolve) => setTimeout(resolve, 100));
    signal.throwIfAborted();
  }
  if (!menu.value) throw new Error(`This server has no ${form.dataset.kind} model.`);
  return menu.value;
}
