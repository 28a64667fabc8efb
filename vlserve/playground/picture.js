// An attached image or document, with the grid that the model lays over it and its cost in tokens.

import { call } from "./api.js";
import { $, element, number } from "./dom.js";

const FINE_CELLS = 100;
const PAGED = /[./](pdf|tiff?)$/i; // a name or a media type
// How the server names a part of a message in an error.
const PLACE = /messages\[(\d+)\]\.content\[(\d+)\](?:\.\w+)*/;
const owners = new WeakMap();

// The file that an error of this request is about, if any, and the message with the file's name.
export function blame(message, body) {
  const [place, turn, part] = message.match(PLACE) ?? [];
  const picture = owners.get(body.messages[turn]?.content[part]);
  return { picture, message: picture ? message.replace(place, () => picture.name) : message };
}

export class Picture {
  node = $("picture").content.firstElementChild.cloneNode(true);
  #url;
  #paged;
  #detail = "auto";
  #asked = 0;

  // The file is sent as it is. The server may read formats that this browser cannot show.
  static read(file, onRemove) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(new Picture(file, reader.result, onRemove));
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
  }

  constructor({ name, type }, url, onRemove) {
    this.#paged = PAGED.test(name) || PAGED.test(type);
    this.name = name;
    this.#url = url;
    const image = this.#find("img");
    image.onload = () => this.#setShape(image.naturalWidth, image.naturalHeight);
    image.onerror = () => image.replaceWith(element("span", "unseen", name));
    Object.assign(image, { alt: name, title: name, src: url });
    Object.assign(this.#find("button"), { ariaLabel: `Remove ${name}`, onclick: onRemove });
  }

  get part() {
    const detail = this.#detail === "auto" ? {} : { detail: this.#detail };
    const part = this.#paged
      ? { type: "file", file: { filename: this.name, file_data: this.#url, ...detail } }
      : { type: "image_url", image_url: { url: this.#url, ...detail } };
    owners.set(part, this);
    return part;
  }

  async measure(model, detail) {
    this.#detail = detail;
    const turn = ++this.#asked;
    this.#caption("Counting…", "");
    const body = { messages: [{ role: "user", content: [this.part] }], ...(model && { model }) };
    const { images, error } = await call("tokenize", body)
      .then((response) => response.json())
      .catch((error) => ({ error }));
    if (turn !== this.#asked) return;
    if (images?.length) return this.#paged ? this.#showPages(images) : this.#show(images[0]);
    this.#draw(1, 1);
    if (error?.status === 400 && (PLACE.test(error.message) || error.code === "context_length_exceeded")) {
      this.#caption("Cannot be used", error.message.replace(/^messages\S*: /, ""), true);
    } else {
      // Behind a gateway, the engine may have no /tokenize, or one that describes no images.
      const waits = [0, 401, 429, 503].includes(error?.status);
      this.#caption("Not counted", waits ? error.message : this.name);
    }
  }

  #show({ width, height, tokens, grid, rows, cols }) {
    const tiled = rows > 0;
    if (!tiled) [, rows, cols] = grid;
    this.#setShape(width, height);
    this.#draw(rows, cols);
    const cells = tiled ? `${cols}×${rows} tiles + overview` : `${cols}×${rows} grid`;
    this.#caption(`${number(tokens)} tokens`, `${width}×${height} px, ${cells}`);
  }

  #showPages(pages) {
    const [{ width, height }] = pages;
    const tokens = pages.reduce((sum, page) => sum + page.tokens, 0);
    const count = pages.length === 1 ? "1 page of" : `${pages.length} pages, the first`;
    this.#setShape(width, height);
    this.#caption(`${number(tokens)} tokens`, `${count} ${width}×${height} px`);
  }

  #draw(rows, cols) {
    let lines = "";
    for (let row = 1; row < rows; row++) lines += `M0 ${row}H${cols}`;
    for (let col = 1; col < cols; col++) lines += `M${col} 0V${rows}`;
    const overlay = this.#find(".frame svg");
    overlay.setAttribute("viewBox", `0 0 ${cols} ${rows}`);
    overlay.classList.toggle("fine", rows * cols > FINE_CELLS);
    for (const path of overlay.children) path.setAttribute("d", lines);
  }

  #setShape(width, height) {
    this.node.style.setProperty("--ratio", width / height);
  }

  #caption(cost, shape, refused = false) {
    this.#find(".cost").textContent = cost;
    this.#find(".shape").textContent = shape;
    this.node.classList.toggle("refused", refused);
  }

  #find(selector) {
    return this.node.querySelector(selector);
  }
}
