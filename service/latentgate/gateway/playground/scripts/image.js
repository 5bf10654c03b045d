import { attachments } from "./attachments.js";
import { byId, counted, element } from "./dom.js";
import { filled, panel } from "./panel.js";

const form = byId("image");
const [picture, stages, progress, caption, save] = "picture stages progress caption save"
  .split(" ")
  .map(byId);
const state = form.querySelector(".state"); // of the job; the caption is the picture's
const attached = attachments(form);

const SETTINGS = "model prompt sampler num_inference_steps guidance_scale size strength seed";
const ALWAYS = { stream: true, progress: true, partial_images: 3, embed_settings: true };

function build() {
  const body = { ...filled(form, SETTINGS.split(" ")), ...ALWAYS };
  const image = attached.get().map(({ file }) => file);
  if (image.length) return { path: "v1/images/edits", body: { ...body, image } };
  return { path: "v1/images/generations", body };
}

function addStage(source, label) {
  const button = element(
    "button",
    { type: "button", title: label },
    element("img", { src: source, alt: label }),
  );
  const choose = () => {
    Object.assign(picture, { src: source, hidden: false });
    for (const stage of stages.children) stage.ariaPressed = String(stage === button);
  };
  button.addEventListener("click", choose);
  stages.append(button);
  choose();
}

async function show(events, signal) {
  const { prompt, seed } = build().body;
  const began = performance.now();
  progress.removeAttribute("value");
  state.textContent = "Waiting for a worker…";
  let reached = "", replaced = false, finished = false;
  try {
    for await (const event of events) {
      if (event.type.endsWith(".progress")) {
        Object.assign(progress, { max: event.steps, value: event.step });
        state.textContent = `Step ${event.step} of ${event.steps}`;
        reached = ` at step ${event.step} of ${event.steps}`;
        continue;
      }
      if (!replaced) {
        // The last picture stays, with its seed and Save, until there is one to take its place.
        stages.replaceChildren();
        caption.textContent = "";
        save.hidden = replaced = true;
      }
      const source = `data:image/${event.output_format};base64,${event.b64_json}`;
      finished = event.type.endsWith(".completed");
      picture.alt = prompt;
      addStage(source, finished ? "Finished" : `Preview ${event.partial_image_index + 1}`);
      if (finished) {
        const used = Number.isSafeInteger(event.seed) ? event.seed : seed;
        const seconds = ((performance.now() - began) / 1000).toFixed(1);
        const steps = counted(progress.max, "step");
        caption.textContent = `${event.size} · ${steps} in ${seconds} s · seed ${used}`;
        Object.assign(save, { href: source, download: `${used}.png`, hidden: false });
      }
    }
  } finally {
    progress.value = finished ? progress.max : 0;
    const ending = signal.aborted ? `Stopped${reached}` : reached && `Failed${reached}`;
    state.textContent = finished ? "" : ending;
  }
}

panel(form, build, show);
