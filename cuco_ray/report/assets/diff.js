// Draws the changes that payload.py found between two texts.
function diffView(run, parent, row) {
  if (!row.hunks.length) return html("p", { class: "muted" }, "The source is unchanged.");
  const [before, after] = [parent, row].map((one) => run.lineNumbers(one.source));
  const line = (kind, gutter, number) => html("div", { class: kind, "data-gutter": gutter }, run.lines[number]);
  const skipped = (count) => count > 0 && html("div", { class: "skipped" }, `… ${count} unchanged`);
  let shown = 0;
  const rows = row.hunks.flat().map(([tag, i1, i2, j1, j2]) => {
    const [gap, same] = [j1 - shown, tag === "equal"];
    shown = j2;
    return [
      skipped(gap),
      !same && before.slice(i1, i2).map((number) => line("removed", " -", number)),
      after.slice(j1, j2).map((number, k) => line(same ? null : "added", `${j1 + k + 1} ${same ? " " : "+"}`, number)),
    ];
  });
  return html("div", { class: "code" }, rows, skipped(after.length - shown));
}
