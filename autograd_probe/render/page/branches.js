// The tree of modules and parameters behind the table. table_data.py writes its data:
//   branches  parents first: [parent's index, name, class, saved bytes] or [parent's index, name, shape, routing's index].
//             A name that starts with a dot continues its parent's.
//   rows      for each row of the table, the indices of its branches
//   routings  [optimizers, then a cell's index for each choice]
//   cells     [state, mark, words]
//   norms     for each measured loss, a norm for each parameter in turn
//   members   for each choice, the indices of its losses in `norms`

// Reads what markup.py's `packed` wrote.
function unpacked(text) {
  return text.split(",").map((figure) => (figure ? Number(figure.replace("inf", "Infinity")) : null));
}

class Tree {
  constructor(data) {
    this.data = data;
    this.routings = []; // of each parameter in turn
    this.norms = []; // unpacked when they are first needed
    this.branches = [];
    for (const [index, name, kind, number] of data.branches) {
      const parent = this.branches[index];
      const path = parent && name.startsWith(".") ? parent.path + name : name;
      // A branch's parameters are those from `start` up to `end`.
      const branch = { name, path, parent, children: [], start: this.routings.length };
      if (Array.isArray(kind)) {
        branch.shape = kind;
        this.routings.push(data.routings[number]);
      } else {
        Object.assign(branch, { type: kind, saved: number });
      }
      branch.end = this.routings.length;
      parent?.children.push(branch);
      this.branches.push(branch);
    }
    for (const { parent, end } of this.branches.toReversed()) {
      if (parent) parent.end = Math.max(parent.end, end);
    }
  }

  routingsIn(branches) {
    return [...new Set(branches.flatMap(({ start, end }) => this.routings.slice(start, end)))];
  }

  // What became of a choice's gradient. An inner term may fare differently within one row.
  cell(routings, choice) {
    const { cells, states, passed } = this.data;
    const distinct = [...new Set(routings.map((routing) => cells[routing[choice + 1]]))];
    const touched = distinct.filter(([state]) => state !== "none");
    if (!touched.length) return { state: "none", words: "-", isPassed: false };
    touched.sort(([one], [other]) => states.indexOf(one) - states.indexOf(other));
    const [[state, mark]] = touched;
    const words = touched.map((cell) => cell[2] + (distinct.length > 1 ? " in part" : "")).join("; ");
    return { state, mark, words, isPassed: touched.some(([each]) => passed.includes(each)) };
  }

  // A family has the norm of its largest member. It is null where nothing was measured.
  norm(branches, choice) {
    const norms = [];
    for (const member of this.data.members[choice]) {
      const all = (this.norms[member] ??= unpacked(this.data.norms[member]));
      const own = branches.flatMap(({ start, end }) => all.slice(start, end)).filter((norm) => norm !== null);
      if (own.some(Number.isNaN)) return NaN;
      if (own.length) norms.push(own.reduce((sum, norm) => Math.hypot(sum, norm), 0));
    }
    return norms.length ? Math.max(...norms) : null;
  }
}

// A name matches by any part, in either case, and * stands for anything. A class matches whole, since "head" is to
// find lm_head and not all of a GPT2LMHeadModel. Only if that finds nothing does a part of a class count.
function matchers(query) {
  const lowered = query.toLowerCase();
  const pieces = lowered.split("*");
  function isIn(text = "") {
    let position = 0;
    return pieces.every((piece) => {
      const start = text.toLowerCase().indexOf(piece, position);
      position = start + piece.length;
      return start >= 0;
    });
  }
  return [({ path, type }) => isIn(path) || type?.toLowerCase() === lowered, ({ type }) => isIn(type)];
}
