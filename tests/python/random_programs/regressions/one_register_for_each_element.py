# Two loops claim overlapping parts of f11. No thread may end up with one element in two registers.
import tilelang.language as T

VALUES = {}


@T.prim_func
def main():
    with T.Kernel(1, 1, threads=96) as (bx, by):
        f1 = T.alloc_fragment((48, 48), "float8_e4m3fn")
        f4 = T.alloc_fragment((48,), "float32")
        f11 = T.alloc_fragment((32,), "float32")
        T.fill(f1, 1)
        T.reduce_abssum(f1, f4, dim=0)
        s5 = T.alloc_shared((32, 32), "int32")
        T.fill(f11, 1)
        T.copy(f4[2 : 2 + 22], f11[3 : 3 + 22])
        for i, j in T.Parallel(32, 32):
            s5[i, j] = f11[j]
