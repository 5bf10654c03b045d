import { byId, counted, element } from "./dom.js";
import { filled, panel } from "./panel.js";

const form = byId("image");
const [picture, stages, progress, caption, save] = "picture stages progress caption save"
  .split(" ")
  .map(byId);

const SETTINGS = "model prompt sampler num_inference_steps guidance_scale size seed".split(" ");
const ALWAYS = { stream: true, progress: true, partial_images: 3, embed_settings: true };
const build = () => ({ ...filled(form, SETTINGS), ...ALWAYS });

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

async function show(events) {
  const { prompt, seed } = build();
  const began = performance.now();
  stages.replaceChildren();
  progress.removeAttribute("value");
  caption.textContent = "Waiting for a worker…";
  save.hidden = true;
  let finished = false;
  try {
    for await (const event of events) {
      if (event.type.endsWith(".progress")) {
        Object.assign(progress, { max: event.steps, value: event.step });
        caption.textContent = `Step ${event.step} of ${event.steps}`;
        continue;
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
    if (!finished) caption.textContent = "";
  }
}

panel(form, "v1/images/generations", build, show);
