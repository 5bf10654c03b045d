// What the two forms share: Enter submits, the button becomes Stop, and failures are shown.

import { explain, stream } from "./api.js";
import { copyAsCurl } from "./curl.js";

// The named fields that are filled in. The others are left to the server.
export function filled(form, names) {
  const fields = names.map((name) => form.elements[name]).filter(({ value }) => value.trim());
  return Object.fromEntries(
    fields.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value.trim()]),
  );
}

// `build` makes the request's body, and `show` presents the events of its stream.
export function panel(form, path, build, show) {
  const { prompt, go, curl } = form.elements;
  const failure = form.querySelector(".error");
  const label = go.textContent;
  let running = null;

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running || !prompt.value.trim()) return;
    running = new AbortController();
    go.textContent = "Stop";
    failure.textContent = "";
    try {
      await show(stream(path, build(), running.signal));
    } catch (error) {
      if (!running.signal.aborted) failure.textContent = explain(error);
    } finally {
      running = null;
      go.textContent = label;
    }
  });
  go.addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && event.target.matches("textarea, input")) {
      if (event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!running) form.requestSubmit();
    }
  });
  curl.addEventListener("click", () => {
    if (form.elements.seed.reportValidity()) copyAsCurl(path, build());
  });
  return { stop: () => running?.abort() };
}
