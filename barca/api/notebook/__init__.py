"""Steps that are defined in the cells of a notebook.

Before each call, the steps and all that they use are written to a file that the planner reads like any
other. It is made from the kernel's present objects, so the order in which cells ran does not matter.

    cells   finds the statement that made a function or a class
    module  writes the file's text
    values  carries a variable's value in that text
    saving  decides whether a call needs the file, and saves it
"""
