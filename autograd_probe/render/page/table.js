// Unfolds and filters the table, and follows the loss that is picked.
// Each tbody is one row of the report, followed by the rows made here.

const ROWS_AT_ONCE = 100;
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

// As measures.py's `number` writes it.
function written(value) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const [digits, power] = value.toExponential(2).split("e").map(Number);
  if (power >= -4 && power < 3) return String(Number(value.toPrecision(3)));
  return `${digits}e${power < 0 ? "-" : "+"}${String(Math.abs(power)).padStart(2, "0")}`;
}

// As words.py's byte_size writes it.
function byteSize(size) {
  const power = Math.min(Math.floor(Math.log2(size) / 10), BYTE_UNITS.length - 1);
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${BYTE_UNITS[power]}`;
}

function breakableName(name) {
  const label = make("span");
  for (const piece of name.split(/(?<=\.)/)) label.append(piece, make("wbr"));
  return label;
}

// Makes the cells, as flow.py does, and keeps each row in step with the choice.
class Grid {
  constructor(table, tree) {
    this.table = table;
    this.tree = tree;
    this.columns = table.tHead.querySelectorAll("[data-column]").length;
    this.branchesOf = new WeakMap(); // by row
    this.choice = null;
  }

  cell(branches, routings, choice) {
    const { state, mark, words } = this.tree.cell(routings, choice);
    const cell = make("td", "", state);
    if (mark) cell.append(Object.assign(make("i", mark), { ariaHidden: "true" }));
    cell.append(make("span", words, words === "applied" ? "word" : ""));
    const norm = this.tree.norm(branches, choice);
    if (norm === null) return cell;
    cell.append(make("samp", written(norm)));
    const { largest, decades } = this.tree.data;
    const heat = norm ? 1 + Math.log10(norm / largest) / decades : 0;
    if (Number.isFinite(norm)) cell.style.setProperty("--heat", Math.min(Math.max(heat, 0), 1));
    else cell.classList.add("nonfinite");
    return cell;
  }

  fill(row, branch) {
    const routings = this.tree.routingsIn([branch]);
    for (let column = 0; column < this.columns; column++) {
      row.appendChild(this.cell([branch], routings, column)).dataset.column = column;
    }
    const optimizers = new Set(routings.map(([names]) => names).filter(Boolean));
    row.append(make("td", [...optimizers].join(", ") || "-", "optimizers"));
    const { saved } = this.tree.data;
    if (saved) {
      const size = row.appendChild(make("td", branch.saved ? byteSize(branch.saved) : "-", "bar"));
      size.style.setProperty("--share", `${(100 * (branch.saved ?? 0)) / saved}%`);
    }
    this.branchesOf.set(row, [branch]);
    this.follow(row);
  }

  pick(choice) {
    this.choice = choice;
    for (const row of this.table.rows) this.follow(row);
    // On a narrow screen the column may lie out of sight.
    const heading = choice && this.table.tHead.querySelector(`.picked, [data-column="${choice.index}"]`);
    const frame = this.table.parentElement;
    const hidden = heading ? heading.offsetLeft + heading.offsetWidth - frame.clientWidth : 0;
    frame.scrollLeft = Math.max(hidden, 0);
  }

  // A loss that has no column of its own gets one, next to the names.
  follow(row) {
    const { choice, tree } = this;
    row.querySelector(".picked")?.remove();
    for (const cell of row.querySelectorAll("[data-column]")) {
      const belongs = choice?.kind !== "inner" && choice?.related.includes(cell.dataset.column);
      cell.classList.toggle("dimmed", choice !== null && !belongs);
    }
    row.classList.remove("dimmed");
    if (!choice) return;
    const index = Number(choice.index);
    const branches = this.branchesOf.get(row);
    const routings = tree.routingsIn(branches ?? []);
    if (branches && !tree.cell(routings, index).isPassed) row.classList.add("dimmed");
    if (choice.kind === "column") return;
    let cell = make("td");
    if (branches) cell = this.cell(branches, routings, index);
    if (row.parentElement === this.table.tHead) cell = this.heading(choice);
    cell.classList.add("picked");
    row.cells[0].after(cell);
  }

  heading({ label }) {
    const title = make("div");
    title.append(...[...label.querySelectorAll("span")].map((piece) => piece.cloneNode(true)));
    const heading = Object.assign(make("th"), { scope: "col" });
    heading.append(title);
    return heading;
  }
}

class Group {
  constructor(body, branches, grid) {
    this.body = body;
    this.branches = branches;
    this.grid = grid;
    this.head = body.rows[0];
    this.name = this.head.cells[0].firstChild.textContent;
    grid.branchesOf.set(this.head, branches);
    const inside = branches.length > 1 ? branches : branches[0].children;
    if (inside.length) this.button = this.makeUnfoldable(this.head, inside, 1, branches.length > 1);
  }

  makeUnfoldable(row, branches, level, fullNames) {
    const button = make("button");
    button.setAttribute("aria-expanded", "false");
    const label = row.cells[0].firstChild;
    label.replaceWith(button);
    button.append(label);
    button.addEventListener("click", () => {
      const wasOpen = button.getAttribute("aria-expanded") === "true";
      button.setAttribute("aria-expanded", String(!wasOpen));
      if (wasOpen) this.removeUnder(row, level);
      else row.after(...this.rows(branches, level, fullNames));
    });
    return button;
  }

  removeUnder(row, level) {
    while (row.nextElementSibling?.dataset.level >= level) row.nextElementSibling.remove();
  }

  rows(branches, level, fullNames) {
    const rows = branches.slice(0, ROWS_AT_ONCE).map((branch) => this.row(branch, level, fullNames));
    const rest = branches.slice(ROWS_AT_ONCE);
    if (rest.length) {
      const button = make("button", `${rest.length.toLocaleString("en")} more`, "more");
      const row = this.indented(level, button);
      button.addEventListener("click", () => {
        const added = this.rows(rest, level, fullNames);
        row.replaceWith(...added);
        added[0].querySelector("button")?.focus();
      });
      rows.push(row);
    }
    return rows;
  }

  row(branch, level, fullName) {
    const name = breakableName(fullName ? branch.path : branch.name.replace(/^\./, ""));
    const kind = make("small", branch.shape ? `[${branch.shape.join(", ")}]` : branch.type);
    const row = this.indented(level, name, kind);
    row.cells[0].title = branch.path;
    this.grid.fill(row, branch);
    if (branch.children.length) this.makeUnfoldable(row, branch.children, level + 1, false);
    return row;
  }

  indented(level, ...content) {
    const heading = Object.assign(make("th"), { scope: "row" });
    heading.append(...content);
    heading.style.setProperty("--level", level);
    const row = make("tr");
    row.append(heading);
    row.dataset.level = level;
    return row;
  }

  // Shows the outermost branches that match, and returns how many do. A module that is split into rows matches in each.
  filter(matches) {
    this.removeUnder(this.head, 1);
    const liesInMatch = (branch) => branch && (matches(branch) || liesInMatch(branch.parent));
    const whole = matches({ path: this.name }) || this.branches.every(liesInMatch);
    const found = [];
    const search = (branch) => (liesInMatch(branch) ? found.push(branch) : branch.children.forEach(search));
    if (!whole) this.branches.forEach(search);
    this.head.after(...this.rows(found, 1, true));
    this.button?.setAttribute("aria-expanded", String(found.length > 0));
    this.body.hidden = !whole && !found.length;
    return whole ? 1 : found.length;
  }
}

function setUpTable(data) {
  const tree = new Tree(data);
  const grid = new Grid(document.querySelector("#flow table"), tree);
  const groups = [...grid.table.tBodies].map((body, row) => {
    return new Group(body, data.rows[row].map((index) => tree.branches[index]), grid);
  });
  onPick.push((choice) => grid.pick(choice));
  document.querySelector("#filter").addEventListener("input", (event) => {
    const query = event.target.value.trim();
    let count = 0;
    for (const matches of matchers(query)) count ||= groups.reduce((sum, group) => sum + group.filter(matches), 0);
    const words = `${count.toLocaleString("en")} ${count === 1 ? "match" : "matches"}`;
    document.querySelector("#matches").textContent = query ? words : "";
    grid.table.tFoot?.toggleAttribute("hidden", query !== "");
  });
}

const branchData = document.querySelector("#branches");
if (branchData) setUpTable(JSON.parse(branchData.textContent));
