from tilewright.compilation import JITImpl, JITKernel, compile, jit, par_compile

# `tilelang.jit` is the decorator, and is also read as this module.
jit.JITImpl, jit.JITKernel = JITImpl, JITKernel
