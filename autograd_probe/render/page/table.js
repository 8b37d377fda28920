// Unfolds and filters the table. Each tbody is one row of the report, followed by the rows made here.
// Everything inside a row fares alike, so a new row copies its cells and changes only the norms.

const ROWS_AT_ONCE = 100;

function make(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// flow.py's _branches describes the entries.
function growTree(entries) {
  const top = { children: [], squares: [] };
  const branches = [];
  for (const [index, name, kind, ...norms] of entries) {
    const parent = branches[index] ?? top;
    const path = parent !== top && name.startsWith(".") ? parent.path + name : name;
    const branch = { name, path, kind, parent, children: [], squares: norms.map((n) => (n === null ? null : n * n)) };
    parent.children.push(branch);
    branches.push(branch);
  }
  for (const { parent, squares } of branches.reverse()) {
    squares.forEach((square, index) => {
      if (square !== null) parent.squares[index] = (parent.squares[index] ?? 0) + square;
    });
  }
  return top;
}

// As Python's .3g writes it.
function written(value) {
  const [digits, power] = value.toExponential(2).split("e").map(Number);
  if (power >= -4 && power < 3) return String(Number(value.toPrecision(3)));
  return `${digits}e${power < 0 ? "-" : "+"}${String(Math.abs(power)).padStart(2, "0")}`;
}

function showNorms(row, branch, { measured, largest, decades }) {
  let start = 0;
  for (const [column, members] of measured) {
    const squares = branch.squares.slice(start, (start += members)).filter((square) => square !== null);
    const cell = row.cells[column + 1];
    cell.querySelector("samp")?.remove();
    cell.removeAttribute("style");
    if (!squares.length) continue;
    const norm = Math.sqrt(Math.max(...squares));
    cell.append(make("samp", written(norm)));
    cell.style.setProperty("--heat", norm ? Math.max(0, 1 + Math.log10(norm / largest) / decades) : 0);
  }
}

class Group {
  constructor(body, entries, scale) {
    this.body = body;
    this.head = body.rows[0];
    this.name = this.head.cells[0].textContent;
    this.scale = scale;
    this.top = growTree(entries);
    const [first, ...others] = this.top.children;
    const inside = others.length ? this.top.children : first.children;
    if (inside.length) this.button = this.makeUnfoldable(this.head, inside, 1, others.length > 0);
  }

  makeUnfoldable(row, branches, level, fullNames) {
    const button = make("button", "");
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
      const button = make("button", `${rest.length} more`, "more");
      const row = this.indented(make("tr", ""), level, button);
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
    const row = this.head.cloneNode(true);
    row.cells[0].remove();
    const name = make("span", fullName ? branch.path : branch.name.replace(/^\./, ""));
    const kind = make("small", Array.isArray(branch.kind) ? `[${branch.kind.join(", ")}]` : branch.kind);
    this.indented(row, level, name, kind).cells[0].title = branch.path;
    showNorms(row, branch, this.scale);
    if (branch.children.length) this.makeUnfoldable(row, branch.children, level + 1, false);
    return row;
  }

  indented(row, level, ...content) {
    const heading = Object.assign(make("th", ""), { scope: "row" });
    heading.append(...content);
    heading.style.setProperty("--level", level);
    row.prepend(heading);
    row.dataset.level = level;
    return row;
  }

  // Shows the outermost branches that match, and returns how many do.
  filter(matches) {
    this.removeUnder(this.head, 1);
    const whole = matches(this.name);
    const found = [];
    for (const pending = whole ? [] : this.top.children.toReversed(); pending.length; ) {
      const branch = pending.pop();
      if (matches(branch.path)) found.push(branch);
      else for (const child of branch.children.toReversed()) pending.push(child);
    }
    this.head.after(...this.rows(found, 1, true));
    this.button?.setAttribute("aria-expanded", String(found.length > 0));
    this.body.hidden = !whole && !found.length;
    return whole ? 1 : found.length;
  }
}

// Any part of a name, in either case; * stands for anything.
function matcher(query) {
  const pieces = query.toLowerCase().split("*");
  return (name) => {
    const lowered = name.toLowerCase();
    let position = 0;
    return pieces.every((piece) => {
      const start = lowered.indexOf(piece, position);
      position = start + piece.length;
      return start >= 0;
    });
  };
}

function setUpTable({ rows, ...scale }) {
  const groups = [...document.querySelectorAll("#flow tbody")].map((body, i) => new Group(body, rows[i], scale));
  document.querySelector("#filter").addEventListener("input", (event) => {
    const query = event.target.value.trim();
    const matches = matcher(query);
    const count = groups.reduce((sum, group) => sum + group.filter(matches), 0);
    document.querySelector("#matches").textContent = query ? `${count} ${count === 1 ? "match" : "matches"}` : "";
  });
}

const branchData = document.querySelector("#branches");
if (branchData) setUpTable(JSON.parse(branchData.textContent));
