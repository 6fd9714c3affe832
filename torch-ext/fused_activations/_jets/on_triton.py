"""Works out the arguments of the kernels in kernels-src/jets.py."""

from .._core.geometry import row_major
from .._core.tensors import Run, Tensors
from .._kernels.jets import jet_backward, jet_forward
from .._runtime.kernel_arguments import compute_type, formula_for
from .._runtime.launch import Launch
from .spec import JetSpec


def prepare(spec: JetSpec, is_backward: bool, tensors: Tensors) -> Run:
    jet, formula = tensors[0], formula_for(spec.activation, tensors)
    rows, width = jet.shape
    count, block = spec.points(rows) * width, 2048 // jet.element_size()  # That is 16 B a thread.
    arguments = (count, width, spec.coordinates, spec.summed, formula, compute_type(tensors), block)
    kernel, output = jet_backward if is_backward else jet_forward, row_major(jet.shape, jet.dtype)
    return Launch(kernel, -(-count // block), arguments, tensors, [output], num_warps=4).run
