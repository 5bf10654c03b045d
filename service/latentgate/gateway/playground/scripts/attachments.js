// The pictures that go with a form's prompt: chosen, pasted or dropped.

import { element } from "./dom.js";

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

// Each picture is a `file` with its data `url`.
export function attachments(form) {
  const { attach, files } = form.elements;
  const failure = form.querySelector(".error");
  let pictures = [];

  function thumbnail(picture) {
    const label = `Remove ${picture.file.name}`;
    const onclick = () => set(pictures.filter((each) => each !== picture));
    const image = element("img", { src: picture.url, alt: "" });
    return element("button", { type: "button", title: label, ariaLabel: label, onclick }, image);
  }

  function set(list) {
    pictures = list;
    form.querySelector(".attached").replaceChildren(...pictures.map(thumbnail));
    for (const field of form.querySelectorAll(".with-picture input")) field.disabled = !list.length;
  }

  async function add(list) {
    failure.textContent = "";
    try {
      if (attach.hidden) throw new Error("This model reads no pictures.");
      for (const file of list) {
        if (!files.accept.split(",").includes(file.type)) {
          throw new Error(`${file.name} is not a PNG, JPEG or WebP picture.`);
        }
        const url = await dataUrl(file);
        set([...pictures, { file, url }]);
      }
    } catch (error) {
      failure.textContent = error.message;
    }
  }

  function receive(event) {
    const data = event.clipboardData ?? event.dataTransfer;
    // Office programs copy a picture of the text along with the text.
    if (!data.files.length || event.clipboardData?.types.includes("text/rtf")) return;
    event.preventDefault();
    add([...data.files]);
  }

  attach.addEventListener("click", () => files.click());
  files.addEventListener("change", () => {
    add([...files.files]);
    files.value = "";
  });
  form.addEventListener("paste", receive);
  form.addEventListener("drop", receive);
  form.addEventListener("dragover", (event) => event.preventDefault());
  return { get: () => pictures, set };
}
