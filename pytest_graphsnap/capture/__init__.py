"""Model to graph, and graph to GraphModule. The only code that imports torch."""
