// Zooms and pans the flow graph, and lets a click on a loss choose it.

const ZOOM_STEP = 1.3;
const ZOOM_KEYS = { "+": "in", "=": "in", "-": "out", 0: "fit" };

function setUpGraph(frame) {
  const svg = frame.querySelector("svg");
  const naturalWidth = svg.width.baseVal.value;

  // The frame keeps its height, and the point under (x, y) stays where it is.
  function scale(factor, x = frame.clientWidth / 2, y = frame.clientHeight / 2) {
    const outer = frame.getBoundingClientRect();
    const before = svg.getBoundingClientRect();
    const width = Math.min(Math.max(before.width * factor, 120), naturalWidth * 6);
    frame.style.height = `${outer.height}px`;
    frame.classList.add("zoomed");
    svg.style.width = `${width}px`;
    const after = svg.getBoundingClientRect();
    const grown = width / before.width;
    frame.scrollLeft += after.left + (outer.left + x - before.left) * grown - (outer.left + x);
    frame.scrollTop += after.top + (outer.top + y - before.top) * grown - (outer.top + y);
  }

  function zoom(action) {
    if (action !== "fit") return scale(action === "in" ? ZOOM_STEP : 1 / ZOOM_STEP);
    frame.classList.remove("zoomed");
    frame.style.height = svg.style.width = "";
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
    const { left, top } = frame.getBoundingClientRect();
    scale(Math.exp(-event.deltaY / 300), event.clientX - left, event.clientY - top);
  }, { passive: false });
  frame.addEventListener("pointermove", (event) => {
    if (event.buttons === 1 && event.pointerType === "mouse") frame.scrollBy(-event.movementX, -event.movementY);
  });
  for (const node of svg.querySelectorAll(".node.loss")) {
    const index = [...node.classList].find((name) => name.startsWith("loss-")).slice("loss-".length);
    node.addEventListener("click", () => toggleLoss(index));
  }
}

const graphFrame = document.querySelector("#graph .picture");
if (graphFrame) setUpGraph(graphFrame);
