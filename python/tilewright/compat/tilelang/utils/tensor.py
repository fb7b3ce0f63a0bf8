from tilewright.profiler import TensorSupplyType, get_tensor_supply
from tilewright.testing import torch_assert_close
