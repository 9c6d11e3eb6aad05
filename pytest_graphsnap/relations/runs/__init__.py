"""The relation between two revisions of a program: do their runs compute the same?"""
