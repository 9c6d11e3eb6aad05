"""Writes reports for a terminal, as Markdown, JSON and HTML, and as annotations for GitHub."""
