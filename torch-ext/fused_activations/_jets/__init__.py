"""`partials`, `laplacian` and `hessian`, which carry a network's derivatives forward through it.

A jet is a value together with some of its derivatives by the coordinates of its point.

    derivatives.py    the public functions, which call the model on a `CarriedValue`
    planes.py         which derivatives a jet holds, and requests.py how few will do
    carried_value.py  what the model sees, which behaves as a tensor does
    views.py          what a write in place does to other values, and aliasing.py to which ones
    rules/            torch's functions, from jets to jets, and the path for a call without a rule
    jet.py            the jet, which puts elementwise work off until its result is needed
    operation.py      that work as one kernel, and its backward. tape.py writes their instructions
"""
