// Sphinx drops numbers, such as 448, from a query. Put them back. conf.py puts them in the index.
if (typeof Search !== "undefined") {
  const parse = Search._parseQuery;
  Search._parseQuery = (query) => {
    const parsed = parse(query), [, required, , highlighted] = parsed;
    for (const number of query.match(/\b\d+\b/g) ?? []) {
      required.add(number);
      highlighted.add(number);
    }
    localStorage.setItem("sphinx_highlight_terms", [...highlighted].join(" "));
    return parsed;
  };
}
