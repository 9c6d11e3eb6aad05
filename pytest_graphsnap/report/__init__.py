"""Reports and pictures: terminal, Markdown, JSON, HTML and DOT."""
