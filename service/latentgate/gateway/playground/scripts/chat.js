import { attachments } from "./attachments.js";
import { byId, counted, element } from "./dom.js";
import { markdown } from "./markdown.js";
import { filled, panel } from "./panel.js";

const form = byId("chat");
const turns = byId("turns");
const state = form.querySelector(".state");
const attached = attachments(form);
const { prompt, system, clear } = form.elements;
const SHORTEST = 50; // ms; tokens arrive in bunches, so a shorter span gives no true speed
let history = [];

function userMessage(text, pictures) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

// With nothing typed, this is the request that gave the last reply.
function build() {
  const text = prompt.value.trim();
  const opening = system.value.trim() ? [{ role: "system", content: system.value.trim() }] : [];
  const asked = [...history, userMessage(text || "Hello", attached.get())];
  const body = {
    ...filled(form, ["model", "temperature", "max_tokens", "seed"]),
    messages: [...opening, ...(text || !history.length ? asked : history.slice(0, -1))],
    stream: true,
    stream_options: { include_usage: true },
  };
  return { path: "v1/chat/completions", body };
}

// Makes a change, and scrolls to it unless the reader has gone back to something earlier.
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

// Takes each chunk as it arrives, and describes the speed so far.
function speedometer() {
  const began = performance.now();
  let first, last, tokens = 0, cut = false;
  return ({ choices: [choice], usage }) => {
    if (choice?.delta.content || choice?.delta.reasoning_content) {
      last = performance.now();
      first ??= last;
      tokens += 1;
    }
    tokens = usage?.completion_tokens ?? tokens;
    cut ||= choice?.finish_reason === "length";
    if (!first) return usage ? "The reply is empty." : "Reading…";
    const span = last - first;
    return [
      counted(tokens, "token"),
      ...(span > SHORTEST ? [`${Math.round((1000 * (tokens - 1)) / span)} tokens/s`] : []),
      `first after ${Math.round(first - began)} ms`,
      ...(cut ? ["cut at the limit"] : []),
    ].join(" · ");
  };
}

// Moves the composer's message into a new turn of the conversation.
function addTurn(question, pictures) {
  const images = pictures.map(({ file, url }) => element("img", { src: url, alt: file.name }));
  const asked = element("p", { className: "question", dir: "auto" }, ...images, question);
  const thought = element("p", { className: "thought", dir: "auto" });
  const answer = element("div", { className: "answer", dir: "auto" });
  const speed = element("p", { className: "speed" }, "Waiting for a worker…");
  const turn = element("article", { ariaBusy: "true" }, asked, thought, answer, speed);
  prompt.value = state.textContent = "";
  attached.set([]);
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;
  return { turn, thought, answer, speed };
}

async function show(chunks, signal) {
  const [question, pictures] = [prompt.value.trim(), attached.get()];
  const { turn, thought, answer, speed } = addTurn(question, pictures);
  const measure = speedometer();
  let reply = "", unshown = "", status = speed.textContent, frame;
  const render = () =>
    following(() => {
      if (unshown) thought.append(unshown);
      unshown = "";
      answer.replaceChildren(markdown(reply));
      speed.textContent = status;
    });
  try {
    for await (const chunk of chunks) {
      const { content, reasoning_content } = chunk.choices[0]?.delta ?? {};
      reply += content ?? "";
      unshown += reasoning_content ?? "";
      status = measure(chunk);
      cancelAnimationFrame(frame); // parsed and laid out once a frame, however fast it comes
      frame = requestAnimationFrame(render);
    }
  } catch (error) {
    status += signal.aborted ? " · stopped" : " · interrupted";
    if (turn.isConnected && !reply && !(signal.aborted && (unshown || thought.textContent))) {
      turn.remove();
      prompt.value = [question, prompt.value].filter(Boolean).join("\n");
      attached.set([...pictures, ...attached.get()]);
      if (signal.aborted) state.textContent = "Stopped before the reply began.";
    }
    throw error;
  } finally {
    cancelAnimationFrame(frame);
    render();
    turn.ariaBusy = "false";
    if (turn.isConnected) {
      history.push(userMessage(question, pictures), { role: "assistant", content: reply });
    }
  }
}

const { stop } = panel(form, build, show);

clear.addEventListener("click", () => {
  stop();
  history = [];
  turns.replaceChildren();
  form.querySelector(".error").textContent = state.textContent = "";
  prompt.focus();
});
