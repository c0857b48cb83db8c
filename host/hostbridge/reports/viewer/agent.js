// One agent: what it was given, what came of it, and each step.

const STEPS_AT_ONCE = 100;
const MOST_LANES = 8;
const MOST_CHILDREN = 5;

const block = (text, tone = "") => element(`pre.${tone}`, { tabIndex: 0 }, marked(text));
const labelled = (label, ...content) => element("div.labelled", null, element("div.label", null, label), content);
const picture = (text) => (isImage(texts[text]) ? element("img", { src: texts[text], alt: "figure" }) : block(texts[text]));
const gistOf = (text) => text.slice(0, 400).replace(/(`{3,}(python)?|\s)+/g, " ").trim();

function messageView(message, label = message.role, withCalls = true) {
  const text = [wordsOf(message), withCalls && message.calls && texts[message.calls]].filter(Boolean).join("\n");
  return labelled(label, message.images?.map(picture), block(text || "(no text)"));
}

// A step of the agent's own sent its messages since the last summary.
function sentBy(call, agent) {
  if (Array.isArray(call.sent)) return call.sent;
  const start = Math.max(0, agent.messages.findLastIndex((one) => one.role === "summary" && one.started <= call.started));
  return agent.messages.slice(start, start + call.sent);
}

function callView(call, agent) {
  const sent = sentBy(call, agent);
  const fresh = sent.findLastIndex((message) => message.role === "assistant") + 1;
  const system = texts[call.system];
  const asPrompt = (message) => messageView(message, `Prompt · ${message.role}`);
  return [
    element("div.quiet.settings", null, texts[call.settings]),
    system && fold("System prompt", () => block(system), system.length < 500),
    fresh > 0 && fold(count(fresh, "earlier message"), () => sent.slice(0, fresh).map(asPrompt)),
    sent.length ? sent.slice(fresh).map(asPrompt) : quiet("The version that made this call did not record its prompt."),
    call.reply && messageView(call.reply, "Reply"),
    call.error !== null && labelled("Error", block(texts[call.error], "bad")),
    call.ended === null && quiet(session.live ? "It had not ended when this page was made." : "Its host stopped before the reply."),
  ];
}

function cellView(cell) {
  const output = ([kind, text]) => (kind === "image" ? picture(text) : block(texts[text], kind === "error" ? "bad" : "output"));
  return [block(texts[cell.code], "code"), cell.outputs.map(output)];
}

function stepView(step, agent, isWanted) {
  if (step.role) return element("div.step", null, messageView(step, step.role, false));
  const took = step.kind !== "prompt" && step.ended !== null && duration(step.ended - step.started);
  let content, facts, gist;
  if (step.kind === "cell") {
    [content, facts, gist] = [() => cellView(step), [took], texts[step.code]];
  } else if (step.kind === "call") {
    const asked = Array.isArray(step.sent) && step.sent.length ? `${gistOf(texts[step.sent.at(-1).texts.at(-1)] ?? "").slice(0, 60)} → ` : "";
    const said = step.failed ? texts[step.error] : textsOfMessage(step.reply).map((text) => texts[text]).join(" ");
    [content, facts, gist] = [() => callView(step, agent), [took, step.usage], asked + said];
  } else {
    content = () => [labelled("Prompt", block(texts[step.prompt])), labelled("Error", block(texts[step.error], "bad"))];
    [facts, gist] = [[], texts[step.error]];
  }
  const status = step.kind === "cell" ? step.status !== "ok" && step.status : step.failed && "failed";
  const summary = [element("b", null, titleOf(step)), badge(status), quiet(facts.filter(Boolean).join(" · ")), element("span.clipped.quiet.gist", null, gistOf(gist))];
  const made = fold(summary, content, isWanted || step.kind === "cell");
  made.className = `step ${step.failed ? "failed" : step.kind}`;
  return made;
}

// Steps that overlap in time get lanes of their own.
function timeline(agent) {
  const axis = axisOf(agent.steps.map((step) => spanOf(step, agent)));
  const timed = agent.steps.filter((step) => step.kind !== "prompt");
  const lanes = [];
  for (const step of timed) {
    const free = lanes.find((lane) => endOf(lane.at(-1), agent) <= step.started);
    if (free) free.push(step);
    else if (lanes.length < MOST_LANES) lanes.push([step]);
    else lanes[1 + (step.number % (MOST_LANES - 1))].push(step);
  }
  const drawn = lanes.map((lane) => element("div.lane", null, bars(lane, agent, axis, 1)));
  const [shown, all] = [drawn.reduce((sum, lane) => sum + lane.childElementCount, 0), timed.length];
  const sample = shown < all ? ` · ${number(shown)} of ${number(all)} bars, the failed and the longest first` : "";
  return labelled(`Timeline · ${axis.label}${sample}`, element("div.lanes", null, drawn));
}

function stepsView(agent, wanted) {
  const all = [...agent.messages.filter((message) => !message.hidden), ...agent.steps].sort((a, b) => a.started - b.started);
  const choices = { All: all, Failed: all.filter((step) => step.failed), Found: search.pattern ? all.filter(matches) : [] };
  const made = element("div.steps");
  const show = (choice, start) => {
    const steps = choices[choice];
    const end = Math.min(steps.length, start + STEPS_AT_ONCE);
    const button = (label, onclick, more) => element("button", { onclick, ...more }, label);
    const turn = (to) => () => (show(choice, to), made.scrollIntoView());
    const pages = () => steps.length > STEPS_AT_ONCE && [
      button("Earlier", turn(start - STEPS_AT_ONCE), { disabled: !start }),
      quiet(`${number(start + 1)} to ${number(end)} of ${number(steps.length)}`),
      button("Later", turn(end), { disabled: end === steps.length }),
    ];
    const filters = Object.entries(choices).filter(([, some]) => some.length).map(([name, some]) =>
      button(`${name} ${number(some.length)}`, () => show(name, 0), { "aria-pressed": name === choice }));
    const views = steps.slice(start, end).map((step) => {
      const view = stepView(step, agent, step.key === wanted || (choice !== "All" && steps.length <= 10));
      view.classList.toggle("wanted", step.key === wanted);
      return view;
    });
    fill(made, element("div.tools", null, element("span.label", null, "Steps"), filters, pages()), views, element("div.tools", null, pages()));
  };
  const at = all.findIndex((step) => step.key === wanted);
  show(at < 0 && choices.Found.length && all.length > 20 ? "Found" : "All", Math.max(0, at - (at % STEPS_AT_ONCE)));
  return all.length > 0 && made;
}

function childrenView(agent) {
  const rank = (child) => ["failed", "interrupted", "cancelled"].concat(child.status).indexOf(child.status);
  const first = agent.children.toSorted((a, b) => rank(a) - rank(b)).slice(0, MOST_CHILDREN);
  const line = (child) => element("div.line", null, element("a", { href: address(child) }, child.name), badge(child.status), element("span.clipped.quiet", null, child.item));
  const all = element("button", { onclick: () => narrow({ below: agent }) }, "List all below it");
  return labelled(`Children · ${number(agent.children.length)}`, first.map(line), all);
}

function agentView(agent, wanted = null) {
  const above = [];
  for (let one = agent.parent; one; one = one.parent) above.unshift(element("a", { href: address(one) }, one.name), " › ");
  const facts = [agent.id, agent.model, agent.usage, agent.status && duration(agent.to - agent.from)].filter(Boolean);
  const [outcome, prompt, context] = [texts[agent.outcome], texts[agent.prompt], agent.context];
  const requests = agent.troubles.filter((one) => one.kind === "handler").map((one) => `${one.times} × ${one.message}`);
  return [
    element("div.line.top", null,
      element("h2.clipped", null, quiet(above), agent.name), badge(agent.verdict),
      element("a.close", { href: "#", title: "Close (Esc)" }, "Close")),
    element("div.quiet", null, facts.join(" · ")),
    outcome && labelled(agent.status === "completed" ? "Answer" : "Error", block(outcome, agent.verdict === "completed" ? "good" : "bad")),
    texts[agent.score] && labelled("Score", block(texts[agent.score], "short")),
    prompt && labelled("Task", block(prompt, "short")),
    context && labelled(["Context · ", element("span.plain", null, texts[context.description])], texts[context.preview] && block(texts[context.preview], "short")),
    requests.length > 0 && labelled("Failed requests", block(requests.join("\n"), "bad")),
    texts[agent.origin] && fold("The cell that started it", () => block(texts[agent.origin])),
    texts[agent.system] && fold("System prompt", () => block(texts[agent.system])),
    texts[agent.setup] && fold("Settings and hashes", () => block(texts[agent.setup])),
    agent.children.length > 0 && childrenView(agent),
    agent.steps.length > 0 && timeline(agent),
    stepsView(agent, wanted),
  ];
}
