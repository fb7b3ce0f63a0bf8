from tilewright.pass_configs import PassConfigKey
from tilewright.utils import simplify_prim_func
