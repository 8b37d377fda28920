// The theme, the chosen loss, and the page's height for a notebook's frame.

const root = document.documentElement;
root.classList.add("scripts-on");

document.querySelector("#theme").addEventListener("click", () => {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.style.colorScheme = (root.style.colorScheme || preferred) === "dark" ? "light" : "dark";
});

function dimOtherLosses() {
  const chosen = document.querySelector("#losses :checked")?.value ?? "all";
  const dim = (element, belongs) => element.classList.toggle("dimmed", chosen !== "all" && !belongs);
  for (const cell of document.querySelectorAll("[data-loss]")) dim(cell, cell.dataset.loss === chosen);
  for (const shape of document.querySelectorAll("#graph :is(.node, .edge)")) {
    dim(shape, shape.classList.contains(`loss-${chosen}`));
  }
}

// Choosing the loss that is already chosen shows them all again.
function toggleLoss(index) {
  const radio = document.querySelector(`#losses [value="${index}"]`);
  if (radio) (radio.checked ? document.querySelector('#losses [value="all"]') : radio).click();
}

document.querySelector("#losses")?.addEventListener("change", dimOtherLosses);
dimOtherLosses(); // a browser may restore the choice on reload

if (parent !== window) {
  const postHeight = () => parent.postMessage({ pageHeight: Math.ceil(root.getBoundingClientRect().height) }, "*");
  new ResizeObserver(postHeight).observe(root);
  addEventListener("message", postHeight);
}
