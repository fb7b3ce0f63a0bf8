import tilelang.language as T

VALUES = {}


@T.prim_func
def main(A: T.Tensor((32, 64), "float16"), Out: T.Tensor((32,), "float32")):
    with T.Kernel(1, 1, threads=512) as (bx, by):
        a = T.alloc_shared((32, 64), "float16")
        square = T.alloc_fragment((32, 32), "float32")
        peaks = T.alloc_fragment((32,), "float32")
        T.copy(A[0, 0], a)
        T.gemm(a, a, square, transpose_B=True, clear_accum=True)
        T.reduce_max(square, peaks, dim=1)
        for i, j in T.Parallel(32, 128):
            peaks[T.min(j, 31)] = square[i, j % 32]
        T.copy(peaks, Out[0])
