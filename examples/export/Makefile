# `make run` exports the GEMM of ../gemm.py, which needs no GPU, then builds and runs a program that needs no Python.
CUDA_HOME ?= /usr/local/cuda
TILEWRIGHT ?= tilewright
ARCHS ?= sm_80 sm_90a
OUT ?= build

CPPFLAGS += -I$(CUDA_HOME)/include -I$(OUT)
LDFLAGS += -L$(CUDA_HOME)/lib64/stubs
KERNEL := gemm(T.dynamic("M"), 512, 256, "bfloat16", out_dtype="float32", block_N=128, stages=2)

.PHONY: run
run: $(OUT)/main
	$<

$(OUT)/gemm.c: ../gemm.py
	$(TILEWRIGHT) export $< --kernel '$(KERNEL)' --output $(OUT)/gemm --arch $(ARCHS)

$(OUT)/main: main.cpp $(OUT)/gemm.c
	$(CXX) -O2 $(CPPFLAGS) $^ $(LDFLAGS) -lcuda -pthread -o $@
