"""The pytest plugin. The only code that imports pytest."""
