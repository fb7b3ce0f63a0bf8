from tilewright.profiler import *
