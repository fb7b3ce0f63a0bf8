# Every thread must have read the condition before any overwrites it.
import tilelang.language as T

VALUES = {}


@T.prim_func
def main(A2: T.Tensor((64,), "int8")):
    with T.Kernel(2, 2, threads=96) as (bx, by):
        s1 = T.alloc_shared((32,), "int8")
        T.copy(A2[bx * 32 : bx * 32 + 32], s1)
        if T.cast(s1[22], "float32") > 0:
            pass
        else:
            T.fill(s1[:], 1)
