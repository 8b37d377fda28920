// Shows a chart's values under the pointer, or where the arrow keys have moved. run.py writes the data.

const MOVES = {
  ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
  Home: [-Infinity, 0], End: [Infinity, 0],
};
const GAP = 10; // pixels between the cursor and the readout

function within(index, count) {
  return Math.min(Math.max(index, 0), count - 1);
}

class Chart {
  constructor(plot, run, readout, cursor) {
    this.plot = plot;
    this.run = run;
    this.readout = readout;
    const { names, values } = run.charts[plot.dataset.chart];
    this.names = names;
    this.values = values.map((figures) => figures.split(","));
    this.isCurve = plot.matches(".curve");
    this.isHeat = plot.matches(".heat");
    this.cursor = cursor;
    this.row = 0;
    this.column = Math.max(this.values[0].findLastIndex(Boolean), 0);

    plot.addEventListener("pointermove", (event) => this.point(event));
    plot.addEventListener("pointerdown", (event) => this.point(event));
    plot.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && this.hide());
    plot.addEventListener("focus", () => this.show());
    plot.addEventListener("blur", () => this.hide());
    plot.addEventListener("keydown", (event) => this.press(event));
  }

  point({ clientX, clientY }) {
    const { left, top, width, height } = this.plot.getBoundingClientRect();
    const x = (clientX - left) / width;
    const distances = this.run.byTime.map((place) => Math.abs(place - x));
    this.column = within(Math.floor(x * distances.length), distances.length);
    if (this.isCurve) this.column = distances.indexOf(Math.min(...distances));
    this.row = within(Math.floor(((clientY - top) / height) * this.names.length), this.names.length);
    this.show();
  }

  press(event) {
    if (event.key === "Escape") this.hide();
    if (!(event.key in MOVES) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const [right, down] = MOVES[event.key];
    this.column = within(this.column + right, this.run.iterations.length);
    this.row = within(this.row + down, this.names.length);
    this.show();
    this.cursor.scrollIntoView({ block: "nearest" });
  }

  show() {
    const { column, row, run, readout } = this;
    const [columns, rows] = [run.iterations.length, this.names.length];
    const area = { left: column / columns, width: 1 / columns, top: 0, height: 1 };
    if (this.isCurve) Object.assign(area, { left: run.byTime[column], width: 0 });
    if (this.isHeat) Object.assign(area, { top: row / rows, height: 1 / rows });
    for (const [side, share] of Object.entries(area)) this.cursor.style[side] = `${100 * share}%`;
    if (this.cursor.parentElement !== this.plot) this.plot.append(this.cursor);

    const lines = this.isHeat ? [this.line(row)] : this.names.map((_, each) => this.line(each)).reverse();
    const findings = run.findings[column].map(([severity, name]) => make("div", name, severity));
    readout.replaceChildren(make("b", `iteration ${run.iterations[column]}`), ...lines, ...findings);
    readout.hidden = false;
    this.placeReadout();
  }

  line(row) {
    const value = this.values[row][this.column];
    let figure = make("samp", "not read", "faint");
    if (value) figure = make("samp", value, isFinite(value) ? "" : "nonfinite");
    if (value && isFinite(value) && this.plot.matches(".shares")) figure.append("%");
    const line = make("div");
    line.append(make("code", this.names[row]), " ", figure);
    return line;
  }

  // It goes above the cursor, where no finger covers it, and stays inside the section.
  placeReadout() {
    const { readout } = this;
    const section = readout.parentElement.getBoundingClientRect();
    const cursor = this.cursor.getBoundingClientRect();
    readout.style.left = "0";
    const centred = cursor.left + cursor.width / 2 - readout.offsetWidth / 2 - section.left;
    let top = cursor.top - readout.offsetHeight - GAP;
    if (top < chooserHeight()) top = cursor.bottom + GAP;
    readout.style.left = `${Math.max(Math.min(centred, section.width - readout.offsetWidth), 0)}px`;
    readout.style.top = `${top - section.top}px`;
  }

  hide() {
    if (this.cursor.parentElement !== this.plot) return; // another chart has taken it over
    this.cursor.remove();
    this.readout.hidden = true;
  }
}

const samples = document.querySelector("#samples");
if (samples) {
  const run = JSON.parse(samples.textContent);
  const [readout, cursor] = [document.querySelector("#readout"), make("i", "", "cursor")];
  for (const plot of document.querySelectorAll(".plot")) new Chart(plot, run, readout, cursor);
}
