import tilelang.language as T

VALUES = {}


@T.prim_func
def main(A: T.Tensor((64, 64), "float16"), Product: T.Tensor((64, 64), "float32"), Row: T.Tensor((48, 32), "float16")):
    with T.Kernel(1, 1, threads=256) as (bx, by):
        a = T.alloc_shared((64, 64), "float16")
        product = T.alloc_fragment((64, 64), "float32")
        few = T.alloc_fragment((16, 32), "float16")
        T.annotate_layout({few: T.Fragment((16, 32), forward_fn=lambda i, j: (i * 2 + j // 16, j % 16))})
        T.copy(A[0, 0], a)
        T.gemm(a, a, product, clear_accum=True)
        T.copy(product, Product[0, 0])
        T.copy(A[0, 0], few)
        T.copy(few, Row[0, 0])
