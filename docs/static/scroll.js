// A phone shows no scroll bar. Put a hint above each table or output that is wider than its box.
for (const box of document.querySelectorAll(".table-wrapper, .text_html:has(table), .cell_output pre")) {
  const hint = document.createElement("div");
  box.before(Object.assign(hint, { className: "scroll-hint", textContent: "Scroll sideways for more →" }));
  new ResizeObserver(() => (hint.hidden = box.scrollWidth <= box.clientWidth + 1)).observe(box);
}
