// Zooms and pans the flow graph, follows the loss that is picked, and lets a click on a loss pick it.

const ZOOM_STEP = 1.3;
const ZOOM_KEYS = { "+": "in", "=": "in", "-": "out", 0: "fit" };
const FRAMED_HEIGHT = 640; // a notebook's frame is as tall as the page, so it says nothing of the window
const DRAG_FROM = 4; // pixels; a smaller move is still a click

function setUpGraph(frame) {
  const whole = frame.firstElementChild;
  const templates = [...document.querySelectorAll("#graph template")];
  const ofOneTerm = templates.map((template) => document.adoptNode(template.content.firstElementChild));
  const drawing = () => frame.querySelector("svg");

  function reset() {
    frame.classList.remove("loose");
    frame.style.height = drawing().style.width = drawing().style.minWidth = "";
    frame.scrollTo(0, 0);
  }

  function roomInWindow() {
    if (isFramed) return FRAMED_HEIGHT;
    const above = frame.getBoundingClientRect().top - frame.parentElement.getBoundingClientRect().top;
    return Math.max(innerHeight - chooserHeight() - above - 12, 200);
  }

  // Gives the picture its width and room on every side, so that scrolling can move it anywhere.
  // The point of the picture under (x, y) stays where it is.
  function resize(width, x, y) {
    const svg = drawing();
    const before = svg.getBoundingClientRect();
    frame.style.height = `${frame.getBoundingClientRect().height}px`;
    frame.style.setProperty("--room", `${frame.clientHeight * 0.8}px ${frame.clientWidth * 0.8}px`);
    frame.classList.add("loose");
    svg.style.minWidth = svg.style.width = `${width}px`;
    const after = svg.getBoundingClientRect();
    const grown = width / before.width;
    frame.scrollBy(after.left + (x - before.left) * grown - x, after.top + (y - before.top) * grown - y);
  }

  function scale(factor, x, y) {
    const svg = drawing();
    resize(Math.min(Math.max(svg.getBoundingClientRect().width * factor, 120), svg.width.baseVal.value * 6), x, y);
  }

  function fit() {
    reset();
    const svg = drawing();
    const [width, height] = [svg.width.baseVal.value, svg.height.baseVal.value];
    const factor = Math.min(1, frame.clientWidth / width, roomInWindow() / height);
    svg.style.minWidth = svg.style.width = `${width * factor}px`;
    if (!isFramed) scrollToPart(frame.parentElement, "nearest");
  }

  function zoom(action) {
    if (action === "fit") return fit();
    const { left, right, top, bottom } = frame.getBoundingClientRect();
    const middle = (Math.max(top, 0) + Math.min(bottom, innerHeight)) / 2; // of what is in view
    scale(action === "in" ? ZOOM_STEP : 1 / ZOOM_STEP, (left + right) / 2, middle);
  }

  for (const button of document.querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", () => zoom(button.dataset.zoom));
  }
  frame.addEventListener("keydown", (event) => {
    if (event.key in ZOOM_KEYS && !event.ctrlKey && !event.metaKey) zoom(ZOOM_KEYS[event.key]);
  });
  frame.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch arrives as a wheel with Ctrl
    event.preventDefault();
    scale(Math.exp(-event.deltaY / 300), event.clientX, event.clientY);
  }, { passive: false });

  // A finger scrolls the frame by itself.
  let grip = null;
  frame.addEventListener("pointerdown", (event) => {
    const isOnScrollbar = event.target === frame;
    grip = event.pointerType === "mouse" && !isOnScrollbar ? event : null;
  });
  frame.addEventListener("pointermove", (event) => {
    if (event.buttons !== 1) grip = null;
    if (!grip) return;
    const [right, down] = [event.clientX - grip.clientX, event.clientY - grip.clientY];
    if (!frame.hasPointerCapture(event.pointerId)) {
      if (Math.hypot(right, down) < DRAG_FROM) return;
      frame.setPointerCapture(event.pointerId); // which also keeps the release from clicking a loss
      resize(drawing().getBoundingClientRect().width, event.clientX, event.clientY);
    }
    frame.scrollBy(-right, -down);
    grip = event;
  });

  for (const node of whole.querySelectorAll(".node.loss")) {
    const index = [...node.classList].find((name) => name.startsWith("loss-")).slice("loss-".length);
    node.addEventListener("click", () => toggleLoss(index));
  }

  onPick.push((choice) => {
    const sheet = ofOneTerm.find(({ dataset }) => dataset.choice === choice?.index) ?? whole;
    if (sheet !== frame.firstElementChild) {
      reset();
      frame.replaceChildren(sheet);
    }
    const columns = sheet === whole ? choice?.related : ["0"];
    for (const shape of sheet.querySelectorAll(".node, .edge")) {
      const belongs = columns?.some((column) => shape.classList.contains(`loss-${column}`)) ?? true;
      shape.classList.toggle("dimmed", !belongs);
    }
  });
}

const graphFrame = document.querySelector("#graph .picture");
if (graphFrame) setUpGraph(graphFrame);
