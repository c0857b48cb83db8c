// The record, and what both views are built from. Its texts only ever become text nodes.
"use strict";

const record = JSON.parse(document.getElementById("record").textContent);
const { session, agents, texts } = record;
const byId = new Map(agents.map((agent) => [agent.id, agent]));
const KINDS = {
  failed: ["failed agent", "bad"],
  prompt: ["unanswered prompt", "bad"],
  stopped: ["stopped agent", "warn"],
  score: ["low score", "bad"],
  cell: ["failed cell", "warn"],
  call: ["failed model call", "warn"],
  handler: ["failed request", "warn"],
};
const TONES = { completed: "good", ok: "good", failed: "bad", "low score": "bad", error: "bad", died: "bad", running: "busy", queued: "busy" };

for (const agent of agents) {
  agent.troubles = agent.troubles.map(([kind, cause, message, step, times]) => ({ kind, cause, message, step, times, agent }));
  agent.verdict = agent.troubles.some((one) => one.kind === "score") ? "low score" : agent.status;
  agent.children = [];
  agent.parent = byId.get(agent.parent_id);
  agent.parent?.children.push(agent);
  agent.steps.sort((a, b) => a.started - b.started);
  for (const step of agent.steps) {
    [step.kind, step.number] = step.key.split("/");
    step.failed = step.kind === "cell" ? !["ok", "running"].includes(step.status) : step.error !== null;
  }
  // Its time in the queue does not count. The person, and work that a crash cut short, have no end.
  const last = agent.steps.reduce((most, step) => Math.max(most, step.ended ?? step.started), agent.started);
  agent.to = agent.ended ?? (session.live && agent.status ? session.exported : last);
  agent.from = Math.max(agent.started, agent.steps[0]?.started ?? agent.to);
}

function element(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ").trim();
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key === "style") Object.assign(made.style, value);
    else if (key.startsWith("aria-") || key === "role") made.setAttribute(key, value);
    else made[key] = value;
  }
  return fill(made, children);
}

function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) parent.append(child);
  return parent;
}

const number = (value) => value.toLocaleString("en-US");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const badge = (word) => word && element(`span.badge.${TONES[word] ?? "warn"}`, null, word);
const quiet = (...children) => element("span.quiet", null, children);
const address = (agent, step) => `#${agent.id}${step ? `/${step}` : ""}`;
const isImage = (text) => /^data:image\/[a-z]+;base64,/.test(text);

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Its content is made when it is first opened.
function fold(summary, content, open = false) {
  const made = element("details", { open }, element("summary", null, summary));
  const draw = () => made.childElementCount === 1 && made.append(element("div.inside", null, content()));
  if (open) draw();
  made.addEventListener("toggle", draw);
  return made;
}

// Searching

const search = { pattern: null, found: null };

function searchFor(words) {
  const escaped = words.trim().replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+");
  search.pattern = escaped ? new RegExp(escaped, "i") : null;
  search.found = escaped ? texts.map((text) => !isImage(text) && search.pattern.test(text)) : null;
}

const textsOfMessage = (message) => (message ? [...message.texts, ...(message.calls ? [message.calls] : [])] : []);

// Not an agent's system prompt, whose words would be found in every agent.
function textsOfStep(step) {
  if (step.role) return textsOfMessage(step);
  if (step.kind === "cell") return [step.code, ...step.outputs.map(([, text]) => text)];
  if (step.kind === "prompt") return [step.error, step.prompt];
  const asked = Array.isArray(step.sent) ? [...step.sent.flatMap(textsOfMessage), step.system] : [];
  return [step.error, ...textsOfMessage(step.reply), ...asked];
}

function matches(step) {
  return textsOfStep(step).some((text) => search.found[text]) || messagesOf(step).flatMap(seamsOf).some((seam) => search.pattern.test(seam));
}

// A match may lie across two parts of a message.
const seamsOf = ({ texts: parts }) => parts.slice(1).map((text, at) => texts[parts[at]].slice(-200) + texts[text].slice(0, 200));
const messagesOf = (step) => (step.role ? [step] : Array.isArray(step.sent) ? step.sent : []);
const wordsOf = (message) => message.texts.map((text) => texts[text]).join("");

// A text that shows why the search finds this agent, if it does.
function evidence(agent) {
  const labels = [agent.item, agent.gist, agent.name, agent.id, agent.model ?? "", ...agent.troubles.map((one) => one.message)];
  const label = labels.find((text) => search.pattern.test(text));
  if (label) return label;
  const own = [agent.outcome, agent.score, agent.prompt, agent.context?.preview, agent.context?.description].find((text) => search.found[text]);
  if (own !== undefined) return texts[own];
  const step = agent.steps.find(matches) ?? agent.messages.find(matches);
  if (!step) return null;
  return texts[textsOfStep(step).find((text) => search.found[text])] ?? messagesOf(step).flatMap(seamsOf).join("\n");
}

function marked(text) {
  const pieces = [];
  for (let match; search.pattern && pieces.length < 400 && (match = search.pattern.exec(text)); ) {
    pieces.push(text.slice(0, match.index), element("mark", null, match[0]));
    text = text.slice(match.index + match[0].length);
  }
  return [...pieces, text];
}

// Timelines

// From a time to a percentage. A long pause, in which nothing of `spans` ran, takes only a little room.
function axisOf(spans) {
  const stretches = [];
  for (const [from, to] of spans.sort((a, b) => a[0] - b[0])) {
    const last = stretches.at(-1);
    if (last && from <= last.to + 10) last.to = Math.max(last.to, to);
    else stretches.push({ from, to });
  }
  const busy = stretches.reduce((sum, one) => sum + one.to - one.from, 0) || 0.001;
  const pause = (0.15 * busy) / Math.max(5, stretches.length);
  let length = -pause;
  for (const one of stretches) {
    one.offset = length + pause;
    length = one.offset + one.to - one.from;
  }
  const place = (time) => {
    const one = stretches.findLast((stretch) => stretch.from <= time) ?? stretches[0];
    return one ? (100 * (one.offset + Math.max(0, Math.min(time, one.to) - one.from))) / (length || 1) : 0;
  };
  const pauses = stretches.length > 1 ? `, without ${count(stretches.length - 1, "pause")}` : "";
  return { place, busy: stretches.length ? busy : 0, label: `${duration(busy)}${pauses}` };
}

const endOf = (step, agent) => step.ended ?? Math.max(agent.to, step.started);
const spanOf = (step, agent) => [step.started, endOf(step, agent)];
const extent = (axis, from, to) => ({ left: `${axis.place(from)}%`, width: `${axis.place(to) - axis.place(from)}%` });

function titleOf(step) {
  if (step.kind === "prompt") return `Unanswered prompt (item ${step.position})`;
  return `${step.kind === "cell" ? "Cell" : Array.isArray(step.sent) && step.sent.length ? "Plain call" : "Model call"} ${step.number}`;
}

// Each bar is at least `least` per cent wide, and short ones move aside so that all can be clicked.
// Where they are too many for that, the longest and a failed one stand for all in their place.
function bars(steps, agent, axis, least) {
  const seconds = (step) => endOf(step, agent) - step.started;
  steps = steps.filter((step) => step.kind !== "prompt");
  if (steps.length * least > 50) {
    const places = Map.groupBy(steps, (step) => Math.floor(Math.min(axis.place(step.started), 99.9) / (2 * least)));
    const longest = (some) => some.reduce((a, b) => (seconds(b) > seconds(a) ? b : a));
    const kept = new Set([...places.values()].flatMap((some) => [longest(some), some.find((step) => step.failed)]));
    steps = steps.filter((step) => kept.has(step));
  }
  let left = -least;
  return steps.map((step, at) => {
    left = Math.min(Math.max(axis.place(step.started), left + least), 100 - (steps.length - at) * least);
    const style = { left: `${left}%`, width: `${Math.max(least, axis.place(endOf(step, agent)) - left)}%` };
    const title = `${titleOf(step)} · ${duration(seconds(step))}${step.failed ? " · failed" : ""}`;
    return element(`a.bar.${step.kind}${step.failed ? ".failed" : ""}`, { href: address(agent, step.key), title, tabIndex: -1, style });
  });
}
