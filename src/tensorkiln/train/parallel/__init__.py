"""What makes N workers equal one.

A step is split among the workers only if the analysis proves that to give what plain Keras computes on the global
batch. Hooks insert the exchanges that make it so. A step that remains unproven runs whole on the chief.
"""
