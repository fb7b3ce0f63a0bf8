# Dealt to 384 threads, the tile leaves part of a warp with no terms.
import tilelang.language as T

VALUES = {}


@T.prim_func
def main():
    with T.Kernel(3, 2, threads=384) as (bx, by):
        f3 = T.alloc_fragment((14, 48), "float32")
        T.fill(f3, 1)
        s5 = T.alloc_shared((48,), "float32")
        T.reduce_max(f3, s5, dim=0)
