from tilewright.utils import apply_simplify, simplify_prim_func
