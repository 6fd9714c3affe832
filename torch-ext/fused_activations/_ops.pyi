# The build generates _ops.py, with a namespace for operations that is this build's alone.
from typing import Any

ops: Any

def add_op_namespace_prefix(op_name: str) -> str: ...
