// One candidate, opened by the address: #12 or #12/diff.

const facts = (pairs) =>
  html("dl", { class: "facts" }, pairs.filter(([, value]) => value).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
const step = (timed) => `${timed.candidate_us.toFixed(1)} µs against the baseline's ${timed.baseline_us.toFixed(1)} µs`;

function verdictView(run, verdict) {
  const checks = run.text(verdict.checks);
  const shapes = verdict.shapes.map((shape) => html("div", {}, `${shape.shape}: ${speedupOf(shape)}, ${step(shape)}`));
  return [
    facts([
      ["Verdict", verdict.status !== "ok" && `${STATUS[verdict.status]} at ${verdict.stage}: ${verdict.cause}`],
      ["Speed-up", verdict.speedup != null && [speedupOf(verdict), verdict.timing && `, ${verdict.timing}`]],
      ["Step", shapes.length > 1 ? shapes : verdict.candidate_us != null && verdict.baseline_us != null && step(verdict)],
      ["Check", verdict.status === "ok" && [verdict.depth === "quick" ? "quick" : "full",
        checks && html("ul", {}, checks.split("\n").map((check) => html("li", {}, check)))]],
      ["Seconds", Object.entries(verdict.seconds).map(([name, seconds]) => `${name} ${seconds.toFixed(1)}`).join(", ")],
      ["Source hash", verdict.source_hash && html("code", {}, verdict.source_hash)],
    ]),
    verdict.message && html("pre", { class: "message" }, verdict.message),
  ];
}

function exchangeView(run, exchange) {
  const about = [
    exchange.model,
    exchange.temperature != null && `temperature ${exchange.temperature}`,
    `${thousands(exchange.prompt_tokens)} tokens in, ${thousands(exchange.reply_tokens)} out`,
    exchange.truncated && "truncated",
  ];
  const part = (role, text) =>
    html("details", { open: role === "system" ? null : "" }, html("summary", {}, role), html("pre", {}, run.text(text)));
  return [
    html("h3", {}, exchange.purpose, " ", html("span", { class: "muted" }, about.filter(Boolean).join(", "))),
    exchange.messages.map(([role, text]) => part(role, text)),
    part("reply", exchange.reply),
  ];
}

const TABS = {
  verdict(run, row) {
    const children = run.candidates.filter((other) => other.parent === row.id).map((child) => [link(child.id), " "]);
    return [
      facts([
        ["Origin", [...new Set([row.origin, row.operator, row.model])].filter(Boolean).join(", ")],
        ["Island", row.island != null && String(row.island)],
        ["Parent", row.parent != null && [link(row.parent), row.mate != null && [", crossed with ", link(row.mate)]]],
        ["Children", children.length > 0 && children],
        ["Directive", row.directive],
        ["Idea", row.idea],
      ]),
      row.final && [html("h3", {}, "As a finalist, judged afresh"), verdictView(run, row.final)],
      html("h3", {}, "During the search"),
      verdictView(run, row.verdict),
    ];
  },
  diff(run, row) {
    const parent = run.byId.get(row.parent ?? 0) ?? row;
    if (!run.text(row.source)) return html("p", { class: "muted" }, "The proposal gave no source.");
    return [html("p", { class: "muted" }, "Against candidate ", link(parent.id)), diffView(run, parent, row)];
  },
  source(run, row) {
    const lines = run.lineNumbers(row.source);
    return html("div", { class: "code" }, lines.map((line, index) => html("div", { "data-gutter": index + 1 }, run.lines[line])));
  },
  prompt(run, row) {
    const exchanges = run.exchanges[row.id]?.map((exchange) => exchangeView(run, exchange));
    return exchanges ?? html("p", { class: "muted" }, "No model was asked for this candidate.");
  },
};

function showCandidate(run) {
  const dialog = $("candidate");
  const [, id, named] = location.hash.match(/^#(\d+)(?:\/(\w+))?$/) ?? [];
  const row = run.byId.get(Number(id));
  if (!row) return dialog.close();
  const tab = Object.hasOwn(TABS, named) ? named : "verdict";
  const tabs = Object.keys(TABS).map((name) =>
    html("a", { href: `#${id}/${name}`, "aria-current": name === tab ? "page" : null }, name[0].toUpperCase() + name.slice(1)));
  dialog.replaceChildren(
    html("div", { class: "top" },
      html("div", { class: "heading" },
        html("h2", { id: "candidate-title" }, `Candidate ${id}`, badge(row.final ?? row.verdict)),
        html("button", { click: () => dialog.close() }, "Close")),
      html("nav", {}, tabs)),
    html("div", { id: "tab" }, TABS[tab](run, row)),
  );
  $("tip").hidden = true;
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}
