"use strict";
// Adds sorting to every table, and filtering and pagination to those with more than one page of rows.

const MAX_PRINTED_ROW_COUNT = 500;
const collator = new Intl.Collator(undefined, { numeric: true });

function createElement(tagName, properties) {
  return Object.assign(document.createElement(tagName), properties);
}

// Returns `rows` sorted by the column at `columnIndex`. Missing numbers are last in either direction.
function sortRows(rows, columnIndex, direction) {
  const cells = rows.map((row) => row.cells[columnIndex]);
  const isNumeric = cells.some((cell) => "value" in cell.dataset);
  const keys = cells.map((cell) => (isNumeric ? parseFloat(cell.dataset.value) : cell.textContent));
  const compare = isNumeric
    ? (a, b) => isNaN(a) - isNaN(b) || direction * (a - b) || 0
    : (a, b) => direction * collator.compare(a, b);
  return [...rows.keys()].sort((i, j) => compare(keys[i], keys[j])).map((index) => rows[index]);
}

function enhanceTable(table) {
  const body = table.tBodies[0];
  const pageSize = Number(table.dataset.pageSize);
  const filter = createElement("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter rows" });
  const previous = createElement("button", { textContent: "Previous" });
  const next = createElement("button", { textContent: "Next" });
  const status = createElement("span", { role: "status" });
  let rows = [...body.rows];
  let offset = 0;

  function showRows(start = offset, maxRowCount = pageSize) {
    const query = filter.value.trim().toLowerCase();
    const matches = query ? rows.filter((row) => row.textContent.toLowerCase().includes(query)) : rows;
    const visibleRows = matches.slice(start, start + maxRowCount);
    const end = start + visibleRows.length;
    for (const row of visibleRows) row.hidden = false;
    body.replaceChildren(...visibleRows);
    status.textContent = matches.length ? `Rows ${start + 1} to ${end} of ${matches.length}` : "No matching rows";
    previous.disabled = start === 0;
    next.disabled = end === matches.length;
  }

  function showPage(newOffset) {
    offset = newOffset;
    showRows();
  }

  const headings = [...table.tHead.rows[0].cells];
  for (const [columnIndex, heading] of headings.entries()) {
    const button = createElement("button", { textContent: heading.firstChild.textContent, title: "Sort" });
    heading.firstChild.replaceWith(button);
    heading.addEventListener("click", () => {
      const isAscending = heading.ariaSort !== "ascending";
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = isAscending ? "ascending" : "descending";
      rows = sortRows(rows, columnIndex, isAscending ? 1 : -1);
      showPage(0);
    });
  }
  if (rows.length <= pageSize) return;

  const controls = createElement("div", { className: "controls" });
  controls.append(filter, previous, next, status);
  table.parentElement.before(controls);
  filter.addEventListener("input", () => showPage(0));
  previous.addEventListener("click", () => showPage(offset - pageSize));
  next.addEventListener("click", () => showPage(offset + pageSize));
  addEventListener("beforeprint", () => showRows(0, MAX_PRINTED_ROW_COUNT));
  addEventListener("afterprint", () => showRows());
  showRows();
}

// Shows the time under the pointer as the timeline's tooltip.
function updateTimelineTooltip({ target, offsetX }) {
  if (!target.matches(".timeline")) return;
  const start = Number(target.dataset.start);
  const seconds = Math.round(start + ((target.dataset.end - start) * offsetX) / target.clientWidth);
  const pad = (value) => String(Math.floor(value) % 60).padStart(2, "0");
  target.title = `${Math.floor(seconds / 3600)}:${pad(seconds / 60)}:${pad(seconds)}`;
}

document.querySelectorAll("table").forEach(enhanceTable);
document.body.addEventListener("mousemove", updateTimelineTooltip);
