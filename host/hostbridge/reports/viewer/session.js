// The whole session: totals, failures by cause, and the tree with its timeline. Only the rows in view exist.

const ROW_PX = 28;
const EXAMPLES = 3;
const MOST_CAUSES = 50;
const STATUSES = ["failed", "interrupted", "cancelled", "running", "queued", "completed"];
const ORDERS = {
  "Tree order": null,
  "Slowest first": (a, b) => b.to - b.from - (a.to - a.from),
  "Most tokens first": (a, b) => b.tokens - a.tokens,
};
const UNFILTERED = { status: "", cause: null, below: null };

const view = { ...UNFILTERED, order: "Tree order", rows: [], why: new Map(), axis: null, open: null };
const spansOf = (some) => some.flatMap((agent) => (agent.steps.length ? agent.steps.map((step) => spanOf(step, agent)) : agent.status ? [[agent.from, agent.to]] : []));

function totals() {
  const { usage } = session;
  const tile = (value, label, tone = "") => element(`div.tile.${tone}`, null, element("b", null, value), " ", quiet(label));
  const withStatus = STATUSES.map((status) => [agents.filter((agent) => agent.status === status).length, status]);
  const more = (value, text) => (value ? `, and ${text}` : "");
  return element("div.totals", null,
    tile(number(session.agent_count), session.agent_count === 1 ? "agent" : "agents"),
    withStatus.map(([many, status]) => many > 0 && tile(number(many), status, TONES[status] ?? "warn")),
    tile(number(usage.calls), `model calls${more(usage.replayed_calls, `${usage.replayed_calls} replayed`)}`),
    tile(number(usage.input_tokens + usage.output_tokens), `tokens${more(usage.unconfirmed_tokens, `${number(usage.unconfirmed_tokens)} unconfirmed`)}`),
    (usage.usd > 0 || usage.unconfirmed_usd > 0) && tile(`$${usage.usd.toFixed(4)}`, `spent${more(usage.unconfirmed_usd, `$${usage.unconfirmed_usd.toFixed(4)} unconfirmed`)}`),
    tile(duration(axisOf(spansOf(agents)).busy), "at work"));
}

function causeView(group) {
  const [{ kind, message }] = group;
  const [noun, tone] = KINDS[kind];
  const differ = group.some((one) => one.message !== message);
  const theirs = new Set(group.map((one) => one.agent));
  const firsts = [...new Map(group.toReversed().map((one) => [one.agent, one])).values()].reverse();
  const example = ({ agent, step, message }) =>
    element("a.example.clipped", { href: address(agent, step), title: `${agent.item}\n${message}` }, agent.name, " ", quiet(agent.item));
  const all = element("button", { onclick: () => narrow({ cause: { message, theirs } }) }, `List all ${number(theirs.size)}`);
  return element(`div.cause.${tone}`, null,
    element("div.line", null, element("b", null, count(group.times, noun)), element("span.message", { title: message }, differ && quiet("such as "), message)),
    element("div.line", null, firsts.slice(0, EXAMPLES).map(example), theirs.size > EXAMPLES && all));
}

function failures() {
  const groups = [...Map.groupBy(agents.flatMap((agent) => agent.troubles), (one) => `${one.kind} ${one.cause}`).values()];
  const rank = (group) => Object.keys(KINDS).indexOf(group[0].kind);
  for (const group of groups) group.times = group.reduce((sum, one) => sum + one.times, 0);
  groups.sort((a, b) => rank(a) - rank(b) || b.times - a.times);
  if (!groups.length) return element("p.quiet.failures", null, "Nothing failed.");
  const rest = groups.slice(MOST_CAUSES);
  const content = () => [groups.slice(0, MOST_CAUSES).map(causeView), rest.length > 0 && fold(count(rest.length, "more cause"), () => rest.map(causeView))];
  const made = fold(element("h2", null, "Failures ", quiet(count(groups.length, "cause"))), content, true);
  made.className = "failures";
  return made;
}

// The line around the first match.
function excerpt(text) {
  const at = search.pattern.exec(text)?.index ?? 0;
  const start = Math.max(0, at - 15);
  return `${start ? "…" : ""}${gistOf(text.slice(start))}`;
}

function rowView(agent, at) {
  const why = view.why.get(agent);
  const isShown = why === undefined || [agent.item, agent.name].includes(why);
  const ending = agent.troubles.find((one) => ["failed", "stopped"].includes(one.kind));
  const outcome = isShown ? (ending?.message ?? agent.gist) : excerpt(why);
  const indent = { paddingLeft: `${ORDERS[view.order] ? 0 : 14 * agent.depth}px` };
  const life = agent.status && element("span.life", { style: extent(view.axis, agent.from, agent.to) });
  const hadErrors = !ending && agent.verdict === agent.status && agent.troubles.length > 0;
  const onclick = (event) => {
    if (!event.target.closest("a")) location.hash = address(agent);
  };
  return element(`div.row${agent === view.open ? ".open" : ""}`, { style: { top: `${at * ROW_PX}px` }, role: "listitem", onclick },
    element("a.clipped.name", { href: address(agent), title: agent.name, style: indent }, marked(agent.name)),
    element("span", null, badge(agent.verdict), hadErrors && element("b.warn", { title: agent.troubles[0].message }, " !")),
    element("span.clipped", { title: agent.item }, marked(agent.item)),
    element("span.clipped.quiet.wide", { title: outcome }, marked(outcome)),
    element("span.figure.wide", null, number(agent.tokens)),
    element("span.figure.wide", null, agent.status && duration(agent.to - agent.from)),
    element("span.lane", null, life, bars(agent.steps, agent, view.axis, view.open ? 5 : 2)));
}

// Rows that stay in view are kept, and with them the keyboard's focus.
function drawRows() {
  const first = Math.max(0, Math.floor(list.scrollTop / ROW_PX) - 10);
  const end = Math.min(view.rows.length, first + Math.ceil(list.clientHeight / ROW_PX) + 20);
  const drawn = [...canvas.children].filter((row) => (row.at >= first && row.at < end) || row.remove());
  const [from, to] = drawn.length ? [drawn[0].at, drawn.at(-1).at + 1] : [first, first];
  const made = (start, stop) => view.rows.slice(start, stop).map((agent, step) => Object.assign(rowView(agent, start + step), { at: start + step }));
  canvas.prepend(...made(first, from));
  canvas.append(...made(to, end));
}

function narrow(changes) {
  if (changes.cause || changes.below) {
    Object.assign(view, UNFILTERED);
    searchFor((searchBox.value = ""));
  }
  Object.assign(view, changes);
  const { status, cause, below } = view;
  const isBelow = (agent) => Boolean(agent.parent) && (agent.parent === below || isBelow(agent.parent));
  const hasStatus = (agent) => (status === "any error" ? agent.troubles.length > 0 : agent.status === status);
  view.rows = agents.filter((agent) => (!status || hasStatus(agent)) && (!cause || cause.theirs.has(agent)) && (!below || isBelow(agent)));
  view.why = new Map(search.pattern ? view.rows.map((agent) => [agent, evidence(agent)]) : []);
  if (search.pattern) view.rows = view.rows.filter((agent) => view.why.get(agent) !== null);
  if (ORDERS[view.order]) view.rows.sort(ORDERS[view.order]);
  view.axis = axisOf(spansOf(view.rows));

  statusBox.value = status;
  const chip = (label, key) => element("button.clipped.chip", { onclick: () => narrow({ [key]: null }), title: "Remove this filter" }, `× ${label}`);
  fill(chips, cause && chip(cause.message, "cause"), below && chip(`below ${below.name}`, "below"));
  shown.textContent = `${number(view.rows.filter((agent) => agent.status).length)} of ${count(session.agent_count, "agent")}`;
  scale.textContent = `Timeline · ${view.axis.label}`;
  nothing.hidden = view.rows.length > 0;
  canvas.style.height = `${view.rows.length * ROW_PX}px`;
  fill(canvas);
  list.scrollTop = 0;
  drawRows();
}

function follow() {
  const [id, ...step] = location.hash.slice(1).split("/");
  const before = view.open;
  view.open = byId.get(id) ?? null;
  document.body.classList.toggle("split", id !== "");
  const unknown = id && element("p", null, `This session has no agent ${id}. `, element("a", { href: "#" }, "Close"));
  fill(detail, view.open ? agentView(view.open, step.join("/")) : unknown).scrollTop = 0;
  detail.querySelector(".wanted")?.scrollIntoView();
  const top = view.rows.indexOf(view.open) * ROW_PX;
  if (top >= 0 && before !== view.open && (top < list.scrollTop || top + ROW_PX > list.scrollTop + list.clientHeight)) {
    list.scrollTop = top - list.clientHeight / 2;
  }
  if (!before !== !view.open) fill(canvas); // the timeline has another width
  for (const row of canvas.children) row.classList.toggle("open", view.rows[row.at] === view.open);
  drawRows();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  const next = { j: 1, k: -1 }[event.key] && view.rows[view.rows.indexOf(view.open) + (event.key === "j" ? 1 : -1)];
  if (next) location.hash = address(next);
  else if (event.key === "Escape") location.hash = "";
  else if (event.key === "/") event.preventDefault(), searchBox.focus();
}

function onSearch() {
  searchFor(searchBox.value);
  narrow({});
  if (view.open) fill(detail, agentView(view.open));
}

const choice = (label, options, onchange) =>
  element("select", { "aria-label": label, onchange: (event) => onchange(event.target.value) }, options.map(([value, text]) => element("option", { value }, text ?? value)));
const present = STATUSES.filter((status) => agents.some((agent) => agent.status === status));
const searchBox = element("input", { type: "search", placeholder: "Search items, prompts, code, output and errors", "aria-label": "Search", oninput: onSearch });
const statusBox = choice("Status", [["", "Any status"], ["any error", "With any error"], ...present.map((status) => [status])], (status) => narrow({ status }));
const orderBox = choice("Order", Object.keys(ORDERS).map((name) => [name]), (order) => narrow({ order }));
const [chips, shown, scale] = [element("span.line"), element("span.quiet", { role: "status" }), element("span.clipped")];
const nothing = element("p.quiet", null, "Nothing matches.");
const canvas = element("div.canvas", { role: "list" });
const list = element("div.list", { onscroll: drawRows }, nothing, canvas);
const detail = element("aside", { "aria-label": "Agent" });
const key = (kind, label) => element("span.key", null, element(`span.bar.${kind}`), label);
const heading = (label, kind = "") => element(`span.${kind}`, null, label);
const when = (time) => new Date(time * 1000).toLocaleString();

document.body.append(
  element("header", null,
    element("div.line", null,
      element("h1", null, `Session ${session.id}`), session.status !== "notebook" && badge(session.status),
      quiet(when(session.created), session.live && ` · still open, as of ${when(session.exported)}`),
      record.cut > 0 && element("span.warn", null, `${count(record.cut, "long text")} cut; sessions show --json has all`)),
    totals()),
  element("div.panes", null,
    element("main", null,
      failures(),
      element("div.tools", null, searchBox, statusBox, orderBox, chips, shown),
      element("div.row.head.label", null,
        heading("Agent"), heading("Status"), heading("Item"), heading("Answer or error", "wide"),
        heading("Tokens", "figure.wide"), heading("Time", "figure.wide"), scale),
      list,
      element("footer.line.quiet", null, key("call", "model call"), key("cell", "cell"), key("failed", "failed"),
        element("span.clipped", null, "A bar opens its step. Keys: / search, j and k next and previous, Esc close"))),
    detail));

narrow({});
if (record.opens && !location.hash) location.replace(`#${record.opens}`);
follow();
addEventListener("hashchange", follow);
addEventListener("keydown", onKey);
new ResizeObserver(drawRows).observe(list);
