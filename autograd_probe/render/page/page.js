// What the other scripts share, the theme, links, copying, and the page's height for a notebook's frame.

const root = document.documentElement;
const isFramed = parent !== window;
const onPick = []; // functions that choices.js calls with each new choice, or with null for all losses
root.classList.add("scripts-on");

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// The buttons for the losses stay at the top of a wide window, and cover that much of it.
function chooserHeight() {
  const chooser = document.querySelector("#losses");
  return chooser && getComputedStyle(chooser).position === "sticky" ? chooser.offsetHeight : 0;
}

function scrollToPart(part, block) {
  part.style.scrollMarginTop = `${chooserHeight()}px`;
  part.scrollIntoView({ block });
}

document.querySelector("#theme").addEventListener("click", () => {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.style.colorScheme = (root.style.colorScheme || preferred) === "dark" ? "light" : "dark";
});

// A link only scrolls. The address holds the loss that is picked, and in a frame a link would load the notebook.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const target = document.querySelector(link.getAttribute("href"));
    if (target.matches("details")) target.open = true;
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    scrollToPart(target, "start");
  });
}

for (const button of document.querySelectorAll(".copy")) {
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    // A notebook's sandboxed frame may not use navigator.clipboard.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}

if (isFramed) {
  const postHeight = () => parent.postMessage({ pageHeight: Math.ceil(root.getBoundingClientRect().height) }, "*");
  new ResizeObserver(postHeight).observe(root);
  addEventListener("message", postHeight);
}
