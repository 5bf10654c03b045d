import { byId, counted, element } from "./dom.js";
import { filled, panel } from "./panel.js";

const form = byId("chat");
const turns = byId("turns");
const { prompt, system, clear } = form.elements;
const SHORTEST = 50; // ms; tokens arrive in bunches, so a shorter span gives no true speed
let history = [];

// With nothing typed, this is the request that gave the last reply.
function build() {
  const text = prompt.value.trim();
  const opening = system.value.trim() ? [{ role: "system", content: system.value.trim() }] : [];
  const asked = [...history, { role: "user", content: text || "Hello" }];
  return {
    ...filled(form, ["model", "temperature", "max_tokens", "seed"]),
    messages: [...opening, ...(text || !history.length ? asked : history.slice(0, -1))],
    stream: true,
    stream_options: { include_usage: true },
  };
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

async function show(chunks) {
  const question = prompt.value.trim();
  const thought = element("p", { className: "thought", dir: "auto" });
  const answer = element("p", { className: "answer", dir: "auto" });
  const speed = element("p", { className: "speed" }, "Waiting for a worker…");
  const asked = element("p", { className: "question", dir: "auto" }, question);
  const turn = element("article", { ariaBusy: "true" }, asked, thought, answer, speed);
  const measure = speedometer();
  prompt.value = "";
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;
  try {
    for await (const chunk of chunks) {
      const { content, reasoning_content } = chunk.choices[0]?.delta ?? {};
      following(() => {
        if (reasoning_content) thought.append(reasoning_content);
        if (content) answer.append(content);
        speed.textContent = measure(chunk);
      });
    }
  } catch (error) {
    if (!answer.textContent && turn.isConnected) {
      turn.remove();
      prompt.value ||= question;
    }
    throw error;
  } finally {
    turn.ariaBusy = "false";
    if (turn.isConnected) {
      history.push(
        { role: "user", content: question },
        { role: "assistant", content: answer.textContent },
      );
    }
  }
}

const { stop } = panel(form, "v1/chat/completions", build, show);

clear.addEventListener("click", () => {
  stop();
  history = [];
  turns.replaceChildren();
  form.querySelector(".error").textContent = "";
  prompt.focus();
});
