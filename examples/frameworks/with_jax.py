"""A kernel inside jax.jit, between JAX's own operations. It runs on JAX's GPU, or else on the CPU."""

import jax
import jax.numpy as jnp

import tilelang
import tilelang.language as T


@tilelang.jit
def softmax(X):
    rows, columns = T.const("rows, columns")
    X: T.Tensor((rows, columns), T.float32)
    Y = T.empty((rows, columns), T.float32)
    with T.Kernel(rows, threads=128) as row:
        x = T.alloc_fragment((1, columns), T.float32)
        peak = T.alloc_fragment((1,), T.float32)
        mass = T.alloc_fragment((1,), T.float32)
        T.copy(X[row, 0], x)
        T.reduce_max(x, peak, dim=1)
        for i, j in T.Parallel(1, columns):
            x[i, j] = T.exp(x[i, j] - peak[i])
        T.reduce_sum(x, mass, dim=1)
        for i, j in T.Parallel(1, columns):
            Y[row + i, j] = x[i, j] / mass[i]
    return Y


@jax.jit
def entropy(logits):
    p = softmax(logits / 2)
    return -jnp.sum(p * jnp.log(p), axis=1)


if __name__ == "__main__":
    logits = jax.random.normal(jax.random.key(0), (37, 1000))
    expected = jax.scipy.special.entr(jax.nn.softmax(logits / 2)).sum(axis=1)
    assert jnp.allclose(entropy(logits), expected, rtol=1e-5)
    print(f"The kernel ran inside jax.jit on the {jax.default_backend()} and agrees with JAX.")
