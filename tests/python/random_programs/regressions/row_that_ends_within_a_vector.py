import tilelang.language as T

VALUES = {}


@T.prim_func
def main(
    A: T.Tensor((16, 64), "int8"),
    B: T.Tensor((64, 16), "int8"),
    Out: T.StridedTensor((16, 13), (16, 1), "int32"),
):
    with T.Kernel(1, 1, threads=64) as (bx, by):
        a = T.alloc_shared((16, 64), "int8")
        b = T.alloc_shared((64, 16), "int8")
        total = T.alloc_fragment((16, 16), "int32")
        T.copy(A[0, 0], a)
        T.copy(B[0, 0], b)
        T.gemm(a, b, total, clear_accum=True)
        T.copy(total, Out[0, 0])
