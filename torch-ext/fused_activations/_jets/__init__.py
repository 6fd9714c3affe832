"""`laplacian` and `hessian`, which carry a network's values forward with their derivatives.

A jet is a value together with its first and second derivatives by the coordinates of its point.

    derivatives.py    the public functions, which call the model on a `CarriedValue`
    carried_value.py  what the model sees, which behaves as a tensor does
    views.py          what a write in place does to other values, and aliasing.py to which ones
    rules/            torch's functions, from jets to jets, and the path for a call without a rule
    jet.py            the jet, which puts elementwise work off until its result is needed
    operation.py      that work as one kernel, and its backward
"""
