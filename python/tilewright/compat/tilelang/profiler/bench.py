from tilewright.profiler import do_bench
