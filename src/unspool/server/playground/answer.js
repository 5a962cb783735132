// Shows one candidate of an answer as it streams. Text enters the page only through textContent and text nodes.

const ENDINGS = {
  stop: "finished",
  tool_calls: "called tools",
  length: "cut off at the limit",
  closed: "closed early to fit the limit",
};
const SOURCES = { forced: "Forced by the constraint", drafted: "Drafted and accepted" };
const tokenOf = new WeakMap();

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;

function bytesOf(name) {
  if (/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return name.split("\\x").slice(1).map((pair) => parseInt(pair, 16));
  return new TextEncoder().encode(name);
}

/** The new tokens of a choice, from either endpoint's shape of log-probabilities. */
function tokensOf({ logprobs, trace }) {
  if (!logprobs) return [];
  const entries =
    logprobs.content ??
    logprobs.tokens.map((token, at) => ({
      token,
      logprob: logprobs.token_logprobs[at],
      top_logprobs: Object.entries(logprobs.top_logprobs[at]).map(([token, logprob]) => ({ token, logprob })),
    }));
  return entries.map((entry, at) => ({ ...entry, source: trace[at].source, legalMass: trace[at].legal_mass }));
}

function spanFor(token, text) {
  const span = element("span", "token", text);
  span.classList.toggle("forced", token.source === "forced");
  span.classList.toggle("drafted", token.source === "drafted");
  span.classList.toggle("line-break", text.startsWith("\n"));
  span.style.setProperty("--probability", percent(Math.exp(token.logprob)));
  span.style.setProperty("--legal", percent(token.legalMass ?? 1));
  span.tabIndex = 0;
  tokenOf.set(span, token);
  return span;
}

/** All that the model wrote, markers included. The thought, content and calls take their colours from it. */
class Tokens {
  list = [];
  text = "";
  shown = 0;
  // One character may take several tokens; it belongs to the last of them.
  decoder = new TextDecoder();

  add(token) {
    const start = this.text.length;
    this.text += this.decoder.decode(Uint8Array.from(token.bytes ?? bytesOf(token.token)), { stream: true });
    this.list.push({ ...token, start, end: this.text.length });
  }

  get unshown() {
    return this.text.slice(this.shown);
  }

  /** Append `text` in the colours of the tokens that spell it. Arguments that the server put into JSON may have none. */
  show(target, text) {
    if (!text) return;
    const skipped = this.unshown.startsWith(text) ? 0 : this.unshown.lastIndexOf(text);
    if (skipped < 0) return target.append(text);
    const start = this.shown + skipped;
    const end = (this.shown = start + text.length);
    for (const token of this.list.slice(this.list.findLastIndex((each) => each.end <= start) + 1)) {
      const piece = this.text.slice(Math.max(token.start, start), Math.min(token.end, end));
      if (!piece) continue;
      if (tokenOf.get(target.lastChild) === token) target.lastChild.append(piece);
      else target.append(spanFor(token, piece));
    }
  }
}

export class Candidate {
  tokens = new Tokens();
  calls = [];

  constructor(title) {
    this.title = title;
    this.heading = element("h2", "", title);
    this.thought = element("div", "thought");
    this.fold = Object.assign(element("details"), { hidden: true });
    this.fold.append(element("summary", "", "Thought"), this.thought);
    this.content = element("div", "text");
    this.card = element("article", "candidate");
    this.card.append(this.heading, this.fold, this.content);
  }

  add(choice) {
    const { tokens } = this;
    for (const token of tokensOf(choice)) tokens.add(token);
    if (choice.delta) {
      tokens.show(this.thought, choice.delta.reasoning_content);
      this.fold.hidden = !this.thought.hasChildNodes();
      tokens.show(this.content, choice.delta.content);
      for (const piece of choice.delta.tool_calls ?? []) {
        const call = (this.calls[piece.index] ??= this.beginCall(piece.id));
        tokens.show(call.name, piece.function.name);
        tokens.show(call.arguments, piece.function.arguments);
      }
    } else {
      tokens.show(this.content, tokens.unshown + (choice.finish_reason ? tokens.decoder.decode() : ""));
    }
    if (choice.finish_reason) this.finish(choice);
  }

  beginCall(id) {
    const call = { id, name: element("h3"), arguments: element("div", "arguments"), result: element("textarea", "result") };
    Object.assign(call.result, { rows: 1, placeholder: "What the tool returns", ariaLabel: "What the tool returns" });
    const box = element("section", "call");
    box.append(call.name, call.arguments, call.result);
    this.card.append(box);
    return call;
  }

  finish(choice) {
    const score = choice.rank_score !== undefined && `score ${choice.rank_score.toFixed(3)}`;
    const ending = ENDINGS[choice.closed ? "closed" : choice.finish_reason];
    this.heading.textContent = [this.title, score, ending].filter(Boolean).join(" · ");
  }

  /** The assistant's message, and the results that were typed under its calls. */
  messages() {
    const answer = {
      role: "assistant",
      content: this.content.textContent,
      reasoning_content: this.thought.textContent,
      tool_calls: this.calls.map((call) => ({
        id: call.id,
        type: "function",
        function: { name: call.name.textContent, arguments: call.arguments.textContent },
      })),
    };
    return [answer, ...this.calls.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result.value }))];
  }
}

/** Fill `box` with what else the model considered at `target`, or hide it if that is no token. */
export function showAlternatives(box, target) {
  const token = tokenOf.get(target);
  box.hidden = !token;
  if (!token) return;
  const others = token.top_logprobs.filter((other) => other.token !== token.token);
  const rows = [token, ...others].sort((a, b) => b.logprob - a.logprob).map((entry) => {
    const row = element("div", entry === token ? "alternative chosen" : "alternative");
    const visible = entry.token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
    const probability = percent(Math.exp(entry.logprob));
    row.append(element("span", "", visible), element("span", "", probability));
    row.style.setProperty("--probability", probability);
    return row;
  });
  box.replaceChildren(element("p", "", SOURCES[token.source] ?? "Chosen"), ...rows);
  if (token.legalMass !== undefined) box.append(element("p", "legal", `Legal tokens held ${percent(token.legalMass)}`));
  const place = target.getBoundingClientRect();
  const fitsBelow = place.bottom + box.offsetHeight + 12 < innerHeight;
  box.style.left = `${Math.max(4, Math.min(place.left, innerWidth - box.offsetWidth - 20))}px`;
  box.style.top = `${fitsBelow ? place.bottom + 6 : place.top - box.offsetHeight - 6}px`;
}
