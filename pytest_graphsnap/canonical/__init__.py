"""One form for each computation: the rules, the order and the names."""
