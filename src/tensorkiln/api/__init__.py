"""One file for each public name: its docstring, the checks of its arguments, and a call downwards."""
