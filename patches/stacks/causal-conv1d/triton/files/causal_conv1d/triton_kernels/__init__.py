"""The three functions of the extension causal_conv1d_cuda, in Triton, with the same arguments.

Every offset is 64 bits wide and every grid has one axis, so there is no limit on size. The kernels
take any width, dim and strides. Their gradients are the same from run to run, in every mode.
"""

from causal_conv1d.triton_kernels.backward import causal_conv1d_bwd
from causal_conv1d.triton_kernels.forward import causal_conv1d_fwd
from causal_conv1d.triton_kernels.update import causal_conv1d_update

__all__ = ["causal_conv1d_bwd", "causal_conv1d_fwd", "causal_conv1d_update"]
