"""CuPy's arrays go in, a CuPy array comes back, and the kernel runs on CuPy's current stream."""

import cupy

import tilelang
import tilelang.language as T


@tilelang.jit
def saxpy(a: T.float32, X, Y):
    n = T.dynamic("n")
    X: T.Tensor((n,), T.float32)
    Y: T.Tensor((n,), T.float32)
    Z = T.empty((n,), T.float32)
    with T.Kernel(T.ceildiv(n, 1024), threads=128) as b:
        for i in T.Parallel(1024):
            Z[b * 1024 + i] = a * X[b * 1024 + i] + Y[b * 1024 + i]
    return Z


if __name__ == "__main__":
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.arange(100_001, dtype="float32"), cupy.ones(100_001, "float32")
        z = saxpy(2.0, x, y)
        assert isinstance(z, cupy.ndarray) and bool((z == 2 * x + y).all())
    print("The kernel ran on CuPy's arrays and agrees with CuPy.")
