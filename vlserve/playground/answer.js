// One answer of the model, as it streams in, with its timing.

import { chat } from "./api.js";
import { element, number } from "./dom.js";

const STREAMED = { stream: true, stream_options: { include_usage: true } };
// Over less than this, a speed says more about the network than about the model.
const MIN_TIMED_CHUNKS = 8;
const MIN_TIMED_MS = 100;

export class Answer {
  text = "";
  error = null;
  #shown = element("p", "text");
  #thought = element("p", "text");
  #reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), this.#thought);
  #figures = element("p", "figures");
  node = element("article", "assistant", this.#shown, this.#figures);

  // `follow` wraps each change, so that the page can keep the end in view.
  async stream(body, signal, follow) {
    this.#shown.dir = this.#thought.dir = "auto";
    this.node.ariaLabel = "Model";
    this.node.ariaBusy = "true";
    const times = { sent: performance.now(), first: null, last: null, chunks: 0 };
    let usage, ending;
    try {
      for await (const chunk of chat({ ...body, ...STREAMED }, signal)) {
        usage = chunk.usage ?? usage;
        const choice = chunk.choices?.[0];
        const { content, reasoning_content, reasoning = reasoning_content } = choice?.delta ?? {};
        if (!content && !reasoning && !choice?.finish_reason) continue;
        times.chunks++;
        times.last = performance.now();
        times.first ??= times.last;
        this.text += content ?? "";
        if (reasoning) follow(() => this.#think(reasoning));
        if (choice.finish_reason === "length") ending = "Reached the token limit";
        follow(() => this.#render(times));
      }
    } catch (error) {
      if (signal.aborted) ending = "Stopped";
      else this.error = error;
    }
    follow(() => {
      this.#render(times, usage, ending);
      if (this.error) this.node.append(element("p", "problem", this.error.message));
      this.node.ariaBusy = "false";
    });
  }

  get begun() {
    return Boolean(this.text) || this.#thought.hasChildNodes();
  }

  #think(more) {
    if (!this.#thought.hasChildNodes()) this.node.prepend(this.#reasoning);
    this.#thought.append(more);
  }

  #render({ sent, first, last, chunks }, usage, ending) {
    // Appending, and not replacing, keeps a selection that the reader has made.
    const text = this.text.trimStart();
    this.#shown.append(text.slice(this.#shown.textContent.length));
    this.#shown.normalize();

    const figures = [];
    const add = (value, unit) => figures.push(element("span", "", element("b", "", value), unit));
    if (first !== null) {
      const ms = first - sent;
      add(ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000, 2)} s`, " to first token");
    }
    if (usage) {
      const { prompt_tokens: read, completion_tokens: written } = usage;
      const cached = usage.prompt_tokens_details?.cached_tokens;
      if (chunks >= MIN_TIMED_CHUNKS && last - first >= MIN_TIMED_MS) {
        add(number(((written - 1) * 1000) / (last - first), 1), " tokens/s");
      }
      add(number(read), cached ? ` in (${number(cached)} cached)` : " in");
      add(number(written), " out");
    }
    if (ending) figures.push(element("span", "", ending));
    this.#figures.replaceChildren(...figures);
  }
}
