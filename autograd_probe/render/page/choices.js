// Follows the loss that is picked. The address names it, so that Back, Forward, a reload and a link all show the same.

const radios = [...document.querySelectorAll("#losses input")];

function show(radio) {
  radio.checked = true;
  const index = radio.value;
  const concerns = (spans) => spans.split(" ").some((span) => {
    const [first, last] = span.split("-").map(Number);
    return first <= Number(index) && Number(index) <= last;
  });
  for (const element of document.querySelectorAll("[data-loss]")) {
    element.classList.toggle("dimmed", index !== "all" && !concerns(element.dataset.loss));
  }
  for (const element of document.querySelectorAll("[data-only]")) element.hidden = !concerns(element.dataset.only);
  let choice = null;
  if (index !== "all") {
    const related = radio.dataset.related?.split(" ") ?? []; // choices.py describes these
    choice = { index, related, kind: radio.dataset.kind, label: radio.parentElement };
  }
  for (const follow of onPick) follow(choice);
}

function showAddress() {
  const name = new URLSearchParams(location.hash.slice(1)).get("loss");
  show(radios.find((radio) => radio.ariaLabel === name) ?? radios[0]);
}

// Picking the loss that is already picked shows them all again.
function toggleLoss(index) {
  const radio = radios.find((each) => each.value === index);
  if (radio) (radio.checked ? radios[0] : radio).click();
}

for (const radio of radios) {
  radio.addEventListener("change", () => {
    show(radio);
    if (isFramed) return; // Back belongs to the notebook
    const address = new URL(location);
    address.hash = radio.value === "all" ? "" : new URLSearchParams({ loss: radio.ariaLabel });
    history.pushState(null, "", address);
  });
}
if (radios.length) {
  addEventListener("popstate", showAddress);
  showAddress();
}
