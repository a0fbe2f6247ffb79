// Lets each table be sorted, searched and opened to its full length, and applies the search to the findings.

const FIRST_ROWS = 12;
const SCALES = new Map([...UNITS.map(([size, unit]) => [unit, size]), ["min", 60e9], ["h", 3600e9]]);

// Returns the number in a cell such as "~1,200" or "3.5 ms". A cell without one comes last.
function numberIn(cell) {
  const [, digits, unit] = cell.textContent.match(/([\d,.]+) ?(\S*)/) ?? [];
  return digits ? Number(digits.replaceAll(",", "")) * (SCALES.get(unit) ?? 1) : -1;
}

// Makes each heading a button. `sort` is given its column, and 1 for ascending or -1 for descending.
function makeSortable(table, sort) {
  for (const heading of all("th", table).filter((each) => each.textContent)) {
    const act = () => {
      const before = heading.getAttribute("aria-sort");
      const ascending = before ? before === "descending" : !heading.classList.contains("number");
      for (const other of all("th", table)) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      sort(heading.cellIndex, ascending ? 1 : -1);
    };
    heading.replaceChildren(button(heading.textContent, act));
  }
}

// Returns a function that shows the table's rows anew.
function enhance(table) {
  const [body] = table.tBodies;
  const rows = [...body.rows];
  const texts = new Map(rows.map((row) => [row, [...row.cells].map((cell) => cell.textContent).join(" ")]));
  let isOpen = false;
  const more = button("", () => {
    isOpen = !isOpen;
    refresh();
  });
  const count = element("span", "faint");
  table.parentNode.after(element("p", "more", more, count));

  function refresh() {
    const found = rows.filter((row) => matchesSearch(texts.get(row)));
    body.replaceChildren(...(isOpen ? found : found.slice(0, FIRST_ROWS)));
    more.hidden = found.length <= FIRST_ROWS;
    more.textContent = isOpen ? "Show fewer" : `Show all ${found.length.toLocaleString("en")}`;
    count.textContent = found.length < rows.length ? `${found.length} of ${rows.length} rows match the search.` : "";
  }

  makeSortable(table, (column, sign) => {
    const isNumber = table.rows[0].cells[column].classList.contains("number");
    const compare = (a, b) =>
      isNumber ? numberIn(a) - numberIn(b) : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    rows.sort((a, b) => sign * compare(a.cells[column], b.cells[column]));
    refresh();
  });
  return refresh;
}

function searchFindings() {
  const findings = all(".finding");
  for (const finding of findings) finding.hidden = !matchesSearch(finding.textContent);
  const hidden = findings.filter((finding) => finding.hidden).length;
  byId("hidden-findings").textContent = hidden ? `The search hides ${hidden} of the ${findings.length} findings.` : "";
}

// Each of these is called when the search changes.
const onSearch = [searchFindings, ...all("table:not(#wait-list)").map(enhance)];
const applySearch = () => onSearch.forEach((action) => action());
byId("search").addEventListener("input", applySearch);
applySearch();

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  byId("search").focus();
});
