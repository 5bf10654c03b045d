// What the two forms share: Enter submits, the button becomes Stop, and failures are shown.

import { stream } from "./api.js";
import { copyAsCurl } from "./curl.js";
import { chosenModel } from "./menus.js";

const running = new Map(); // form -> its job's AbortController

// The named fields that are filled in. The others are left to the server.
export function filled(form, names) {
  const fields = names.map((name) => form.elements[name]);
  return Object.fromEntries(
    fields
      .filter(({ value, disabled }) => value.trim() && !disabled)
      .map(({ name, type, value }) => [name, type === "number" ? Number(value) : value.trim()]),
  );
}

// `build` makes the request's path and body, and `show` presents the events of its stream.
export function panel(form, build, show) {
  const { prompt, go, curl } = form.elements;
  const failure = form.querySelector(".error");
  const label = go.textContent;
  const stop = () => running.get(form)?.abort();

  async function* events({ path, body }, signal) {
    yield* stream(path, { ...body, model: await chosenModel(form, signal) }, signal);
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running.has(form) || !prompt.value.trim()) return;
    const job = new AbortController();
    running.set(form, job);
    go.textContent = "Stop";
    failure.textContent = "";
    try {
      await show(events(build(), job.signal), job.signal);
    } catch (error) {
      if (!job.signal.aborted) failure.textContent = error.message;
    } finally {
      running.delete(form);
      go.textContent = label;
    }
  });
  go.addEventListener("click", (event) => {
    const repeated = event.detail > 1; // the second half of a double click would undo the first
    if (repeated || running.has(form)) event.preventDefault();
    if (!repeated) stop();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.matches("textarea, input")) {
      if (event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!running.has(form)) form.requestSubmit();
    }
  });
  curl.addEventListener("click", () => {
    const settings = form.querySelectorAll(".settings input");
    if ([...settings].every((field) => field.reportValidity())) copyAsCurl(build());
  });
  return { stop };
}

// Esc stops the job of the form that has the focus or, if that has none, every job.
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || document.querySelector("dialog[open]")) return;
  const own = running.get(event.target.closest("form"));
  for (const job of own ? [own] : running.values()) job.abort();
});
