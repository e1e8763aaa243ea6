"use strict";
const { texts, cells } = JSON.parse(document.getElementById("cases").textContent);
const [matrix, filter, count, more] = ["matrix", "filter", "count", "more"].map((id) => document.getElementById(id));
const dialog = document.querySelector("dialog");
const list = dialog.querySelector("ol");
const AT_ONCE = 200; // a cell can have thousands
let opened = [];

function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children); // a string becomes text, never markup
  return made;
}

function showMore() {
  for (const numbers of opened.slice(list.children.length, list.children.length + AT_ONCE)) {
    const [status, name, detail, program, argument] = numbers.map((number) => texts[number]);
    const item = element("li", status, element("b", "", status), " ", name);
    if (detail) item.append(element("p", "", detail));
    if (argument) item.append(element("code", "", `${program} ${argument}`));
    list.append(item);
  }
  more.hidden = list.children.length === opened.length;
}

function applyFilter() {
  const words = filter.value.toUpperCase().split(/[\s,]+/).filter(Boolean);
  const rows = [...matrix.tBodies[0].rows];
  for (const row of rows) {
    const op = row.cells[0].textContent.toUpperCase();
    row.hidden = words.length > 0 && !words.some((word) => op.includes(word));
  }
  count.value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} ops`;
}

matrix.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  opened = cells[button.dataset.cell];
  dialog.querySelector("h2").textContent = `${button.title}: ${opened.length} cases`;
  list.replaceChildren();
  showMore();
  dialog.showModal();
});
more.addEventListener("click", showMore);
filter.addEventListener("input", applyFilter);
applyFilter();
