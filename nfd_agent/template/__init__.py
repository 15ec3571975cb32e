"""Go's text/template, with the Sprig functions that suit labels, as NFD's rules use it.

`lexer` and `parser` make a tree, and `execution` runs it under a budget. Every mistake is a ValueError.
The Python packages that offer this wrap Go itself, where a template that loops cannot be stopped.
"""
