// Copies a finding as plain text, for a bug report.

function findingText(finding) {
  const lines = [finding.dataset.title, finding.dataset.summary];
  for (const node of all(".side > h3, .side > div > .stack, :scope > .note, :scope > .advice", finding)) {
    if (node.matches(".stack")) lines.push(...all("li", node).map((line) => `    ${line.textContent.trim()}`));
    else lines.push("", node.textContent);
  }
  return `${lines.join("\n")}\n`;
}

for (const copier of all("button.copy")) {
  copier.onclick = () => {
    // Unlike navigator.clipboard, this works on a page that is served without HTTPS.
    const put = (event) => {
      event.clipboardData.setData("text/plain", findingText(copier.closest(".finding")));
      event.preventDefault();
    };
    document.addEventListener("copy", put);
    copier.textContent = document.execCommand("copy") ? "Copied" : "The browser refused to copy";
    document.removeEventListener("copy", put);
    setTimeout(() => (copier.textContent = "Copy"), 2000);
  };
}
